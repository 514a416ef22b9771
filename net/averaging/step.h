// One averaging step: hivemind's DecentralizedAverager._step, and in an atomic group its attempts.
//
// state     event                                      action
// checking  its own tensors are finite                 searches for a group
// matching  a group has formed                         works out the rules (step_rules.h), and locks the tensors
//           ... and the step awaits its trigger        the same, but checks and locks the tensors only after that
// probing   the verdict on a probe has a new map       starts the next attempt (planning/planning.h)
// reducing  the all-reduce has ended, if not atomic    reports
//           it has staged the result, or a complaint   votes (agreement/agreement.h)
//           the verdict is to commit                   applies the staged result, and reports
//           the verdict is to abort                    starts another attempt if it is among the survivors
//           there is no verdict                        fails, with must_download
#pragma once

#include "net/averaging/agreement/agreement.h"
#include "net/averaging/allreduce/allreduce.h"
#include "net/averaging/matchmaking/matchmaking.h"
#include "net/averaging/planning/probe.h"
#include "net/averaging/tensor_lock.h"

// The parts of an averager that a step works with.
struct step_services {
    struct averaging_context *context;
    struct key_manager *keys;
    struct tensor_lock *lock;
    struct matchmaker *matchmaker;
    struct allreduce_service *allreduce;
    struct agreement_service *agreement;
    struct prober *prober;
};

struct step;

// The services must outlive the step, which is freed when the request's callback returns.
struct step *step_start(const struct step_services *services, const struct step_request *request,
                        void *exchange_context);
// Only the first call counts.
void step_trigger(struct step *step, double weight);
// Makes it end soon. A result that is being applied is applied whole.
void step_cancel(struct step *step);

// Taking the newest state from the donors: hivemind's load_state_from_peers. The tensors do not change until a whole
// state has come, with the right shapes and only finite values.
//
// state      event                                       action
// surveying  the donors have answered (survey.h)         takes all that offer the best state; fails if there is none
//            nobody has a state, and many peers died     surveys again until lost records must have been renewed
// fetching   the state has come (fetch.h, stock_fetch.h) checks and writes it (adoption.h)
//            RESURVEY_NS have passed                     looks whether the swarm has moved on without its sources
//            its sources are gone                        surveys again without them, and keeps the pieces
// adopting   it is written, and the swarm has moved on   surveys again, unless its link cannot keep up
//            it is written                               reports
//            it is malformed, or not finite              surveys again without its donors
//
// The best state has the highest revision, and then the highest priority. A stock or released donor says only what its
// record does, and is compared by that.
#pragma once

#include "net/averaging/state/donor.h"

#define RESURVEY_NS DONOR_RENEWAL_NS

struct download;

struct download_services {
    struct averaging_context *context;
    struct donor *donor;
    struct tensor_lock *lock;
    // Comes under the write lock, whenever a state has been written. Either number may be NULL, if it is not known.
    void (*adopted)(void *owner, const uint64_t *revision, const uint64_t *round);
    void *owner;
};

// A donor whose revision is known to be below `least_revision` is passed over. The download is freed when the request's
// callback returns.
struct download *download_start(const struct download_services *services, const struct download_request *request,
                                uint64_t least_revision);
// Makes it end soon. A state that is being written is written whole.
void download_cancel(struct download *download);

// What the two averaging trials share: each step starts from new values, which are recorded, so that its result can be
// held to the members' inputs and to what the other members were told.
#pragma once

#include "net/averaging/averager.h"
#include "sim/explore/trial.h"

#define TRIAL_GROUP_MAX 8
// The index of "mixed" among the trials' choices for `atomic`, after ATOMIC_NAMES.
#define ATOMIC_MIXED 3

struct step_record {
    struct pending_op op;
    double weight;
    float *before;
    bool has_no_values;
    void (*done)(struct step_record *record, const struct step_report *report);

    // These are set when it has ended.
    enum step_status status;
    enum step_guarantee guarantee;
    struct step_record *members[TRIAL_GROUP_MAX];
    size_t member_count;  // 0 unless it has reported a group
    unsigned lost, stale; // a bit for each member
    bool must_download;
    uint64_t digest; // of its values afterwards
};

struct step_history {
    ARRAY(struct step_record *) records;
    ARRAY(uint64_t) states; // digests of every state that any peer has held between steps
};

// A peer's state in both trials starts with this.
struct participant {
    struct averager *averager;
    struct averager_options options;
    size_t value_count;
    bool is_busy;
};

// Completes the options from the trial's parameters, and creates the averager. `ballast_values` are those of a further
// tensor that only takes time on the links.
void participant_start(struct participant *participant, struct trial_node *node, struct step_history *history,
                       struct averager_options options, size_t ballast_values);
void participant_stop(struct trial_node *node);
// The copy lives as long as the trial.
float *participant_copy_values(struct trial_node *node);
uint64_t participant_digest(const struct trial_node *node, const float *values);
// `done` follows the checks, unless the peer is stopping or the run is over.
void participant_step(struct trial_node *node, struct step_history *history, double weight, int64_t timeout_ns,
                      void (*done)(struct step_record *record, const struct step_report *report));
void step_history_free(struct step_history *history);

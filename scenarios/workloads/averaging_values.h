// Generates the averaging workload's initial tensors, and checks their values after each step.
#pragma once

#include "scenarios/workloads/averaging.h"

// This many values, spread over all parts, are checked after every step.
#define SAMPLED_INDICES 16

struct model {
    ARRAY(struct tensor) tensors; // shapes only, without data
    float *normals;               // a table of normal variates, from which every random value is picked
    uint64_t seed, peer_count;
    uint64_t holder_count; // the peers that are not auxiliary
    bool is_layered, shadow;
    enum codec sampled_codecs[SAMPLED_INDICES]; // in which each sampled value travels
    // NULL unless the tensors are on a GPU. The checks block on this queue; the averagers never do.
    struct device_queue *queue;
    struct run *run;
};

// A peer's sampled values, which it sends to its group as the step's user data.
struct value_sample {
    uint32_t peer;
    float values[SAMPLED_INDICES];
    uint32_t turn; // it tells the peer's steps apart once the values have settled
};

size_t model_value_count(const struct averaging_params *params);
void model_init(struct model *model, struct run *run);
void model_free(struct model *model);

// Creates an averager with that peer's initial values. Returns NULL if memory runs out or the GPU fails.
struct averager *model_start_averager(struct model *model, uint32_t peer, struct dht *dht,
                                      const struct averager_options *options);
// Frees the averager and its tensors. `averager` may be NULL.
void model_free_averager(const struct model *model, struct averager *averager);
// This function and the next two read an averager's tensors, so the averager must be idle.
struct value_sample model_sample(const struct model *model, uint32_t peer, const struct averager *averager);
// A digest of the first values of many parts. A part is applied whole, so those stand for the rest.
uint64_t model_digest(const struct model *model, const struct averager *averager);
// Returns the largest distance of any value from the mean of all peers' initial values, which for shadows is an
// estimate. It is INFINITY if a value is not finite, and NAN if it cannot be told. Entries of `averagers` may be NULL.
double model_max_error(const struct model *model, const struct averager *const *averagers, size_t count);

bool value_sample_read(struct value_sample *value_sample, struct span user_data);
// After a full or an atomic step each value must be the mean of the members that were neither lost nor stale. After
// another partial step it must be unchanged or the mean of some members, and after a failed step unchanged.
bool model_check_step(const struct model *model, const struct value_sample *before, const struct value_sample *after,
                      const struct step_report *report, struct error *error);

// The tensors that the averaging workload starts with, and its checks of what becomes of them.
#pragma once

#include "scenarios/workloads/averaging.h"

// So many values, spread over all parts, are followed through every step.
#define SAMPLED_INDICES 16

struct model {
    ARRAY(struct tensor) tensors; // the shapes
    float *normals;               // that every random value is drawn from
    uint64_t seed, peer_count;
    bool is_layered, shadow;
    enum codec codec;
    // NULL unless the tensors are on a GPU. The checks wait on it, which the averagers never do.
    struct device_queue *queue;
    struct run *run;
};

// What a peer tells its group, as its user data.
struct value_sample {
    uint32_t peer;
    float values[SAMPLED_INDICES];
};

size_t model_value_count(const struct averaging_params *params);
void model_init(struct model *model, struct run *run);
void model_free(struct model *model);

// An averager over that peer's first values. NULL if there is no room for them, or the GPU fails.
struct averager *model_start_averager(const struct model *model, uint32_t peer, struct dht *dht,
                                      const struct averager_options *options);
// With its tensors; it may be NULL.
void model_free_averager(const struct model *model, struct averager *averager);
// These read an averager's tensors, so it must be idle.
struct value_sample model_sample(const struct model *model, uint32_t peer, const struct averager *averager);
// The largest distance of any value from the mean of all peers' first ones. Entries may be NULL.
double model_max_error(const struct model *model, const struct averager *const *averagers, size_t count);

bool value_sample_read(struct value_sample *value_sample, struct span user_data);
// After a full step each value must be the group's mean, and after another untouched or a mean of some members.
bool model_check_step(const struct model *model, const struct value_sample *before, const struct value_sample *after,
                      const struct step_report *report, struct error *error);

// Experts that the server's owner computes, such as PyTorch modules. This checks their requests, joins them into whole
// batches, and cuts the results apart again.
//
// Like hivemind, it does not hold a request to the types and lengths of the schema, so that a sequence may have any
// length. Unlike hivemind, it batches only requests that agree in them, so that an odd one fails no other.
#pragma once

#include "compute/expert.h"

struct expert_signature {
    // Each tensor describes one row, and has no data. Its codec is for it and for its gradient.
    struct tensor_list inputs, outputs;
    struct span info; // hivemind's serialized_info, or empty to derive that from the two lists
    size_t min_batch_rows, max_batch_rows;
};

struct hosted_batch {
    size_t expert; // its index in the server
    enum direction direction;
    struct tensor_list inputs; // plain, aligned, and each in one slice; in a backward pass, then the outputs' gradients
    struct tensor_list outputs; // the host fills it, with plain tensors; in a backward pass, the inputs' gradients
};

struct expert_host {
    const struct expert_signature *signatures; // one for each expert
    unsigned batches_at_once;
    // It runs in a job, and may wait.
    bool (*compute)(struct expert_host *host, struct hosted_batch *batch, struct error *error);
};

// Like expert_accepts.
bool hosted_accepts(const struct expert_signature *signature, enum direction direction,
                    const struct tensor_list *inputs, bool complete, struct error *error);
// Whether two requests may share a batch.
bool hosted_can_merge(const struct tensor_list *first, const struct tensor_list *second);
// Like expert_run.
bool hosted_run(struct expert_host *host, size_t expert, enum direction direction, struct expert_task *const *tasks,
                size_t count, struct error *error);

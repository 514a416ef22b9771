// Checkpoints: an expert's weights and optimizer state as named tensors. The weights have PyTorch's names; Adam's
// moments are optimizer.exp_avg.NAME and optimizer.exp_avg_sq.NAME, and the metadata has the count of steps.
#pragma once

#include "compute/expert.h"
#include "compute/safetensors.h"

#define EXPERT_STATE_FORMAT 1

// `file` must be empty. The caller frees it, after a failure too.
bool expert_export(const struct expert *expert, struct device_queue *queue, struct tensor_file *file,
                   struct error *error);
// The weights may be of any floating-point type. The optimizer's state may be missing.
bool expert_import(struct expert *expert, struct device_queue *queue, const struct tensor_file *file,
                   struct error *error);
// Fails, naming the tensor, if a state holds a NaN or an infinity. expert_import does not check that. Unless `expert`
// is NULL, tensors that are not its own, such as masks, do not count.
bool expert_state_check_values(const struct expert *expert, const struct tensor_file *file, struct error *error);

// The metadata's key for a checksum of the tensors. From 32 zeros, it is SHA-256 of the digest so far and a tensor's
// name, and then of that digest and the tensor's bytes, for each tensor in the order of their names.
#define EXPERT_STATE_CHECKSUM "apiary_checksum"
// Adds the checksum to the metadata of a file from expert_export.
void expert_state_seal(const struct tensor_file *file);
// A file without a checksum passes.
bool expert_state_verify(const struct tensor_file *file, struct error *error);

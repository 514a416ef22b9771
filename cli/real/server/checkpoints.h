// Checkpoints on disk: FOLDER/UID/checkpoint_N.safetensors, with N counting up. These block, so they belong in jobs.
#pragma once

#include "compute/expert_state.h"

// Creates the folder, and locks it against a second server. Gives the lock's descriptor, or -1.
int checkpoints_lock(const char *folder, struct error *error);
// The names of its subfolders, in order.
void checkpoints_list(const char *folder, void (*found)(void *context, const char *uid), void *context);
// From its newest checkpoint, else from `weights`, a file or a folder. Either may be NULL.
bool checkpoints_restore(const char *folder, const char *weights, const char *uid, struct expert *expert,
                         struct device_queue *queue, struct error *error);
// Then removes all but the newest `keep`, and what a cut-off save has left.
bool checkpoints_save(const char *folder, const char *uid, const struct tensor_file *state, size_t keep,
                      struct error *error);

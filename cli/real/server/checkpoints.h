// Expert checkpoints on disk: FOLDER/UID/checkpoint_N.safetensors, with N counting up. These functions block, so call
// them from jobs.
#pragma once

#include "compute/expert_state.h"

// Creates the folder, and locks it against a second server. Returns the descriptor that holds the lock, or -1.
int checkpoints_lock(const char *folder, struct error *error);
// Calls `found` with the name of each subfolder, in order.
void checkpoints_list(const char *folder, void (*found)(void *context, const char *uid), void *context);
// Loads the expert from its newest checkpoint in `folder`, or else from `weights`, which is a file or a folder. Either
// may be NULL. With nothing to load, it succeeds and leaves the expert as it is.
bool checkpoints_restore(const char *folder, const char *weights, const char *uid, struct expert *expert,
                         struct device_queue *queue, struct error *error);
// Writes a new checkpoint, and then removes all but the newest `keep`. Also removes the leftovers of interrupted saves.
bool checkpoints_save(const char *folder, const char *uid, const struct tensor_file *state, size_t keep,
                      struct error *error);

// Checkpoints the experts of a server that have changed. It saves one at a time, so that only one snapshot is in
// memory.
#pragma once

#include "net/moe/server.h"

// Set the fields down to `idle`, and zero the rest.
struct saver {
    struct world *world;
    struct expert_server *server;
    const char *folder;
    const char *const *uids;
    size_t count, keep;
    void (*idle)(struct saver *saver); // called when the last pass over the experts has ended

    uint64_t saves, failures; // totals over all passes
    bool pass_failed;         // a save failed in the latest pass
    uint64_t *saved_versions; // for each expert, its last saved version plus one; 0 if it was never saved
    uint64_t version;
    size_t next;
    bool is_busy, again;
    struct job job;
    struct tensor_file state;
    bool written;
    struct error error;
};

// Starts a pass over all experts, or queues one if a pass is under way. `idle` may be called before this returns.
void saver_run(struct saver *saver);
void saver_free(struct saver *saver);

// Saves a server's experts that have changed, one at a time, so that only one copy is held.
#pragma once

#include "net/moe/server.h"

// Start with the fields down to `idle`.
struct saver {
    struct world *world;
    struct expert_server *server;
    const char *folder;
    const char *const *uids;
    size_t count, keep;
    void (*idle)(struct saver *saver); // no pass is under way any more

    uint64_t saves, failures; // in all
    bool pass_failed;         // the latest
    uint64_t *saved_versions; // one more than the server's; 0 for never
    uint64_t version;
    size_t next;
    bool is_busy, again;
    struct job job;
    struct tensor_file state;
    bool written;
    struct error error;
};

// Goes through all experts, after the pass that is under way if there is one. `idle` may come before this returns.
void saver_run(struct saver *saver);
void saver_free(struct saver *saver);

// Keeps a server's experts declared in the DHT.
#pragma once

#include "net/moe/directory.h"

// Start with all but the last field. It and the uids must live until the peer has stopped.
struct announcer {
    struct dht *dht;
    const char *const *uids;
    size_t count;
    int64_t period_ns;
    double lifetime_s; // 0 for two periods, and 3 s at least
    // After each round. `problem` is NULL if all went well.
    void (*declared)(struct announcer *announcer, const char *problem);
    bool is_stopped; // set it to declare no more
};

void announcer_start(struct announcer *announcer);

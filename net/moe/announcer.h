// Keeps a server's experts declared in the DHT, as hivemind's DHTHandlerThread does.
//
//   state      message                        deadline              next
//   -----      -------                        --------              ----
//   declaring  experts_declare (directory.h)  those of a DHT store  waiting, whatever the result
//   waiting    none                           period_ns             declaring, unless is_stopped is set
//
// Nothing is withdrawn when it stops: the records expire `lifetime_s` after they were last declared.
#pragma once

#include "net/moe/directory.h"

// Set all fields but the last. The struct and the uids must live until the peer has stopped.
struct announcer {
    struct dht *dht;
    const char *const *uids;
    size_t count;
    int64_t period_ns;
    double lifetime_s; // 0 means two periods, but at least 3 s
    // Called after each round. `problem` is NULL if all went well.
    void (*declared)(struct announcer *announcer, const char *problem);
    bool is_stopped; // set it to stop declaring
};

void announcer_start(struct announcer *announcer);

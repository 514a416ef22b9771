// Keeps a server's experts declared in the DHT, as hivemind's DHTHandlerThread does.
//
//   state      message                        deadline              next
//   -----      -------                        --------              ----
//   declaring  experts_declare (directory.h)  those of a DHT store  waiting, whatever the result
//   waiting    none                           period_ns             declaring, unless is_stopped is set
//   cut off    none                           1 s                   declaring, once the peer can be reached
//
// The records of a server that nobody can reach would replace those of one that works, so it declares nothing.
//
// Nothing is withdrawn when it stops: the records expire `lifetime_s` after they were last declared.
#pragma once

#include "net/moe/directory.h"
#include "net/nat/nat.h"

// Set all fields but the last two. The struct and the uids must live until the peer has stopped.
struct announcer {
    struct dht *dht;
    const char *const *uids;
    size_t count;
    int64_t period_ns;
    double lifetime_s; // 0 means two periods, but at least 3 s
    // Called after each round. `problem` is NULL if all went well.
    void (*declared)(struct announcer *announcer, const char *problem);
    struct nat *nat; // says whether the peer can be reached; NULL takes that for granted
    bool is_stopped; // set it to stop declaring
    bool is_cut_off;
};

void announcer_start(struct announcer *announcer);
// Returns why a server should not even start on this peer, or NULL. One that seeks a relay may still find one.
const char *announcer_obstacle(struct nat *nat);

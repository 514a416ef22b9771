// A hidden peer's reservation at one relay, for as long as it lasts.
//
//   state      message                                      deadline
//   ---------  -------------------------------------------  -----------------------------------------------
//   reserving  hop RESERVE                                  5 s, or 8 round trips
//   held       a ping every 3 s, all on one stream          8 s for each, or 8 round trips
//              hop RESERVE again, at half of its lifetime   as above
//
// A reservation ends with its connection, and so does the stream of the pings. They also keep that connection from
// being closed as idle and the NAT from forgetting it, and show when the relay has gone silent.
#pragma once

#include "net/nat/messages.h"

// Its owner embeds it, sets the first four fields, and zeroes the rest.
struct reservation {
    struct world *world;
    struct peer_id relay;
    // Runs when it comes to be held, and when it has ended. After that the owner may use the memory again.
    void (*changed)(struct reservation *reservation);
    void *owner;

    bool is_held, has_ended;
    int64_t held_since_ns; // NEVER_NS if it never was
    enum failure failure;
    struct error detail;

    handle request, renewal, pings, pause;
    size_t awaited_bytes; // of the echo
    unsigned pending;
};

void reservation_start(struct reservation *reservation);
// It ends soon, with FAILURE_CANCELLED. The protocol has no way to tell the relay.
void reservation_cancel(struct reservation *reservation);

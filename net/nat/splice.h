// Copies bytes between the two streams of a relay's circuit. Each direction holds one message at a time, so a slow
// receiver holds the sender back. An end passes on after the bytes before it, and a failure at once.
#pragma once

#include "net/world.h"

// What all splices of a relay share.
struct pacer {
    double bytes_per_s; // 0 for no limit
    int64_t free_ns;    // when all that has been admitted will have had its time
    uint64_t bytes;     // passed on so far
};

struct splice_side {
    struct splice *splice;
    handle stream, pause;
    struct payload *held; // it has come from this side, and waits for the pacer or for room
    uint64_t bytes;       // that have come from this side
    bool has_ended;
};

struct splice {
    struct world *world;
    struct pacer *pacer;
    struct splice_side sides[2];
    unsigned pauses; // timers that have yet to complete
    // Runs after each of those. The owner may free the splice once there is none, and both streams have closed.
    void (*on_pause_over)(struct splice *splice);
};

// These pass a stream's events on. Its credit must be one byte, which is one message.
void splice_take(struct splice_side *from, struct payload *message);
void splice_on_writable(struct splice_side *to);
void splice_on_ended(struct splice_side *from);
// Cancels both streams, and drops what is held.
void splice_cut(struct splice *splice);

// A peer whose network is a script: the other side's moves are read from bytes, and its own are written in the same
// form. Two puppets that are played against each other thus write sound scripts for one another.
#pragma once

#include "net/core/channel.h"
#include "tests/fuzz/fuzz.h"

struct puppet {
    struct peer peer;
    struct thread_context thread_context;
    uint8_t role; // 0 or 1
    struct peer_id partner;
    struct channel *channels[256]; // those that it opens have numbers of its role's parity
    uint8_t next_number;
    struct buffer moves;
    struct device *device;
    struct device_queue *queue;
};

void puppet_start(struct puppet *puppet, uint8_t role);
// Runs what is due, and then makes the script's moves one by one.
void puppet_play(struct puppet *puppet, struct span script);
// Gives in scripts[role] all that the puppet of that role heard.
void puppets_converse(struct puppet *const puppets[2], double duration_s, struct buffer scripts[2]);
// Returns once nothing is pending. Protocol objects are freed between this and puppet_free.
void puppet_stop(struct puppet *puppet);
void puppet_free(struct puppet *puppet);

// A peer whose network is a script: what the remote peer does is read from bytes, and what this peer does is written in
// the same form. Running two scripted peers against each other thus records valid scripts, to use as seeds.
#pragma once

#include "net/core/channel.h"
#include "tests/fuzz/fuzz.h"

struct scripted_peer {
    struct peer peer;
    struct thread_context thread_context;
    uint8_t role; // 0 or 1
    struct peer_id remote_id;
    enum path path;                // to any peer; PATH_DIRECT at first
    struct channel *channels[256]; // the numbers of outbound channels have the parity of `role`
    uint8_t next_number;
    struct buffer actions;
    struct device *device;
    struct device_queue *queue;
};

void scripted_peer_start(struct scripted_peer *scripted, uint8_t role);
// Runs what is due, and then applies the script's actions one by one.
void scripted_peer_run(struct scripted_peer *scripted, struct span script);
// Runs two peers against each other, and records in scripts[role] all that the peer of that role received.
void scripted_peers_record(struct scripted_peer *const peers[2], double duration_s, struct buffer scripts[2]);
// Returns once nothing is pending. Free protocol objects between this and scripted_peer_free.
void scripted_peer_stop(struct scripted_peer *scripted);
void scripted_peer_free(struct scripted_peer *scripted);

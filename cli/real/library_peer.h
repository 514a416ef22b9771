// The peer of the commands that go through libapiary's public interface (`real dht`, `real average`), with waits that
// SIGINT and SIGTERM interrupt.
#pragma once

#include "cli/real/peer_flags.h"

// Zero-initialize it, and fill in `flags` before library_peer_start.
struct library_peer {
    struct peer_flags flags;
    apiary_peer *peer;
    apiary_task *task; // the task that was awaited last; it is released by the next wait
    int signal;        // the signal that was received, or 0
};

bool library_peer_start(struct library_peer *library_peer, struct error *error);
// Joins the swarm. Returns false after a signal, or after a failure, which it logs.
bool library_peer_join(struct library_peer *library_peer);
// Waits for the task, and takes ownership of it. Returns APIARY_PENDING if a signal interrupts the wait.
apiary_status library_peer_await(struct library_peer *library_peer, apiary_task *task);
// Sleeps. Returns false if a signal has been received.
bool library_peer_pause(struct library_peer *library_peer, double duration_s);
apiary_peer_info library_peer_describe(const struct library_peer *library_peer);
// Stops the peer and frees it. Returns `exit_status`, or 128 plus the signal's number if one was received.
int library_peer_stop(struct library_peer *library_peer, int exit_status);

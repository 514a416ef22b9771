// For the commands that use libapiary as any program would: their peer, and waits that SIGINT and SIGTERM cut short.
#pragma once

#include "cli/real/peer_flags.h"

// All zeros is one that has not started.
struct library_peer {
    struct peer_flags flags;
    apiary_peer *peer;
    apiary_task *task; // the one that it waited for last
    int signal;        // that has come, or 0
};

bool library_peer_start(struct library_peer *library_peer, struct error *error);
// False, having said why, unless it has joined.
bool library_peer_join(struct library_peer *library_peer);
// Takes the task. Gives APIARY_PENDING after a signal.
apiary_status library_peer_await(struct library_peer *library_peer, apiary_task *task);
// False after a signal.
bool library_peer_pause(struct library_peer *library_peer, double duration_s);
apiary_peer_info library_peer_describe(const struct library_peer *library_peer);
// Gives the exit status, which after a signal is the shell's for that.
int library_peer_leave(struct library_peer *library_peer, int exit_status);

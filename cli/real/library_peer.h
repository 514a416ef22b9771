// For the commands that use libapiary as any program would: their peer, and waits that SIGINT and SIGTERM cut short.
#pragma once

#include "cli/real/peer_flags.h"

// All zeros is one that has not started.
struct guest {
    struct peer_flags flags;
    apiary_peer *peer;
    apiary_task *task; // the one that it waited for last
    int signal;        // that has come, or 0
};

bool guest_start(struct guest *guest, struct error *error);
// False, having said why, unless it has joined.
bool guest_join(struct guest *guest);
// Takes the task. Gives APIARY_PENDING after a signal.
apiary_status guest_await(struct guest *guest, apiary_task *task);
// False after a signal.
bool guest_pause(struct guest *guest, double duration_s);
apiary_peer_info guest_describe(const struct guest *guest);
// Gives the exit status, which after a signal is the shell's for that.
int guest_leave(struct guest *guest, int exit_status);

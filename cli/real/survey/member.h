// One machine of a survey: it says who it is, and carries out the leader's orders (messages.h).
#pragma once

#include "cli/real/loop_peer.h"
#include "cli/real/survey/flows.h"
#include "compute/cpu/device_open.h"

struct member {
    // The command sets these before member_open.
    struct loop_peer *loop_peer;
    const char *name; // NULL for the host name
    uint32_t rank;    // 0 without a launcher
    struct device_choice device;
    int64_t silence_ns;

    // It takes over the reference to the answer, and may run inside member_obey.
    void (*answer)(void *context, json_t *answer);
    void *context;
    struct peer_id roster[SURVEY_MACHINES_MAX];
    struct flows flows;
    unsigned running_orders;
};

// Registers the handlers that others measure against.
void member_open(struct member *member, void (*answer)(void *context, json_t *answer), void *context);
json_t *member_hello(const struct member *member);
void member_obey(struct member *member, const json_t *order);
// Call it after the peer has stopped.
void member_free(struct member *member);

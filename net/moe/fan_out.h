// Calls several experts at once, each with some of a batch's samples, and decides how long to wait for them. It matches
// the collecting in hivemind's _RemoteCallMany.
//
// The calls that are still open are cancelled at the deadline, or once `grace_ns` has passed since every sample has had
// enough answers. Nothing is retried.
#pragma once

#include "net/moe/client.h"

// One expert's call. Set the fields up to `sample_count`. The owner clears the two lists.
struct fan_call {
    struct peer_id server;
    const char *uid;
    struct tensor_list request;
    size_t reply_limit_bytes, expected_reply_bytes; // as in struct expert_call
    const size_t *samples;                          // that its rows belong to
    size_t sample_count;

    struct tensor_list reply; // empty after a failure
    struct error failure;
    struct fan_out *fan_out;
    handle operation;
};

// Set the fields up to `done`, and zero the rest. It, and all that it points to, must live until then.
struct fan_out {
    struct world *world;
    enum direction direction;
    struct fan_call *const *calls;
    size_t call_count;
    size_t sample_count, least_answers;
    int64_t deadline_ns, grace_ns; // each may be NEVER_NS
    int64_t call_timeout_ns;       // as in struct expert_call
    // Without any calls, it runs inside fan_out_start.
    void (*done)(struct fan_out *fan_out);

    const struct error *last_failure; // of the call that has failed last, or NULL
    size_t *answers;                  // for each sample
    size_t calls_left, samples_short;
    handle cutoff_timer;
};

void fan_out_start(struct fan_out *fan_out);

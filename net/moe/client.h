// Calls one remote expert, as hivemind's RemoteExpert does through expert_forward and expert_backward.
//
//   inputs       message                    states                               what timeout_ns limits
//   ------       -------                    ------                               ----------------------
//   up to 2 MiB  rpc_forward, rpc_backward  one request, then one reply          the whole call
//   larger       the same with _stream      sending chunks, then receiving them  each wait without progress
//
// Unlike in hivemind, a call has a deadline, and the size of its reply is bounded.
#pragma once

#include "compute/expert.h"
#include "net/wire/tensors.h"
#include "net/world.h"

// `outputs` is borrowed, and NULL after a failure. They may be compressed or wide; see tensor_to_plain.
typedef void expert_reply_fn(void *context, struct outcome outcome, const struct tensor_list *outputs);

struct expert_call {
    const struct peer_id *server;
    const char *uid; // copied
    enum direction direction;
    const struct tensor_list *inputs; // the call takes its own references
    size_t reply_limit_bytes;
    int64_t timeout_ns; // time in the server's queue counts against it
    expert_reply_fn *done;
    void *context;
    size_t expected_reply_bytes; // for an expert whose outputs may be larger than its inputs; else 0
};

// Returns a handle for world_cancel.
handle expert_call(struct world *world, const struct expert_call *call);

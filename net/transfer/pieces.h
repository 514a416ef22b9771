// The internal state of inflows and outflows, and the jobs that each move one piece of the tensor.
#pragma once

#include "net/transfer/flow.h"

#define PIECES_AT_ONCE 3
// The message size for a host tensor. Each message costs a few system calls, and a stream has room for 8 of them.
#define CHUNK_BYTES (1 * MIB)

struct flow {
    struct flow_options options;
    struct transfer_side transfer_side;
    size_t started_bytes, finished_bytes;
    struct list pieces; // in order
    unsigned piece_count, running_count;
    bool attached, reported, ended;
};

struct piece;
typedef bool piece_run_fn(struct piece *piece, struct device_queue *queue);
// Called after the piece has succeeded, unless the flow has already reported or ended.
typedef void piece_done_fn(struct piece *piece);

struct piece {
    struct job job;
    struct list in_flow;
    struct flow *flow;
    size_t offset, size;
    struct payload *bytes; // optional
    piece_run_fn *run;
    piece_done_fn *done;
    bool finished, succeeded;
    struct error error;
};

struct flow *flow_create(const struct flow_options *options);
// Calls the flow's `done` unless it has reported or ended. The flow may have been freed when this returns.
void flow_report(struct flow *flow, enum failure failure, const char *detail);
// Fails unless the flow's transport supports the kind of memory, host or device, that its region has.
bool flow_check_memory(const struct flow *flow, struct error *error);

// Starts a job for the next `size` bytes of the tensor. It takes over the reference to `bytes`.
void piece_start(struct flow *flow, const char *name, size_t size, struct payload *bytes, piece_run_fn *run,
                 piece_done_fn *done);
void piece_free(struct piece *piece);

static inline struct tensor_memory *flow_memory(const struct flow *flow)
{
    return &flow->transfer_side.region->memory;
}

static inline size_t flow_unstarted_bytes(const struct flow *flow)
{
    return flow->transfer_side.region->size - flow->started_bytes;
}

static inline void flow_send_keepalive(struct flow *flow)
{
    struct payload *keepalive = payload_with_slices(0, 0);
    if (world_send(flow->options.world, flow->options.stream, keepalive) == SEND_FULL)
        payload_release(keepalive);
}

#include "net/transfer/pieces.h"

#include <stdlib.h>

// A core copies about this much in the time that it takes to hand a job to another thread.
#define BRIEF_MAX_BYTES (256 * KIB)

struct flow *flow_create(const struct flow_options *options)
{
    struct flow *flow = NEW(struct flow);
    flow->options = *options;
    flow->transfer_side.transport = options->transport;
    flow->transfer_side.region = region_retain(options->region);
    flow->transfer_side.remote = *options->remote;
    list_init(&flow->pieces);
    return flow;
}

bool flow_check_memory(const struct flow *flow, struct error *error)
{
    const struct tensor_transport *transport = flow->transfer_side.transport;
    bool on_device = flow->transfer_side.region->on_device;
    return !transport || (on_device ? transport->takes_device : transport->takes_host) ||
           FAIL(error, "%s cannot move a tensor that is %s", transport->name,
                on_device ? "on a device" : "in the host's memory");
}

void flow_report(struct flow *flow, enum failure failure, const char *detail)
{
    if (flow->reported || flow->ended)
        return;
    flow->reported = true;
    flow->options.done(flow->options.context, detail ? (struct outcome){failure, detail} : outcome_of(failure));
}

void piece_free(struct piece *piece)
{
    list_remove(&piece->in_flow);
    piece->flow->piece_count--;
    payload_release(piece->bytes);
    free(piece);
}

static void free_if_unused(struct flow *flow)
{
    if (!flow->ended || flow->running_count > 0)
        return;
    LIST_EACH (piece, &flow->pieces, struct piece, in_flow)
        piece_free(piece);
    if (flow->transfer_side.state)
        flow->transfer_side.transport->ops->detach(&flow->transfer_side);
    region_release(flow->transfer_side.region);
    free(flow);
}

void flow_end(struct flow *flow, bool confirmed)
{
    if (!flow)
        return;
    flow->ended = true;
    atomic_store(&flow->transfer_side.has_ended, true);
    flow->transfer_side.region->is_unusable |= !confirmed;
    free_if_unused(flow);
}

static void run_piece(struct job *job, struct device_queue *queue)
{
    struct piece *piece = CONTAINER_OF(job, struct piece, job);
    piece->succeeded = piece->run(piece, queue);
}

static void on_piece_done(struct job *job, enum failure failure)
{
    struct piece *piece = CONTAINER_OF(job, struct piece, job);
    struct flow *flow = piece->flow;
    piece->finished = true;
    if (failure)
        flow_report(flow, failure, NULL);
    else if (!piece->succeeded)
        flow_report(flow, FAILURE_DISCONNECTED, piece->error.message);
    else if (!flow->reported && !flow->ended)
        piece->done(piece);
    flow->running_count--; // only now, since the callbacks may end the flow
    free_if_unused(flow);
}

void piece_start(struct flow *flow, const char *name, size_t size, struct payload *bytes, piece_run_fn *run,
                 piece_done_fn *done)
{
    const struct region *region = flow->transfer_side.region;
    const struct tensor_transport *transport = flow->transfer_side.transport;
    struct piece *piece = allocate(sizeof *piece);
    *piece = (struct piece){
        .job = {.run = run_piece,
                .done = on_piece_done,
                .name = name,
                .on_device = region->on_device,
                .is_brief = !region->on_device && !(transport && transport->is_serial) && size <= BRIEF_MAX_BYTES,
                .bytes = transport ? (double)size : 0,
                .staged_bytes = transport ? 0 : (double)size},
        .flow = flow,
        .offset = flow->started_bytes,
        .size = size,
        .bytes = bytes,
        .run = run,
        .done = done,
    };
    list_append(&flow->pieces, &piece->in_flow);
    flow->started_bytes += size;
    flow->piece_count++;
    flow->running_count++;
    world_compute(flow->options.world, &piece->job);
}

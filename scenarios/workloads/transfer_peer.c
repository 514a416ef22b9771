// The code that the transfer workload's sender and receiver share: startup, each round's setup and heartbeats.
#include "scenarios/workloads/transfer.h"

#define HEARTBEATS_PER_TIMEOUT 4

bool transfer_peer_start(struct transfer_peer *transfer_peer, struct run *run, uint32_t peer)
{
    *transfer_peer = (struct transfer_peer){.run = run, .params = run->scenario->params, .peer = peer};
    if (!(transfer_peer->world = run_peer_start(run, peer, peer == RECEIVER_PEER)))
        return false;
    transfer_peer->node = transfer_start(transfer_peer->world, to_ns(transfer_peer->params->timeout_s));
    return true;
}

bool transfer_peer_begin_round(struct transfer_peer *transfer_peer, enum tensor_transport_kind kind, size_t size_index,
                               struct error *error)
{
    struct run_env *env = transfer_peer->run->env;
    region_pool_close(transfer_peer->pool);
    transfer_peer->pool = NULL;
    if (kind != TRANSPORT_TCP && !transfer_peer->transports[kind] &&
        !(transfer_peer->transports[kind] = env->ops->open_transport(env, kind, error)))
        return false;
    transfer_peer->transport = transfer_peer->transports[kind];
    transfer_peer->size = &transfer_peer->params->sizes[size_index];
    struct region_pool_options options = {
        .limit_bytes = transfer_peer->size->depth * transfer_peer->size->bytes,
        .on_device = transfer_is_on_device(transfer_peer->params, kind),
        .contents = env->shadow_payloads && transfer_peer->size->bytes > TRANSFER_INLINE_MAX_BYTES
                        ? TENSOR_CONTENTS_SHADOW
                        : TENSOR_CONTENTS_BYTES,
        .transport = transfer_peer->peer == SENDER_PEER ? transfer_peer->transport : NULL,
    };
    transfer_peer->pool = region_pool_open(transfer_peer->world, &options);
    return true;
}

bool transfer_peer_is_running(const struct transfer_peer *transfer_peer)
{
    return run_peer_is_up(transfer_peer->run, transfer_peer->peer) && !transfer_peer->run->finished;
}

void transfer_peer_fail(struct transfer_peer *transfer_peer, const char *doing, struct outcome outcome)
{
    if (!transfer_peer_is_running(transfer_peer))
        return;
    run_fail(transfer_peer->run, "the %s failed to %s%s%s%s%s: %s",
             transfer_peer->peer == SENDER_PEER ? "sender" : "receiver", doing, transfer_peer->pool ? " at " : "",
             transfer_peer->pool ? transfer_peer->size->label : "", transfer_peer->pool ? " over " : "",
             transfer_peer->pool ? tensor_transport_name(transfer_peer->transport) : "", outcome.detail);
}

static void on_heartbeat_closed(void *context, struct outcome outcome)
{
    struct transfer_peer *transfer_peer = context;
    transfer_peer_fail(transfer_peer,
                       transfer_peer->peer == SENDER_PEER ? "hear from the receiver" : "hear from the sender", outcome);
}

struct stream_reader transfer_peer_heartbeat_reader(struct transfer_peer *transfer_peer)
{
    static const struct stream_events EVENTS = {.closed = on_heartbeat_closed};
    return (struct stream_reader){&EVENTS, transfer_peer, 1, to_ns(transfer_peer->params->timeout_s)};
}

static void send_heartbeat(void *context, enum failure failure)
{
    struct transfer_peer *transfer_peer = context;
    if (failure || !world_is_pending(transfer_peer->world, transfer_peer->heartbeat_stream))
        return;
    struct payload *heartbeat = payload_with_slices(0, 0);
    if (world_send(transfer_peer->world, transfer_peer->heartbeat_stream, heartbeat) == SEND_FULL)
        payload_release(heartbeat);
    world_after(transfer_peer->world, to_ns(transfer_peer->params->timeout_s / HEARTBEATS_PER_TIMEOUT), send_heartbeat,
                transfer_peer);
}

void transfer_peer_start_heartbeats(struct transfer_peer *transfer_peer, handle stream)
{
    transfer_peer->heartbeat_stream = stream;
    send_heartbeat(transfer_peer, FAILURE_NONE);
}

void transfer_peer_stopped(struct transfer_peer *transfer_peer)
{
    transfer_free(transfer_peer->node);
    region_pool_close(transfer_peer->pool);
    for (size_t kind = 0; kind < TRANSPORT_COUNT; kind++)
        if (transfer_peer->transports[kind])
            transfer_peer->transports[kind]->ops->close(transfer_peer->transports[kind]);
    *transfer_peer = (struct transfer_peer){.run = transfer_peer->run, .peer = transfer_peer->peer};
}

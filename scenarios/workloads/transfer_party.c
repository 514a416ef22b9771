// The code that the transfer workload's sender and receiver share: startup, each round's setup and heartbeats.
#include "scenarios/workloads/transfer.h"

#define SIGNS_PER_TIMEOUT 4

bool party_start(struct party *party, struct run *run, uint32_t peer)
{
    *party = (struct party){.run = run, .params = run->scenario->params, .peer = peer};
    if (!(party->world = run_peer_start(run, peer, peer == RECEIVER_PEER)))
        return false;
    party->node = transfer_start(party->world, to_ns(party->params->timeout_s));
    return true;
}

bool party_begin_round(struct party *party, enum tensor_transport_kind kind, size_t size_index, struct error *error)
{
    struct run_env *env = party->run->env;
    region_pool_close(party->pool);
    party->pool = NULL;
    if (kind != TRANSPORT_TCP && !party->transports[kind] &&
        !(party->transports[kind] = env->ops->open_transport(env, kind, error)))
        return false;
    party->transport = party->transports[kind];
    party->size = &party->params->sizes[size_index];
    struct region_pool_options options = {
        .limit_bytes = party->size->depth * party->size->bytes,
        .on_device = transfer_is_on_device(party->params, kind),
        .contents = env->shadow_payloads && party->size->bytes > TRANSFER_INLINE_MAX_BYTES ? TENSOR_CONTENTS_SHADOW
                                                                                           : TENSOR_CONTENTS_BYTES,
        .transport = party->peer == SENDER_PEER ? party->transport : NULL,
    };
    party->pool = region_pool_open(party->world, &options);
    return true;
}

bool party_goes_on(const struct party *party)
{
    return run_peer_is_up(party->run, party->peer) && !party->run->finished;
}

void party_fail(struct party *party, const char *doing, struct outcome outcome)
{
    if (!party_goes_on(party))
        return;
    run_fail(party->run, "the %s failed to %s%s%s%s%s: %s", party->peer == SENDER_PEER ? "sender" : "receiver", doing,
             party->pool ? " at " : "", party->pool ? party->size->label : "", party->pool ? " over " : "",
             party->pool ? tensor_transport_name(party->transport) : "", outcome.detail);
}

static void on_watch_closed(void *context, struct outcome outcome)
{
    struct party *party = context;
    party_fail(party, party->peer == SENDER_PEER ? "hear from the receiver" : "hear from the sender", outcome);
}

struct stream_reader party_watch_reader(struct party *party)
{
    static const struct stream_events EVENTS = {.closed = on_watch_closed};
    return (struct stream_reader){&EVENTS, party, 1, to_ns(party->params->timeout_s)};
}

static void send_sign(void *context, enum failure failure)
{
    struct party *party = context;
    if (failure || !world_is_pending(party->world, party->watch))
        return;
    struct payload *sign = payload_with_slices(0, 0);
    if (world_send(party->world, party->watch, sign) == SEND_FULL)
        payload_release(sign);
    world_after(party->world, to_ns(party->params->timeout_s / SIGNS_PER_TIMEOUT), send_sign, party);
}

void party_keep_watch(struct party *party, handle stream)
{
    party->watch = stream;
    send_sign(party, FAILURE_NONE);
}

void party_stopped(struct party *party)
{
    transfer_free(party->node);
    region_pool_close(party->pool);
    for (size_t kind = 0; kind < TRANSPORT_COUNT; kind++)
        if (party->transports[kind])
            party->transports[kind]->ops->close(party->transports[kind]);
    *party = (struct party){.run = party->run, .peer = party->peer};
}

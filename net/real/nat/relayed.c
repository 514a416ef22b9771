#include "net/real/nat/relayed.h"

#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/dialer.h"

// Bounds on what framing, yamux and Noise add to a message, and on what handshakes and window updates take.
#define OVERHEAD_DIVISOR 64
#define OVERHEAD_BYTES 256
#define RESERVE_BYTES (4 * KIB)

static struct scheduler *scheduler_of(const struct tunnel *tunnel)
{
    return &tunnel->peer->loop->thread_context.scheduler;
}

void relayed_release(struct tunnel *tunnel)
{
    scheduler_cancel(scheduler_of(tunnel), &tunnel->hold);
    for (struct stream *stream; (stream = LIST_POP(&tunnel->held, struct stream, in_dial));)
        dialer_connect(tunnel->peer, stream);
}

static void on_hold_over(struct task *task)
{
    relayed_release(CONTAINER_OF(task, struct tunnel, hold));
}

static void begin_holding(struct tunnel *tunnel)
{
    struct peer *core = &tunnel->peer->core;
    tunnel->handshake_ns = scheduler_now_ns(scheduler_of(tunnel)) - tunnel->circuit.opened_ns;
    tunnel->hold.run = on_hold_over;
    if (core->circuit_accepted)
        scheduler_after(scheduler_of(tunnel), &tunnel->hold, circuit_hold_ns(tunnel->handshake_ns));
}

void relayed_on_ready(struct connection *connection)
{
    if (connection->tunnel) {
        begin_holding(connection->tunnel);
        return;
    }
    LIST_EACH (older, &connection->remote->connections, struct connection, in_remote_or_dial) {
        if (older->tunnel && connection->number == 0) {
            relayed_retire(older->tunnel);
            relayed_release(older->tunnel);
        }
    }
}

bool relayed_holds(struct tunnel *tunnel, struct stream *stream)
{
    bool holds = task_is_scheduled(&tunnel->hold) && circuit_holds(stream->channel->name);
    if (holds)
        list_append(&tunnel->held, &stream->in_dial);
    return holds;
}

static uint64_t outgoing_bytes(const struct tunnel *tunnel)
{
    return MAX(tunnel->promised_bytes, tunnel->sent_bytes);
}

// Whether it has used more than one part in `divisor` of a limit.
static bool is_past(const struct tunnel *tunnel, unsigned divisor)
{
    struct circuit_limit limit = tunnel->circuit.limit;
    int64_t age_ns = scheduler_now_ns(scheduler_of(tunnel)) - tunnel->circuit.opened_ns;
    return (limit.bytes && MAX(outgoing_bytes(tunnel), tunnel->received_bytes) > limit.bytes / divisor) ||
           (limit.duration_s && age_ns > limit.duration_s * NS_PER_S / divisor);
}

bool relayed_is_spent(const struct tunnel *tunnel)
{
    const struct connection *carrier = tunnel_carrier(tunnel);
    return tunnel->is_retired || !carrier || carrier->liveness.is_stalled || is_past(tunnel, 2);
}

void relayed_retire(struct tunnel *tunnel)
{
    tunnel->is_retired = true;
    connection_review_idleness(tunnel->connection);
}

bool relayed_admits(struct tunnel *tunnel, struct stream *stream, size_t bytes)
{
    uint64_t limit_bytes = tunnel->circuit.limit.bytes;
    uint64_t total_bytes = outgoing_bytes(tunnel) + bytes + bytes / OVERHEAD_DIVISOR + OVERHEAD_BYTES;
    if (limit_bytes == 0 || total_bytes + RESERVE_BYTES <= limit_bytes) {
        tunnel->promised_bytes = total_bytes;
        return true;
    }
    struct error error;
    error_set(&error,
              "%s more would pass the limit of %s that the relay %s sets for a circuit; use a relay with a higher one",
              unit_format(UNIT_BYTES, (double)bytes).text, unit_format(UNIT_BYTES, (double)limit_bytes).text,
              peer_id_to_text(&tunnel->circuit.relay).text);
    stream->yamux.refusal = REFUSAL_CIRCUIT_LIMIT;
    channel_fail(stream->channel, FAILURE_TOO_LARGE, error.message);
    // A new circuit has room for what this one only lacks by now.
    if (bytes < limit_bytes && outgoing_bytes(tunnel) > RESERVE_BYTES)
        relayed_retire(tunnel);
    return false;
}

void relayed_explain_end(struct tunnel *tunnel)
{
    struct circuit *circuit = &tunnel->circuit;
    if (!circuit->is_open || !is_past(tunnel, 2))
        return;
    error_append(&circuit->detail, "; the relay ends a circuit after");
    if (circuit->limit.duration_s)
        error_append(&circuit->detail, " %s%s", unit_format(UNIT_SECONDS, circuit->limit.duration_s).text,
                     circuit->limit.bytes ? " or" : "");
    if (circuit->limit.bytes)
        error_append(&circuit->detail, " %s", unit_format(UNIT_BYTES, (double)circuit->limit.bytes).text);
}

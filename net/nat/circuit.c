#include "net/nat/circuit.h"

#include "net/dht/messages.h"

#define DEADLINE_NS (60 * NS_PER_S)
// Punching takes one and a half round trips of the circuit, and then a dial. The most stays below the shortest
// timeouts of the protocols that wait.
#define HOLD_MIN_NS (400 * NS_PER_MS)
#define HOLD_ROUND_TRIPS 5
#define HOLD_MAX_NS (2 * NS_PER_S)

static void release(struct circuit *circuit)
{
    if (--circuit->pending == 0)
        circuit->events->closed(circuit, (struct outcome){circuit->failure, circuit->detail.message});
}

static void fail(struct circuit *circuit, enum failure failure, const char *what, const char *why)
{
    if (!circuit->failure) {
        circuit->failure = failure;
        error_set(&circuit->detail, "%s: %s", what, why);
    }
    world_cancel(circuit->world, circuit->stream);
}

static void on_deadline(void *context, enum failure failure)
{
    struct circuit *circuit = context;
    if (!failure)
        fail(circuit, FAILURE_TIMEOUT, "the relay has failed", outcome_of(FAILURE_TIMEOUT).detail);
    release(circuit);
}

static void start_deadline(struct circuit *circuit)
{
    world_cancel(circuit->world, circuit->deadline);
    circuit->pending++;
    circuit->deadline = world_after(circuit->world, DEADLINE_NS, on_deadline, circuit);
}

// Returns false unless the message opens the circuit.
static bool take_opening(struct circuit *circuit, const struct payload *bytes)
{
    struct relay_message message;
    if (!(circuit->is_inbound ? stop_read : hop_read)(&message, bytes) ||
        message.type != (circuit->is_inbound ? RELAY_CONNECT : RELAY_STATUS)) {
        fail(circuit, FAILURE_MALFORMED, "the relay has failed", outcome_of(FAILURE_MALFORMED).detail);
        return false;
    }
    if (circuit->is_inbound) {
        circuit->remote = message.peer;
        world_send(circuit->world, circuit->stream, stop_write(&(struct relay_message){RELAY_STATUS, RELAY_OK}));
    } else if (message.status != RELAY_OK) {
        fail(circuit, FAILURE_REFUSED, "the relay refuses", message.reason);
        return false;
    }
    circuit->limit = message.limit;
    return true;
}

static void on_message(void *context, struct payload *bytes)
{
    struct circuit *circuit = context;
    if (circuit->is_open && circuit->events->bytes) {
        circuit->events->bytes(circuit, bytes);
        return;
    }
    world_grant(circuit->world, circuit->stream, bytes->size);
    if (circuit->is_open || circuit->failure || !take_opening(circuit, bytes))
        return;
    world_cancel(circuit->world, circuit->deadline);
    circuit->is_open = true;
    circuit->opened_ns = world_now_ns(circuit->world);
    if (circuit->events->opened)
        circuit->events->opened(circuit);
}

static void on_ended(void *context)
{
    circuit_close(context);
}

static void on_writable(void *context)
{
    struct circuit *circuit = context;
    if (circuit->events->writable)
        circuit->events->writable(circuit);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct circuit *circuit = context;
    if (outcome.failure == FAILURE_UNSUPPORTED)
        fail(circuit, outcome.failure, "that peer is no relay", "it needs --relay_service");
    else if (outcome.failure || !circuit->is_open)
        fail(circuit, outcome.failure ? outcome.failure : FAILURE_DISCONNECTED,
             circuit->is_open ? "the circuit has broken" : "the relay has failed",
             outcome.failure ? outcome.detail : "it gave no answer");
    world_cancel(circuit->world, circuit->deadline);
    release(circuit);
}

static struct stream_reader begin(struct circuit *circuit, struct world *world, const struct peer_id *relay,
                                  const struct circuit_events *events)
{
    static const struct stream_events EVENTS = {on_message, on_ended, on_writable, on_closed};
    *circuit = (struct circuit){world, events, .relay = *relay, .pending = 1};
    start_deadline(circuit);
    return (struct stream_reader){&EVENTS, circuit, 1, CIRCUIT_IDLE_TIMEOUT_NS, .avoids_relays = true};
}

void circuit_dial(struct circuit *circuit, struct world *world, const struct peer_id *relay,
                  const struct peer_id *target, const struct circuit_events *events)
{
    struct stream_reader reader = begin(circuit, world, relay, events);
    circuit->remote = *target;
    circuit->stream = world_open(world, relay, HOP_PROTOCOL, &reader);
    world_send(world, circuit->stream, hop_write(&(struct relay_message){RELAY_CONNECT, .peer = *target}));
}

void circuit_accept(struct circuit *circuit, struct world *world, const struct request *request,
                    const struct circuit_events *events)
{
    struct stream_reader reader = begin(circuit, world, request->from, events);
    circuit->is_inbound = true;
    circuit->stream = request->id;
    world_accept(world, request->id, &reader);
}

void circuit_close(struct circuit *circuit)
{
    if (!circuit->is_open) {
        world_cancel(circuit->world, circuit->stream);
    } else if (world_is_pending(circuit->world, circuit->stream)) {
        world_finish(circuit->world, circuit->stream);
        start_deadline(circuit);
    }
}

int64_t circuit_hold_ns(int64_t round_trip_ns)
{
    return MIN(HOLD_MIN_NS + HOLD_ROUND_TRIPS * MIN(round_trip_ns, HOLD_MAX_NS), HOLD_MAX_NS);
}

bool circuit_holds(const char *handler_name)
{
    return handler_name[0] != '/' && strncmp(handler_name, DHT_CALLS, strlen(DHT_CALLS)) != 0;
}

#include "sim/circuits.h"

#include "net/core/changes.h"
#include "net/nat/circuit.h"
#include "sim/dial.h"
#include "sim/network_path.h"

#include <stdlib.h>

#define STAGGER_NS (250 * NS_PER_MS)
// The real world's limit for a connection's handshake.
#define ATTEMPT_TIMEOUT_NS (15 * NS_PER_S)
#define ATTEMPT_ROUND_TRIPS 10
// The streams of a circuit see none of its traffic, so the caller's end keeps them from timing out.
#define KEEPALIVE_NS (CIRCUIT_IDLE_TIMEOUT_NS / 4)

// The caller's end of a circuit.
struct attempt {
    struct circuit circuit;
    struct nat_pair *pair;
    size_t side;
    struct host *relay;
    struct nat_connection *connection; // NULL until the handshake is done
    struct task stagger, step;
};

static struct attempt *attempt_of(struct circuit *circuit)
{
    return CONTAINER_OF(circuit, struct attempt, circuit);
}

static bool try_next_relay(struct nat_pair *pair, size_t side);

static void keep_alive(struct task *task)
{
    struct attempt *attempt = CONTAINER_OF(task, struct attempt, step);
    struct payload *byte = payload_copy_of(span_of("", 1));
    if (world_send(attempt->circuit.world, attempt->circuit.stream, byte) == SEND_FULL)
        payload_release(byte);
    scheduler_after(host_scheduler(attempt->relay), task, KEEPALIVE_NS);
}

static void give_up(struct task *task)
{
    struct attempt *attempt = CONTAINER_OF(task, struct attempt, step);
    world_cancel(attempt->circuit.world, attempt->circuit.stream);
}

static void on_handshake_done(struct task *task)
{
    struct attempt *attempt = CONTAINER_OF(task, struct attempt, step);
    struct nat_pair *pair = attempt->pair;
    struct host *from = pair->hosts[attempt->side], *to = pair->hosts[!attempt->side];
    if (!nat_pair_is_running(pair) || pair->relayed || pair->direct) {
        circuit_close(&attempt->circuit);
        return;
    }
    fingerprint_add(from, hash_combine(to->serial, host_number(attempt->relay)));
    pair->attempts[attempt->side]--;
    scheduler_cancel(host_scheduler(from), &attempt->stagger);
    attempt->connection = nat_pair_connect(pair, attempt->relay, &attempt->circuit);
    peer_report_circuit(&to->peer, &from->peer.world.self, network_path_round_trip_ns(from, attempt->relay, to) / 2);
    task->run = keep_alive;
    scheduler_after(host_scheduler(from), task, KEEPALIVE_NS);
}

static void on_opened(struct circuit *circuit)
{
    struct attempt *attempt = attempt_of(circuit);
    struct host *from = attempt->pair->hosts[attempt->side], *to = attempt->pair->hosts[!attempt->side];
    attempt->step.run = on_handshake_done;
    scheduler_after(host_scheduler(from), &attempt->step,
                    dial_handshake_ns(from, to, network_path_round_trip_ns(from, attempt->relay, to)));
}

static void fail_waiting(struct nat_pair *pair, size_t side, const char *cause)
{
    LIST_EACH (rpc, &pair->waiting, struct rpc, dialing) {
        if (rpc->caller.host == pair->hosts[side]) {
            list_remove(&rpc->dialing);
            channel_fail(rpc->caller.channel, FAILURE_UNREACHABLE, cause);
        }
    }
}

static void on_closed(struct circuit *circuit, struct outcome outcome)
{
    struct attempt *attempt = attempt_of(circuit);
    struct nat_pair *pair = attempt->pair;
    const char *cause = outcome.failure ? outcome.detail : "the circuit has closed";
    scheduler_cancel(host_scheduler(attempt->relay), &attempt->stagger);
    scheduler_cancel(host_scheduler(attempt->relay), &attempt->step);
    if (attempt->connection) {
        attempt->connection->circuit = NULL;
        nat_connection_break(attempt->connection, cause);
    } else {
        try_next_relay(pair, attempt->side);
        if (--pair->attempts[attempt->side] == 0 && !pair->relayed)
            fail_waiting(pair, attempt->side, cause);
    }
    free(attempt);
}

static void on_stagger_over(struct task *task)
{
    struct attempt *attempt = CONTAINER_OF(task, struct attempt, stagger);
    try_next_relay(attempt->pair, attempt->side);
}

static bool try_next_relay(struct nat_pair *pair, size_t side)
{
    static const struct circuit_events EVENTS = {.opened = on_opened, .closed = on_closed};
    struct host *from = pair->hosts[side], *to = pair->hosts[!side];
    if (!nat_pair_is_running(pair) || pair->relayed || pair->direct || !to->relays)
        return false;
    while (pair->relays_tried[side] < to->relays->count) {
        const struct peer_id *id = &to->relays->ids[pair->relays_tried[side]++];
        struct host *relay = &simulation_of(from)->hosts[host_number_in_id(id)];
        if (relay == from)
            continue;
        struct attempt *attempt = NEW(struct attempt);
        *attempt = (struct attempt){
            .pair = pair, .side = side, .relay = relay, .stagger.run = on_stagger_over, .step.run = give_up};
        pair->attempts[side]++;
        circuit_dial(&attempt->circuit, &from->peer.world, id, &to->peer.world.self, &EVENTS);
        scheduler_after(host_scheduler(from), &attempt->stagger, STAGGER_NS);
        int64_t round_trip_ns = network_path_round_trip_ns(from, relay, to);
        scheduler_after(host_scheduler(from), &attempt->step,
                        MAX(ATTEMPT_TIMEOUT_NS, ATTEMPT_ROUND_TRIPS * MIN(round_trip_ns, ATTEMPT_TIMEOUT_NS)));
        return true;
    }
    return false;
}

bool circuits_dial(struct nat_pair *pair, struct rpc *rpc)
{
    size_t side = nat_pair_side(pair, rpc->caller.host);
    if (pair->attempts[side] == 0) {
        pair->relays_tried[side] = 0;
        if (!try_next_relay(pair, side))
            return false;
    }
    list_append(&pair->waiting, &rpc->dialing);
    return true;
}

static void free_target(struct circuit *circuit, struct outcome outcome)
{
    (void)outcome;
    free(circuit);
}

static void on_stop_stream(void *context, const struct request *request)
{
    static const struct circuit_events EVENTS = {.closed = free_target};
    struct host *host = context;
    if (peer_id_is_among(request->from, host->relays->ids, host->relays->count))
        circuit_accept(NEW(struct circuit), &host->peer.world, request, &EVENTS);
}

void circuits_serve(struct host *host)
{
    world_serve(&host->peer.world, STOP_PROTOCOL, HANDLER_STREAM, on_stop_stream, host);
}

#include "sim/tcp_flow.h"

#include "scenarios/runner/run.h"
#include "sim/congestion.h"
#include "sim/nat_pair.h"
#include "sim/pair_limits.h"

#include <math.h>
#include <stdlib.h>

// The most bulk data that can be in a sender's socket buffer ahead of a small message.
#define SOCKET_BACKLOG_BYTES (256.0 * KIB)
// How much each flow keeps in the queue of a saturated link.
#define QUEUED_BYTES_PER_FLOW (64.0 * KIB)
#define COUNTED_FLOWS_MAX 16
#define COUNTED_MIN_BYTES KIB
// In Mathis, Semke, Mahdavi and Ott (1997): rate = segment / rtt * this / sqrt(loss).
#define MATHIS_CONSTANT 1.22
// After a solve of more than EXACT_FLOWS_MAX flows, the next solve is delayed by PAUSE_SHARE_OF_MESSAGE of the time
// that a message takes.
#define EXACT_FLOWS_MAX 128
#define PAUSE_SHARE_OF_MESSAGE 0.1
#define PAUSE_MAX_NS (10 * NS_PER_MS)

static uint64_t hash_flow(const struct host *from, const struct host *to, uint64_t direction)
{
    return hash_combine(hash_word((uint64_t)host_number(from) << 32 | host_number(to)), direction);
}

// Returns the flow of the usual connection, or NULL.
static struct tcp_flow *find_usual_flow(const struct host *from, const struct host *to)
{
    return table_find(&simulation_of(from)->tcp_flows, hash_flow(from, to, 0), NULL, NULL);
}

static struct host *relay_of(const struct rpc *rpc)
{
    return rpc->via ? rpc->via->relay : NULL;
}

static bool is_cut(const struct host *a, const struct host *b)
{
    return a->frozen || b->frozen || is_partitioned(a, b) || is_partitioned(b, a);
}

// An extra connection belongs to the peer that dialed it. Its two directions must hash differently from those of the
// other peer's extra connection with the same number.
static uint64_t hash_direction(const struct rpc_end *from)
{
    const struct rpc *rpc = from->rpc;
    const struct rpc_end *to = from == &rpc->caller ? &rpc->callee : &rpc->caller;
    uint64_t direction = rpc->connection ? 2 * (uint64_t)rpc->connection + (from == &rpc->caller) : 0;
    if (relay_of(rpc))
        direction = (uint64_t)(host_number(relay_of(rpc)) + 1) << 32;
    return hash_flow(from->host, to->host, direction);
}

static struct tcp_flow *find_tcp_flow(const struct rpc_end *from)
{
    return table_find(&simulation_of(from->host)->tcp_flows, hash_direction(from), NULL, NULL);
}

static struct tcp_flow *tcp_flow_of(const struct frame *frame)
{
    return find_tcp_flow(frame->from);
}

void solve_soon(struct simulation *simulation)
{
    if (!task_is_scheduled(&simulation->solve) ||
        simulation->thread_context.scheduler.now_ns < simulation->solve_pause_ends_ns)
        scheduler_after(&simulation->thread_context.scheduler, &simulation->solve, 0);
    simulation->solve_pause_ends_ns = 0;
}

static double unsettled_bytes(const struct tcp_flow *tcp)
{
    return tcp->bytes_per_s * to_seconds(host_scheduler(tcp->from)->now_ns - tcp->settled_ns);
}

static void settle(struct tcp_flow *tcp)
{
    int64_t now_ns = host_scheduler(tcp->from)->now_ns;
    struct frame *first = LIST_FIRST(&tcp->frames, struct frame, link);
    if (first) {
        first->unsent_bytes -= unsettled_bytes(tcp);
        tcp->moved_bytes += unsettled_bytes(tcp);
    }
    if (tcp->held_by != LIMIT_NONE)
        tcp->held_ns[tcp->held_by] += now_ns - tcp->settled_ns;
    tcp->settled_ns = now_ns;
}

static void schedule_completion(struct tcp_flow *tcp)
{
    struct frame *first = LIST_FIRST(&tcp->frames, struct frame, link);
    if (first && tcp->bytes_per_s > 0)
        scheduler_after(host_scheduler(tcp->from), &tcp->completion,
                        to_ns(MAX(first->unsent_bytes, 0) / tcp->bytes_per_s));
    else
        scheduler_cancel(host_scheduler(tcp->from), &tcp->completion);
}

static void set_rate(struct tcp_flow *tcp, double bytes_per_s, enum limit held_by)
{
    if (bytes_per_s == tcp->bytes_per_s && held_by == tcp->held_by)
        return;
    settle(tcp);
    struct simulation *simulation = simulation_of(tcp->from);
    simulation->moving_flows += (uint32_t)(bytes_per_s > 0) - (uint32_t)(tcp->bytes_per_s > 0);
    tcp->bytes_per_s = bytes_per_s;
    tcp->held_by = held_by;
    schedule_completion(tcp);
    // The window grows only while it limits the flow (RFC 7661). CUBIC looks at it after each round trip.
    if ((follows_cubic(tcp) ? bytes_per_s > 0 : held_by == LIMIT_SLOW_START) && !task_is_scheduled(&tcp->growth))
        scheduler_after(host_scheduler(tcp->from), &tcp->growth, to_ns(path_of(tcp)->rtt_s));
}

// Encryption can spread over threads, but the socket calls for one direction of a connection stay on one thread. A host
// with a single thread needs no cap, because that thread is already a resource of the flow.
static double socket_bytes_per_s(const struct host *host)
{
    const struct host_profile *profile = &host->group->profile;
    return io_threads_at_once(host) > 1 ? MAX(profile->socket_bits_per_s, profile->io_bits_per_s) / 8 / host->slowdown
                                        : INFINITY;
}

static void choose_cap(struct tcp_flow *tcp)
{
    double socket_cap = MIN(socket_bytes_per_s(tcp->from), socket_bytes_per_s(tcp->to));
    tcp->cap_is = socket_cap < tcp->tcp_cap ? LIMIT_SOCKET : tcp->tcp_limit;
    tcp->flow.cap = MIN(socket_cap, tcp->tcp_cap) * tcp->flow.weight;
}

static void update_cap(struct tcp_flow *tcp)
{
    const struct path_spec *path = path_of(tcp);
    double windows_bytes[] = {
        [LIMIT_SLOW_START] = tcp->window_bytes,
        [LIMIT_WINDOW] = network_of(tcp)->tcp_window_bytes,
        [LIMIT_LOSS] = path->loss > 0 ? SEGMENT_BYTES * MATHIS_CONSTANT / sqrt(path->loss) : INFINITY,
    };
    if (follows_cubic(tcp))
        windows_bytes[LIMIT_LOSS] = tcp->cubic.threshold > 0 ? tcp->window_bytes : INFINITY;
    tcp->tcp_limit = LIMIT_SLOW_START;
    for (enum limit limit = LIMIT_WINDOW; limit < COUNT_OF(windows_bytes); limit++)
        if (windows_bytes[limit] <= windows_bytes[tcp->tcp_limit])
            tcp->tcp_limit = limit;
    tcp->tcp_cap = to_ns(path->rtt_s) > 0 ? windows_bytes[tcp->tcp_limit] / path->rtt_s : INFINITY;
    choose_cap(tcp);
}

static void take_rate(struct flow *flow)
{
    struct tcp_flow *tcp = CONTAINER_OF(flow, struct tcp_flow, flow);
    set_rate(tcp, flow->rate, flow->capped ? tcp->cap_is : LIMIT_NONE);
}

// Updates the rates after the flow has started or stopped, or its cap has changed.
static void solve_for(struct tcp_flow *tcp)
{
    struct simulation *simulation = simulation_of(tcp->from);
    if (simulation->thread_context.scheduler.now_ns >= simulation->solve_pause_ends_ns) {
        solve_soon(simulation);
        return;
    }
    if (!task_is_scheduled(&simulation->solve))
        scheduler_at(&simulation->thread_context.scheduler, &simulation->solve, simulation->solve_pause_ends_ns);
    if (tcp->is_flowing) {
        solver_estimate(&tcp->flow);
        take_rate(&tcp->flow);
    }
}

// Adds the flow to the solver or removes it, depending on whether it can send.
static void refresh(struct tcp_flow *tcp)
{
    struct simulation *simulation = simulation_of(tcp->from);
    bool flows =
        !list_is_empty(&tcp->frames) &&
        !(tcp->relay ? is_cut(tcp->from, tcp->relay) || is_cut(tcp->relay, tcp->to) : is_cut(tcp->from, tcp->to));
    if (flows == tcp->is_flowing)
        return;
    tcp->is_flowing = flows;
    if (!flows) {
        solver_remove(&simulation->solver, &tcp->flow);
        set_rate(tcp, 0, LIMIT_NONE);
        solve_for(tcp);
        return;
    }
    // An idle connection's window halves with each retransmission timeout (RFC 2861).
    int64_t idle_ns = simulation->thread_context.scheduler.now_ns - tcp->settled_ns;
    int64_t halvings = idle_ns / retransmission_timeout_ns(path_of(tcp));
    if (halvings > 0)
        cubic_remember(&tcp->cubic, tcp->window_bytes / SEGMENT_BYTES);
    // The model spreads a window over a round trip, whereas TCP sends it at the start. Doubling the first window makes
    // up for that.
    double least_bytes =
        tcp->cubic.threshold > 0 ? MIN(tcp->window_bytes, INITIAL_WINDOW_BYTES) : 2 * INITIAL_WINDOW_BYTES;
    tcp->window_bytes = MAX(ldexp(tcp->window_bytes, -(int)MIN(halvings, 64)), least_bytes);
    update_cap(tcp);
    solver_add(&simulation->solver, &tcp->flow);
    solve_for(tcp);
}

static void grow_window(struct task *task)
{
    struct tcp_flow *tcp = CONTAINER_OF(task, struct tcp_flow, growth);
    if (!follows_cubic(tcp))
        tcp->window_bytes *= 2;
    else if (tcp->bytes_per_s > 0)
        congestion_end_round_trip(tcp);
    update_cap(tcp);
    if (tcp->is_flowing) {
        solver_touch(&simulation_of(tcp->from)->solver, tcp->flow.uses[0].resource);
        solve_for(tcp);
    }
}

// The flows of a resource take turns to pay for its other work. Returns NULL if none is sending.
static struct tcp_flow *next_to_delay(struct resource *resource)
{
    const struct shared_resource *shared = &resource->bulk->shared;
    if (shared->users.count == 0)
        return NULL;
    struct flow *flow = shared->users.items[resource->bulk->delays++ % shared->users.count].flow;
    struct tcp_flow *tcp = CONTAINER_OF(flow, struct tcp_flow, flow);
    return list_is_empty(&tcp->frames) ? NULL : tcp;
}

static void delay_by(struct tcp_flow *tcp, double bytes)
{
    settle(tcp);
    LIST_FIRST(&tcp->frames, struct frame, link)->unsent_bytes += bytes;
    schedule_completion(tcp);
}

static void charge_acks(const struct tcp_flow *tcp, size_t data_bytes)
{
    struct resource *link = congestion_find_full_link(tcp->to, tcp->from);
    struct tcp_flow *delayed = link ? next_to_delay(link) : NULL;
    if (delayed)
        delay_by(delayed, congestion_ack_bytes(data_bytes));
}

static void complete_frame(struct task *task)
{
    struct tcp_flow *tcp = CONTAINER_OF(task, struct tcp_flow, completion);
    settle(tcp);
    struct frame *frame = LIST_POP(&tcp->frames, struct frame, link);
    if (follows_cubic(tcp))
        charge_acks(tcp, frame->payload->size);
    rpc_frame_sent(frame);
    schedule_completion(tcp);
    refresh(tcp);
}

// Solving again for every message would take time quadratic in the number of flows.
static int64_t pause_after_solve_ns(const struct solver *solver)
{
    double bytes = 0, bytes_per_s = 0;
    size_t flow_count = 0;
    for (size_t i = 0; i < solver->flows.count; i++)
        flow_count += solver->flows.items[i]->weight;
    for (size_t i = 0; flow_count > EXACT_FLOWS_MAX && i < solver->flows.count; i++) {
        const struct tcp_flow *tcp = CONTAINER_OF(solver->flows.items[i], struct tcp_flow, flow);
        if (solver->flows.items[i]->rated != take_rate)
            continue;
        bytes += (double)LIST_FIRST(&tcp->frames, struct frame, link)->payload->size;
        bytes_per_s += tcp->bytes_per_s;
    }
    return MIN(to_ns(PAUSE_SHARE_OF_MESSAGE * ratio_of(bytes, bytes_per_s)), PAUSE_MAX_NS);
}

static void solve(struct task *task)
{
    struct simulation *simulation = CONTAINER_OF(task, struct simulation, solve);
    struct solver *solver = &simulation->solver;
    solver_solve(solver);
    for (size_t i = 0; i < solver->flows.count; i++)
        solver->flows.items[i]->rated(solver->flows.items[i]);
    for (size_t i = 0; i < solver->resources.count; i++)
        resource_settle(CONTAINER_OF(solver->resources.items[i], struct bulk_share, shared)->resource,
                        simulation->thread_context.scheduler.now_ns);
    simulation->solve_pause_ends_ns =
        time_after(simulation->thread_context.scheduler.now_ns, pause_after_solve_ns(solver));
}

void tcp_flows_init(struct simulation *simulation)
{
    simulation->solve.run = solve;
    list_init(&simulation->relayed_flows);
}

static void use_hop(struct flow *flow, struct host *from, struct host *to)
{
    struct resource *path[] = {io_threads_of(from),          &from->uplink, route_between(from, to)->link,
                               pair_limit_between(from, to), &to->downlink, io_threads_of(to)};
    for (size_t i = 0; i < COUNT_OF(path); i++)
        if (path[i])
            flow_use(flow, resource_shared(path[i]));
}

static struct tcp_flow *create_tcp_flow(struct host *from, struct host *relay, struct host *to, uint64_t hash)
{
    struct tcp_flow *tcp = NEW(struct tcp_flow);
    *tcp = (struct tcp_flow){.flow = {.rated = take_rate, .weight = 1},
                             .from = from,
                             .to = to,
                             .relay = relay,
                             .completion.run = complete_frame,
                             .growth.run = grow_window,
                             .held_by = LIMIT_NONE};
    use_hop(&tcp->flow, from, relay ? relay : to);
    if (relay) {
        use_hop(&tcp->flow, relay, to);
        list_append(&simulation_of(from)->relayed_flows, &tcp->in_relayed);
    }
    // The I/O threads of both ends run on shared cores.
    for (int end = 0; end < 2 && simulation_of(from)->cores; end++)
        flow_use(&tcp->flow, resource_shared(simulation_of(from)->cores));
    list_init(&tcp->frames);
    list_append(&from->tcp_flows_out, &tcp->out_link);
    list_append(&to->tcp_flows_in, &tcp->in_link);
    table_add(&simulation_of(from)->tcp_flows, hash, tcp);
    return tcp;
}

static struct tcp_flow *create_for(const struct rpc_end *from, struct host *to)
{
    struct tcp_flow *tcp = create_tcp_flow(from->host, relay_of(from->rpc), to, hash_direction(from));
    if (from->rpc->connection == 0 && !tcp->relay)
        return tcp;
    struct tcp_flow *usual = find_usual_flow(from->host, to);
    usual = usual ? usual : create_tcp_flow(from->host, NULL, to, hash_flow(from->host, to, 0));
    tcp->next_extra = usual->next_extra;
    usual->next_extra = tcp;
    return tcp;
}

static uint64_t serials_of(const struct rpc_end *from, const struct rpc_end *to)
{
    return (uint64_t)from->serial << 32 | to->serial;
}

static struct tcp_flow *open_tcp_flow(const struct rpc_end *from, const struct rpc_end *to)
{
    struct tcp_flow *tcp = find_tcp_flow(from);
    tcp = tcp ? tcp : create_for(from, to->host);
    if (tcp->serials != serials_of(from, to)) {
        tcp->window_bytes = tcp->moved_bytes = 0;
        tcp->cubic = (struct cubic){0};
    }
    tcp->serials = serials_of(from, to);
    return tcp;
}

// One bit for each extra connection that the stream stands for. Numbers from 64 up have none.
static uint64_t connection_bits(const struct rpc *rpc)
{
    uint64_t bits = 0;
    for (unsigned i = rpc->connection; i < MIN(rpc->connection + bundle_connections(rpc->bundle), 64); i++)
        bits |= (uint64_t)1 << i;
    return bits;
}

bool tcp_flow_is_connected(const struct rpc *rpc)
{
    uint64_t bits = connection_bits(rpc), serials = serials_of(&rpc->caller, &rpc->callee);
    if (!bits) {
        const struct tcp_flow *tcp = find_tcp_flow(&rpc->caller);
        return tcp && tcp->serials == serials;
    }
    const struct tcp_flow *usual = find_usual_flow(rpc->caller.host, rpc->callee.host);
    return usual && usual->dialed_serials == serials && (usual->dialed_bits & bits) == bits;
}

void tcp_flow_connect(const struct rpc *rpc)
{
    struct tcp_flow *tcp = open_tcp_flow(&rpc->caller, &rpc->callee);
    struct tcp_flow *usual = find_usual_flow(rpc->caller.host, rpc->callee.host);
    usual->dialed_bits = connection_bits(rpc) | (usual->dialed_serials == tcp->serials ? usual->dialed_bits : 0);
    usual->dialed_serials = tcp->serials;
}

// The last wave of parts may leave some of a stream's connections idle.
static uint32_t connections_used_by(const struct frame *frame)
{
    const struct rpc *rpc = frame->rpc;
    return rpc->connection ? MIN(bundle_connections(rpc->bundle), bundle_messages(rpc->bundle, frame->payload->size))
                           : 1;
}

static void set_weight(struct tcp_flow *tcp, uint32_t weight)
{
    if (weight != tcp->flow.weight)
        refresh(tcp); // it has no frame, and so leaves the solver
    tcp->flow.weight = weight;
}

void tcp_flow_add_frame(struct frame *frame)
{
    struct tcp_flow *tcp = open_tcp_flow(frame->from, other_end(frame->from));
    if (list_is_empty(&tcp->frames))
        set_weight(tcp, connections_used_by(frame));
    frame->unsent_bytes = (double)frame->payload->size;
    list_append(&tcp->frames, &frame->link);
    refresh(tcp);
}

void tcp_flow_count_small(const struct frame *frame)
{
    if (frame->payload->size >= COUNTED_MIN_BYTES)
        open_tcp_flow(frame->from, other_end(frame->from))->moved_bytes += (double)frame->payload->size;
}

void tcp_flow_remove_frame(struct frame *frame)
{
    struct tcp_flow *tcp = tcp_flow_of(frame);
    settle(tcp);
    list_remove(&frame->link);
    schedule_completion(tcp);
    refresh(tcp);
}

bool tcp_flow_is_moving(const struct frame *frame)
{
    return tcp_flow_of(frame)->is_flowing;
}

static int64_t backlog_ns(struct tcp_flow *tcp)
{
    const struct frame *first = tcp ? LIST_FIRST(&tcp->frames, struct frame, link) : NULL;
    if (!first || tcp->bytes_per_s <= 0)
        return 0;
    double unsent_bytes = first->unsent_bytes - unsettled_bytes(tcp);
    // In slow start the backlog is no more than the window.
    double backlog_bytes = MIN(unsent_bytes, MIN(tcp->window_bytes, SOCKET_BACKLOG_BYTES) * tcp->flow.weight);
    return to_ns(MAX(backlog_bytes, 0) / tcp->bytes_per_s);
}

int64_t tcp_flow_backlog_ns(const struct frame *frame)
{
    struct tcp_flow *tcp = tcp_flow_of(frame);
    int64_t delay_ns = backlog_ns(tcp);
    if (delay_ns)
        tcp->delays_until_ns = MAX(tcp->delays_until_ns, time_after(host_scheduler(tcp->from)->now_ns, delay_ns));
    return delay_ns;
}

// A short flow cannot queue more than it has left. Among many flows that matters little, and is not looked up.
double tcp_flows_queued_bytes(const struct shared_resource *link)
{
    if (link->user_count > COUNTED_FLOWS_MAX)
        return link->user_count * QUEUED_BYTES_PER_FLOW;
    double bytes = 0;
    for (size_t user = 0; user < link->users.count; user++) {
        struct tcp_flow *tcp = CONTAINER_OF(link->users.items[user].flow, struct tcp_flow, flow);
        double left_bytes = -unsettled_bytes(tcp), most_bytes = QUEUED_BYTES_PER_FLOW * tcp->flow.weight;
        LIST_EACH (frame, &tcp->frames, struct frame, link)
            if ((left_bytes += frame->unsent_bytes) >= most_bytes)
                break;
        bytes += MIN(MAX(left_bytes, 0), most_bytes);
    }
    return bytes;
}

struct flow_totals tcp_flows_between(const struct host *from, const struct host *to)
{
    struct flow_totals totals = {0};
    for (struct tcp_flow *tcp = find_usual_flow(from, to); tcp; tcp = tcp->next_extra) {
        if (tcp->serials != ((uint64_t)from->serial << 32 | to->serial))
            continue;
        totals.moved_bytes += (uint64_t)llround(tcp->moved_bytes + unsettled_bytes(tcp));
        totals.backlog_ns =
            MAX(MAX(totals.backlog_ns, backlog_ns(tcp)), tcp->delays_until_ns - host_scheduler(from)->now_ns);
    }
    return totals;
}

void tcp_flows_delay_one(struct host *host, double duration_s, const struct resource *full)
{
    struct resource *threads = io_threads_of(host);
    struct tcp_flow *tcp = next_to_delay(threads);
    if (!tcp)
        return;
    // Each byte passes shared cores twice. It also passes the I/O threads twice if both peers are in one process.
    bool passes_twice = full != threads || tcp->from->process == tcp->to->process;
    delay_by(tcp, duration_s * threads->bytes_per_s / io_threads_at_once(host) / (passes_twice ? 2 : 1));
}

void tcp_flows_update_caps(struct host *host)
{
    LIST_EACH (tcp, &host->tcp_flows_out, struct tcp_flow, out_link)
        choose_cap(tcp);
    LIST_EACH (tcp, &host->tcp_flows_in, struct tcp_flow, in_link)
        choose_cap(tcp);
}

void tcp_flows_refresh(struct host *host)
{
    struct resource *resources[] = {&host->processor, &host->uplink, &host->downlink};
    for (size_t i = 0; i < COUNT_OF(resources); i++) {
        struct bulk_share *bulk = resources[i]->bulk;
        if (bulk && bulk->shared.capacity != resources[i]->bytes_per_s) {
            bulk->shared.capacity = resources[i]->bytes_per_s;
            solver_touch(&simulation_of(host)->solver, &bulk->shared);
            solve_soon(simulation_of(host));
        }
    }
    LIST_EACH (tcp, &host->tcp_flows_out, struct tcp_flow, out_link)
        refresh(tcp);
    LIST_EACH (tcp, &host->tcp_flows_in, struct tcp_flow, in_link)
        refresh(tcp);
    if (host->group->relay)
        LIST_EACH (tcp, &simulation_of(host)->relayed_flows, struct tcp_flow, in_relayed)
            refresh(tcp);
}

void tcp_flows_start_measuring(struct host *host)
{
    LIST_EACH (tcp, &host->tcp_flows_out, struct tcp_flow, out_link) {
        if (tcp->is_flowing)
            settle(tcp);
        memset(tcp->held_ns, 0, sizeof tcp->held_ns);
    }
}

void tcp_flows_offer_bottlenecks(struct host *host, struct run *run, int64_t measured_ns)
{
    static const char *const NAMES[] = {[LIMIT_SLOW_START] = "slow start",
                                        [LIMIT_WINDOW] = "the TCP window",
                                        [LIMIT_LOSS] = "packet loss",
                                        [LIMIT_SOCKET] = "the socket"};
    LIST_EACH (tcp, &host->tcp_flows_out, struct tcp_flow, out_link) {
        if (tcp->is_flowing)
            settle(tcp);
        for (enum limit limit = 0; limit < LIMIT_COUNT; limit++)
            run_offer_bottleneck(run, ratio_of((double)tcp->held_ns[limit], (double)measured_ns),
                                 "%s from peer %u to peer %u", NAMES[limit], host_number(host), host_number(tcp->to));
    }
}

void tcp_flows_free(struct simulation *simulation)
{
    TABLE_EACH (tcp, &simulation->tcp_flows, struct tcp_flow)
        free(tcp);
    table_free(&simulation->tcp_flows);
    solver_free(&simulation->solver);
}

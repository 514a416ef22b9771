#include "sim/pipe.h"

#include "scenarios/runner/run.h"

#include <math.h>
#include <stdlib.h>

// What a sender puts into its socket ahead of a small message.
#define SOCKET_BACKLOG_BYTES (256.0 * KIB)
// In Mathis, Semke, Mahdavi and Ott (1997): rate = segment / rtt * this / sqrt(loss).
#define MATHIS_CONSTANT 1.22
// After a solve of more flows than this, the next waits for that share of the time that a message takes.
#define EXACT_FLOWS_MAX 128
#define PAUSE_SHARE_OF_MESSAGE 0.1
#define PAUSE_MAX_NS (10 * NS_PER_MS)

enum limit {
    LIMIT_SLOW_START,
    LIMIT_WINDOW,
    LIMIT_LOSS,
    LIMIT_SOCKET,
    LIMIT_COUNT,
    LIMIT_NONE = LIMIT_COUNT
};

// There is one for each direction of a connection that has ever carried bulk data; a restart resets its window.
struct pipe {
    struct flow flow;
    struct list out_link, in_link, frames;
    struct host *from, *to;
    uint64_t serials;
    struct task completion, growth;
    bool is_flowing;     // the solver has it
    double bytes_per_s;  // since `settled_ns`
    double window_bytes; // of slow start
    int64_t settled_ns;
    double tcp_cap; // in bytes a second
    enum limit tcp_limit, cap_is, held_by;
    int64_t held_ns[LIMIT_COUNT];
};

// A further connection belongs to the one who dialed it, so its two directions are apart from those of the other's.
static uint64_t hash_way(const struct end *from)
{
    const struct exchange *exchange = from->exchange;
    const struct end *to = from == &exchange->caller ? &exchange->callee : &exchange->caller;
    uint64_t way = exchange->connection ? 2 * (uint64_t)exchange->connection + (from == &exchange->caller) : 0;
    return hash_combine(hash_word((uint64_t)host_number(from->host) << 32 | host_number(to->host)), way);
}

static struct pipe *find_pipe(const struct end *from)
{
    return table_find(&simulation_of(from->host)->pipes, hash_way(from), NULL, NULL);
}

static struct pipe *pipe_of(const struct frame *frame)
{
    return find_pipe(frame->from);
}

void solve_soon(struct simulation *simulation)
{
    if (!task_is_scheduled(&simulation->solve) ||
        simulation->thread_context.scheduler.now_ns < simulation->solve_pause_ends_ns)
        scheduler_after(&simulation->thread_context.scheduler, &simulation->solve, 0);
    simulation->solve_pause_ends_ns = 0;
}

static void settle(struct pipe *pipe)
{
    int64_t now_ns = host_scheduler(pipe->from)->now_ns;
    struct frame *first = LIST_FIRST(&pipe->frames, struct frame, link);
    if (first)
        first->unsent_bytes -= pipe->bytes_per_s * to_seconds(now_ns - pipe->settled_ns);
    if (pipe->held_by != LIMIT_NONE)
        pipe->held_ns[pipe->held_by] += now_ns - pipe->settled_ns;
    pipe->settled_ns = now_ns;
}

static void schedule_completion(struct pipe *pipe)
{
    struct frame *first = LIST_FIRST(&pipe->frames, struct frame, link);
    if (first && pipe->bytes_per_s > 0)
        scheduler_after(host_scheduler(pipe->from), &pipe->completion,
                        to_ns(MAX(first->unsent_bytes, 0) / pipe->bytes_per_s));
    else
        scheduler_cancel(host_scheduler(pipe->from), &pipe->completion);
}

static void set_rate(struct pipe *pipe, double bytes_per_s, enum limit held_by)
{
    if (bytes_per_s == pipe->bytes_per_s && held_by == pipe->held_by)
        return;
    settle(pipe);
    struct simulation *simulation = simulation_of(pipe->from);
    simulation->moving_flows += (uint32_t)(bytes_per_s > 0) - (uint32_t)(pipe->bytes_per_s > 0);
    pipe->bytes_per_s = bytes_per_s;
    pipe->held_by = held_by;
    schedule_completion(pipe);
    // A window grows only while it is what holds the flow back (RFC 7661).
    if (held_by == LIMIT_SLOW_START && !task_is_scheduled(&pipe->growth))
        scheduler_after(host_scheduler(pipe->from), &pipe->growth,
                        to_ns(route_between(pipe->from, pipe->to)->path.rtt_s));
}

// Other threads can take the cipher, but the socket calls for one direction of a connection stay on one thread. A host
// with no other thread needs no cap, since that thread is a resource of the flow.
static double socket_bytes_per_s(const struct host *host)
{
    const struct host_profile *profile = &host->group->profile;
    return io_threads_at_once(host) > 1 ? MAX(profile->socket_bits_per_s, profile->io_bits_per_s) / 8 / host->slowdown
                                        : INFINITY;
}

static void choose_cap(struct pipe *pipe)
{
    double socket_cap = MIN(socket_bytes_per_s(pipe->from), socket_bytes_per_s(pipe->to));
    pipe->cap_is = socket_cap < pipe->tcp_cap ? LIMIT_SOCKET : pipe->tcp_limit;
    pipe->flow.cap = MIN(socket_cap, pipe->tcp_cap);
}

static void update_cap(struct pipe *pipe)
{
    const struct path_spec *path = &route_between(pipe->from, pipe->to)->path;
    double windows_bytes[] = {
        [LIMIT_SLOW_START] = pipe->window_bytes,
        [LIMIT_WINDOW] = simulation_of(pipe->from)->topology->network.tcp_window_bytes,
        [LIMIT_LOSS] = path->loss > 0 ? SEGMENT_BYTES * MATHIS_CONSTANT / sqrt(path->loss) : INFINITY,
    };
    pipe->tcp_limit = LIMIT_SLOW_START;
    for (enum limit limit = LIMIT_WINDOW; limit < COUNT_OF(windows_bytes); limit++)
        if (windows_bytes[limit] <= windows_bytes[pipe->tcp_limit])
            pipe->tcp_limit = limit;
    pipe->tcp_cap = to_ns(path->rtt_s) > 0 ? windows_bytes[pipe->tcp_limit] / path->rtt_s : INFINITY;
    choose_cap(pipe);
}

static void take_rate(struct flow *flow)
{
    struct pipe *pipe = CONTAINER_OF(flow, struct pipe, flow);
    set_rate(pipe, flow->rate, flow->capped ? pipe->cap_is : LIMIT_NONE);
}

// The pipe has started or stopped, or its cap has changed.
static void solve_for(struct pipe *pipe)
{
    struct simulation *simulation = simulation_of(pipe->from);
    if (simulation->thread_context.scheduler.now_ns >= simulation->solve_pause_ends_ns) {
        solve_soon(simulation);
        return;
    }
    if (!task_is_scheduled(&simulation->solve))
        scheduler_at(&simulation->thread_context.scheduler, &simulation->solve, simulation->solve_pause_ends_ns);
    if (pipe->is_flowing) {
        solver_estimate(&pipe->flow);
        take_rate(&pipe->flow);
    }
}

// Puts the pipe into the solver or takes it out, as its state requires.
static void reconsider(struct pipe *pipe)
{
    struct simulation *simulation = simulation_of(pipe->from);
    bool flows = !list_is_empty(&pipe->frames) && !pipe->from->frozen && !pipe->to->frozen &&
                 !is_cut_off(pipe->from, pipe->to) && !is_cut_off(pipe->to, pipe->from);
    if (flows == pipe->is_flowing)
        return;
    pipe->is_flowing = flows;
    if (!flows) {
        solver_remove(&simulation->solver, &pipe->flow);
        set_rate(pipe, 0, LIMIT_NONE);
        solve_for(pipe);
        return;
    }
    // An idle connection's window halves with each retransmission timeout (RFC 2861).
    int64_t idle_ns = simulation->thread_context.scheduler.now_ns - pipe->settled_ns;
    int64_t halvings = idle_ns / retransmission_timeout_ns(&route_between(pipe->from, pipe->to)->path);
    // A flow spreads its window over a round trip, where TCP sends it at the start; twice the window makes up for that.
    pipe->window_bytes = MAX(ldexp(pipe->window_bytes, -(int)MIN(halvings, 64)), 2 * INITIAL_WINDOW_BYTES);
    update_cap(pipe);
    solver_add(&simulation->solver, &pipe->flow);
    solve_for(pipe);
}

static void grow_window(struct task *task)
{
    struct pipe *pipe = CONTAINER_OF(task, struct pipe, growth);
    pipe->window_bytes *= 2;
    update_cap(pipe);
    if (pipe->is_flowing) {
        solver_touch(&simulation_of(pipe->from)->solver, pipe->flow.uses[0].resource);
        solve_for(pipe);
    }
}

static void complete_frame(struct task *task)
{
    struct pipe *pipe = CONTAINER_OF(task, struct pipe, completion);
    settle(pipe);
    exchange_frame_left(LIST_POP(&pipe->frames, struct frame, link));
    schedule_completion(pipe);
    reconsider(pipe);
}

void resource_settle(struct resource *resource, int64_t now_ns)
{
    struct bulk_share *bulk = resource->bulk;
    if (!bulk)
        return;
    if (bulk->full_since_ns != NEVER_NS) {
        resource->busy_ns = time_after(resource->busy_ns, now_ns - bulk->full_since_ns);
        bulk->full_ns += now_ns - bulk->full_since_ns;
    }
    bulk->full_since_ns = bulk->shared.full ? now_ns : NEVER_NS;
}

// Solving anew for every message would take time in the square of the flows.
static int64_t pause_after_solve_ns(const struct solver *solver)
{
    double bytes = 0, bytes_per_s = 0;
    for (size_t i = 0; solver->flows.count > EXACT_FLOWS_MAX && i < solver->flows.count; i++) {
        const struct pipe *pipe = CONTAINER_OF(solver->flows.items[i], struct pipe, flow);
        if (solver->flows.items[i]->rated != take_rate)
            continue;
        bytes += (double)LIST_FIRST(&pipe->frames, struct frame, link)->payload->size;
        bytes_per_s += pipe->bytes_per_s;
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

void pipes_init(struct simulation *simulation)
{
    simulation->solve.run = solve;
}

struct shared_resource *resource_shared(struct resource *resource)
{
    if (!resource->bulk) {
        resource->bulk = NEW(struct bulk_share);
        *resource->bulk = (struct bulk_share){.resource = resource, .full_since_ns = NEVER_NS};
        shared_resource_init(&resource->bulk->shared, resource->bytes_per_s);
    }
    return &resource->bulk->shared;
}

static struct pipe *create_pipe(struct host *from, struct host *to, uint64_t hash)
{
    struct pipe *pipe = NEW(struct pipe);
    *pipe = (struct pipe){.flow.rated = take_rate,
                          .from = from,
                          .to = to,
                          .completion.run = complete_frame,
                          .growth.run = grow_window,
                          .held_by = LIMIT_NONE};
    struct resource *cores = simulation_of(from)->cores; // the I/O threads of both ends run there
    struct resource *way[] = {io_threads_of(from),
                              &from->uplink,
                              route_between(from, to)->link,
                              &to->downlink,
                              io_threads_of(to),
                              cores,
                              cores};
    for (size_t i = 0; i < COUNT_OF(way); i++)
        if (way[i])
            flow_use(&pipe->flow, resource_shared(way[i]));
    list_init(&pipe->frames);
    list_append(&from->pipes_out, &pipe->out_link);
    list_append(&to->pipes_in, &pipe->in_link);
    table_add(&simulation_of(from)->pipes, hash, pipe);
    return pipe;
}

static uint64_t serials_of(const struct end *from, const struct end *to)
{
    return (uint64_t)from->serial << 32 | to->serial;
}

static struct pipe *open_pipe(const struct end *from, const struct end *to)
{
    struct pipe *pipe = find_pipe(from);
    pipe = pipe ? pipe : create_pipe(from->host, to->host, hash_way(from));
    if (pipe->serials != serials_of(from, to))
        pipe->window_bytes = 0;
    pipe->serials = serials_of(from, to);
    return pipe;
}

bool pipe_is_connected(const struct exchange *exchange)
{
    const struct pipe *pipe = find_pipe(&exchange->caller);
    return pipe && pipe->serials == serials_of(&exchange->caller, &exchange->callee);
}

void pipe_connect(const struct exchange *exchange)
{
    open_pipe(&exchange->caller, &exchange->callee);
}

void pipe_add(struct frame *frame)
{
    struct pipe *pipe = open_pipe(frame->from, other_end(frame->from));
    frame->unsent_bytes = (double)frame->payload->size;
    list_append(&pipe->frames, &frame->link);
    reconsider(pipe);
}

void pipe_remove(struct frame *frame)
{
    struct pipe *pipe = pipe_of(frame);
    settle(pipe);
    list_remove(&frame->link);
    schedule_completion(pipe);
    reconsider(pipe);
}

bool pipe_is_moving(const struct frame *frame)
{
    return pipe_of(frame)->is_flowing;
}

int64_t pipe_backlog_ns(const struct frame *frame)
{
    struct pipe *pipe = pipe_of(frame);
    const struct frame *first = pipe ? LIST_FIRST(&pipe->frames, struct frame, link) : NULL;
    if (!first || pipe->bytes_per_s <= 0)
        return 0;
    double unsent_bytes =
        first->unsent_bytes - pipe->bytes_per_s * to_seconds(host_scheduler(pipe->from)->now_ns - pipe->settled_ns);
    // In slow start the backlog is no more than the window.
    double backlog_bytes = MIN(MIN(unsent_bytes, pipe->window_bytes), SOCKET_BACKLOG_BYTES);
    return to_ns(MAX(backlog_bytes, 0) / pipe->bytes_per_s);
}

void pipes_delay_one(struct host *host, double duration_s, const struct resource *full)
{
    struct resource *threads = io_threads_of(host);
    struct list *users = &threads->bulk->shared.users;
    struct flow_use *use = LIST_FIRST(users, struct flow_use, link);
    struct pipe *pipe = use ? CONTAINER_OF(use->flow, struct pipe, flow) : NULL;
    struct frame *frame = pipe ? LIST_FIRST(&pipe->frames, struct frame, link) : NULL;
    if (!frame)
        return;
    list_move_to_end(users, &use->link);
    settle(pipe);
    // Each byte passes shared cores twice, and so it does the threads of a process that has both peers.
    bool passes_twice = full != threads || pipe->from->process == pipe->to->process;
    frame->unsent_bytes += duration_s * threads->bytes_per_s / io_threads_at_once(host) / (passes_twice ? 2 : 1);
    schedule_completion(pipe);
}

void pipes_update_caps(struct host *host)
{
    LIST_EACH (pipe, &host->pipes_out, struct pipe, out_link)
        choose_cap(pipe);
    LIST_EACH (pipe, &host->pipes_in, struct pipe, in_link)
        choose_cap(pipe);
}

void pipes_reconsider(struct host *host)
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
    LIST_EACH (pipe, &host->pipes_out, struct pipe, out_link)
        reconsider(pipe);
    LIST_EACH (pipe, &host->pipes_in, struct pipe, in_link)
        reconsider(pipe);
}

void pipes_start_measuring(struct host *host)
{
    LIST_EACH (pipe, &host->pipes_out, struct pipe, out_link) {
        if (pipe->is_flowing)
            settle(pipe);
        memset(pipe->held_ns, 0, sizeof pipe->held_ns);
    }
}

void pipes_offer_bottlenecks(struct host *host, struct run *run, int64_t measured_ns)
{
    static const char *const NAMES[] = {[LIMIT_SLOW_START] = "slow start",
                                        [LIMIT_WINDOW] = "the TCP window",
                                        [LIMIT_LOSS] = "packet loss",
                                        [LIMIT_SOCKET] = "the socket"};
    LIST_EACH (pipe, &host->pipes_out, struct pipe, out_link) {
        if (pipe->is_flowing)
            settle(pipe);
        for (enum limit limit = 0; limit < LIMIT_COUNT; limit++)
            run_offer_bottleneck(run, ratio_of((double)pipe->held_ns[limit], (double)measured_ns),
                                 "%s from peer %u to peer %u", NAMES[limit], host_number(host), host_number(pipe->to));
    }
}

void pipes_free(struct simulation *simulation)
{
    TABLE_EACH (pipe, &simulation->pipes, struct pipe)
        free(pipe);
    table_free(&simulation->pipes);
    solver_free(&simulation->solver);
}

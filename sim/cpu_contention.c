#include "sim/cpu_contention.h"

#include "sim/tcp_flow.h"

// The solver allocates bytes per second, so a core's capacity is expressed as the rate of one I/O thread.
static double core_bytes_per_s(const struct simulation *simulation)
{
    return simulation->hosts[0].group->profile.io_bits_per_s / 8;
}

void cores_colocate(struct simulation *simulation, bool isolates_first_peer)
{
    simulation->cores = NEW(struct resource);
    simulation->cores->bytes_per_s = (double)simulation->hosts[0].group->profile.cores * core_bytes_per_s(simulation);
    list_init(&simulation->core_work);
    for (uint32_t peer = 1; peer < simulation->host_count; peer++)
        simulation->hosts[peer].process = &simulation->hosts[isolates_first_peer];
}

static void settle(struct core_work *work, double new_rate)
{
    struct scheduler *scheduler = &work->simulation->thread_context.scheduler;
    work->undone -= work->rate * to_seconds(scheduler->now_ns - work->settled_ns);
    work->settled_ns = scheduler->now_ns;
    work->rate = new_rate;
    if (new_rate > 0)
        scheduler_after(scheduler, work->completion, to_ns(MAX(work->undone, 0) / new_rate));
}

static void take_rate(struct flow *flow)
{
    settle(CONTAINER_OF(flow, struct core_work, flow), flow->rate);
}

void cores_begin_work(struct simulation *simulation, struct core_work *work, uint64_t threads, double alone_s,
                      struct task *completion)
{
    double cap = (double)threads * core_bytes_per_s(simulation);
    *work = (struct core_work){{.cap = cap, .rated = take_rate}, completion, simulation, .undone = alone_s * cap};
    flow_use(&work->flow, resource_shared(simulation->cores));
    list_append(&simulation->core_work, &work->link);
    solver_add(&simulation->solver, &work->flow);
    solve_soon(simulation);
}

void cores_end_work(struct core_work *work)
{
    list_remove(&work->link);
    solver_remove(&work->simulation->solver, &work->flow);
    solve_soon(work->simulation);
}

// Charges the time to a running job. If there is none, it charges the TCP flows of a host with several I/O threads,
// since those must be what fills the cores.
static void take_from_cores(struct host *host, double duration_s)
{
    struct simulation *simulation = simulation_of(host);
    struct core_work *work = LIST_FIRST(&simulation->core_work, struct core_work, link);
    if (work) {
        work->undone += duration_s * core_bytes_per_s(simulation);
        settle(work, work->rate);
    } else if (io_threads_at_once(host) > 1 && io_threads_of(host)->bulk) {
        tcp_flows_delay_one(host, duration_s, simulation->cores);
    }
}

int64_t io_thread_work(struct host *host, double duration_s, int64_t from_ns)
{
    struct resource *threads = io_threads_of(host);
    duration_s *= host->slowdown;
    if (resource_is_full(threads))
        tcp_flows_delay_one(host, duration_s, threads);
    else if (resource_is_full(simulation_of(host)->cores))
        take_from_cores(host, duration_s);
    return resource_occupy(threads, from_ns, to_ns(duration_s));
}

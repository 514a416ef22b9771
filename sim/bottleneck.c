#include "sim/bottleneck.h"

#include "scenarios/runner/run.h"
#include "sim/compute_jobs.h"
#include "sim/pair_limits.h"
#include "sim/tcp_flow.h"

static void restart_count(struct resource *resource, int64_t now_ns)
{
    resource_settle(resource, now_ns);
    resource->busy_ns = 0;
    if (resource->bulk)
        resource->bulk->full_ns = 0;
}

void bottleneck_start_measuring(struct simulation *simulation)
{
    int64_t now_ns = simulation->measuring_since_ns = simulation->thread_context.scheduler.now_ns;
    if (simulation->cores)
        restart_count(simulation->cores, now_ns);
    for (size_t i = 0; i < simulation->topology->links.count; i++)
        restart_count(&simulation->links[i], now_ns);
    for (size_t i = 0; i < simulation->pair_limits_in_order.count; i++)
        restart_count(&simulation->pair_limits_in_order.items[i]->resource, now_ns);
    for (struct host *host = simulation->hosts; host < simulation->hosts + simulation->host_count; host++) {
        restart_count(&host->processor, now_ns);
        restart_count(&host->uplink, now_ns);
        restart_count(&host->downlink, now_ns);
        tcp_flows_start_measuring(host);
        jobs_start_measuring(host);
    }
}

static double busy_share(const struct simulation *simulation, struct resource *resource)
{
    int64_t now_ns = simulation->thread_context.scheduler.now_ns;
    resource_settle(resource, now_ns);
    return ratio_of((double)resource->busy_ns, (double)(now_ns - simulation->measuring_since_ns));
}

// With several I/O threads, messages can saturate only the first, while bulk data saturates all of them together.
static void offer_io_threads(struct host *host, struct run *run, int64_t measured_ns)
{
    struct simulation *simulation = simulation_of(host);
    const char *suffix = simulation->cores ? "'s process" : "";
    double share = busy_share(simulation, &host->processor);
    if (io_threads_at_once(host) == 1) {
        run_offer_bottleneck(run, share, "the I/O thread of peer %u%s", host_number(host), suffix);
        return;
    }
    double bulk_share = host->processor.bulk ? ratio_of((double)host->processor.bulk->full_ns, (double)measured_ns) : 0;
    run_offer_bottleneck(run, bulk_share, "the I/O threads of peer %u%s", host_number(host), suffix);
    run_offer_bottleneck(run, share - bulk_share, "the first I/O thread of peer %u%s", host_number(host), suffix);
}

void bottleneck_report(struct simulation *simulation, struct run *run)
{
    const struct topology *topology = simulation->topology;
    int64_t measured_ns = simulation->thread_context.scheduler.now_ns - simulation->measuring_since_ns;
    if (simulation->cores)
        run_offer_bottleneck(run, busy_share(simulation, simulation->cores), "the cores that all peers share");
    for (struct host *host = simulation->hosts; host < simulation->hosts + simulation->host_count; host++) {
        uint32_t peer = host_number(host);
        run_offer_bottleneck(run, busy_share(simulation, &host->uplink), "the uplink of peer %u", peer);
        run_offer_bottleneck(run, busy_share(simulation, &host->downlink), "the downlink of peer %u", peer);
        offer_io_threads(host, run, measured_ns);
        jobs_offer_bottlenecks(host, run, measured_ns);
        tcp_flows_offer_bottlenecks(host, run, measured_ns);
    }
    for (size_t i = 0; i < simulation->pair_limits_in_order.count; i++) {
        struct pair_limit *limit = simulation->pair_limits_in_order.items[i];
        run_offer_bottleneck(run, busy_share(simulation, &limit->resource), "the path from peer %u to peer %u",
                             limit->from, limit->to);
    }
    for (size_t i = 0; i < topology->links.count; i++) {
        const uint32_t *regions = topology->links.items[i].regions;
        run_offer_bottleneck(run, busy_share(simulation, &simulation->links[i]), "the link between %s and %s",
                             topology->regions.items[regions[0]], topology->regions.items[regions[1]]);
    }
}

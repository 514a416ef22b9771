#include "sim/backend.h"

#include "base/io_threads.h"
#include "compute/device.h"
#include "scenarios/runner/ledger.h"
#include "scenarios/runner/run.h"
#include "sim/addresses.h"
#include "sim/allreduce_bound.h"
#include "sim/bottleneck.h"
#include "sim/compute_jobs.h"
#include "sim/cpu_contention.h"
#include "sim/dial.h"
#include "sim/nat_pair.h"
#include "sim/nat_paths.h"
#include "sim/network_path.h"
#include "sim/pair_limits.h"
#include "sim/tcp_flow.h"
#include "sim/watches.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

// Simulated calendar time starts at 2025-01-01, so that a run does not depend on the real date.
#define EPOCH_UNIX_TIME_S 1735689600.0
// Above these limits, payload = "auto" uses shadows. They are about a second of plain arithmetic, and an amount of
// memory that matters on a laptop.
#define REAL_BYTES_MAX_FLOPS 2e9
#define REAL_BYTES_MAX_BYTES (256.0 * MIB)
// The same for a workload whose results shadows change: some ten minutes, and most of a laptop's memory.
#define PREFERRED_BYTES_MAX_FLOPS 1e12
#define PREFERRED_BYTES_MAX_BYTES (4.0 * GIB)
#define EVENTS_PER_POLL 4096
// With fewer events under way, their state stays in the cache.
#define PREFETCHED_EVENTS_MIN 2000

static struct simulation *simulation_of_env(struct run_env *env)
{
    return CONTAINER_OF(env, struct simulation, env);
}

static double unix_time_s(struct peer *peer)
{
    return EPOCH_UNIX_TIME_S + to_seconds(peer->thread_context->scheduler.now_ns) +
           host_of(peer)->group->clock_offset_s + host_of(peer)->clock_jumps_s;
}

// The relay through which the two are connected, or are about to be; or NULL.
static const struct host *relay_between(struct host *host, struct host *remote)
{
    const struct nat_pair *pair = has_nat_between(host, remote) ? nat_pair_find(host, remote) : NULL;
    if (!pair || pair->direct)
        return NULL;
    if (pair->relayed)
        return pair->relayed->relay;
    bool is_dialing = pair->attempts[nat_pair_side(pair, host)] > 0 && remote->relays && remote->relays->count;
    return is_dialing ? &simulation_of(host)->hosts[host_number_in_id(&remote->relays->ids[0])] : NULL;
}

static struct link_stats link_stats(struct peer *peer, const struct peer_id *other)
{
    bool is_current;
    struct host *host = host_of(peer), *remote = host_with_id(simulation_of(host), other, &is_current);
    if (!remote || !is_current || host->serial == 0)
        return (struct link_stats){0};
    const struct host *relay = relay_between(host, remote);
    if (!relay && !dial_has_tcp(host, remote))
        return (struct link_stats){0};
    struct flow_totals out = tcp_flows_between(host, remote), in = tcp_flows_between(remote, host);
    int64_t path_ns = relay ? network_path_round_trip_ns(host, relay, remote)
                            : time_after(network_path_delay_ns(host, remote), network_path_delay_ns(remote, host));
    return (struct link_stats){.received_bytes = in.moved_bytes,
                               .delivered_bytes = out.moved_bytes,
                               .round_trip_ns = MAX(time_after(time_after(out.backlog_ns, in.backlog_ns), path_ns), 1),
                               .is_loopback = simulation_of(host)->cores != NULL};
}

static const struct world_backend WORLD_BACKEND = {
    .open = rpc_open,
    .send = rpc_send,
    .resume = rpc_resume,
    .detach = rpc_detach,
    .is_moving = rpc_is_moving,
    .submit = jobs_submit,
    .withdraw = jobs_withdraw,
    .unix_time_s = unix_time_s,
    .address_hint = addresses_hint,
    .learn_address = addresses_learn,
    .link_stats = link_stats,
    .watch = watches_add,
    .paths = &SIM_PATHS,
};

static struct world *start(struct run_env *env, uint32_t peer, bool listens, struct error *error)
{
    (void)error;
    struct simulation *simulation = simulation_of_env(env);
    struct host *host = &simulation->hosts[peer];
    peer_init(&host->peer, &simulation->thread_context, &WORLD_BACKEND,
              hash_combine(hash_combine(simulation->seed, peer), host->incarnations++));
    host->serial = ++simulation->last_serial;
    host->listens = listens;
    if (!host->keeps_identity || host->id_serial == 0)
        host->id_serial = host->serial;
    host->peer.world.self = host_id(simulation, host, host->id_serial);
    host->peer.world.device_queues = (unsigned)MAX(host->group->profile.devices, 1);
    fingerprint_add(host, host->peer.seed);
    return &host->peer.world;
}

static void freeze(struct run_env *env, uint32_t peer, bool frozen)
{
    struct host *host = &simulation_of_env(env)->hosts[peer];
    host->frozen = frozen;
    peer_pause(&host->peer, frozen);
    tcp_flows_refresh(host);
    if (host->group->relay)
        network_path_release_held(simulation_of_env(env));
    fingerprint_add(host, frozen);
}

static void stop(struct run_env *env, uint32_t peer, stopped_fn *stopped, void *context)
{
    struct host *host = &simulation_of_env(env)->hosts[peer];
    host->serial = 0;
    freeze(env, peer, false);
    peer_stop(&host->peer, stopped, context);
    dial_forget_host(host);
    watches_end_all(host);
}

void sim_keep_identity(struct run_env *env, uint32_t peer)
{
    simulation_of_env(env)->hosts[peer].keeps_identity = true;
}

static void set_speed(struct host *host, double slowdown)
{
    host->slowdown = slowdown;
    host->processor.bytes_per_s = io_threads_at_once(host) * host->group->profile.io_bits_per_s / 8 / slowdown;
    host->uplink.bytes_per_s = host->group->uplink_bits_per_s / 8 / slowdown;
    host->downlink.bytes_per_s = host->group->downlink_bits_per_s / 8 / slowdown;
}

static void slow(struct run_env *env, uint32_t peer, double factor)
{
    struct host *host = &simulation_of_env(env)->hosts[peer];
    set_speed(host, factor);
    tcp_flows_update_caps(host);
    tcp_flows_refresh(host);
}

static void jump_clock(struct run_env *env, uint32_t peer, double jump_s)
{
    simulation_of_env(env)->hosts[peer].clock_jumps_s += jump_s;
}

static void set_partition(struct run_env *env, struct partition *partition, bool active)
{
    struct simulation *simulation = simulation_of_env(env);
    if (active)
        list_append(&simulation->partitions, &partition->link);
    else
        list_remove(&partition->link);
    nat_pairs_follow_partitions(simulation);
    network_path_release_held(simulation);
    if (active)
        watches_end_partitioned(simulation);
    for (uint32_t peer = 0; peer < simulation->host_count; peer++)
        if (partition->sides[peer] == PARTITION_INSIDE)
            tcp_flows_refresh(&simulation->hosts[peer]);
}

static struct peer_id introduce(struct run_env *env, uint32_t peer, uint32_t other)
{
    (void)peer;
    return simulation_of_env(env)->hosts[other].peer.world.self;
}

static bool is_reachable(struct run_env *env, uint32_t peer)
{
    return host_is_reachable(&simulation_of_env(env)->hosts[peer]);
}

static struct tensor_transport *open_transport(struct run_env *env, enum tensor_transport_kind kind,
                                               struct error *error)
{
    (void)env;
    (void)kind;
    error_set(error, "the simulator has a model of tcp only");
    return NULL;
}

static bool is_busy(struct run_env *env)
{
    return simulation_of_env(env)->moving_flows > 0 || simulation_of_env(env)->running_jobs > 0;
}

// In a large swarm, each event is at another peer, whose state has long left the cache.
static void prefetch_upcoming(const struct scheduler *scheduler)
{
    if (!list_is_empty(&scheduler->ready) || scheduler->timed[HORIZON_NEAR].entries.count < PREFETCHED_EVENTS_MIN)
        return;
    for (enum horizon horizon = 0; horizon < HORIZON_FAR; horizon++) {
        const struct heap *heap = &scheduler->timed[horizon];
        for (size_t i = 0; i < heap_front_count(heap); i++) {
            struct task *task = CONTAINER_OF(heap->entries.items[i].node, struct task, timed);
            network_path_prefetch(task);
            dial_prefetch(task);
        }
    }
}

static void run_loop(struct run_env *env, struct run *run)
{
    struct simulation *simulation = simulation_of_env(env);
    while (!run->over) {
        if (simulation->wrong_hint.message[0] && !run->finished) {
            run_fail(run, "%s", simulation->wrong_hint.message);
            return;
        }
        prefetch_upcoming(&simulation->thread_context.scheduler);
        if (!scheduler_step(&simulation->thread_context.scheduler, NEVER_NS - 1)) {
            run_fail(run, "the run cannot go on: nothing more will happen in the 290 years that the clock holds");
            return;
        }
        // With real bytes a single job may take long, so poll after every event while jobs are running.
        if (++simulation->events % EVENTS_PER_POLL == 0 || (simulation->running_jobs && !env->shadow_payloads))
            run_poll(run);
    }
}

static void start_measuring(struct run_env *env)
{
    bottleneck_start_measuring(simulation_of_env(env));
}

static void report(struct run_env *env, struct run *run)
{
    struct simulation *simulation = simulation_of_env(env);
    char fingerprint[17];
    snprintf(fingerprint, sizeof fingerprint, "%016" PRIx64, simulation->fingerprint);
    run_set_detail(run, "fingerprint", fingerprint);
    run_set_detail(run, "payload", env->shadow_payloads ? "shadow" : "bytes");
    run_set_metric(run, "sim_time_s", to_seconds(simulation->thread_context.scheduler.now_ns));
    run_set_metric(run, "events", (double)simulation->events);
    bottleneck_report(simulation, run);
    size_t regions = simulation->topology->regions.count;
    for (size_t i = 0; i < regions * regions; i++)
        ledger_add_region_traffic(run->ledger, (uint32_t)(i / regions), (uint32_t)(i % regions),
                                  simulation->routes[i].bytes);
    for (size_t i = 0; i < simulation->topology->groups.count; i++)
        ledger_add_group_traffic(run->ledger, i, simulation->group_traffic[i].bytes_sent,
                                 simulation->group_traffic[i].bytes_received);
}

static void close_simulation(struct run_env *env)
{
    struct simulation *simulation = simulation_of_env(env);
    network_path_drop_all(simulation);
    tcp_flows_free(simulation);
    nat_pairs_free(simulation);
    pair_limits_free(simulation);
    for (struct host *host = simulation->hosts; host < simulation->hosts + simulation->host_count; host++) {
        resource_free(&host->processor);
        resource_free(&host->uplink);
        resource_free(&host->downlink);
        free(host->pools);
        free(host->watches);
    }
    for (size_t i = 0; i < simulation->topology->links.count; i++)
        resource_free(&simulation->links[i]);
    if (simulation->cores)
        resource_free(simulation->cores);
    free(simulation->cores);
    device_queue_close(simulation->queue);
    device_close(simulation->device);
    thread_context_free(&simulation->thread_context);
    free(simulation->links);
    free(simulation->routes);
    free(simulation->group_traffic);
    free(simulation->addresses);
    free(simulation->hosts);
    free(simulation);
}

static double bound_allreduce(struct run_env *env, const uint32_t *peers, size_t count, double bytes)
{
    return allreduce_bound_s(simulation_of_env(env), peers, count, bytes);
}

static const struct run_env_ops ENV_OPS = {
    .start = start,
    .stop = stop,
    .introduce = introduce,
    .is_reachable = is_reachable,
    .open_transport = open_transport,
    .run_loop = run_loop,
    .start_measuring = start_measuring,
    .report = report,
    .close = close_simulation,
    .freeze = freeze,
    .slow = slow,
    .jump_clock = jump_clock,
    .partition = set_partition,
    .is_busy = is_busy,
    .allreduce_bound_s = bound_allreduce,
};

static void build_routes(struct simulation *simulation)
{
    const struct topology *topology = simulation->topology;
    size_t regions = topology->regions.count;
    simulation->routes = NEW_ARRAY(struct route, regions * regions);
    simulation->links = NEW_ARRAY(struct resource, topology->links.count);
    for (size_t i = 0; i < regions * regions; i++)
        simulation->routes[i] = (struct route){topology->network.path, NULL, INFINITY};
    for (size_t i = 0; i < topology->links.count; i++) {
        const struct link_spec *spec = &topology->links.items[i];
        simulation->links[i].bytes_per_s = spec->bits_per_s / 8;
        for (size_t from = 0; from < 2; from++)
            simulation->routes[spec->regions[from] * regions + spec->regions[1 - from]] =
                (struct route){spec->path, isfinite(spec->bits_per_s) ? &simulation->links[i] : NULL,
                               fmin(spec->pair_bits_per_s[from] / 8, INFINITY)};
    }
}

static uint16_t count_io_threads(const struct host_profile *profile, uint64_t bound)
{
    uint64_t wanted =
        profile->io_threads == IO_THREADS_AUTO ? io_threads_for_cores(profile->cores) : profile->io_threads;
    return (uint16_t)MIN(wanted, bound);
}

static void place_hosts(struct simulation *simulation, uint64_t first_peer_io_threads_max)
{
    simulation->hosts = NEW_ARRAY(struct host, simulation->host_count);
    for (uint32_t peer = 0; peer < simulation->host_count; peer++) {
        struct host *host = &simulation->hosts[peer];
        host->peer.thread_context = &simulation->thread_context;
        host->process = host;
        host->group = topology_group_of(simulation->topology, peer);
        host->noise = random_stream(simulation->seed, "network", peer);
        host->io_threads =
            count_io_threads(&host->group->profile, peer == 0 ? first_peer_io_threads_max : IO_THREADS_MAX);
        simulation->env.io_threads = MAX(simulation->env.io_threads, host->io_threads);
        set_speed(host, 1);
        list_init(&host->dials);
        list_init(&host->tcp_flows_out);
        list_init(&host->tcp_flows_in);
    }
    simulation->env.first_peer_io_threads = simulation->hosts[0].io_threads;
}

static bool takes_shadows(const struct scenario *scenario)
{
    struct requirements requirements = scenario->workload->requirements(scenario->params);
    if (scenario->payload != PAYLOAD_AUTO || scenario->workload->needs_bytes)
        return scenario->payload == PAYLOAD_SHADOW;
    if (requirements.prefers_bytes)
        return requirements.flops > PREFERRED_BYTES_MAX_FLOPS || requirements.tensor_bytes > PREFERRED_BYTES_MAX_BYTES;
    return requirements.flops > REAL_BYTES_MAX_FLOPS || requirements.tensor_bytes > REAL_BYTES_MAX_BYTES ||
           requirements.moved_bytes > 4 * REAL_BYTES_MAX_BYTES;
}

static struct run_env *open_simulation(const struct scenario *scenario, const struct run_env_options *options,
                                       struct error *error)
{
    (void)options;
    (void)error;
    struct simulation *simulation = NEW(struct simulation);
    *simulation = (struct simulation){
        .env = {.ops = &ENV_OPS,
                .thread_context = &simulation->thread_context,
                .rank_count = 1,
                .on_one_machine = true,
                .models_network = true,
                .shadow_payloads = takes_shadows(scenario)},
        .topology = &scenario->topology,
        .group_traffic = NEW_ARRAY(struct group_traffic, scenario->topology.groups.count),
        .seed = scenario->seed,
        .host_count = scenario->peer_count,
        .root = scenario->workload->root_is_last ? scenario->peer_count - 1 : 0,
        .device = reference_device_open(),
    };
    simulation->queue = device_queue_open(simulation->device);
    thread_context_init(&simulation->thread_context, NULL);
    list_init(&simulation->partitions);
    list_init(&simulation->held);
    list_init(&simulation->frames);
    tcp_flows_init(simulation);
    build_routes(simulation);
    place_hosts(simulation, run_env_first_peer_io_threads_max(scenario));
    addresses_init(simulation);
    if (scenario->colocated)
        cores_colocate(simulation, scenario->workload->isolates_first_peer);
    return &simulation->env;
}

static double memory_bytes(const struct scenario *scenario)
{
    struct requirements requirements = scenario->workload->requirements(scenario->params);
    return requirements.state_bytes + (takes_shadows(scenario) ? 0 : requirements.tensor_bytes);
}

static bool check(const struct scenario *scenario, const struct run_env_options *options, struct error *error)
{
    if (options->device || options->precision || options->security)
        return FAIL(error, "%s belongs to `real`; a simulated host takes its speed from its profile",
                    options->device      ? "--device"
                    : options->precision ? "--precision"
                                         : "--security");
    if (scenario->workload->needs_bytes && scenario->payload == PAYLOAD_SHADOW)
        return FAIL(error, "the %s workload needs real arithmetic, so its payload cannot be \"shadow\"",
                    scenario->workload->name);
    for (enum tensor_transport_kind kind = TRANSPORT_TCP + 1; kind < TRANSPORT_COUNT; kind++)
        if (scenario->workload->requirements(scenario->params).transports & 1U << kind &&
            !open_transport(NULL, kind, error))
            return run_env_refuse_transport(kind, error);
    for (size_t i = 0; scenario->colocated && i < scenario->faults.count; i++)
        if (scenario->faults.items[i].kind == FAULT_SLOW)
            return FAIL(error, "%s: colocated peers share one machine, so none can be slowed alone",
                        scenario->faults.items[i].origin);
    bool has_tensors =
        !takes_shadows(scenario) && scenario->workload->requirements(scenario->params).tensor_bytes > GIB;
    return run_env_check_memory(scenario, memory_bytes(scenario),
                                has_tensors ? "set payload = \"shadow\"" : "make the swarm smaller", error);
}

const struct run_backend SIM_BACKEND = {
    .name = "sim",
    .runs_in_parallel = true,
    .check = check,
    .memory_bytes = memory_bytes,
    .open = open_simulation,
};

#include "cli/real/run/backend.h"

#include "base/digest.h"
#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/text.h"
#include "cli/real/run/rank_mesh.h"
#include "compute/cpu/device_open.h"
#include "net/real/addresses/address_text.h"
#include "net/real/addresses/multiaddr.h"
#include "net/real/real_peer.h"
#include "net/real/transports/transports.h"
#include "results/version.h"
#include "scenarios/runner/faults.h"
#include "scenarios/runner/run.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define POLL_NS (50 * NS_PER_MS)
// Keys, listeners and buffers, beyond what the protocols hold.
#define BYTES_PER_PEER 40e3
// A little slower than a core with AVX2. It is used only to warn that a run will take long.
#define FLOPS_PER_CORE 50e9

// A peer of the run, with its id and addresses. These outlive the peer, so that others can still try to reach it after
// it has crashed.
struct peer_entry {
    struct real_peer *peer;
    struct peer_id id;
    struct buffer addresses;
};

struct real_env {
    struct run_env env;
    const struct scenario *scenario;
    struct run *run; // NULL until the run begins
    struct loop *loop;
    struct device *device;
    bool has_own_gpu;            // this process has a different GPU than the other process on this machine
    struct rank_mesh *rank_mesh; // NULL in a run of one process
    struct peer_entry *peers;
    bool allow_plaintext;
    struct task poll;
    int64_t measuring_since_ns, thread_times_before_ns[IO_THREADS_MAX];
};

static struct real_env *real_env_of(struct run_env *env)
{
    return CONTAINER_OF(env, struct real_env, env);
}

// Sends a peer's address to the other ranks, unless the peer does not listen. "seat" is the peer's index.
static void publish_address(struct real_env *real, uint32_t peer)
{
    struct buffer text = {0};
    struct multiaddr address;
    struct span addresses = buffer_span(&real->peers[peer].addresses);
    if (!real->rank_mesh || !address_list_next(&addresses, &address))
        return;
    multiaddr_print(&text, &address, &real->peers[peer].id);
    json_t *message = json_pack("{s:I, s:s}", "seat", (json_int_t)peer, "address", buffer_text(&text));
    rank_mesh_send(real->rank_mesh, ALL_OTHER_RANKS, message);
    json_decref(message);
    buffer_free(&text);
}

static struct world *start(struct run_env *env, uint32_t peer, bool listens, struct error *error)
{
    struct real_env *real = real_env_of(env);
    struct peer_entry *entry = &real->peers[peer];
    entry->addresses.size = 0;
    struct multiaddr address;
    if (!address_of_host(&address, env->host, 0, error))
        return NULL;
    if (listens)
        address_list_add(&entry->addresses, &address, 1);
    struct real_peer_options options = {.listen = buffer_span(&entry->addresses),
                                        .allow_plaintext = real->allow_plaintext};
    if (!(entry->peer = real_peer_create(real->loop, &options, error)))
        return NULL;
    entry->id = entry->peer->identity.id;
    entry->addresses.size = 0;
    buffer_append(&entry->addresses, buffer_span(&entry->peer->addresses));
    publish_address(real, peer);
    return &entry->peer->core.world;
}

static void stop(struct run_env *env, uint32_t peer, stopped_fn *stopped, void *context)
{
    struct peer_entry *entry = &real_env_of(env)->peers[peer];
    real_peer_stop(entry->peer, stopped, context);
    entry->peer = NULL;
}

static struct peer_id introduce(struct run_env *env, uint32_t peer, uint32_t other)
{
    const struct peer_entry *peers = real_env_of(env)->peers;
    real_peer_introduce(peers[peer].peer, &peers[other].id, buffer_span(&peers[other].addresses));
    return peers[other].id;
}

static bool is_reachable(struct run_env *env, uint32_t peer)
{
    return real_env_of(env)->peers[peer].addresses.size > 0;
}

// Of two processes on one machine, only the second knows whether they share a GPU.
static struct tensor_transport *open_transport(struct run_env *env, enum tensor_transport_kind kind,
                                               struct error *error)
{
    struct real_env *real = real_env_of(env);
    struct transport_site site = {real->device, env->on_one_machine,
                                  env->is_forked && env->rank > 0 && !real->has_own_gpu};
    return tensor_transport_open(kind, &site, error);
}

static void on_rank_message(void *context, uint32_t from_rank, const json_t *message)
{
    struct real_env *real = context;
    const char *text = json_text_at(message, "address");
    uint32_t peer;
    struct multiaddr address;
    struct error error;
    if (!text || !message_get_peer(real->run, message, "seat", &peer)) {
        run_receive_message(real->run, from_rank, message);
    } else if (multiaddr_parse(&address, &real->peers[peer].id, text, &error)) {
        real->peers[peer].addresses.size = 0;
        address_list_add(&real->peers[peer].addresses, &address, 1);
    }
    if (real->run->over)
        loop_exit(real->loop);
}

static void on_rank_lost(void *context, uint32_t rank, const char *cause)
{
    struct real_env *real = context;
    run_lose_rank(real->run, rank, cause);
    if (real->run->over)
        loop_exit(real->loop);
}

static void send_to_rank(struct run_env *env, uint32_t rank, const json_t *message)
{
    if (real_env_of(env)->rank_mesh)
        rank_mesh_send(real_env_of(env)->rank_mesh, rank, message);
}

static void poll_run(struct task *task)
{
    struct real_env *real = CONTAINER_OF(task, struct real_env, poll);
    run_poll(real->run);
    if (real->rank_mesh)
        rank_mesh_heartbeat(real->rank_mesh);
    if (real->run->over)
        loop_exit(real->loop);
    else
        scheduler_after(&real->loop->thread_context.scheduler, task, POLL_NS);
}

static void warn_of_what_is_not_applied(const struct scenario *scenario, struct run *run)
{
    struct buffer list = {0};
    buffer_append(&list, buffer_span(&scenario->model_keys));
    for (const struct fault_spec *fault = scenario->faults.items;
         fault < scenario->faults.items + scenario->faults.count; fault++) {
        struct span kind = text_choice_at(FAULT_KINDS, fault->kind);
        if (!fault_works_anywhere(fault))
            buffer_print(&list, "%sthe %.*s at %s", list.size ? ", " : "", (int)kind.size, kind.data, fault->origin);
    }
    if (list.size)
        run_warn(run, "not applied, since real cannot shape a network or its hosts: %s", buffer_text(&list));
    buffer_free(&list);
}

static void run_until_over(struct run_env *env, struct run *run)
{
    struct real_env *real = real_env_of(env);
    if (!real->run && env->rank == 0)
        warn_of_what_is_not_applied(real->scenario, run);
    real->run = run;
    scheduler_soon(&real->loop->thread_context.scheduler, &real->poll);
    loop_run(real->loop);
    scheduler_cancel(&real->loop->thread_context.scheduler, &real->poll);
}

static void start_measuring(struct run_env *env)
{
    struct real_env *real = real_env_of(env);
    real->measuring_since_ns = machine_monotonic_ns();
    for (unsigned i = 0; i < real->loop->io.thread_count; i++)
        real->thread_times_before_ns[i] = io_pool_thread_time_ns(&real->loop->io, i);
}

static void offer_io_thread(struct real_env *real, struct run *run, unsigned index)
{
    const struct run_env *env = &real->env;
    double share =
        ratio_of((double)(io_pool_thread_time_ns(&real->loop->io, index) - real->thread_times_before_ns[index]),
                 (double)(machine_monotonic_ns() - real->measuring_since_ns));
    const char *which = real->loop->io.thread_count == 1 ? "the" : index == 0 ? "the first" : "an";
    if (env->on_one_machine)
        run_offer_bottleneck(run, share, "%s I/O thread %s", which,
                             !env->is_forked  ? "that all peers share"
                             : env->rank == 0 ? "of the clients"
                                              : "of peer 0");
    else
        run_offer_bottleneck(run, share, "%s I/O thread of rank %u", which, env->rank);
}

static void report_ranks(struct real_env *real, struct run *run)
{
    struct buffer machines = {0};
    rank_mesh_describe_machines(real->rank_mesh, &machines);
    run_set_detail(run, "machine", buffer_text(&machines));
    run_set_metric(run, "ranks", real->env.rank_count);
    buffer_free(&machines);
}

static void report(struct run_env *env, struct run *run)
{
    struct real_env *real = real_env_of(env);
    for (unsigned i = 0; i < real->loop->io.thread_count; i++)
        offer_io_thread(real, run, i);
    if (!env->on_one_machine && env->rank == 0)
        report_ranks(real, run);
    run_set_detail(run, "security", real->allow_plaintext ? "none" : "noise");
    if (real->device) {
        struct buffer names = {0}, precision = {0};
        device_describe(real->device, &names);
        buffer_append(&precision, text_choice_at(PRECISION_NAMES, (int)real->device->precision));
        run_set_detail(run, "device", buffer_text(&names));
        run_set_detail(run, "precision", buffer_text(&precision));
        buffer_free(&names);
        buffer_free(&precision);
        run_set_metric(run, "device_memory_bytes", (double)device_peak_bytes(real->device));
    }
    if (!run->over && !real->rank_mesh)
        scheduler_soon(&real->loop->thread_context.scheduler, &real->poll);
}

static void close_rank_mesh(struct run_env *env)
{
    struct real_env *real = real_env_of(env);
    if (real->rank_mesh)
        rank_mesh_close(real->rank_mesh);
    real->rank_mesh = NULL;
}

static void close_env(struct run_env *env)
{
    struct real_env *real = real_env_of(env);
    close_rank_mesh(env);
    if (real->loop)
        loop_destroy(real->loop);
    if (real->device)
        device_close(real->device);
    for (uint32_t peer = 0; peer < real->scenario->peer_count; peer++)
        buffer_free(&real->peers[peer].addresses);
    free(real->peers);
    free(real);
}

static const struct run_env_ops ENV_OPS = {
    .start = start,
    .stop = stop,
    .introduce = introduce,
    .is_reachable = is_reachable,
    .open_transport = open_transport,
    .run_loop = run_until_over,
    .start_measuring = start_measuring,
    .report = report,
    .before_exit = close_rank_mesh,
    .close = close_env,
    .send_message = send_to_rank,
};

bool security_parse(const char *text, bool *allow_plaintext, struct error *error)
{
    int choice;
    if (!text_choose("noise|none", text, &choice, error))
        return FAIL_WITHIN(error, "--security");
    *allow_plaintext = choice == 1;
    return true;
}

static bool read_options(const struct run_env_options *options, struct device_choice *choice, bool *allow_plaintext,
                         struct error *error)
{
    if (!device_choice_parse(choice, options->device ? options->device : "auto", error))
        return FAIL_WITHIN(error, "--device");
    return device_choice_set_precision(choice, options->precision, error) &&
           security_parse(options->security ? options->security : "noise", allow_plaintext, error);
}

// Opens the GPU of the second of two processes that want one each: the second GPU that --device names, or GPU 1 if it
// names none. Returns NULL if there is no such GPU.
static struct device *open_second_gpu(struct device_choice choice)
{
    struct error ignored;
    if (choice.kind == CHOOSE_CPU || choice.index_count == 1)
        return NULL;
    choice.kind = CHOOSE_CUDA;
    choice.indices[0] = choice.index_count ? choice.indices[1] : 1;
    choice.index_count = 1;
    return device_open(choice, &ignored);
}

static bool open_device(struct real_env *real, struct device_choice choice, struct error *error)
{
    struct requirements requirements = real->scenario->workload->requirements(real->scenario->params);
    bool is_second = requirements.device_per_peer && real->env.is_forked && real->env.rank > 0;
    real->has_own_gpu = is_second && (real->device = open_second_gpu(choice));
    if (requirements.device_per_peer)
        choice.index_count = MIN(choice.index_count, 1);
    error->message[0] = '\0';
    if (!real->device && !(real->device = device_open(choice, error)))
        return false;
    if (choice.kind == CHOOSE_AUTO && !is_second)
        log_info("device: %s, since %s", real->device->name, error->message);
    double expected_s = requirements.flops / (FLOPS_PER_CORE * machine_cores());
    if (!real->device->is_gpu && expected_s > 60 && requirements.to_shorten)
        log_info("this may take about %.0f minutes here; %s, and Ctrl-C keeps what has been measured",
                 ceil(expected_s / 60), requirements.to_shorten);
    return true;
}

// Connects the ranks. They compare a hash of the version, the security setting and the scenario, since all must execute
// the same run.
static struct rank_mesh *connect_ranks(struct real_env *real, const struct launch *launch, struct error *error)
{
    struct buffer text = {0};
    uint8_t digest[SHA256_BYTES];
    buffer_print(&text, "%s %s %d\n", APIARY_VERSION, APIARY_COMMIT, real->allow_plaintext);
    scenario_write(real->scenario, &text);
    digest_sha256(digest, buffer_span(&text), (struct span){0});
    text.size = 0;
    for (size_t i = 0; i < sizeof digest; i++)
        buffer_print(&text, "%02x", digest[i]);
    struct rank_mesh *rank_mesh = rank_mesh_connect(&real->env, launch, buffer_text(&text), error);
    buffer_free(&text);
    real->env.opened_ns = machine_monotonic_ns();
    return rank_mesh;
}

static bool find_other_processes(struct real_env *real, const struct launch *launch, struct error *error)
{
    if (launch->rank_count > 1)
        return (real->rank_mesh = connect_ranks(real, launch, error)) != NULL;
    return !real->scenario->workload->isolates_first_peer ||
           (real->rank_mesh = rank_mesh_fork(&real->env, error)) != NULL;
}

static void report_failure_to_rank_zero(struct real_env *real, struct error *error)
{
    if (!real->env.is_forked)
        error_prefix(error, "rank %u", real->env.rank);
    json_t *message = json_pack("{s:{}, s:{s:o}}", "metrics", "details", "error", json_text(error->message));
    rank_mesh_send(real->rank_mesh, 0, message);
    json_decref(message);
    if (real->env.is_forked)
        _exit(EXIT_FAILED);
}

static unsigned count_io_threads(const struct scenario *scenario, bool hosts_peer_apart)
{
    unsigned wanted = scenario->io_threads == UNSET_COUNT ? IO_THREADS_AUTO : (unsigned)scenario->io_threads;
    return io_threads_resolve_within(wanted,
                                     hosts_peer_apart ? run_env_first_peer_io_threads_max(scenario) : IO_THREADS_MAX);
}

static struct run_env *open_env(const struct scenario *scenario, const struct run_env_options *options,
                                struct error *error)
{
    static const struct rank_mesh_events EVENTS = {on_rank_message, on_rank_lost};
    struct real_env *real = NEW(struct real_env);
    struct run_env *env = &real->env;
    *real = (struct real_env){.env = {.ops = &ENV_OPS,
                                      .rank_count = 1,
                                      .on_one_machine = true,
                                      .host = "127.0.0.1",
                                      .opened_ns = machine_monotonic_ns()},
                              .scenario = scenario,
                              .peers = NEW_ARRAY(struct peer_entry, scenario->peer_count),
                              .poll.run = poll_run};
    struct device_choice choice = {0};
    bool opened = read_options(options, &choice, &real->allow_plaintext, error) &&
                  find_other_processes(real, &options->launch, error);
    bool hosts_peer_apart = scenario->workload->isolates_first_peer && run_env_rank_of(env, scenario, 0) == env->rank;
    bool needs_device = hosts_peer_apart || scenario->workload->needs_device ||
                        (scenario->workload->takes_named_gpu && choice.kind == CHOOSE_CUDA) ||
                        scenario->workload->requirements(scenario->params).device_per_peer;
    opened = opened && (!needs_device || open_device(real, choice, error)) &&
             (real->loop = loop_create(real->device, count_io_threads(scenario, hosts_peer_apart), error));
    if (!opened && env->rank > 0)
        report_failure_to_rank_zero(real, error);
    if (!opened) {
        close_env(env);
        return NULL;
    }
    env->thread_context = &real->loop->thread_context;
    env->gpu = real->device && real->device->is_gpu ? real->device : NULL;
    env->precision = choice.precision;
    env->io_threads = env->first_peer_io_threads = real->loop->io_thread_count;
    if (real->rank_mesh)
        rank_mesh_listen(real->rank_mesh, real->loop->events, &EVENTS, real);
    start_measuring(env);
    return env;
}

static bool try_device_and_transports(struct device_choice choice, unsigned transports, bool on_one_machine,
                                      struct error *error)
{
    struct transport_site site = {device_open(choice, error), on_one_machine};
    site.on_one_device = on_one_machine && transports & 1U << TRANSPORT_NCCL && !open_second_gpu(choice);
    for (enum tensor_transport_kind kind = TRANSPORT_TCP + 1; site.device && kind < TRANSPORT_COUNT; kind++)
        if (transports & 1U << kind && !tensor_transport_open(kind, &site, error))
            return run_env_refuse_transport(kind, error);
    return site.device != NULL;
}

// Checks that the device and the transports can be opened. This happens in a child process, because CUDA does not work
// in a fork of a process that has used it.
static bool probe_device(struct device_choice choice, unsigned transports, bool on_one_machine, struct error *error)
{
    struct rank_link prober;
    if (!rank_link_fork(&prober, error))
        return false;
    if (!prober.child) {
        if (try_device_and_transports(choice, transports, on_one_machine, error))
            error->message[0] = '\0';
        _exit(write(prober.socket, error, sizeof *error) < 0);
    }
    if (read(prober.socket, error, sizeof *error) != sizeof *error)
        error_set(error, "the process that opened the device has died");
    rank_link_close(&prober);
    return !error->message[0];
}

static double memory_bytes(const struct scenario *scenario)
{
    struct requirements requirements = scenario->workload->requirements(scenario->params);
    return requirements.state_bytes + requirements.tensor_bytes + BYTES_PER_PEER * scenario->peer_count;
}

static bool check(const struct scenario *scenario, const struct run_env_options *options, struct error *error)
{
    struct device_choice choice;
    bool allow_plaintext;
    uint32_t ranks = MAX(options->launch.rank_count, 1);
    if (ranks > scenario->peer_count)
        return FAIL(error, "there are %u ranks for %u peers; start no more ranks than peers", ranks,
                    scenario->peer_count);
    // If the workload gives its first peer a process of its own, only that rank, the last, needs the GPU.
    unsigned transports = scenario->workload->requirements(scenario->params).transports & ~(1U << TRANSPORT_TCP);
    bool may_use_device = !scenario->workload->isolates_first_peer || options->launch.rank + 1 == ranks;
    if (!read_options(options, &choice, &allow_plaintext, error) ||
        (((choice.kind == CHOOSE_CUDA && may_use_device) || transports) &&
         !probe_device(choice, transports, ranks == 1, error)) ||
        !run_env_check_memory(scenario, memory_bytes(scenario) / ranks, "make it smaller, or run it in sim", error))
        return false;
    // Count a listening socket for each peer, plus room for connections.
    size_t allowed = machine_raise_descriptor_limit(),
           needed = 3 * (size_t)scenario->peer_count / ranks / 2 + ranks + 128;
    return needed <= allowed || FAIL(error,
                                     "%u peers need at least %zu open files, and the hard limit is %zu; raise it with "
                                     "ulimit -Hn, or run it in sim",
                                     scenario->peer_count, needed, allowed);
}

const struct run_backend REAL_BACKEND = {
    .name = "real", .takes_ranks = true, .check = check, .memory_bytes = memory_bytes, .open = open_env};

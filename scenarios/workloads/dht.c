// The DHT workload, hivemind's DHT benchmark: the peers join, the second to last declares experts, and the last looks
// them up. Rank 0 tells each peer when to act, and the process that hosts the peer reports when it is done.
#include "base/table.h"
#include "net/moe/directory.h"
#include "scenarios/runner/run.h"

#include <stdlib.h>

#define GRID_SIDE 1000
#define JOIN_WARNINGS_MAX 3
// Measured with dht_100k and dht_1024peers.
#define BYTES_PER_PEER 11e3
#define BYTES_PER_EXPERT 5e3

enum {
    PHASE_JOIN,
    PHASE_STORE,
    PHASE_WAIT,
    PHASE_GET
};

struct dht_params {
    uint64_t num_peers, initial_peers, num_experts, expert_batch_size, join_concurrency;
    double wait_after_request_s, wait_before_read_s, wait_timeout_s, expiration_s;
};

#define P struct dht_params
static const struct field PARAMS[] = {
    {COUNT_FIELD("num_peers", P, num_peers), .fallback = "32", .least = 2, .most = 1e9, .help = "peers in the swarm"},
    {COUNT_FIELD("initial_peers", P, initial_peers), .fallback = "1", .least = 1, .most = 1000,
     .help = "through how many earlier peers each one joins"},
    {COUNT_FIELD("num_experts", P, num_experts), .fallback = "256", .least = 1, .most = 1e8,
     .help = "experts that are declared and then looked up"},
    {COUNT_FIELD("expert_batch_size", P, expert_batch_size), .fallback = "32", .least = 1, .most = 1e8,
     .help = "experts in one call"},
    {QUANTITY_FIELD("wait_after_request", P, wait_after_request_s, UNIT_SECONDS), .fallback = "0 s",
     .help = "pause after each call"},
    {QUANTITY_FIELD("wait_before_read", P, wait_before_read_s, UNIT_SECONDS), .fallback = "0 s",
     .help = "pause between the stores and the gets"},
    {QUANTITY_FIELD("wait_timeout", P, wait_timeout_s, UNIT_SECONDS), .fallback = "5 s", .least = 1e-6,
     .help = "how long one call may take"},
    {QUANTITY_FIELD("expiration", P, expiration_s, UNIT_SECONDS), .fallback = "300 s",
     .help = "how long the records live"},
    {COUNT_FIELD("join_concurrency", P, join_concurrency), .fallback = "1", .least = 1,
     .help = "how many peers join at a time"},
    {"random_seed", FIELD_OTHER},
    {0},
};
#undef P

static const struct metric_spec METRICS[] = {
    {"join_time_s", UNIT_SECONDS, true},
    {"failed_joins", UNIT_COUNT},
    {"client_peers", UNIT_COUNT},
    {"stores", UNIT_COUNT, true},
    {"store_success_rate", UNIT_FRACTION, true},
    {"store_time_s", UNIT_SECONDS},
    {"mean_store_time_s", UNIT_SECONDS, true},
    LATENCY_METRICS("store", false),
    {"gets", UNIT_COUNT, true},
    {"get_success_rate", UNIT_FRACTION, true},
    {"get_time_s", UNIT_SECONDS},
    {"mean_get_time_s", UNIT_SECONDS, true},
    LATENCY_METRICS("get", false),
    {"messages_per_lookup", UNIT_NUMBER},
    {"node_survival_rate", UNIT_FRACTION, true},
    {0},
};

struct dht_peer {
    struct benchmark *benchmark;
    struct dht *dht;
    bool holds_join_slot; // it occupies one of the join_concurrency slots
    bool joined;
    bool listed; // it is in `bootstrap_peers`
};

struct batch {
    struct peer_id server;
    double expiration_s;
};

// Statistics of either the stores or the gets.
struct requests {
    uint64_t count, successes;
    struct samples durations_s;
    double total_s;
};

struct benchmark {
    struct run *run;
    const struct dht_params *params;
    struct random random;
    struct dht_peer *peers;
    ARRAY(uint32_t) bootstrap_peers; // reachable peers that were up when last seen
    uint32_t next_to_join, joins_in_progress;
    uint64_t failed_joins, client_peers;
    double join_time_s;

    struct arena arena;
    const char **uids;
    struct batch *batches;
    size_t batch_count, next_batch;
    struct task step;
    bool is_requesting; // this process hosts the phase's writer or reader, which has not finished
    bool in_request;
    int64_t request_started_ns;
    struct dht_status before_request;
    struct requests stores, gets;
    uint64_t lookups, find_calls, expired_gets, verdicts[DHT_VERDICT_COUNT];
};

static uint32_t writer_of(const struct benchmark *benchmark)
{
    return (uint32_t)benchmark->params->num_peers - 2;
}

static uint32_t reader_of(const struct benchmark *benchmark)
{
    return (uint32_t)benchmark->params->num_peers - 1;
}

static bool is_needed(const struct benchmark *benchmark, uint32_t peer)
{
    return peer == reader_of(benchmark) || (peer == writer_of(benchmark) && benchmark->run->phase <= PHASE_STORE);
}

static bool is_text(const void *item, const void *text)
{
    return strcmp(item, text) == 0;
}

static void generate_experts(struct benchmark *benchmark)
{
    struct random random = random_stream(benchmark->run->scenario->seed, "experts", 0);
    struct table seen = {0};
    benchmark->uids = ARENA_ARRAY(&benchmark->arena, const char *, benchmark->params->num_experts);
    for (size_t count = 0; count < benchmark->params->num_experts;) {
        unsigned cell = (unsigned)random_below(&random, (uint64_t)GRID_SIDE * GRID_SIDE * GRID_SIDE);
        char *uid = arena_print(&benchmark->arena, "expert.%u.%u.%u", cell / GRID_SIDE / GRID_SIDE,
                                cell / GRID_SIDE % GRID_SIDE, cell % GRID_SIDE);
        if (!table_find(&seen, hash_word(cell), is_text, uid)) {
            table_add(&seen, hash_word(cell), uid);
            benchmark->uids[count++] = uid;
        }
    }
    table_free(&seen);
    benchmark->batch_count = divide_up(benchmark->params->num_experts, benchmark->params->expert_batch_size);
    benchmark->batches = ARENA_ARRAY(&benchmark->arena, struct batch, benchmark->batch_count);
    for (size_t i = 0; i < benchmark->batch_count; i++) {
        uint8_t key[ED25519_KEY_BYTES];
        random_bytes(&random, key, sizeof key);
        benchmark->batches[i].server = peer_id_from_ed25519(key);
    }
}

static void step_soon(struct benchmark *benchmark)
{
    if (!task_is_scheduled(&benchmark->step))
        run_after_pause(benchmark->run, &benchmark->step, 0);
}

static void release_join_slot(struct dht_peer *dht_peer)
{
    struct benchmark *benchmark = dht_peer->benchmark;
    if (dht_peer->holds_join_slot) {
        dht_peer->holds_join_slot = false;
        run_send_to_rank_zero(benchmark->run, json_pack("{s:b}", "joined", true));
    }
    step_soon(benchmark);
}

static void on_joined(void *context, struct dht_joined joined)
{
    struct dht_peer *dht_peer = context;
    struct benchmark *benchmark = dht_peer->benchmark;
    uint32_t peer = (uint32_t)(dht_peer - benchmark->peers);
    if (!run_peer_is_up(benchmark->run, peer))
        return;
    dht_peer->joined = !joined.error;
    if (joined.warning && benchmark->client_peers++ == 0)
        run_warn(benchmark->run, "peer %u, and any like it: %s", peer, joined.warning);
    if (joined.error) {
        run_peer_stop(benchmark->run, peer);
        if (benchmark->failed_joins++ < JOIN_WARNINGS_MAX && !is_needed(benchmark, peer))
            run_warn(benchmark->run, "peer %u cannot join: %s", peer, joined.error);
        if (is_needed(benchmark, peer))
            run_fail(benchmark->run, "peer %u cannot join: %s", peer, joined.error);
    }
    release_join_slot(dht_peer);
}

// Chosen peers move to the front of the list, so that none is chosen twice.
static size_t draw_initial_peers(struct benchmark *benchmark, uint32_t peer, struct peer_id *ids)
{
    size_t count = 0;
    while (count < MIN(benchmark->params->initial_peers, benchmark->bootstrap_peers.count)) {
        uint32_t *list = benchmark->bootstrap_peers.items;
        size_t place = count + random_below(&benchmark->random, benchmark->bootstrap_peers.count - count);
        uint32_t other = list[place];
        if (other == peer || !run_peer_is_alive(benchmark->run, other)) {
            benchmark->peers[other].listed = false;
            list[place] = list[--benchmark->bootstrap_peers.count];
            continue;
        }
        list[place] = list[count];
        list[count] = other;
        ids[count++] = run_peer_introduce(benchmark->run, peer, other);
    }
    return count;
}

static void add_bootstrap_peer(struct benchmark *benchmark, uint32_t peer)
{
    if (!benchmark->peers[peer].listed) {
        benchmark->peers[peer].listed = true;
        *ARRAY_APPEND(benchmark->bootstrap_peers) = peer;
    }
}

static void start_peer(void *state, uint32_t peer)
{
    struct benchmark *benchmark = state;
    struct dht_peer *dht_peer = &benchmark->peers[peer];
    struct world *world = run_peer_start(benchmark->run, peer, true);
    if (!world)
        return;
    struct dht_options options = dht_default_options();
    options.call_timeout_ns = to_ns(benchmark->params->wait_timeout_s);
    options.lifetime_limit_s = MAX(options.lifetime_limit_s, 2 * benchmark->params->expiration_s);
    dht_peer->benchmark = benchmark;
    dht_peer->dht = dht_create(world, &options);
    struct peer_id *initial_peers = NEW_ARRAY(struct peer_id, benchmark->params->initial_peers);
    run_peer_join(benchmark->run, peer, dht_peer->dht, initial_peers,
                  draw_initial_peers(benchmark, peer, initial_peers), on_joined, dht_peer);
    free(initial_peers);
    if (run_peer_is_reachable(benchmark->run, peer))
        run_send_to_all(benchmark->run, json_pack("{s:I}", "entrance", (json_int_t)peer));
}

static void end_request(struct benchmark *benchmark, struct requests *requests, size_t count, size_t successes)
{
    double duration_s = to_seconds(run_now_ns(benchmark->run) - benchmark->request_started_ns);
    requests->count += count;
    requests->successes += successes;
    requests->total_s += duration_s;
    samples_add(&requests->durations_s, duration_s);
    benchmark->in_request = false;
    run_advance(benchmark->run,
                MIN(benchmark->params->expert_batch_size,
                    benchmark->params->num_experts - benchmark->next_batch * benchmark->params->expert_batch_size));
    benchmark->next_batch++;
    run_after_pause(benchmark->run, &benchmark->step, benchmark->params->wait_after_request_s);
}

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    struct benchmark *benchmark = context;
    struct dht_status status = dht_status(benchmark->peers[writer_of(benchmark)].dht);
    uint64_t stored_before = benchmark->verdicts[DHT_STORED];
    for (size_t i = 0; i < count; i++)
        benchmark->verdicts[verdicts[i]]++;
    benchmark->lookups += status.lookups - benchmark->before_request.lookups;
    benchmark->find_calls += status.find_calls - benchmark->before_request.find_calls;
    end_request(benchmark, &benchmark->stores, count, benchmark->verdicts[DHT_STORED] - stored_before);
}

static void on_found(void *context, const struct peer_id *servers, size_t count)
{
    struct benchmark *benchmark = context;
    const struct batch *batch = &benchmark->batches[benchmark->next_batch];
    size_t found = 0, wrong = 0;
    for (size_t i = 0; i < count; i++) {
        found += servers[i].size > 0;
        wrong += servers[i].size > 0 && !peer_id_equal(&servers[i], &batch->server);
    }
    if (world_unix_time_s(dht_world(benchmark->peers[reader_of(benchmark)].dht)) > batch->expiration_s)
        benchmark->expired_gets += count - found;
    end_request(benchmark, &benchmark->gets, count, found - wrong);
    if (wrong)
        run_fail(benchmark->run, "the DHT gave a wrong server for %zu experts", wrong);
}

// If the peer is down, its request starts once it has joined again.
static void start_request(struct benchmark *benchmark, uint32_t peer)
{
    const struct dht_peer *dht_peer = &benchmark->peers[peer];
    if (!run_peer_is_up(benchmark->run, peer) || !dht_peer->joined)
        return;
    size_t first = benchmark->next_batch * benchmark->params->expert_batch_size;
    size_t count = MIN(benchmark->params->expert_batch_size, benchmark->params->num_experts - first);
    struct batch *batch = &benchmark->batches[benchmark->next_batch];
    benchmark->in_request = true;
    benchmark->before_request = dht_status(dht_peer->dht);
    benchmark->request_started_ns = run_now_ns(benchmark->run);
    if (benchmark->run->phase == PHASE_GET) {
        experts_find(dht_peer->dht, benchmark->uids + first, count, on_found, benchmark);
        return;
    }
    batch->expiration_s = world_unix_time_s(dht_world(dht_peer->dht)) + benchmark->params->expiration_s;
    experts_declare(dht_peer->dht, benchmark->uids + first, count, &batch->server, batch->expiration_s, on_stored,
                    benchmark);
}

// Peers join one at a time until there is a bootstrap peer. Otherwise each would start a separate swarm.
static void let_peers_join(struct benchmark *benchmark)
{
    while (benchmark->joins_in_progress <
               (benchmark->bootstrap_peers.count ? benchmark->params->join_concurrency : 1) &&
           benchmark->next_to_join < benchmark->params->num_peers && !benchmark->run->finished) {
        uint32_t peer = benchmark->next_to_join++;
        benchmark->joins_in_progress++;
        run_send_to_host_of(benchmark->run, peer, json_pack("{s:I}", "join", (json_int_t)peer));
    }
}

static uint32_t requester_of(const struct benchmark *benchmark)
{
    return benchmark->run->phase == PHASE_STORE ? writer_of(benchmark) : reader_of(benchmark);
}

static void begin_phase(struct benchmark *benchmark, int phase)
{
    run_begin_phase(benchmark->run, phase, phase == PHASE_WAIT ? 0 : benchmark->params->num_experts, "experts");
    if (phase == PHASE_WAIT)
        run_after_pause(benchmark->run, &benchmark->step, benchmark->params->wait_before_read_s);
    else
        run_send_to_host_of(benchmark->run, requester_of(benchmark), json_pack("{s:b}", "request", true));
}

// The reader is told when each batch expires, so that it can distinguish a late read from a lost record.
static void end_requests(struct benchmark *benchmark)
{
    benchmark->is_requesting = false;
    if (benchmark->run->phase == PHASE_GET) {
        run_finish(benchmark->run);
        return;
    }
    json_t *expirations = json_array();
    for (size_t i = 0; i < benchmark->batch_count; i++)
        json_array_append_new(expirations, json_real(benchmark->batches[i].expiration_s));
    run_send_to_all(benchmark->run, json_pack("{s:o}", "stored", expirations));
}

static void step(struct task *task)
{
    struct benchmark *benchmark = CONTAINER_OF(task, struct benchmark, step);
    struct run *run = benchmark->run;
    if (run->finished || benchmark->in_request)
        return;
    if (benchmark->is_requesting && benchmark->next_batch < benchmark->batch_count) {
        start_request(benchmark, requester_of(benchmark));
    } else if (benchmark->is_requesting) {
        end_requests(benchmark);
    } else if (run_is_rank_zero(run) && run->phase == PHASE_WAIT) {
        begin_phase(benchmark, PHASE_GET);
    } else if (run_is_rank_zero(run) && run->phase == PHASE_JOIN) {
        let_peers_join(benchmark);
        benchmark->join_time_s = to_seconds(run_now_ns(run) - run->phase_started_ns);
        if (benchmark->joins_in_progress == 0)
            begin_phase(benchmark, PHASE_STORE);
    }
}

static void on_message(void *state, const json_t *message)
{
    struct benchmark *benchmark = state;
    struct run *run = benchmark->run;
    const json_t *expirations = json_object_get(message, "stored");
    uint32_t peer;
    if (message_get_peer(run, message, "entrance", &peer)) {
        add_bootstrap_peer(benchmark, peer);
    } else if (message_get_peer(run, message, "join", &peer)) {
        benchmark->peers[peer].holds_join_slot = true;
        start_peer(benchmark, peer);
    } else if (json_object_get(message, "joined")) {
        benchmark->joins_in_progress--;
        run_advance(run, 1);
        step_soon(benchmark);
    } else if (json_object_get(message, "request")) {
        benchmark->is_requesting = true;
        benchmark->next_batch = 0;
        run_after_pause(run, &benchmark->step, 0);
    } else if (expirations) {
        for (size_t i = 0; i < benchmark->batch_count; i++)
            benchmark->batches[i].expiration_s = json_number_value(json_array_get(expirations, i));
        if (run_is_rank_zero(run))
            begin_phase(benchmark, PHASE_WAIT);
    }
}

static void *begin(struct run *run)
{
    struct benchmark *benchmark = NEW(struct benchmark);
    *benchmark = (struct benchmark){.run = run,
                                    .params = run->scenario->params,
                                    .random = random_stream(run->scenario->seed, "initial peers", 0),
                                    .peers = NEW_ARRAY(struct dht_peer, run->scenario->peer_count),
                                    .step.run = step};
    generate_experts(benchmark);
    run_after_pause(run, &benchmark->step, 0);
    run_begin_phase(run, PHASE_JOIN, run->scenario->peer_count, "peers");
    return benchmark;
}

static void peer_lost(void *state, uint32_t peer, bool permanent)
{
    struct benchmark *benchmark = state;
    release_join_slot(&benchmark->peers[peer]);
    if (permanent && is_needed(benchmark, peer) && !run_peer_is_up(benchmark->run, peer))
        run_fail(benchmark->run, "a fault has crashed peer %u for good, and it is the one that %s the experts", peer,
                 peer == reader_of(benchmark) ? "looks up" : "declares");
}

static void peer_stopped(void *state, uint32_t peer)
{
    struct dht_peer *dht_peer = &((struct benchmark *)state)->peers[peer];
    dht_free(dht_peer->dht);
    dht_peer->dht = NULL;
    dht_peer->joined = false;
}

static void merge(void *state, struct stats_merge *merge)
{
    struct benchmark *benchmark = state;
    struct requests *kinds[] = {&benchmark->stores, &benchmark->gets};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        merge_count(merge, &kinds[i]->count);
        merge_count(merge, &kinds[i]->successes);
        merge_sum(merge, &kinds[i]->total_s);
        merge_samples(merge, &kinds[i]->durations_s);
    }
    uint64_t *counts[] = {&benchmark->failed_joins, &benchmark->client_peers, &benchmark->lookups,
                          &benchmark->find_calls, &benchmark->expired_gets};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        merge_count(merge, counts[i]);
    for (size_t i = 0; i < DHT_VERDICT_COUNT; i++)
        merge_count(merge, &benchmark->verdicts[i]);
}

static void report_requests(struct run *run, const char *kind, struct requests *requests)
{
    struct arena names = {0};
    run_set_metric(run, arena_print(&names, "%ss", kind), (double)requests->count);
    run_set_metric(run, arena_print(&names, "%s_success_rate", kind),
                   ratio_of((double)requests->successes, (double)requests->count));
    run_set_metric(run, arena_print(&names, "%s_time_s", kind), requests->total_s);
    run_set_metric(run, arena_print(&names, "mean_%s_time_s", kind),
                   ratio_of(requests->total_s, (double)requests->count));
    run_set_latencies(run, kind, &requests->durations_s);
    arena_free(&names);
}

static void report(void *state)
{
    struct benchmark *benchmark = state;
    struct run *run = benchmark->run;
    if (!run_is_rank_zero(run))
        return;
    size_t alive = 0;
    for (uint32_t peer = 0; peer < benchmark->next_to_join; peer++)
        alive += run_peer_is_alive(run, peer);
    run_set_metric(run, "join_time_s", benchmark->join_time_s);
    run_set_metric(run, "failed_joins", (double)benchmark->failed_joins);
    run_set_metric(run, "client_peers", (double)benchmark->client_peers);
    report_requests(run, "store", &benchmark->stores);
    report_requests(run, "get", &benchmark->gets);
    run_set_metric(run, "messages_per_lookup", ratio_of(2 * (double)benchmark->find_calls, (double)benchmark->lookups));
    run_set_metric(run, "node_survival_rate", ratio_of((double)alive, benchmark->next_to_join));
    for (enum dht_verdict verdict = DHT_STORED + 1; verdict < DHT_VERDICT_COUNT; verdict++)
        if (benchmark->verdicts[verdict])
            run_warn(run, "%.0f records were not stored: %s", (double)benchmark->verdicts[verdict],
                     dht_verdict_text(verdict));
    if (benchmark->expired_gets)
        run_warn(run, "%.0f records expired before they were read; raise expiration, which is %s",
                 (double)benchmark->expired_gets, unit_format(UNIT_SECONDS, benchmark->params->expiration_s).text);
}

static void end(void *state)
{
    struct benchmark *benchmark = state;
    scheduler_cancel(&benchmark->run->env->thread_context->scheduler, &benchmark->step);
    samples_free(&benchmark->stores.durations_s);
    samples_free(&benchmark->gets.durations_s);
    arena_free(&benchmark->arena);
    free(benchmark->bootstrap_peers.items);
    free(benchmark->peers);
    free(benchmark);
}

static bool prepare(void *params, uint32_t *peer_count, const char **faulty_key, struct error *error)
{
    (void)faulty_key;
    (void)error;
    *peer_count = (uint32_t)((const struct dht_params *)params)->num_peers;
    return true;
}

static struct requirements requirements(const void *untyped)
{
    const struct dht_params *params = untyped;
    return (struct requirements){.state_bytes = BYTES_PER_PEER * (double)params->num_peers +
                                                BYTES_PER_EXPERT * (double)params->num_experts};
}

static bool is_fault_exempt(const void *params, uint32_t peer)
{
    return peer + 2 >= ((const struct dht_params *)params)->num_peers;
}

const struct workload DHT_WORKLOAD = {
    .name = "dht",
    .phases = "join|store|wait|get",
    .params = PARAMS,
    .params_size = sizeof(struct dht_params),
    .metrics = METRICS,
    .prepare = prepare,
    .requirements = requirements,
    .is_fault_exempt = is_fault_exempt,
    .begin = begin,
    .peer_lost = peer_lost,
    .peer_stopped = peer_stopped,
    .peer_back = start_peer,
    .on_message = on_message,
    .merge = merge,
    .report = report,
    .end = end,
};

#include "scenarios/workloads/throughput.h"

#include <stdlib.h>

#define BYTES_PER_CLIENT 4e3
// Dense requests and replies that a server holds, besides the weights.
#define SERVER_HELD_BYTES (1.0 * GIB)

#define P struct throughput_params
static const struct field PARAMS[] = {
    {COUNT_FIELD("num_experts", P, num_experts), .fallback = "16", .least = 1, .most = 1e6,
     .help = "experts on the server"},
    {COUNT_FIELD("num_clients", P, num_clients), .fallback = "128", .least = 1, .most = 1e7,
     .help = "clients, each with one call at a time"},
    {COUNT_FIELD("num_batches_per_client", P, num_batches_per_client), .fallback = "16", .least = 1, .most = 1e9,
     .help = "batches that each client sends"},
    {TYPED_FIELD("backprop", FIELD_BOOL, P, backprop), .fallback = "true",
     .help = "follow each forward call with a backward one"},
    {COUNT_FIELD("num_handlers", P, num_handlers), .least = 1,
     .help = "the most I/O threads for the server; default half the clients"},
    {TYPED_FIELD("expert_cls", FIELD_CHOICE, P, expert_cls), .choices = EXPERT_KINDS, .fallback = "ffn",
     .help = "the class of the experts, such as ffn, transformer or nop"},
    {COUNT_FIELD("hid_dim", P, hid_dim), .fallback = "1024", .least = 1, .most = 65536,
     .help = "hidden size of an expert"},
    {COUNT_FIELD("batch_size", P, batch_size), .fallback = "2048", .least = 1, .most = 1e7,
     .help = "samples in one call"},
    {COUNT_FIELD("max_batch_size", P, max_batch_size), .least = 1, .most = 4e7,
     .help = "the most samples that the server merges; default 4 x batch_size"},
    {QUANTITY_FIELD("duration", P, duration_s, UNIT_SECONDS), .least = 1e-6, .help = "no call starts after this time"},
    {0},
};
#undef P

static const struct metric_spec METRICS[] = {
    {"samples", UNIT_COUNT, true},
    {"samples_per_s", UNIT_PER_S, true},
    {"serve_time_s", UNIT_SECONDS, true},
    {"server_startup_s", UNIT_SECONDS, true},
    {"server_startup_experts_s", UNIT_SECONDS},
    {"server_startup_networking_s", UNIT_SECONDS},
    LATENCY_METRICS("request", true),
    {"mean_batch_size", UNIT_NUMBER, true},
    {"device_utilization", UNIT_FRACTION, true},
    {"gflops", UNIT_GFLOPS, true},
    {"device_memory_bytes", UNIT_BYTES},
    {"server_io_threads", UNIT_COUNT},
    {"failed_requests", UNIT_COUNT, true},
    {"checked_replies", UNIT_COUNT, true},
    {0},
};

// A side is NULL if it is in another process.
struct sides {
    struct server_side *server_side;
    struct client_side *client_side;
};

static struct expert_spec spec_of(const struct throughput_params *params)
{
    return (struct expert_spec){
        .kind = (enum expert_kind)params->expert_cls, .hidden = params->hid_dim, .optimizer.kind = OPTIMIZER_ADAM};
}

struct expert_spec throughput_expert_spec(const struct run *run)
{
    struct expert_spec spec = spec_of(run->scenario->params);
    spec.seed = run->scenario->seed;
    spec.shadow = run->env->shadow_payloads;
    return spec;
}

double throughput_device_bytes(const struct throughput_params *params)
{
    struct expert_spec spec = spec_of(params);
    return (params->backprop ? 3 : 1) * (double)params->num_experts * (double)expert_parameter_bytes(&spec) +
           expert_cost(&spec, params->backprop ? BACKWARD : FORWARD, params->max_batch_size, TRANSFORMER_POSITIONS)
               .workspace_bytes;
}

static bool prepare(void *untyped, uint32_t *peer_count, const char **faulty_key, struct error *error)
{
    struct throughput_params *params = untyped;
    if (params->num_handlers == UNSET_COUNT)
        params->num_handlers = MAX(params->num_clients / 2, 1);
    if (params->max_batch_size == UNSET_COUNT)
        params->max_batch_size = 4 * params->batch_size;
    *peer_count = (uint32_t)params->num_clients + 1;
    struct expert_spec spec = spec_of(params);
    *faulty_key = "hid_dim";
    if (!expert_spec_check(&spec, error))
        return false;
    *faulty_key = "max_batch_size";
    return params->max_batch_size >= params->batch_size ||
           FAIL(error, "max_batch_size is %.0f, so the server would refuse every batch of batch_size = %.0f",
                (double)params->max_batch_size, (double)params->batch_size);
}

static struct requirements requirements(const void *untyped)
{
    const struct throughput_params *params = untyped;
    struct expert_spec spec = spec_of(params);
    struct tensor_list batch = expert_schema(&spec, params->batch_size);
    double all_batches_bytes = (double)params->num_clients * (double)tensor_list_bytes(&batch);
    double flops = expert_cost(&spec, FORWARD, params->batch_size, TRANSFORMER_POSITIONS).flops;
    if (params->backprop)
        flops += expert_cost(&spec, BACKWARD, params->batch_size, TRANSFORMER_POSITIONS).flops;
    return (struct requirements){
        .state_bytes = BYTES_PER_CLIENT * (double)params->num_clients,
        .tensor_bytes =
            throughput_device_bytes(params) + 2 * all_batches_bytes + MIN(all_batches_bytes, SERVER_HELD_BYTES),
        .moved_bytes = (params->backprop ? 5 : 2) * all_batches_bytes * (double)params->num_batches_per_client,
        .flops = (double)params->num_clients * (double)params->num_batches_per_client * flops,
        .to_shorten = isnan(params->duration_s) ? "--num_batches_per_client 1 or --num_clients 8 shortens it" : NULL,
        .first_peer_io_threads_max = params->num_handlers,
    };
}

static bool is_fault_exempt(const void *params, uint32_t peer)
{
    (void)params;
    return peer == 0;
}

static void *begin(struct run *run)
{
    struct sides *sides = NEW(struct sides);
    if (run_is_rank_zero(run) || !run_is_local(run, 0)) {
        sides->client_side = client_side_begin(run);
        run_begin_phase(run, PHASE_JOIN, run->scenario->peer_count - 1, "clients");
    }
    if (run_is_local(run, 0))
        sides->server_side = server_side_begin(run);
    return sides;
}

static void peer_lost(void *state, uint32_t peer, bool permanent)
{
    struct sides *sides = state;
    if (peer == 0)
        server_side_lost(sides->server_side, permanent);
    else
        client_side_lost(sides->client_side, peer, permanent);
}

static void peer_stopped(void *state, uint32_t peer)
{
    if (peer == 0)
        server_side_stopped(((struct sides *)state)->server_side);
}

static void peer_back(void *state, uint32_t peer)
{
    struct sides *sides = state;
    if (peer == 0)
        server_side_start(sides->server_side);
    else
        client_side_start(sides->client_side, peer);
}

static void on_message(void *state, const json_t *message)
{
    struct sides *sides = state;
    if (sides->client_side)
        client_side_on_message(sides->client_side, message);
}

static void merge(void *state, struct stats_merge *merge)
{
    struct sides *sides = state;
    if (sides->client_side)
        client_side_merge(sides->client_side, merge);
}

static void report(void *state)
{
    struct sides *sides = state;
    if (sides->server_side)
        server_side_report(sides->server_side);
    if (sides->client_side)
        client_side_report(sides->client_side);
}

static void end(void *state)
{
    struct sides *sides = state;
    if (sides->server_side)
        server_side_end(sides->server_side);
    if (sides->client_side)
        client_side_end(sides->client_side);
    free(sides);
}

const struct workload THROUGHPUT_WORKLOAD = {
    .name = "throughput",
    .phases = "join|serve",
    .params = PARAMS,
    .params_size = sizeof(struct throughput_params),
    .metrics = METRICS,
    .isolates_first_peer = true,
    .prepare = prepare,
    .requirements = requirements,
    .is_fault_exempt = is_fault_exempt,
    .begin = begin,
    .peer_lost = peer_lost,
    .peer_stopped = peer_stopped,
    .peer_back = peer_back,
    .on_message = on_message,
    .merge = merge,
    .report = report,
    .end = end,
};

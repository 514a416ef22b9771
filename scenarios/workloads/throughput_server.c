// The server side of the throughput workload: runs the expert server on peer 0 and reports its metrics.
#include "net/moe/server.h"
#include "scenarios/workloads/reply_check.h"
#include "scenarios/workloads/throughput.h"

#include <stdlib.h>

struct server_side {
    struct run *run;
    struct expert_server *server;
    struct batch_counts earlier; // totals from before the server's restarts
    int64_t listening_ns, ready_ns;
    bool was_ready;
};

static void on_ready(void *context, const char *error)
{
    struct server_side *server_side = context;
    if (!run_peer_is_up(server_side->run, 0))
        return;
    if (error) {
        run_fail(server_side->run, "the server cannot start: %s", error);
        return;
    }
    if (!server_side->was_ready)
        server_side->ready_ns = run_now_ns(server_side->run);
    server_side->was_ready = true;
    run_send_to_other_side(server_side->run, json_pack("{s:b}", "serving", true));
}

void server_side_start(struct server_side *server_side)
{
    const struct throughput_params *params = server_side->run->scenario->params;
    struct world *world = run_peer_start(server_side->run, 0, true);
    if (!world)
        return;
    if (!server_side->was_ready)
        server_side->listening_ns = run_now_ns(server_side->run);
    struct arena arena = {0};
    const char **uids = ARENA_ARRAY(&arena, const char *, params->num_experts);
    for (uint32_t i = 0; i < params->num_experts; i++)
        uids[i] = arena_print(&arena, "%s", numbered_expert_uid(i).text);
    struct expert_server_options options = {.uids = uids,
                                            .expert_count = params->num_experts,
                                            .spec = throughput_expert_spec(server_side->run),
                                            .max_batch_rows = params->max_batch_size};
    server_side->server = expert_server_start(world, &options, on_ready, server_side);
    arena_free(&arena);
}

struct server_side *server_side_begin(struct run *run)
{
    struct server_side *server_side = NEW(struct server_side);
    server_side->run = run;
    server_side_start(server_side);
    return server_side;
}

void server_side_lost(struct server_side *server_side, bool permanent)
{
    if (!run_peer_is_up(server_side->run, 0) || permanent)
        run_send_to_other_side(server_side->run, json_pack("{s:b, s:b}", "serving", false, "for_good", permanent));
}

static struct batch_counts total_counts(const struct server_side *server_side)
{
    struct batch_counts counts =
        server_side->server ? expert_server_status(server_side->server).counts : (struct batch_counts){.flops = 0};
    for (size_t direction = FORWARD; direction <= BACKWARD; direction++) {
        counts.batches[direction] += server_side->earlier.batches[direction];
        counts.rows[direction] += server_side->earlier.rows[direction];
    }
    counts.flops += server_side->earlier.flops;
    counts.busy_ns += server_side->earlier.busy_ns;
    return counts;
}

void server_side_stopped(struct server_side *server_side)
{
    server_side->earlier = total_counts(server_side);
    expert_server_free(server_side->server);
    server_side->server = NULL;
}

void server_side_report(struct server_side *server_side)
{
    struct run *run = server_side->run;
    const struct throughput_params *params = run->scenario->params;
    if (!server_side->was_ready)
        return;
    run_set_metric(run, "server_io_threads", run->env->first_peer_io_threads);
    run_set_metric(run, "server_startup_s", to_seconds(server_side->ready_ns - run->env->opened_ns));
    run_set_metric(run, "server_startup_networking_s", to_seconds(server_side->listening_ns - run->env->opened_ns));
    run_set_metric(run, "server_startup_experts_s", to_seconds(server_side->ready_ns - server_side->listening_ns));
    struct batch_counts counts = total_counts(server_side);
    double serving_s = run->phase == PHASE_SERVE ? to_seconds(run_now_ns(run) - run->phase_started_ns) : 0;
    double utilization = MIN(ratio_of(to_seconds(counts.busy_ns), serving_s), 1);
    run_set_metric(run, "mean_batch_size",
                   ratio_of((double)(counts.rows[FORWARD] + counts.rows[BACKWARD]),
                            (double)(counts.batches[FORWARD] + counts.batches[BACKWARD])));
    run_set_metric(run, "device_utilization", utilization);
    run_set_metric(run, "gflops", ratio_of(counts.flops / 1e9, serving_s));
    run_offer_bottleneck(run, utilization, "the server's device");
    // An environment with a real device has already set the measured value.
    if (!json_object_get(run->metrics, "device_memory_bytes"))
        run_set_metric(run, "device_memory_bytes", throughput_device_bytes(params));
}

void server_side_end(struct server_side *server_side)
{
    free(server_side);
}

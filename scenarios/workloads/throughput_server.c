#include "net/moe/server.h"
#include "scenarios/workloads/reply_check.h"
#include "scenarios/workloads/throughput.h"

#include <stdlib.h>

struct serving {
    struct run *run;
    struct expert_server *server;
    struct batch_counts earlier; // of its lives that are over
    int64_t listening_ns, ready_ns;
    bool was_ready;
};

static void on_ready(void *context, const char *error)
{
    struct serving *serving = context;
    if (!run_peer_is_up(serving->run, 0))
        return;
    if (error) {
        run_fail(serving->run, "the server cannot start: %s", error);
        return;
    }
    if (!serving->was_ready)
        serving->ready_ns = run_now_ns(serving->run);
    serving->was_ready = true;
    run_tell(serving->run, json_pack("{s:b}", "serving", true));
}

void serving_start(struct serving *serving)
{
    const struct throughput_params *params = serving->run->scenario->params;
    struct world *world = run_peer_start(serving->run, 0, true);
    if (!world)
        return;
    if (!serving->was_ready)
        serving->listening_ns = run_now_ns(serving->run);
    struct arena arena = {0};
    const char **uids = ARENA_ARRAY(&arena, const char *, params->num_experts);
    for (uint32_t i = 0; i < params->num_experts; i++)
        uids[i] = arena_print(&arena, "%s", numbered_expert_uid(i).text);
    struct expert_server_options options = {.uids = uids,
                                            .expert_count = params->num_experts,
                                            .spec = throughput_expert_spec(serving->run),
                                            .max_batch_rows = params->max_batch_size};
    serving->server = expert_server_start(world, &options, on_ready, serving);
    arena_free(&arena);
}

struct serving *serving_begin(struct run *run)
{
    struct serving *serving = NEW(struct serving);
    serving->run = run;
    serving_start(serving);
    return serving;
}

void serving_lost(struct serving *serving, bool for_good)
{
    if (!run_peer_is_up(serving->run, 0) || for_good)
        run_tell(serving->run, json_pack("{s:b, s:b}", "serving", false, "for_good", for_good));
}

static struct batch_counts total_counts(const struct serving *serving)
{
    struct batch_counts counts =
        serving->server ? expert_server_status(serving->server).counts : (struct batch_counts){.flops = 0};
    for (size_t direction = FORWARD; direction <= BACKWARD; direction++) {
        counts.batches[direction] += serving->earlier.batches[direction];
        counts.rows[direction] += serving->earlier.rows[direction];
    }
    counts.flops += serving->earlier.flops;
    counts.busy_ns += serving->earlier.busy_ns;
    return counts;
}

void serving_stopped(struct serving *serving)
{
    serving->earlier = total_counts(serving);
    expert_server_free(serving->server);
    serving->server = NULL;
}

void serving_report(struct serving *serving)
{
    struct run *run = serving->run;
    const struct throughput_params *params = run->scenario->params;
    if (!serving->was_ready)
        return;
    run_set_metric(run, "server_io_threads", run->env->first_peer_io_threads);
    run_set_metric(run, "server_startup_s", to_seconds(serving->ready_ns - run->env->opened_ns));
    run_set_metric(run, "server_startup_networking_s", to_seconds(serving->listening_ns - run->env->opened_ns));
    run_set_metric(run, "server_startup_experts_s", to_seconds(serving->ready_ns - serving->listening_ns));
    struct batch_counts counts = total_counts(serving);
    double serving_s = run->phase == PHASE_SERVE ? to_seconds(run_now_ns(run) - run->phase_started_ns) : 0;
    double utilization = MIN(ratio_of(to_seconds(counts.busy_ns), serving_s), 1);
    run_set_metric(run, "mean_batch_size",
                   ratio_of((double)(counts.rows[FORWARD] + counts.rows[BACKWARD]),
                            (double)(counts.batches[FORWARD] + counts.batches[BACKWARD])));
    run_set_metric(run, "device_utilization", utilization);
    run_set_metric(run, "gflops", ratio_of(counts.flops / 1e9, serving_s));
    run_offer_bottleneck(run, utilization, "the server's device");
    // A world that has a real device has measured it.
    if (!json_object_get(run->metrics, "device_memory_bytes"))
        run_set_metric(run, "device_memory_bytes", throughput_device_bytes(params));
}

void serving_end(struct serving *serving)
{
    free(serving);
}

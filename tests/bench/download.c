// bench_download SCENARIO: simulates joiners that all begin to download at once, from donors that hold the same bits.
// The joiners are the first peers. It prints the mean and the longest time as JSON.
#include "base/json.h"
#include "net/averaging/averager.h"
#include "scenarios/runner/run.h"
#include "sim/backend.h"

#include <stdio.h>
#include <stdlib.h>

#define PUBLISH_S 10

struct params {
    uint64_t num_joiners, num_donors, num_parameters;
};

struct member {
    struct swarm *swarm;
    struct dht *dht;
    struct averager *averager;
};

struct swarm {
    struct run *run;
    const struct params *params;
    struct member *members;
    uint32_t joined, finished;
    int64_t began_ns;
    double total_s, longest_s;
    struct task next;
};

static const struct field PARAMS[] = {
    {COUNT_FIELD("num_joiners", struct params, num_joiners), .fallback = "1", .least = 1, .most = 1000},
    {COUNT_FIELD("num_donors", struct params, num_donors), .fallback = "1", .least = 1, .most = 1000},
    {COUNT_FIELD("num_parameters", struct params, num_parameters), .fallback = "1e6", .least = 1, .most = 4e9},
    {0},
};
static const struct metric_spec METRICS[] = {{"mean_s", UNIT_SECONDS}, {"longest_s", UNIT_SECONDS}, {0}};

// No two parts are alike, and a joiner holds none of them at first.
static float value_of(size_t part)
{
    return (float)part + 1;
}

static void on_downloaded(void *context, const struct download_report *report)
{
    struct member *member = context;
    struct swarm *swarm = member->swarm;
    size_t count;
    const struct part *parts = averager_parts(member->averager, &count);
    bool is_right = !report->error;
    for (size_t i = 0; i < count; i++)
        is_right &= part_values(&parts[i])[0] == value_of(i);
    if (swarm->run->finished)
        return;
    swarm->longest_s = to_seconds(run_now_ns(swarm->run) - swarm->began_ns);
    swarm->total_s += swarm->longest_s;
    if (!is_right)
        run_fail(swarm->run, "a download has failed: %s", report->error ? report->error : "its values are wrong");
    else if (++swarm->finished == swarm->params->num_joiners)
        run_finish(swarm->run);
}

static void start_downloads(struct task *task)
{
    struct swarm *swarm = CONTAINER_OF(task, struct swarm, next);
    swarm->began_ns = run_now_ns(swarm->run);
    for (struct member *member = swarm->members; member < swarm->members + swarm->params->num_joiners; member++)
        averager_download(member->averager, &(struct download_request){on_downloaded, member});
}

static void start_averager(struct member *member, bool is_donor)
{
    struct averager_options options = averager_default_options("bench");
    options.atomic = ATOMIC_REQUIRED;
    struct tensor tensor = tensor_matrix(1, member->swarm->params->num_parameters, NULL);
    member->averager = averager_create(member->dht, &options, &tensor, 1);
    if (!is_donor)
        return;
    size_t count;
    const struct part *parts = averager_parts(member->averager, &count);
    for (size_t i = 0; i < count; i++)
        part_values(&parts[i])[0] = value_of(i);
    averager_skip_round(member->averager); // for the revision 1
    averager_share_state(member->averager);
}

static void join_next(struct swarm *swarm);

static void on_joined(void *context, struct dht_joined joined)
{
    struct swarm *swarm = context;
    uint32_t count = swarm->run->scenario->peer_count;
    if (joined.error) {
        run_fail(swarm->run, "%s", joined.error);
    } else if (++swarm->joined < count) {
        join_next(swarm);
    } else {
        for (uint32_t peer = 0; peer < count; peer++)
            start_averager(&swarm->members[peer], peer >= swarm->params->num_joiners);
        swarm->next.run = start_downloads;
        run_after_pause(swarm->run, &swarm->next, PUBLISH_S);
    }
}

// The donors join first, so a joiner starts with the connections that a newcomer has.
static void join_next(struct swarm *swarm)
{
    uint32_t root = swarm->run->scenario->peer_count - 1, peer = root - swarm->joined;
    struct dht_options options = dht_default_options();
    swarm->members[peer] = (struct member){swarm, dht_create(run_peer_start(swarm->run, peer, true), &options)};
    struct peer_id initial_peer = peer == root ? (struct peer_id){0} : run_peer_introduce(swarm->run, peer, root);
    dht_join(swarm->members[peer].dht, &initial_peer, peer != root, on_joined, swarm);
}

static void *begin(struct run *run)
{
    struct swarm *swarm = NEW(struct swarm);
    *swarm = (struct swarm){run, run->scenario->params, NEW_ARRAY(struct member, run->scenario->peer_count)};
    run_begin_phase(run, 0, 0, "peers");
    join_next(swarm);
    return swarm;
}

static void report(void *state)
{
    struct swarm *swarm = state;
    run_set_metric(swarm->run, "mean_s", ratio_of(swarm->total_s, swarm->finished));
    run_set_metric(swarm->run, "longest_s", swarm->longest_s);
}

static bool prepare(void *untyped, uint32_t *peer_count, const char **faulty_key, struct error *error)
{
    (void)faulty_key;
    (void)error;
    const struct params *params = untyped;
    *peer_count = (uint32_t)(params->num_joiners + params->num_donors);
    return true;
}

static struct requirements requirements(const void *params)
{
    (void)params;
    return (struct requirements){0};
}

int main(int count, char **arguments)
{
    static const struct workload DOWNLOAD = {.name = "download",
                                             .phases = "join",
                                             .params = PARAMS,
                                             .params_size = sizeof(struct params),
                                             .metrics = METRICS,
                                             .prepare = prepare,
                                             .requirements = requirements,
                                             .begin = begin,
                                             .report = report};
    static const struct workload *const MORE[] = {&DOWNLOAD, NULL};
    static struct scenario scenario;
    static struct run run;
    struct error error = {"Usage: bench_download SCENARIO"};
    struct run_env *env = NULL;
    if (count != 2 ||
        !scenario_load(&scenario, &(struct scenario_source){.path = arguments[1], .more_workloads = MORE}, &error) ||
        !(env = SIM_BACKEND.open(&scenario, &(struct run_env_options){0}, &error))) {
        fprintf(stderr, "%s\n", error.message);
        return EXIT_FAILURE;
    }
    const json_t *outcome = run_execute(&run, &scenario, env, &(struct run_options){.quiet = true});
    if (run.status != RUN_OK) {
        fprintf(stderr, "%s\n", json_text_at(outcome, "error"));
        return EXIT_FAILURE;
    }
    json_dumpf(json_object_get(outcome, "metrics"), stdout, 0);
    putchar('\n');
    return EXIT_SUCCESS;
}

#include "scenarios/runner/activity.h"

#include "scenarios/runner/ledger.h"
#include "scenarios/runner/trace.h"

#include <stdio.h>

#define TIMELINE_POINTS_MAX 192

void run_add_activity(struct run *run, uint32_t peer, enum peer_activity activity, int64_t ago_ns)
{
    ledger_add_activity(run->ledger, peer, activity, run_now_ns(run) - ago_ns);
    trace_add_activity(run->trace, peer, activity, run_now_ns(run) - ago_ns);
    if (peer >= TIMELINE_PEERS_MAX)
        return;
    char name[32];
    snprintf(name, sizeof name, TIMELINE_SERIES, peer);
    if (!json_object_get(run->rates, name))
        json_object_set_new(run->rates, name, json_array());
    json_t *points = json_object_get(run->rates, name), *last = json_array_get(points, json_array_size(points) - 1);
    double time_s = to_seconds(run_now_ns(run) - ago_ns - run->env->opened_ns);
    if (json_array_size(points) < TIMELINE_POINTS_MAX && (!last || time_s > json_number_value(json_array_get(last, 0))))
        json_array_append_new(points, json_pack("[f, i]", time_s, activity));
}

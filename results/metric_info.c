#include "results/metric_info.h"

#include "base/json.h"
#include "base/memory.h"

#include <fnmatch.h>

int metric_direction(const char *name)
{
    static const struct {
        const char *pattern;
        int direction;
    } RULES[] = {
        {"group_*_utilization", 1},
        {"group_*_steps_lost", -1},
        {"cost*", -1},
        {"*_cost", -1},
        {"split_steps", -1},
        {"failures_cancelled", 0},
        {"failures_stopped", 0},
        {"verified_bytes", 0},
        {"*B-*", -1},
        {"*fail*", -1},
        {"partial_*", -1},
        {"retried_*", -1},
        {"diverged_*", -1},
        {"forked_*", -1},
        {"*_per_s", 1},
        {"*_success_rate", 1},
        {"*flops", 1},
        {"*_s", -1},
        {"*bytes*", -1},
        {"messages*", -1},
        {"*_error", -1},
        {"final_loss", -1},
        {"rounds_to_*", -1},
        {"utilization", 1},
    };
    for (size_t i = 0; i < COUNT_OF(RULES); i++)
        if (fnmatch(RULES[i].pattern, name, 0) == 0)
            return RULES[i].direction;
    return 0;
}

bool metric_is_of_process(const char *name)
{
    return strcmp(name, "wall_time_s") == 0 || strcmp(name, "peak_rss_bytes") == 0;
}

const char *workload_main_metric(const char *workload)
{
    static const char *const METRICS[][2] = {{"dht", "mean_get_time_s"},        {"throughput", "samples_per_s"},
                                             {"mixture", "final_loss"},         {"transfer", "transfer_time_s"},
                                             {"averaging", "mean_step_time_s"}, {"training", "total_time_s"}};
    for (size_t i = 0; workload && i < COUNT_OF(METRICS); i++)
        if (strcmp(workload, METRICS[i][0]) == 0)
            return METRICS[i][1];
    return NULL;
}

struct short_text record_format_metric(const json_t *record, const char *name)
{
    const json_t *value = json_object_get(json_object_get(record, "metrics"), name);
    const char *unit = json_text_at(json_object_get(record, "units"), name);
    return value ? unit_format(unit_named(unit ? unit : ""), json_number_value(value)) : (struct short_text){""};
}

const char *record_main_metric(const json_t *record)
{
    json_t *metrics = json_object_get(record, "metrics");
    const char *name = workload_main_metric(json_text_at(record, "workload"));
    if (json_object_get(metrics, name))
        return name;
    return json_object_size(metrics) ? json_object_iter_key(json_object_iter(metrics)) : "";
}

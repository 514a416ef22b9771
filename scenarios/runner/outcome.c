#include "scenarios/runner/outcome.h"

#include "scenarios/runner/run.h"

#include <stdio.h>

static bool is_common(const struct metric_spec *metric)
{
    const struct metric_spec *common = COMMON_METRICS;
    while (common->name && common != metric)
        common++;
    return common == metric;
}

// A quantile or a mean of no durations is reported as 0, which would meet every upper bound.
static bool is_of_no_samples(const struct run *run, const char *metric)
{
    static const char *const AFFIXES[][2] = {{"", "p50_s"}, {"", "p99_s"}, {"", "max_s"}, {"mean_", "time_s"}};
    const char *name;
    json_t *samples;
    json_object_foreach (run->samples, name, samples) {
        for (size_t i = 0; json_array_size(samples) == 0 && i < COUNT_OF(AFFIXES); i++) {
            char derived[96];
            snprintf(derived, sizeof derived, "%s%.*s%s", AFFIXES[i][0], (int)strlen(name) - 1, name, AFFIXES[i][1]);
            if (strcmp(derived, metric) == 0)
                return true;
        }
    }
    return false;
}

static void check_expectations(struct run *run)
{
    struct buffer misses = {0};
    for (size_t i = 0; i < run->scenario->expectations.count; i++) {
        const struct expectation *expected = &run->scenario->expectations.items[i];
        const json_t *measured = json_object_get(run->metrics, expected->name);
        double value = json_number_value(measured);
        if (!measured && is_common(expected->metric))
            run_warn(run, "this world does not measure %s, so it was not checked", expected->name);
        else if (!measured || is_of_no_samples(run, expected->name))
            buffer_print(&misses, "%sexpected %s %s, but the run has no such figure", misses.size ? "\n" : "",
                         expected->name, expected->text);
        else if (!(value < expected->bound   ? expected->below
                   : value > expected->bound ? expected->above
                                             : expected->equal))
            buffer_print(&misses, "%sexpected %s %s, but it is %s", misses.size ? "\n" : "", expected->name,
                         expected->text, unit_format(expected->metric->unit, value).text);
    }
    if (misses.size)
        run_fail(run, "%s", buffer_text(&misses));
    buffer_free(&misses);
}

json_t *outcome_of_run(struct run *run)
{
    static const char *const STATUSES[] = {[RUN_OK] = "ok", [RUN_FAILED] = "failed", [RUN_INTERRUPTED] = "interrupted"};
    if (run->status == RUN_OK && run_is_rank_zero(run))
        check_expectations(run);
    json_t *metrics = json_object();
    const struct metric_spec *lists[] = {run->scenario->workload->metrics, COMMON_METRICS};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        for (const struct metric_spec *metric = lists[i]; metric->name; metric++) {
            const char *name;
            json_t *value;
            json_object_foreach (run->metrics, name, value)
                if (workload_metric(run->scenario->workload, name) == metric)
                    json_object_set_new(metrics, name, json_plain_number(json_number_value(value)));
        }
    }
    json_t *outcome = json_pack("{s:s, s:o, s:O, s:O}", "status", STATUSES[run->status], "metrics", metrics, "samples",
                                run->samples, "series", run->rates);
    json_object_update(outcome, run->details);
    run->notes.size -= run->notes.size > 0; // drop the last line break
    if (run->notes.size)
        json_object_set_new(outcome, "notes", json_text(buffer_text(&run->notes)));
    return outcome;
}

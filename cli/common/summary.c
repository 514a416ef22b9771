#include "cli/common/summary.h"

#include "base/json.h"
#include "base/samples.h"
#include "base/text_table.h"
#include "cli/common/advice.h"
#include "results/metric_info.h"
#include "scenarios/workloads/workload.h"

#define SWEEP_METRICS_MAX 5

static void add_failures(struct text_table *text_table, const json_t *record)
{
    struct buffer text = {0};
    const char *name;
    json_t *value;
    json_object_foreach (json_object_get(record, "metrics"), name, value)
        if (strncmp(name, "failures_", strlen("failures_")) == 0 && json_number_value(value) > 0)
            buffer_print(&text, "%s%s %s", text.size ? ", " : "", record_format_metric(record, name).text,
                         name + strlen("failures_"));
    if (text.size) {
        text_table_add(text_table, "failed calls");
        text_table_add(text_table, "%s", buffer_text(&text));
    }
    buffer_free(&text);
}

void summary_print_run(const json_t *record, const struct workload *workload, FILE *output)
{
    const json_t *id = json_object_get(record, "run_id");
    if (json_is_integer(id))
        fprintf(output, "run %lld: ", json_integer_value(id));
    fprintf(output, "%s %s, seed %lld: %s\n", json_text_at(record, "backend"), json_text_at(record, "scenario"),
            json_integer_value(json_object_get(record, "seed")), json_text_at(record, "status"));
    if (json_text_at(record, "table"))
        fprintf(output, "%s\n", json_text_at(record, "table"));
    struct text_table text_table = {.columns = 2};
    const struct metric_spec *lists[] = {workload->metrics, COMMON_METRICS};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        for (const struct metric_spec *metric = lists[i]; metric->name; metric++) {
            if (metric->headline && *record_format_metric(record, metric->name).text) {
                text_table_add(&text_table, "%s", metric->name);
                text_table_add(&text_table, "%s", record_format_metric(record, metric->name).text);
            }
        }
    }
    add_failures(&text_table, record);
    if (json_text_at(record, "bottleneck")) {
        bool is_saturated =
            json_number_value(json_object_get(json_object_get(record, "metrics"), "bottleneck_share")) >= 0.5;
        bool computes = json_number_value(json_object_get(json_object_get(record, "metrics"), "utilization")) > 0;
        text_table_add(&text_table, "bottleneck");
        text_table_add(&text_table, "%s%s, full %s of the time%s",
                       is_saturated ? "" : "waiting, mostly; the busiest was ", json_text_at(record, "bottleneck"),
                       record_format_metric(record, "bottleneck_share").text, computes ? " spent exchanging" : "");
    }
    static const char *const DETAILS[] = {"device", "precision", "security", "fingerprint"};
    for (size_t i = 0; i < COUNT_OF(DETAILS); i++) {
        if (json_text_at(record, DETAILS[i])) {
            text_table_add(&text_table, "%s", DETAILS[i]);
            text_table_add(&text_table, "%s", json_text_at(record, DETAILS[i]));
        }
    }
    text_table_print(&text_table, output, "  ");
    advice_print(record, output);
}

static bool is_ok(const json_t *outcome)
{
    return outcome && strcmp(json_text_at(outcome, "status"), "ok") == 0;
}

// Counts the runs of this sweep point that belong to this shard.
static size_t count_in_shard(const struct plan *plan, size_t point)
{
    size_t count = 0;
    for (size_t i = 0; i < plan->repeat; i++)
        count += shard_has(plan->options->shard, point * plan->repeat + i);
    return count;
}

static size_t count_ok(const struct plan *plan, json_t *const *outcomes, size_t point)
{
    size_t count = 0;
    for (size_t i = 0; i < plan->repeat; i++)
        count += is_ok(outcomes[point * plan->repeat + i]);
    return count;
}

// Returns a quantile of the metric over the point's successful runs, or NAN if there are none.
static double quantile_at(const struct plan *plan, json_t *const *outcomes, size_t point, const char *metric,
                          double quantile)
{
    struct samples samples = {0};
    for (size_t run = point * plan->repeat; run < (point + 1) * plan->repeat; run++) {
        const json_t *value = json_object_get(json_object_get(outcomes[run], "metrics"), metric);
        if (is_ok(outcomes[run]) && value)
            samples_add(&samples, json_number_value(value));
    }
    double result = samples.values.count == 0 ? NAN
                    : quantile == 0.5         ? samples_median(&samples)
                                              : samples_quantile(&samples, quantile);
    samples_free(&samples);
    return result;
}

// Returns the index of the best point, or the number of points if there is none. A point with a failed run cannot be
// the best.
static size_t find_best(const struct plan *plan, json_t *const *outcomes, const char *metric, int direction)
{
    size_t best = plan->point_count;
    double best_score = -INFINITY;
    for (size_t point = 0; point < plan->point_count && plan->point_count > 1; point++) {
        double score = direction * quantile_at(plan, outcomes, point, metric, 0.5);
        if (count_ok(plan, outcomes, point) == count_in_shard(plan, point) && score > best_score) {
            best = point;
            best_score = score;
        }
    }
    return best;
}

static bool has_metric(const struct plan *plan, json_t *const *outcomes, const char *metric)
{
    for (size_t run = 0; run < plan->run_count; run++)
        if (json_object_get(json_object_get(outcomes[run], "metrics"), metric))
            return true;
    return false;
}

// The first is the metric that the best point is chosen by.
static size_t choose_columns(const struct plan *plan, json_t *const *outcomes,
                             struct metric_spec columns[SWEEP_METRICS_MAX])
{
    const struct workload *workload = plan->points[0].scenario.workload;
    const char *best = plan->options->best ? plan->options->best : workload_main_metric(workload->name);
    size_t count = 0;
    columns[count++] = (struct metric_spec){best, workload_metric(workload, best)->unit};
    // Whoever gives prices wants to see them.
    static const char *const PRICED[] = {"cost", "cost_per_useful_hour", "utilization"};
    for (size_t i = 0; i < COUNT_OF(PRICED) && has_metric(plan, outcomes, "cost"); i++)
        if (strcmp(PRICED[i], best) != 0 && has_metric(plan, outcomes, PRICED[i]))
            columns[count++] = *workload_metric(workload, PRICED[i]);
    for (const struct metric_spec *metric = workload->metrics; metric->name && count < SWEEP_METRICS_MAX; metric++) {
        bool is_wanted = metric->headline && metric_direction(metric->name) != 0;
        for (size_t i = 0; i < count; i++)
            is_wanted &= strcmp(columns[i].name, metric->name) != 0;
        if (is_wanted)
            columns[count++] = *metric;
    }
    return count;
}

void summary_print_sweep(const struct plan *plan, json_t *const *outcomes, FILE *output)
{
    struct metric_spec columns[SWEEP_METRICS_MAX];
    size_t column_count = choose_columns(plan, outcomes, columns), axis_count = plan->options->axes.count;
    int direction = metric_direction(columns[0].name) < 0 ? -1 : 1;
    size_t best = find_best(plan, outcomes, columns[0].name, direction);
    struct text_table text_table = {.columns = 2 + axis_count + column_count};
    text_table_add(&text_table, "%s", "");
    for (size_t i = 0; i < axis_count; i++)
        text_table_add(&text_table, "%s", plan->options->axes.items[i].key);
    text_table_add(&text_table, "ok");
    for (size_t i = 0; i < column_count; i++)
        text_table_add(&text_table, "%s", columns[i].name);
    for (size_t point = 0; point < plan->point_count; point++) {
        if (count_in_shard(plan, point) == 0)
            continue;
        text_table_add(&text_table, "%s", point == best ? "*" : "");
        for (size_t i = 0; i < axis_count; i++)
            text_table_add(&text_table, "%s",
                           plan->points[point].overrides.items[plan->options->overrides.count + i].value);
        text_table_add(&text_table, "%zu/%zu", count_ok(plan, outcomes, point), count_in_shard(plan, point));
        for (size_t i = 0; i < column_count; i++) {
            double median = quantile_at(plan, outcomes, point, columns[i].name, 0.5);
            if (isnan(median))
                text_table_add(&text_table, "-");
            else if (i > 0 || plan->repeat == 1)
                text_table_add(&text_table, "%s", unit_format(columns[i].unit, median).text);
            else
                text_table_add(
                    &text_table, "%s (%s to %s)", unit_format(columns[i].unit, median).text,
                    unit_format(columns[i].unit, quantile_at(plan, outcomes, point, columns[i].name, 0)).text,
                    unit_format(columns[i].unit, quantile_at(plan, outcomes, point, columns[i].name, 1)).text);
        }
    }
    text_table_print(&text_table, output, "");
    if (plan->repeat > 1)
        fprintf(output, "Medians of the runs that ended well.\n");
    if (best < plan->point_count)
        fprintf(output, "* best: the %s %s (--best names another metric)\n", direction > 0 ? "highest" : "lowest",
                columns[0].name);
    else if (plan->options->best && !has_metric(plan, outcomes, plan->options->best))
        fprintf(output, "No run has the metric %s, so none is the best.\n", plan->options->best);
}

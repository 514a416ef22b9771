#include "results/charts.h"

#include "base/arena.h"
#include "base/json.h"
#include "base/samples.h"
#include "base/text.h"
#include "results/html.h"
#include "results/metric_info.h"
#include "results/swept.h"
#include "results/timeline.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

static const json_t *at(const json_t *record, const char *part, const char *name)
{
    return json_object_get(json_object_get(record, part), name);
}

static const char *text_or_none(const json_t *record, const char *key)
{
    return json_text_at(record, key) ? json_text_at(record, key) : "";
}

static bool is_ok(const json_t *record)
{
    return strcmp(text_or_none(record, "status"), "ok") == 0;
}

// `groups` maps a key to a list of records. This frees `key`.
static void add_to_group(json_t *groups, struct buffer *key, const json_t *record)
{
    if (!json_object_get(groups, buffer_text(key)))
        json_object_set_new(groups, buffer_text(key), json_array());
    json_array_append(json_object_get(groups, buffer_text(key)), (json_t *)record);
    buffer_free(key);
}

static double median_metric(const json_t *records, const char *metric)
{
    struct samples samples = {0};
    for (size_t i = 0; i < json_array_size(records); i++)
        if (at(json_array_get(records, i), "metrics", metric))
            samples_add(&samples, json_number_value(at(json_array_get(records, i), "metrics", metric)));
    double median = samples.values.count ? samples_median(&samples) : NAN;
    samples_free(&samples);
    return median;
}

static enum unit metric_unit(const json_t *record, const char *metric)
{
    return unit_named(text_or_none(json_object_get(record, "units"), metric));
}

// Takes ownership of `data`.
static void add_figure(struct buffer *html, const char *title, json_t *data)
{
    buffer_print(html, "<figure><figcaption>");
    html_append_text(html, title);
    buffer_print(html, "</figcaption>");
    html_append_data(html, data);
    buffer_print(html, "</figure>\n");
}

// A logarithmic axis stays linear unless its values are positive and far apart.
static json_t *axis(const char *title, enum unit unit, bool logarithmic)
{
    return json_pack("{s:s, s:s, s:b}", "title", title, "unit", unit_name(unit), "logarithmic", logarithmic);
}

// The page groups the runs into points and curves, since the reader chooses the axes.
static void chart_sweep(const json_t *records, const char *metric, struct buffer *html)
{
    const json_t *first = json_array_get(records, 0);
    json_t *runs = json_array(), *keys = json_array(), *settings = swept_settings(first), *record, *value;
    const char *key;
    size_t i;
    json_object_foreach (settings, key, value)
        json_array_append_new(keys, json_string(key));
    json_decref(settings);
    json_array_foreach (records, i, record)
        json_array_append_new(
            runs, json_pack("{s:O, s:o}", "id", json_object_get(record, "run_id"), "settings", swept_settings(record)));
    struct arena arena = {0};
    const char *name = arena_print(&arena, "%s %s", json_text_at(first, "backend"), text_or_none(first, "scenario"));
    add_figure(html, arena_print(&arena, "%s: %s by %s", name, metric, json_string_value(json_array_get(keys, 0))),
               json_pack("{s:s, s:s, s:s, s:O, s:o}", "kind", "sweep", "name", name, "metric", metric, "keys", keys,
                         "runs", runs));
    json_decref(keys);
    arena_free(&arena);
}

// The metric that the sweep's command gave to --best, and else the workload's main one.
static const char *first_metric(const json_t *record)
{
    const char *flag = strstr(text_or_none(record, "command"), " --best"), *name;
    const char *word = flag ? flag + strlen(" --best") + strspn(flag + strlen(" --best"), " ='") : "";
    json_t *value;
    json_object_foreach (json_object_get(record, "metrics"), name, value)
        if (span_equal(span_of_text(name), span_of(word, strcspn(word, " '"))))
            return name;
    return record_main_metric(record);
}

static bool is_rate_that_fell_short(const json_t *records, const char *metric)
{
    for (size_t i = 0; strstr(metric, "_success_rate") && i < json_array_size(records); i++)
        if (at(json_array_get(records, i), "metrics", metric) &&
            json_number_value(at(json_array_get(records, i), "metrics", metric)) < 1)
            return true;
    return false;
}

void chart_sweeps(const json_t *records, struct buffer *html)
{
    json_t *sweeps = json_object(), *group, *value;
    const char *name, *metric;
    size_t i;
    json_array_foreach (records, i, value) {
        struct buffer key = {0};
        if (!json_text_at(value, "swept") || !is_ok(value))
            continue;
        buffer_print(&key, "%s %s %s", text_or_none(value, "command"), text_or_none(value, "git_commit"),
                     json_text_at(value, "swept"));
        add_to_group(sweeps, &key, value);
    }
    json_object_foreach (sweeps, name, group) {
        const char *first = first_metric(json_array_get(group, 0));
        chart_sweep(group, first, html);
        json_object_foreach (json_object_get(json_array_get(group, 0), "metrics"), metric, value)
            if (strcmp(metric, first) != 0 && is_rate_that_fell_short(group, metric))
                chart_sweep(group, metric, html);
    }
    json_decref(sweeps);
}

static const char *name_run(struct arena *arena, const json_t *record)
{
    const char *algorithm = json_text_at(json_object_get(record, "params"), "algorithm"), *key;
    struct buffer name = {0};
    buffer_print(&name, "%lld: %s %s", json_integer_value(json_object_get(record, "run_id")),
                 json_text_at(record, "backend"), algorithm ? algorithm : text_or_none(record, "scenario"));
    if (json_text_at(record, "label"))
        buffer_print(&name, " %s", json_text_at(record, "label"));
    json_t *settings = swept_settings(record), *value;
    json_object_foreach (settings, key, value) {
        if (strcmp(key, "algorithm") == 0)
            continue;
        buffer_print(&name, ", %s = ", key);
        swept_describe(&name, record, key, value);
    }
    json_decref(settings);
    const char *text = arena_text(arena, buffer_span(&name));
    buffer_free(&name);
    return text;
}

// A series is a list of points already. Sorted samples become their cumulative distribution.
static json_t *points_of(const json_t *values)
{
    json_t *points = json_array(), *value;
    size_t i;
    json_array_foreach (values, i, value)
        json_array_append_new(points,
                              json_is_array(value)
                                  ? json_incref(value)
                                  : json_pack("[O, f]", value, (double)(i + 1) / (double)json_array_size(values)));
    return points;
}

// Draws a chart for each name under `part` ("samples" or "series"), with a curve for each of the newest runs. Takes
// ownership of the axes.
static void chart_part(const json_t *records, const char *part, bool of_loss, json_t *x, json_t *y, struct buffer *html)
{
    json_t *groups = json_object(), *group, *value, *record;
    struct arena arena = {0};
    const char *name;
    size_t i;
    json_array_foreach (records, i, record) {
        json_object_foreach (json_object_get(record, part), name, value) {
            struct buffer key = {0};
            if (fnmatch(TIMELINE_PATTERN, name, 0) == 0 || (strcmp(name, LOSS_SERIES) == 0) != of_loss)
                continue;
            buffer_print(&key, "%s", name);
            add_to_group(groups, &key, record);
        }
    }
    json_object_foreach (groups, name, group) {
        json_t *curves = json_array();
        for (i = json_array_size(group) - MIN(json_array_size(group), CHART_RUNS_MAX);
             (record = json_array_get(group, i)); i++)
            json_array_append_new(curves, json_pack("{s:s, s:o}", "name", name_run(&arena, record), "points",
                                                    points_of(at(record, part, name))));
        add_figure(html, name, json_pack("{s:s, s:O, s:O, s:o}", "kind", "curves", "x", x, "y", y, "curves", curves));
    }
    arena_free(&arena);
    json_decref(groups);
    json_decref(x);
    json_decref(y);
}

static json_t *time_axis(void)
{
    return axis("time since the start", UNIT_SECONDS, false);
}

void chart_latencies(const json_t *records, struct buffer *html)
{
    chart_part(records, "samples", false, axis("duration", UNIT_SECONDS, true),
               axis("share that took no longer", UNIT_FRACTION, false), html);
}

void chart_rates(const json_t *records, struct buffer *html)
{
    chart_part(records, "series", false, axis("time since the start", UNIT_SECONDS, true),
               axis("rate", UNIT_PER_S, true), html);
}

void chart_losses(const json_t *records, struct buffer *html)
{
    chart_part(records, "series", true, time_axis(), axis("held-out loss", UNIT_NUMBER, true), html);
}

// A bar is [peer, start, end, activity].
static void add_bars(json_t *bars, const json_t *points, unsigned peer)
{
    for (size_t i = 1; i < json_array_size(points); i++) {
        const json_t *start = json_array_get(points, i - 1), *end = json_array_get(points, i);
        double activity = json_number_value(json_array_get(end, 1));
        if (activity > ACTIVITY_IDLE && activity < ACTIVITY_COUNT)
            json_array_append_new(
                bars, json_pack("[i, O, O, i]", peer, json_array_get(start, 0), json_array_get(end, 0), (int)activity));
    }
}

// Returns false if the run has no timeline.
static bool chart_timeline(const json_t *record, struct buffer *html)
{
    struct arena arena = {0};
    json_t *bars = json_array();
    for (unsigned peer = 0; peer < TIMELINE_PEERS_MAX; peer++)
        add_bars(bars, at(record, "series", arena_print(&arena, TIMELINE_SERIES, peer)), peer);
    bool has_bars = json_array_size(bars) > 0;
    if (has_bars)
        add_figure(html, name_run(&arena, record),
                   json_pack("{s:s, s:o, s:s, s:O}", "kind", "timeline", "x", time_axis(), "activities", ACTIVITY_NAMES,
                             "bars", bars));
    json_decref(bars);
    arena_free(&arena);
    return has_bars;
}

void chart_timelines(const json_t *records, struct buffer *html)
{
    for (size_t i = json_array_size(records), drawn = 0; i-- > 0 && drawn < CHART_RUNS_MAX;)
        drawn += chart_timeline(json_array_get(records, i), html);
}

static void describe_settings(struct buffer *key, const char *backend, const json_t *record)
{
    buffer_print(key, "%s %s ", backend, text_or_none(record, "scenario"));
    json_append(key, json_object_get(record, "params"));
}

// `scenarios` maps a scenario's name to its points, which are [real, sim, metric].
static void add_durations(json_t *scenarios, const json_t *simulated, const json_t *real)
{
    const json_t *first = json_array_get(real, 0);
    const char *name, *scenario = text_or_none(first, "scenario");
    json_t *value;
    json_object_foreach (json_object_get(first, "metrics"), name, value) {
        double real_s = median_metric(real, name), simulated_s = median_metric(simulated, name);
        if (metric_unit(first, name) != UNIT_SECONDS || metric_is_of_process(name) || !(real_s > 0 && simulated_s > 0))
            continue;
        if (!json_object_get(scenarios, scenario))
            json_object_set_new(scenarios, scenario, json_array());
        json_array_append_new(json_object_get(scenarios, scenario), json_pack("[f, f, s]", real_s, simulated_s, name));
    }
}

void chart_sim_against_real(const json_t *records, struct buffer *html)
{
    json_t *scenarios = json_object();
    json_t *groups = json_object(), *group, *record;
    const char *name;
    size_t i;
    json_array_foreach (records, i, record) {
        struct buffer key = {0};
        if (!is_ok(record))
            continue;
        describe_settings(&key, json_text_at(record, "backend"), record);
        add_to_group(groups, &key, record);
    }
    json_object_foreach (groups, name, group) {
        struct buffer key = {0};
        describe_settings(&key, "sim", json_array_get(group, 0));
        if (strncmp(name, "real ", strlen("real ")) == 0)
            add_durations(scenarios, json_object_get(groups, buffer_text(&key)), group);
        buffer_free(&key);
    }
    json_decref(groups);
    if (json_object_size(scenarios))
        add_figure(html, "Every duration that both worlds measured; on the line they agree",
                   json_pack("{s:s, s:o, s:o, s:O}", "kind", "agreement", "x", axis("real", UNIT_SECONDS, true), "y",
                             axis("sim", UNIT_SECONDS, true), "scenarios", scenarios));
    json_decref(scenarios);
}

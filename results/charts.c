#include "results/charts.h"

#include "base/json.h"
#include "base/samples.h"
#include "base/text.h"
#include "results/cells.h"
#include "results/metric_info.h"
#include "results/plot.h"
#include "results/timeline.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>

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

static const json_t *swept_value(const json_t *record, const char *key)
{
    return at(record, "params", key) ? at(record, "params", key) : json_object_get(record, key);
}

static enum unit swept_unit(const json_t *record, const char *key)
{
    return json_text_at(json_object_get(record, "units"), key) ? metric_unit(record, key) : UNIT_NUMBER;
}

static void describe_swept(struct buffer *text, const json_t *record, const char *key)
{
    const json_t *value = swept_value(record, key);
    if (json_is_number(value))
        buffer_print(text, "%s", unit_format(swept_unit(record, key), json_number_value(value)).text);
    else
        cell_append(text, value);
}

static double place_on_axis(struct plot *plot, const json_t *record, const char *key, bool is_numeric)
{
    if (is_numeric)
        return json_number_value(swept_value(record, key));
    struct buffer name = {0};
    describe_swept(&name, record, key);
    size_t place = 0;
    while (place < plot->x.names.count && strcmp(plot->x.names.items[place], buffer_text(&name)) != 0)
        place++;
    if (place == plot->x.names.count)
        *ARRAY_APPEND(plot->x.names) = arena_print(&plot->arena, "%s", buffer_text(&name));
    buffer_free(&name);
    return (double)place;
}

static int by_x(const void *a, const void *b)
{
    double x = ((const struct point *)a)->x, y = ((const struct point *)b)->x;
    return (x > y) - (x < y);
}

// The first swept key is the x axis, and each combination of the other keys' values is a curve.
static void chart_sweep(const json_t *records, const char *metric, struct buffer *html)
{
    const json_t *first = json_array_get(records, 0);
    struct plot plot = {.y = {metric, metric_unit(first, metric), true}};
    char *others = arena_print(&plot.arena, "%s", json_text_at(first, "swept"));
    const char *key = strsep(&others, ","), *name;
    plot.x = (struct axis){key, swept_unit(first, key), true};
    plot.title = arena_print(&plot.arena, "%s %s: %s by %s", json_text_at(first, "backend"),
                             text_or_none(first, "scenario"), metric, key);
    json_t *points = json_object(), *group, *record;
    bool is_numeric = true;
    size_t i;
    json_array_foreach (records, i, record) {
        struct buffer settings = {0};
        buffer_print(&settings, "%s", others ? "" : "median of the repeats");
        for (char *rest = others ? arena_print(&plot.arena, "%s", others) : NULL, *other;
             (other = strsep(&rest, ","));) {
            buffer_print(&settings, "%s%s = ", settings.size ? ", " : "", other);
            describe_swept(&settings, record, other);
        }
        buffer_append_byte(&settings, '\n');
        cell_append(&settings, swept_value(record, key));
        is_numeric &= json_is_number(swept_value(record, key));
        add_to_group(points, &settings, record);
    }
    json_object_foreach (points, name, group) {
        struct point point = {place_on_axis(&plot, json_array_get(group, 0), key, is_numeric),
                              median_metric(group, metric)};
        struct curve *curve = plot_curve(&plot, arena_text(&plot.arena, span_of(name, strcspn(name, "\n"))));
        curve->has_line = curve->has_marks = true;
        if (isnan(point.y))
            continue;
        *ARRAY_APPEND(curve->points) = point;
        qsort(curve->points.items, curve->points.count, sizeof point, by_x);
    }
    json_decref(points);
    plot_finish(&plot, html);
}

static bool is_rate_that_fell_short(const json_t *records, const char *metric)
{
    for (size_t i = 0; strstr(metric, "_success_rate") && i < json_array_size(records); i++)
        if (json_number_value(at(json_array_get(records, i), "metrics", metric)) < 1)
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
        buffer_print(&key, "%s %s", text_or_none(value, "command"), text_or_none(value, "git_commit"));
        add_to_group(sweeps, &key, value);
    }
    json_object_foreach (sweeps, name, group) {
        chart_sweep(group, record_main_metric(json_array_get(group, 0)), html);
        json_object_foreach (json_object_get(json_array_get(group, 0), "metrics"), metric, value)
            if (is_rate_that_fell_short(group, metric))
                chart_sweep(group, metric, html);
    }
    json_decref(sweeps);
}

static const char *name_run(struct plot *plot, const json_t *record)
{
    const char *algorithm = json_text_at(json_object_get(record, "params"), "algorithm");
    return arena_print(&plot->arena, "%lld: %s %s %s", json_integer_value(json_object_get(record, "run_id")),
                       json_text_at(record, "backend"), algorithm ? algorithm : text_or_none(record, "scenario"),
                       text_or_none(record, "label"));
}

// Draws a chart for each name under `part` ("samples" or "series"), with a curve for each of the newest runs.
static void chart_part(const json_t *records, const char *part, bool of_loss, struct axis x, struct axis y,
                       struct buffer *html)
{
    json_t *groups = json_object(), *group, *value, *record;
    const char *name;
    size_t i, j;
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
        struct plot plot = {.title = name, .x = x, .y = y};
        for (i = json_array_size(group) - MIN(json_array_size(group), PLOT_COLOURS);
             (record = json_array_get(group, i)); i++) {
            struct curve *curve = plot_curve(&plot, name_run(&plot, record));
            const json_t *values = at(record, part, name);
            curve->has_line = true;
            json_array_foreach (values, j, value)
                *ARRAY_APPEND(curve->points) =
                    json_is_array(value)
                        ? (struct point){json_number_value(json_array_get(value, 0)),
                                         json_number_value(json_array_get(value, 1))}
                        : (struct point){json_number_value(value), (double)(j + 1) / (double)json_array_size(values)};
        }
        plot_finish(&plot, html);
    }
    json_decref(groups);
}

void chart_latencies(const json_t *records, struct buffer *html)
{
    chart_part(records, "samples", false, (struct axis){"duration", UNIT_SECONDS, true},
               (struct axis){"share that took no longer", UNIT_FRACTION}, html);
}

void chart_rates(const json_t *records, struct buffer *html)
{
    chart_part(records, "series", false, (struct axis){"time since the start", UNIT_SECONDS, true},
               (struct axis){"rate", UNIT_PER_S, true}, html);
}

void chart_losses(const json_t *records, struct buffer *html)
{
    chart_part(records, "series", true, (struct axis){"time since the start", UNIT_SECONDS, true},
               (struct axis){"held-out loss", UNIT_NUMBER, true}, html);
}

// The plot has a curve for each activity except ACTIVITY_IDLE, so an activity's curve is at its number minus one.
static void add_bars(struct plot *plot, const json_t *points, unsigned peer)
{
    while (plot->y.names.count <= peer) {
        size_t row = plot->y.names.count;
        *ARRAY_APPEND(plot->y.names) = row % 2 ? "" : arena_print(&plot->arena, "%zu", row);
    }
    for (size_t i = 1; i < json_array_size(points); i++) {
        double activity = json_number_value(json_array_get(json_array_get(points, i), 1));
        for (size_t end = i - 1; end <= i && activity >= 1 && activity < ACTIVITY_COUNT; end++)
            *ARRAY_APPEND(plot->curves.items[(size_t)activity - 1].points) =
                (struct point){json_number_value(json_array_get(json_array_get(points, end), 0)), peer};
    }
}

static void chart_timeline(const json_t *record, struct buffer *html)
{
    struct plot plot = {.x = {"time since the start", UNIT_SECONDS}, .y = {"peer", UNIT_COUNT}};
    plot.title = name_run(&plot, record);
    for (int activity = ACTIVITY_IDLE + 1; activity < ACTIVITY_COUNT; activity++) {
        struct curve *curve = plot_curve(&plot, arena_text(&plot.arena, text_choice_at(ACTIVITY_NAMES, activity)));
        curve->is_bars = true;
        curve->is_bad = activity == ACTIVITY_FAILED;
    }
    for (unsigned peer = 0; peer < TIMELINE_PEERS_MAX; peer++) {
        const json_t *points = at(record, "series", arena_print(&plot.arena, TIMELINE_SERIES, peer));
        if (points)
            add_bars(&plot, points, peer);
    }
    plot_finish(&plot, html);
}

void chart_timelines(const json_t *records, struct buffer *html)
{
    for (size_t i = json_array_size(records), drawn = 0; i-- > 0 && drawn < PLOT_COLOURS;) {
        size_t size = html->size;
        chart_timeline(json_array_get(records, i), html);
        drawn += html->size > size;
    }
}

static void describe_settings(struct buffer *key, const char *backend, const json_t *record)
{
    buffer_print(key, "%s %s ", backend, text_or_none(record, "scenario"));
    json_append(key, json_object_get(record, "params"));
}

static void add_durations(struct plot *plot, const json_t *simulated, const json_t *real)
{
    const json_t *first = json_array_get(real, 0);
    const char *name;
    json_t *value;
    json_object_foreach (json_object_get(first, "metrics"), name, value) {
        struct point point = {median_metric(real, name), median_metric(simulated, name)};
        if (metric_unit(first, name) != UNIT_SECONDS || metric_is_of_process(name) || !(point.x > 0 && point.y > 0))
            continue;
        point.tooltip = arena_print(&plot->arena, "%s: sim %s, real %s", name, unit_format(UNIT_SECONDS, point.y).text,
                                    unit_format(UNIT_SECONDS, point.x).text);
        struct curve *curve = plot_curve(plot, text_or_none(first, "scenario"));
        curve->has_marks = true;
        *ARRAY_APPEND(curve->points) = point;
    }
}

void chart_sim_against_real(const json_t *records, struct buffer *html)
{
    struct plot plot = {"Every duration that both worlds measured; on the line they agree",
                        {"real", UNIT_SECONDS, true},
                        {"sim", UNIT_SECONDS, true},
                        true};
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
            add_durations(&plot, json_object_get(groups, buffer_text(&key)), group);
        buffer_free(&key);
    }
    json_decref(groups);
    plot_finish(&plot, html);
}

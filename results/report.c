// `results report`: writes one self-contained HTML file with a table of runs and charts.
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "results/cells.h"
#include "results/charts.h"
#include "results/commands.h"
#include "results/html.h"
#include "results/metric_info.h"
#include "results/record.h"
#include "results/swept.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

// cmake/report_page.cmake makes these from results/page and the installed Vega. Without Vega, the licences are empty.
extern const char REPORT_OPENING[], REPORT_SCRIPTS[], REPORT_LICENCES[];

// The cell sorts by `number`, unless that is NULL.
static void add_cell(struct buffer *html, const char *text, const json_t *number)
{
    buffer_print(html, json_is_number(number) ? "<td data-value=" : "<td");
    if (json_is_number(number))
        json_append(html, number);
    buffer_append_byte(html, '>');
    html_append_text(html, text);
}

static void add_row(struct buffer *html, const json_t *record, const char *const *columns, size_t column_count)
{
    struct buffer text = {0};
    buffer_print(html, "<tr data-run=%lld%s>", json_integer_value(json_object_get(record, "run_id")),
                 strcmp(json_text_at(record, "status"), "ok") == 0 ? "" : " class=bad");
    for (size_t i = 0; i < column_count; i++, text.size = 0) {
        cell_append(&text, json_object_get(record, columns[i]));
        add_cell(html, buffer_text(&text), json_object_get(record, columns[i]));
    }
    const char *name, *metric = record_main_metric(record);
    json_t *swept = swept_settings(record), *value;
    json_object_foreach (swept, name, value) {
        buffer_print(&text, "%s%s=", text.size ? " " : "", name);
        swept_describe(&text, record, name, value);
    }
    json_decref(swept);
    add_cell(html, buffer_text(&text), NULL);
    add_cell(html, metric, NULL);
    add_cell(html, record_format_metric(record, metric).text,
             json_object_get(json_object_get(record, "metrics"), metric));
    add_cell(html, record_format_metric(record, "wall_time_s").text,
             json_object_get(json_object_get(record, "metrics"), "wall_time_s"));
    buffer_append_byte(html, '\n');
    buffer_free(&text);
}

static void add_table(struct buffer *html, const json_t *records)
{
    static const char *const RUN_COLUMNS[] = {"run_id", "started_at", "backend", "scenario", "seed", "status", "label"};
    static const char *const TITLES[] = {"run",   "started", "backend", "scenario", "seed",     "status",
                                         "label", "swept",   "metric",  "value",    "wall time"};
    buffer_print(html, "<div class=scroll><table><thead><tr>");
    for (size_t i = 0; i < COUNT_OF(TITLES); i++)
        buffer_print(html, "<th><button>%s</button>", TITLES[i]);
    buffer_print(html, "<tbody>\n");
    for (size_t i = json_array_size(records); i-- > 0;)
        add_row(html, json_array_get(records, i), RUN_COLUMNS, COUNT_OF(RUN_COLUMNS));
    buffer_print(html, "</table></div>\n");
}

// The page's scripts take the columns that the reader chooses from here.
static void add_columns(struct buffer *html, const json_t *records)
{
    json_t *runs = json_array(), *units = json_object(), *record, *unit;
    const char *name;
    size_t i;
    json_array_foreach (records, i, record) {
        json_array_append_new(runs, json_pack("{s:O, s:O, s:O}", "id", json_object_get(record, "run_id"), "params",
                                              json_object_get(record, "params"), "metrics",
                                              json_object_get(record, "metrics")));
        json_object_foreach (json_object_get(record, "units"), name, unit)
            if (json_string_length(unit) > 0)
                json_object_set(units, name, unit);
    }
    buffer_print(html, "<div id=columns>");
    html_append_data(html, json_pack("{s:o, s:o}", "runs", runs, "units", units));
    buffer_print(html, "</div>\n");
}

static void add_charts(struct buffer *html, const json_t *records)
{
    static const struct {
        const char *title;
        void (*chart)(const json_t *records, struct buffer *html);
    } SECTIONS[] = {{"Sweeps", chart_sweeps},     {"Simulated against real", chart_sim_against_real},
                    {"Training", chart_losses},   {"Averaging", chart_timelines},
                    {"Latency", chart_latencies}, {"Throughput over time", chart_rates}};
    buffer_print(html, "<noscript><p>The charts need JavaScript.</p></noscript>\n");
    for (size_t i = 0; i < COUNT_OF(SECTIONS); i++) {
        struct buffer figures = {0};
        SECTIONS[i].chart(records, &figures);
        if (figures.size)
            buffer_print(html, "<h2>%s</h2>\n<section>\n%s</section>\n", SECTIONS[i].title, buffer_text(&figures));
        buffer_free(&figures);
    }
    buffer_print(html, "<details><summary>The charts are drawn by Vega, under these licences</summary><pre>");
    html_append_text(html, REPORT_LICENCES);
    buffer_print(html, "</pre></details>\n");
}

static void compose(const struct invocation *invocation, const json_t *records, struct buffer *html)
{
    static const char NO_VEGA[] = "this report has no charts, since Apiary was built without Vega (libjs-vega)";
    size_t count = json_array_size(records);
    buffer_print(html,
                 "%s<p>%s%zu run%s. A column's title sorts the table. Charts of single runs show the newest %d.</p>\n",
                 REPORT_OPENING, (double)count == invocation->filter.limit ? "The newest " : "", count,
                 count == 1 ? "" : "s", CHART_RUNS_MAX);
    add_columns(html, records);
    add_table(html, records);
    if (REPORT_LICENCES[0]) {
        add_charts(html, records);
    } else {
        buffer_print(html, "<p>Note: %s.</p>\n", NO_VEGA);
        log_warning("%s", NO_VEGA);
    }
    buffer_print(html, "%s</html>\n", REPORT_SCRIPTS);
}

static bool write_report(const struct invocation *invocation, struct span html, struct error *error)
{
    const char *path = invocation->output           ? invocation->output
                       : invocation->operands.count ? invocation->operands.items[0]
                                                    : "report.html";
    struct stat target, database;
    if (strcmp(path, "-") == 0)
        return write_fully(STDOUT_FILENO, html) || FAIL(error, "cannot write the report: %s", strerror(errno));
    if (stat(path, &target) == 0 && stat(invocation->database_path, &database) == 0 &&
        target.st_dev == database.st_dev && target.st_ino == database.st_ino)
        return FAIL(error, "%s is the database itself; name another file for the report", path);
    int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool written = descriptor >= 0 && write_fully(descriptor, html);
    if ((descriptor >= 0 && close(descriptor) != 0) || !written)
        return FAIL(error, "cannot write %s: %s", path, strerror(errno));
    log_info("wrote %s", path);
    return true;
}

int results_report(const struct invocation *invocation)
{
    struct error error;
    struct buffer html = {0};
    json_t *rows = filter_select(&invocation->filter, invocation->database, "", &error), *records = json_array();
    bool reported = rows && (json_array_size(rows) > 0 || FAIL(&error, "no runs match"));
    for (size_t i = 0; reported && i < json_array_size(rows); i++)
        reported = json_array_append_new(
                       records, record_load(invocation->database, row_id(json_array_get(rows, i)), true, &error)) == 0;
    if (reported)
        compose(invocation, records, &html);
    reported = reported && write_report(invocation, buffer_span(&html), &error);
    buffer_free(&html);
    json_decref(rows);
    json_decref(records);
    return reported ? EXIT_DONE : log_exit(EXIT_BAD_INPUT, &error);
}

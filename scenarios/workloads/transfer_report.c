// Reports the transfer workload's results as metrics, a table and Ray's JSON file.
#include "base/json.h"
#include "base/text.h"
#include "base/text_table.h"
#include "scenarios/workloads/transfer.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define OUTPUT_VARIABLE "TEST_OUTPUT_JSON"

// Returns NULL unless TEST_OUTPUT_JSON names a file.
static const char *output_path(void)
{
    const char *path = getenv(OUTPUT_VARIABLE);
    return path && *path ? path : NULL;
}

bool transfer_check_output_path(struct error *error)
{
    const char *path = output_path();
    if (!path)
        return true;
    struct stat status;
    bool exists = stat(path, &status) == 0;
    char *copy = duplicate_text(path);
    int cause = exists && S_ISDIR(status.st_mode) ? EISDIR : access(exists ? path : dirname(copy), W_OK) ? errno : 0;
    free(copy);
    return !cause || FAIL(error, OUTPUT_VARIABLE " names %s, which cannot be written: %s", path, strerror(cause));
}

static void write_output(struct run *run, const json_t *entries)
{
    const char *path = output_path();
    if (!path)
        return;
    struct buffer text = {0};
    buffer_print(&text, "{\"perf_metrics\": ");
    json_append(&text, entries);
    buffer_print(&text, "}\n");
    FILE *file = fopen(path, "we");
    bool written = file && fputs(buffer_text(&text), file) >= 0;
    if ((file && fclose(file) != 0) || !written)
        run_fail(run, "cannot write %s, which " OUTPUT_VARIABLE " names: %s", path, strerror(errno));
    buffer_free(&text);
}

static void add_row(struct text_table *text_table, const char *name, double time_s, enum tensor_transport_kind kind,
                    const struct transfer_size *size, enum transfer_test test)
{
    uint64_t transfers = test == TEST_LATENCY || test == TEST_RAW_LATENCY ? 1 : size->transfers;
    text_table_add(text_table, "%s", name);
    text_table_add(text_table, "%.0f", (double)transfers);
    text_table_add(text_table, "%s", unit_format(UNIT_SECONDS, time_s).text);
    if (kind == TRANSPORT_SHM_HANDOVER)
        text_table_add(text_table, "hand-over");
    else
        text_table_add(text_table, "%.3g GB/s", (double)transfers * (double)size->bytes / time_s / 1e9);
}

static void set_table(struct run *run, struct text_table *text_table)
{
    char *text = NULL;
    size_t size;
    FILE *memory = open_memstream(&text, &size);
    if (!memory)
        out_of_memory(BUFSIZ);
    text_table_print(text_table, memory, "  ");
    fclose(memory);
    run_set_detail(run, "table", text);
    free(text);
}

void transfer_report(struct run *run, const struct transfer_stats *stats)
{
    const struct transfer_params *params = run->scenario->params;
    struct text_table text_table = {.columns = 4};
    struct arena arena = {0};
    json_t *entries = json_array();
    double total_s = 0;
    static const char *const HEADINGS[] = {"", "transfers", "time", "rate"};
    for (size_t i = 0; i < COUNT_OF(HEADINGS); i++)
        text_table_add(&text_table, "%s", HEADINGS[i]);
    for (enum transfer_test test = 0; test < TEST_COUNT; test++) {
        for (enum tensor_transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
            for (size_t i = 0; i < params->size_count; i++) {
                double time_s = stats->times_s[kind][i][test];
                if (time_s == 0)
                    continue;
                struct span transport = text_choice_at(TENSOR_TRANSPORT_NAMES, kind),
                            test_name = text_choice_at(TRANSFER_TESTS, test);
                const char *name = arena_print(&arena, "%.*s-%s-%.*s", (int)transport.size, transport.data,
                                               params->sizes[i].label, (int)test_name.size, test_name.data);
                run_set_metric(run, name, time_s);
                add_row(&text_table, name, time_s, kind, &params->sizes[i], test);
                json_array_append_new(entries, json_pack("{s:o, s:f, s:s}", "perf_metric_name", json_text(name),
                                                         "perf_metric_value", time_s, "perf_metric_type", "LATENCY"));
                total_s += time_s;
            }
        }
    }
    set_table(run, &text_table);
    run_set_metric(run, "transfer_time_s", total_s);
    run_set_metric(run, "transfers", (double)stats->transfers);
    run_set_metric(run, "verified_bytes", stats->verified_bytes);
    write_output(run, entries);
    json_decref(entries);
    arena_free(&arena);
}

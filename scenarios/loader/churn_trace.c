// Reads and writes a churn trace: a CSV file that says when nodes joined and left, in the columns time_s, event and
// node.
#include "base/csv.h"
#include "base/hash.h"
#include "base/table.h"
#include "base/text.h"
#include "scenarios/loader/sections.h"

#include <stdlib.h>

#define TIME_COLUMNS "time|seconds|t"
#define EVENT_COLUMNS "event|action"
#define NODE_COLUMNS "node|instance|peer|id"
#define MOST_TIME_S 1e8

struct entry {
    double time_s;
    unsigned line;
    bool joins;
    const char *node;
    uint32_t slot;
};

struct trace {
    const char *name;
    struct csv csv;
    ARRAY(struct entry) entries;
    struct error *error;
};

static bool read_entry(struct trace *trace, const struct csv_row *header, const struct csv_row *row)
{
    size_t time_column = (size_t)csv_column(header, TIME_COLUMNS);
    const char *time = csv_cell(row, time_column), *event = csv_cell(row, (size_t)csv_column(header, EVENT_COLUMNS));
    struct entry entry = {.line = row->line, .node = csv_cell(row, (size_t)csv_column(header, NODE_COLUMNS))};
    int kind;
    if (row->count > header->count)
        return FAIL(trace->error, "this row has %zu cells, and the header %zu", row->count, header->count);
    if (!csv_quantity(&trace->csv, time, UNIT_SECONDS, csv_column_unit(header, time_column, "s").text, &entry.time_s,
                      trace->error) ||
        !text_choose("join|leave|add|remove", event, &kind, trace->error))
        return false;
    if (entry.time_s < 0 || entry.time_s > MOST_TIME_S)
        return FAIL(trace->error, "the time %s is out of range: times count from the start of the trace", time);
    entry.joins = kind % 2 == 0;
    *ARRAY_APPEND(trace->entries) = entry;
    return *entry.node || FAIL(trace->error, "the node is missing");
}

static bool is_header(const struct csv_row *row)
{
    return csv_column(row, TIME_COLUMNS) >= 0 && csv_column(row, EVENT_COLUMNS) >= 0 &&
           csv_column(row, NODE_COLUMNS) >= 0;
}

static bool read_entries(struct trace *trace)
{
    const struct csv_row *header = NULL;
    for (size_t i = 0; i < trace->csv.rows.count; i++) {
        const struct csv_row *row = &trace->csv.rows.items[i];
        if (is_header(row))
            header = row;
        else if (header && !read_entry(trace, header, row))
            return FAIL_WITHIN(trace->error, "%s:%u", trace->name, row->line);
    }
    if (!header)
        return FAIL(trace->error, "%s has no header with the columns time_s, event and node", trace->name);
    return trace->entries.count > 0 || FAIL(trace->error, "%s has no events", trace->name);
}

static int by_time_then_line(const void *first, const void *second)
{
    const struct entry *a = first, *b = second;
    return a->time_s != b->time_s ? (a->time_s > b->time_s) - (a->time_s < b->time_s)
                                  : (a->line > b->line) - (a->line < b->line);
}

static bool is_of_node(const void *entry, const void *node)
{
    return strcmp(((const struct entry *)entry)->node, node) == 0;
}

static bool assign_slots(struct trace *trace, struct fault_spec *fault)
{
    struct table present = {0}; // the join entries of the nodes that are present
    ARRAY(uint32_t) vacant = {0};
    bool valid = true;
    qsort(trace->entries.items, trace->entries.count, sizeof(struct entry), by_time_then_line);
    for (size_t i = 0; valid && i < trace->entries.count; i++) {
        struct entry *entry = &trace->entries.items[i];
        uint64_t hash = hash_bytes(0, span_of_text(entry->node));
        struct entry *joined = table_find(&present, hash, is_of_node, entry->node);
        if (entry->joins == (joined != NULL)) {
            valid = FAIL(trace->error, "%s:%u: node %s %s", trace->name, entry->line, entry->node,
                         joined ? "joins, but is there already" : "leaves, but is not there");
        } else if (joined) {
            entry->slot = *ARRAY_APPEND(vacant) = joined->slot;
            table_remove(&present, hash, joined);
        } else {
            entry->slot = vacant.count ? vacant.items[--vacant.count] : fault->trace_slots++;
            table_add(&present, hash, entry);
        }
        *ARRAY_APPEND(fault->trace) = (struct churn_event){entry->time_s, entry->slot, entry->joins};
    }
    table_free(&present);
    free(vacant.items);
    return valid;
}

bool churn_trace_read(struct arena *arena, struct fault_spec *fault, const struct setting *setting, struct error *error)
{
    if (!setting_expect(setting, SETTING_SCALAR, error))
        return false;
    bool is_inline = strchr(setting->text, '\n');
    struct trace trace = {.name = is_inline ? "the trace" : setting_path(arena, setting), .error = error};
    const char *text = is_inline ? setting->text : settings_read_file(arena, trace.name, error);
    bool valid =
        text && csv_parse(&trace.csv, trace.name, text, error) && read_entries(&trace) && assign_slots(&trace, fault);
    csv_free(&trace.csv);
    free(trace.entries.items);
    return valid || setting_blame(setting, error);
}

void churn_trace_write(const struct fault_spec *fault, struct buffer *text)
{
    buffer_print(text, "trace = \"\"\"\ntime_s,event,node\n");
    for (size_t i = 0; i < fault->trace.count; i++) {
        const struct churn_event *event = &fault->trace.items[i];
        buffer_print(text, "%s,%s,%u\n", format_exactly(event->time_s).text, event->joins ? "join" : "leave",
                     event->slot);
    }
    buffer_print(text, "\"\"\"\n");
}

#include "results/filter.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "results/key_names.h"

#include <stdlib.h>
#include <time.h>

static void add_value(struct filter *filter, json_t *value)
{
    if (!filter->values)
        filter->values = json_array();
    json_array_append_new(filter->values, value);
}

static bool add_runs(struct filter *filter, const char *list, struct error *error)
{
    const char *rest = list;
    buffer_print(&filter->conditions, " AND (false");
    do {
        char *end;
        long long first = strtoll(rest, &end, 10), last = first;
        if (end != rest && *end == '-')
            last = strtoll(end + 1, &end, 10);
        if (first < 1 || last < first || (*end && *end != ','))
            return FAIL(error, "\"%s\" is not a list of runs, such as 3 or 1-5,8", list);
        buffer_print(&filter->conditions, " OR id BETWEEN %lld AND %lld", first, last);
        rest = end + 1;
    } while (rest[-1]);
    buffer_print(&filter->conditions, ")");
    return true;
}

// A quantity may carry any unit: parameters are stored as numbers in base units.
static json_t *parameter_value(const char *text)
{
    static const enum unit UNITS[] = {UNIT_NUMBER,     UNIT_FRACTION, UNIT_SECONDS, UNIT_BYTES,
                                      UNIT_BITS_PER_S, UNIT_PER_S,    UNIT_FLOPS};
    double number;
    struct error ignored;
    for (size_t i = 0; i < COUNT_OF(UNITS); i++)
        if (unit_parse(UNITS[i], text, &number, &ignored))
            return json_plain_number(number);
    int truth = text_choice_index("false|true", text);
    return truth >= 0 ? json_integer(truth) : json_text(text);
}

static bool add_parameter(struct filter *filter, const char *assignment, struct error *error)
{
    const char *equals = strchr(assignment, '=');
    if (!equals)
        return FAIL(error, "--param takes name=value, as in --param num_peers=32");
    struct arena arena = {0};
    const char *name = arena_text(&arena, span_of(assignment, (size_t)(equals - assignment)));
    // Earlier versions recorded a key as the user had typed it, and a parameter that also takes words is stored as
    // text.
    buffer_print(&filter->conditions,
                 " AND EXISTS (SELECT 1 FROM params WHERE run_id = id AND name IN (?, ?) AND value IN (?, ?))");
    add_value(filter, json_text(name));
    add_value(filter, json_text(key_recorded_name(&arena, name)));
    add_value(filter, parameter_value(equals + 1));
    add_value(filter, json_text(equals + 1));
    arena_free(&arena);
    return true;
}

bool filter_add(struct filter *filter, const char *name, const char *value, struct error *error)
{
    int index;
    if (strcmp(name, "runs") == 0)
        return add_runs(filter, value, error);
    if (strcmp(name, "param") == 0)
        return add_parameter(filter, value, error);
    if (strcmp(name, "status") == 0 && !text_choose("ok|failed|interrupted", value, &index, error))
        return FAIL_WITHIN(error, "--status");
    if (strcmp(name, "since") == 0 &&
        (strlen(value) < strlen("2025-01-31") || !strptime(value, "%Y-%m-%d", &(struct tm){0})))
        return FAIL(error, "--since takes a date in UTC, such as 2025-01-31 or 2025-01-31T14:00");
    if (strcmp(name, "commit") == 0) {
        // Match a prefix of the stored hash, or a full hash whose first 12 characters are stored.
        buffer_print(&filter->conditions, " AND (git_commit BETWEEN ? AND ? || '~' OR git_commit = substr(?, 1, 12))");
        add_value(filter, json_text(value));
        add_value(filter, json_text(value));
    } else if (strcmp(name, "since") == 0) {
        buffer_print(&filter->conditions, " AND started_at >= ?");
    } else {
        buffer_print(&filter->conditions, " AND %s = ?", name);
    }
    add_value(filter, json_text(value));
    return true;
}

bool is_filter_flag(const struct arguments *arguments)
{
    return text_choice_index(FILTER_FLAGS, arguments->name) >= 0;
}

bool filter_read(struct filter *filter, struct arguments *arguments, struct error *error)
{
    const char *value;
    if (arguments_is(arguments, "limit"))
        return arguments_quantity(arguments, UNIT_COUNT, 0, 1e15, &filter->limit, error);
    return arguments_text(arguments, &value, error) && filter_add(filter, arguments->name, value, error);
}

struct filter filter_copy(const struct filter *filter)
{
    struct filter copy = {.values = json_copy(filter->values), .limit = filter->limit};
    buffer_append(&copy.conditions, buffer_span(&filter->conditions));
    return copy;
}

json_t *filter_select(const struct filter *filter, sqlite3 *database, const char *columns, struct error *error)
{
    struct buffer sql = {0};
    buffer_print(&sql, "SELECT id%s FROM runs WHERE id IN (SELECT id FROM runs WHERE true", columns);
    buffer_append(&sql, buffer_span(&filter->conditions));
    buffer_print(&sql, " ORDER BY id DESC LIMIT %.0f) ORDER BY id", filter->limit > 0 ? filter->limit : -1);
    json_t *rows = database_query(database, buffer_text(&sql), json_incref(filter->values), error);
    buffer_free(&sql);
    return rows;
}

void filter_free(struct filter *filter)
{
    buffer_free(&filter->conditions);
    json_decref(filter->values);
}

// Selects runs from the database by the filter flags that most subcommands of `results` share.
#pragma once

#include "base/arguments.h"
#include "base/buffer.h"
#include "results/database.h"

#define FILTER_FLAGS "backend|workload|scenario|label|status|commit|since|param|runs|limit"

// Zero-initialize it for a filter that matches every run.
struct filter {
    struct buffer conditions; // SQL over the table `runs`: " AND ..." for each condition
    json_t *values;           // the values of the conditions' `?` parameters
    double limit;             // 0 for no limit
};

bool is_filter_flag(const struct arguments *arguments);
// Reads the current flag, for which is_filter_flag must be true.
bool filter_read(struct filter *filter, struct arguments *arguments, struct error *error);
// `name` is one of FILTER_FLAGS, except "limit".
bool filter_add(struct filter *filter, const char *name, const char *value, struct error *error);
struct filter filter_copy(const struct filter *filter);
// Returns the newest matching runs up to the limit, oldest first. Each row has `id` and the SQL `columns`, which are ""
// or start with a comma.
json_t *filter_select(const struct filter *filter, sqlite3 *database, const char *columns, struct error *error);
void filter_free(struct filter *filter);

static inline int64_t row_id(const json_t *row)
{
    return json_integer_value(json_object_get(row, "id"));
}

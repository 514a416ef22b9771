// The subcommands of `results`. Each returns the exit status.
#pragma once

#include "base/memory.h"
#include "results/filter.h"

// The parsed command line, and the open database.
struct invocation {
    sqlite3 *database;
    const char *database_path;
    ARRAY(const char *) operands;
    struct filter filter;
    bool json, csv, toml;
    const char *metrics, *output; // NULL unless given
    double tolerance;             // of --fail-if-worse; NAN unless given
};

int results_list(const struct invocation *invocation);
int results_show(const struct invocation *invocation);
int results_query(const struct invocation *invocation);
int results_compare(const struct invocation *invocation);
int results_export(const struct invocation *invocation);
int results_import(const struct invocation *invocation);
int results_merge(const struct invocation *invocation);
int results_report(const struct invocation *invocation);

// The runs that a command asks for: each point of the sweep's grid, repeated with consecutive seeds.
#pragma once

#include "cli/common/options.h"

struct plan_point {
    struct scenario scenario;
    ARRAY(struct override) overrides; // those of the command line, then one for each sweep axis
};

struct plan {
    const struct command_options *options;
    const struct run_backend *backend;
    struct plan_point *points; // the last axis changes fastest
    size_t point_count, repeat, run_count;
    double memory_bytes; // estimated, for the largest run
    json_t *common;      // the fields that are the same in the records of all runs
};

// Loads and checks every point, so that bad input stops the command before any run. Call plan_free after a failure too.
bool plan_make(struct plan *plan, const struct command_options *options, const struct run_backend *backend,
               char **arguments, struct error *error);
// The returned scenario borrows from the plan: do not free it.
struct scenario plan_scenario(const struct plan *plan, size_t run);
// Returns a new database record with the fields that are known before the run starts.
json_t *plan_record(const struct plan *plan, size_t run);
// Appends a hash of the plan. Two commands have the same hash exactly if one may resume the other's sweep.
void plan_digest(const struct plan *plan, struct buffer *text);
void plan_free(struct plan *plan);

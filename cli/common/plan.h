// The runs that a command asks for: each point of the sweep's grid, repeated with consecutive seeds.
#pragma once

#include "cli/common/options.h"

struct plan_point {
    struct scenario scenario;
    ARRAY(struct override) overrides; // the command's, then one for each axis
};

struct plan {
    const struct command_options *options;
    const struct run_backend *backend;
    struct plan_point *points; // the last axis changes fastest
    size_t point_count, repeat, run_count;
    double memory_bytes; // of the largest run
    json_t *common;      // what all records share
};

// Loads and checks every point, so that bad input stops the command before any run. Call plan_free after a failure too.
bool plan_make(struct plan *plan, const struct command_options *options, const struct run_backend *backend,
               char **arguments, struct error *error);
// It borrows from the plan, and is not to be freed.
struct scenario plan_scenario(const struct plan *plan, size_t run);
// All of the run's record that is known before it starts.
json_t *plan_record(const struct plan *plan, size_t run);
// The same for two commands exactly if one may finish the other's work.
void plan_digest(const struct plan *plan, struct buffer *text);
void plan_free(struct plan *plan);

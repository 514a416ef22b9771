// Parses the command-line flags of a run, which `sim` and `real` share.
#pragma once

#include "cli/common/shard.h"
#include "scenarios/runner/run_env.h"

// One --sweep KEY=A,B,C.
struct sweep_axis {
    const char *key, *flag;
    ARRAY(const char *) values;
};

struct command_options {
    const char *scenario_path, *preset, *database_path, *label, *best, *trace_path, *trace_peers;
    const char *rendezvous, *shard_flag;
    struct shard shard;
    ARRAY(struct override) overrides;
    ARRAY(struct sweep_axis) axes;
    double repeat, jobs; // `jobs` is 0 unless given
    double trace_bytes;
    bool json, list, help, version, fresh, explain;
    struct run_env_options env;
    struct arena arena;
};

// The names of the flags, as "a|b|c", for suggestions after a typing mistake.
extern const char COMMAND_FLAGS[];

// `arguments` end with NULL and must outlive the options. Call command_options_free after a failure too.
bool command_options_parse(struct command_options *options, const struct run_backend *backend, char **arguments,
                           struct error *error);
void command_options_free(struct command_options *options);

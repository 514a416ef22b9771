// The loader's internal interface: a reader and a writer for each section of a scenario. `root` is the whole settings
// tree.
#pragma once

#include "scenarios/loader/fields.h"
#include "scenarios/loader/scenario.h"

// Reads [network], [[hosts]], [[links]] and the profiles. scenario->peer_count must already be set.
bool topology_read(struct scenario *scenario, const struct setting *root, struct error *error);
void topology_write(const struct topology *topology, struct buffer *text);
// Returns the link between two regions. If there is none yet, it adds one with the network's defaults.
struct link_spec *topology_link(struct topology *topology, uint32_t a, uint32_t b);

// Fills `profile` from a `profile` key, which is a built-in name, a file or a table. A NULL setting gives the default
// host.
bool profile_read(struct arena *arena, struct host_profile *profile, const struct setting *setting,
                  struct error *error);
void profile_write(const struct host_profile *profile, struct buffer *text);

// Sets the round trips and throughputs between the regions in use from the CSV files that [network] names, if any.
bool region_matrices_read(struct scenario *scenario, const struct setting *network, struct error *error);
// Adds a warning for each default that a described network falls back on. The topology has been read.
void fallbacks_warn(struct scenario *scenario, const struct setting *root);

// Both do nothing unless the scenario has `stock = true`. The first changes the tree, before the parameters are read.
bool stock_set_params(struct scenario *scenario, struct setting *root, struct error *error);
bool stock_set_costs(struct scenario *scenario, struct error *error);

bool faults_read(struct scenario *scenario, const struct setting *root, struct error *error);
void faults_write(const struct scenario *scenario, struct buffer *text);
// `setting` is either the path of a CSV file or the CSV text itself.
bool churn_trace_read(struct arena *arena, struct fault_spec *fault, const struct setting *setting,
                      struct error *error);
void churn_trace_write(const struct fault_spec *fault, struct buffer *text);

bool expectations_read(struct scenario *scenario, const struct setting *root, struct error *error);
void expectations_write(const struct scenario *scenario, struct buffer *text);

extern const struct field SCENARIO_FIELDS[], NETWORK_FIELDS[], HOST_FIELDS[], LINK_FIELDS[], PROFILE_FIELDS[],
    FAULT_FIELDS[];

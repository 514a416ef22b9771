// Reading and writing each part of a scenario, for the files of this folder. Readers take the root of the tree.
#pragma once

#include "scenarios/loader/fields.h"
#include "scenarios/loader/scenario.h"

// [network], [[hosts]], [[links]] and the profiles. The number of peers must be known.
bool topology_read(struct scenario *scenario, const struct setting *root, struct error *error);
void topology_write(const struct topology *topology, struct buffer *text);
// The link between two regions, which is added with the network's defaults if there is none.
struct link_spec *topology_link(struct topology *topology, uint32_t a, uint32_t b);

// Changes what a `profile` key gives: a built-in name, a file or a table. NULL gives the default host.
bool profile_read(struct arena *arena, struct host_profile *profile, const struct setting *setting,
                  struct error *error);
void profile_write(const struct host_profile *profile, struct buffer *text);

// Sets the round trips between the regions in use from the CSV file that `setting` names.
bool rtt_matrix_read(struct scenario *scenario, const struct setting *setting, struct error *error);

bool faults_read(struct scenario *scenario, const struct setting *root, struct error *error);
void faults_write(const struct scenario *scenario, struct buffer *text);
// `setting` names a CSV file, or holds its lines.
bool churn_trace_read(struct arena *arena, struct fault_spec *fault, const struct setting *setting,
                      struct error *error);
void churn_trace_write(const struct fault_spec *fault, struct buffer *text);

bool expectations_read(struct scenario *scenario, const struct setting *root, struct error *error);
void expectations_write(const struct scenario *scenario, struct buffer *text);

extern const struct field SCENARIO_FIELDS[], NETWORK_FIELDS[], HOST_FIELDS[], LINK_FIELDS[], PROFILE_FIELDS[],
    FAULT_FIELDS[];

// What can be told about a metric from its name: whether more is better, and whether it is a workload's main metric.
// There is no fixed list, since the database may hold metrics from other versions and programs.
#pragma once

#include "base/units.h"

#include <jansson.h>

// Returns 1 if more is better, -1 if less is better, and 0 if neither is.
int metric_direction(const char *name);
// Whether it measures the process that ran the experiment: in `sim` that is the simulator, and not the swarm.
bool metric_is_of_process(const char *name);
// Returns the metric by which that workload's runs are ranked unless the user names one; NULL for an unknown workload.
const char *workload_main_metric(const char *workload);
// Formats a record's metric in human units. Returns "" if the record has no such metric.
struct short_text record_format_metric(const json_t *record, const char *name);
// Returns the workload's main metric if the record has it, else the record's first metric, else "".
const char *record_main_metric(const json_t *record);

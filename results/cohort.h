// Loads the runs of one side (A or B) of `results compare`, grouped into cohorts: runs that differ only in their seed.
#pragma once

#include "base/samples.h"
#include "results/filter.h"

struct cohort_metric {
    char *name;
    enum unit unit;
    struct samples samples;
};

struct cohort {
    char *settings; // workload, scenario and parameters
    char *backend;
    int64_t last_id; // of its newest run
    size_t ok_runs, failed_runs;
    ARRAY(struct cohort_metric) metrics; // of the successful runs
};

struct side {
    ARRAY(struct cohort) cohorts;
    json_t *machines, *devices; // used as sets: only the keys matter
    bool is_truncated;          // the limit was reached, so older runs may have been left out
};

// `selector` is run numbers, a label, a commit or a backend, or several of "kind:value" joined by '+'.
// Call side_free after a failure too.
bool side_load(struct side *side, sqlite3 *database, const char *selector, const struct filter *common,
               struct error *error);
// Returns NULL if the cohort has no metric of that name.
struct cohort_metric *cohort_find_metric(const struct cohort *cohort, const char *name);
void side_free(struct side *side);

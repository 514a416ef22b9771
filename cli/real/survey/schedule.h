// Which rates a survey measures in which step. No two measurements of a step share a machine or a site.
//
//   steps                   who sends                                         it shows
//   -----                   ---------                                         --------
//   2 for each machine      it to its nearest others at once, then they to it  its uplink and downlink
//   4 for each site         pairs of sites, each by its fastest machine        one connection and many, each way
//   2 more for each site    the same pairs, with several machines at once      a link that a site's machines share
#pragma once

#include "cli/real/survey/findings.h"

#define STEP_PROBES_MAX (SURVEY_MACHINES_MAX + SURVEY_PARTNERS_MAX)

// One order of the kind "flow".
struct rate_probe {
    size_t machine, partners[SURVEY_PARTNERS_MAX], partner_count;
    unsigned connections[SURVEY_PARTNERS_MAX];
    bool pulls;
    double round_trip_s; // to the farthest partner
    double *total;       // the figure in the findings that is the sum of its probes' rates
    double bits_per_s;   // its own rate; NAN until it is answered
};

struct survey_step {
    struct rate_probe probes[STEP_PROBES_MAX];
    size_t probe_count; // it may be 0
};

size_t schedule_step_count(const struct findings *findings);
// Plans a step for the machines that are still present. Steps build on those before them.
void schedule_plan_step(struct findings *findings, size_t index, struct survey_step *step);
// Adds the probes' rates up in the findings.
void schedule_record_step(const struct survey_step *step);

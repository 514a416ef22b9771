// The first machine of a survey: it waits for the others, gives the orders, and collects the findings.
//
//   phase        it ends when
//   -----        ------------
//   meeting      all machines have come, or their time is up
//   roster       all know the others' addresses
//   calibration  one process on each machine has measured its costs
//   pings        all have measured their round trips
//   rates        the probes of one step (schedule.h) are answered
//   roll call    all have answered. If one was lost instead, the step may be wrong, and is taken again without it
//   farewell     the others have left
#pragma once

#include "cli/real/survey/member.h"
#include "cli/real/survey/schedule.h"

struct leader_options {
    size_t machine_count;
    double arrival_s, calibration_s; // a calibration of 0 is skipped
    double duration_s, most_bytes;   // of one measurement
};

struct leader;

// It stops the peer when the survey is over.
struct leader *leader_start(struct member *member, const struct leader_options *options);
// Returns NULL if the peer stopped before the survey was over.
struct findings *leader_findings(struct leader *leader);
// Whether a machine is missing, or a measurement has failed.
bool leader_has_gaps(const struct leader *leader);
// Call it after the peer has stopped. `leader` may be NULL.
void leader_free(struct leader *leader);

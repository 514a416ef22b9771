// A run's timeline in the Trace Event format, which Perfetto opens. The run has a track for its phases. Each peer has
// one for its steps, one for their phases, and some for its calls and jobs, with an arrow from caller to callee. The
// file stays within the run's `trace_bytes`, and says what it leaves out. Every function does nothing to a NULL trace.
#pragma once

#include "net/peer_id.h"
#include "results/timeline.h"
#include "scenarios/loader/scenario.h"

#define TRACE_DEFAULT_BYTES 10e6
#define TRACE_LEAST_BYTES 100e3

struct run;
struct trace;

// Checks the choice of peers and starts the file, before any process of the run appends to it.
bool trace_create_file(const struct scenario *scenario, const char *path, const char *peers, struct error *error);
struct trace *trace_open(struct run *run, struct error *error);
void trace_register_peer(struct trace *trace, uint32_t peer, const struct peer_id *id);
// Adds an instant event, such as a crash, to the peer's track at the current time.
void trace_mark(struct trace *trace, uint32_t peer, const char *what);
// The peer did `activity` from the end of its previous one until `ended_ns`.
void trace_add_activity(struct trace *trace, uint32_t peer, enum peer_activity activity, int64_t ended_ns);
// Call this before the run enters another phase.
void trace_end_phase(struct trace *trace);
// Writes the events, warns of those that were left out, and stops recording.
void trace_flush(struct trace *trace);
// Frees the trace. Returns false if any write failed.
bool trace_close(struct trace *trace, struct error *error);

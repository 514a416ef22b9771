// A run's timeline in the Trace Event format, which Perfetto opens: a track for each peer, a slice for each call and
// job, and an arrow from caller to callee. Every function does nothing to a NULL trace.
#pragma once

#include "net/peer_id.h"
#include "scenarios/loader/scenario.h"

struct run;
struct trace;

// Checks the choice of peers and starts the file, before any process of the run appends to it.
bool trace_create_file(const struct scenario *scenario, const char *path, const char *peers, struct error *error);
struct trace *trace_open(struct run *run, struct error *error);
void trace_register_peer(struct trace *trace, uint32_t peer, const struct peer_id *id);
// Adds an instant event, such as a crash, to the peer's track at the current time.
void trace_mark(struct trace *trace, uint32_t peer, const char *what);
// Writes the buffered events, and stops recording calls and jobs.
void trace_flush(struct trace *trace);
// Frees the trace. Returns false if any write failed.
bool trace_close(struct trace *trace, struct error *error);

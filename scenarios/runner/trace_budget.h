// Holds a trace's events within a number of bytes. Events come in kinds, such as the calls of one name. When the bytes
// run out, the kind that has the most loses its latest events and takes no more. So rare kinds stay whole, and every
// kind is complete up to some time.
#pragma once

#include "base/buffer.h"
#include "base/memory.h"

// More kinds than this share the last one.
#define TRACE_KINDS_MAX 48

struct trace_entry {
    size_t offset; // in its kind's text
    int64_t time_ns;
};

struct trace_kind {
    char name[80];
    unsigned weight; // it may have this many times the bytes of a kind of weight 1
    struct buffer text;
    ARRAY(struct trace_entry) entries;
    uint64_t left_out;
    int64_t cut_ns; // the time of the first event that was left out
};

// Set `most_bytes`, and zero the rest.
struct trace_budget {
    size_t most_bytes, bytes;
    ARRAY(struct trace_kind) kinds;
};

// Returns the kind of that name, adding it if need be. The pointer is valid until another kind is added.
struct trace_kind *trace_budget_kind(struct trace_budget *budget, const char *name, unsigned weight);
// The events of a kind must come in the order of `time_ns`. `text` is ignored if the kind takes no more.
void trace_budget_add(struct trace_budget *budget, struct trace_kind *kind, int64_t time_ns, struct span text);
void trace_budget_free(struct trace_budget *budget);

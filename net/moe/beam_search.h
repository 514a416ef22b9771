// Beam search for the best experts of a grid, for each row of a batch. It matches hivemind's
// MoEBeamSearcher.batch_find_best_experts.
//
//   state      message      next
//   -----      -------      ----
//   searching  none         Every row is searched with the cached prefixes. Done if that needed no others, and else
//                           looking.
//   looking    one dht_get  The latest values of all missing prefixes are fetched and cached. Then searching.
//   done       none         The callback runs. At `timeout_ns` it runs from any state, with what the cache holds.
//
// Unlike in hivemind, all rows share one search, so each prefix is looked up once. A prefix's successors, or the fact
// that it has none, are cached for 10 s.
#pragma once

#include "compute/gate.h"
#include "net/dht/dht.h"

struct found_expert {
    struct grid_cell cell;
    struct peer_id server;
    double score;
};

// `experts` has `beam_size` elements for each row, of which the first counts[row] are filled, the best first. Both
// arrays are borrowed.
typedef void beams_found_fn(void *context, const struct found_expert *experts, const size_t *counts);

// `prefix` is the part of the uids before their first dot.
struct beam_searcher *beam_searcher_create(struct dht *dht, const char *prefix, const struct expert_grid *grid);
// Call it only after the peer has stopped.
void beam_searcher_free(struct beam_searcher *searcher);
// `scores` is [rows, grid_scores], and is copied. An index whose score is -infinity is never chosen. If the cache
// leaves a row with fewer than `least_count` experts, all is looked up once more: some may have appeared or recovered.
void beam_search(struct beam_searcher *searcher, const float *scores, size_t rows, size_t beam_size, size_t least_count,
                 int64_t timeout_ns, beams_found_fn *done, void *context);
// Makes searches skip the expert until its prefix is next looked up.
void beam_searcher_exclude(struct beam_searcher *searcher, const struct grid_cell *cell);
// Appends the uid of a cell to `name`. With a smaller `depth`, it appends a prefix without its final dot.
void beam_searcher_name(const struct beam_searcher *searcher, const struct grid_cell *cell, size_t depth,
                        struct buffer *name);

// Kademlia's iterative lookup of the nodes nearest to several keys. traversal.h chooses whom to ask, and this makes the
// calls. Together they match hivemind's traverse_dht, as DHTNode.find_nearest_nodes uses it; traversal.h lists the
// differences.
//
//   state of a key  message   how it ends
//   --------------  -------   -----------
//   waiting         none      It becomes active once fewer than 256 keys are.
//   active          rpc_find  It is settled when the bucket_size nearest known nodes have all answered, or when no call
//                             is left to make. The owner may also close it early.
//   closed          none      `done` runs when all keys are closed.
//
//   deadline         what happens then
//   --------         -----------------
//   400 to 800 ms    An unanswered call stops counting against parallel_calls, so another node is asked.
//   call_timeout_ns  The call fails. Its node is banned, and leaves the routing table and the beams of this lookup.
//                    The deadline stretches on a slow link (CALL_ROUND_TRIPS), and a node with a live stream is kept.
//
// The lookup as a whole has no deadline, but makes at most 256 calls for each of its keys.
#pragma once

#include "net/dht/node.h"
#include "net/dht/traversal.h"

struct lookup;

// A key is identified by its index in lookup_start's array. Only `done` is required.
struct lookup_events {
    // A node has answered for a key that is still open.
    void (*result)(void *context, uint32_t key, const struct contact *from, const struct find_result *result);
    // The key's nearest nodes have all answered, or the search for it was given up.
    void (*settled)(void *context, uint32_t key);
    // All keys are closed. Do not use the lookup after this returns.
    void (*done)(void *context, const struct lookup *lookup);
};

struct lookup *lookup_start(struct dht *dht, const struct dht_id *keys, size_t count,
                            const struct lookup_events *events, void *context);
// Call it right after lookup_start if each key will be closed at its first copy. Fewer nodes are then asked at once.
void lookup_seek_first_copies(struct lookup *lookup);
// Ends the search for a key early. `settled` is not called for it.
void lookup_close_key(struct lookup *lookup, uint32_t key);

// Within `done`: iterates over the nodes that answered for the key, nearest first, and returns NULL after the last.
// Start with `*cursor` at 0.
const struct contact *lookup_next_nearest(const struct lookup *lookup, uint32_t key, size_t *cursor);
// Within `done`: whether the peer stopped during the lookup.
bool lookup_was_stopped(const struct lookup *lookup);

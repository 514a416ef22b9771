// Chooses which node to ask next in a search for the nodes nearest to several keys: hivemind's traverse_dht, without
// its I/O. lookup.h makes the calls. A key's beam is the `beam_width` nearest nodes known so far.
//
// Unlike in hivemind, a node that fails leaves every key's beam, a key is settled as soon as its own beam has answered,
// and a call carries only the keys that have that node in their beam.
#pragma once

#include "base/memory.h"
#include "net/dht/id.h"

#define NO_NODE UINT32_MAX

struct traversal_node {
    struct contact contact;
    bool failed;
};

struct candidate {
    uint64_t distance_head;
    uint32_t node;
    enum {
        CANDIDATE_NEW,
        CANDIDATE_ASKED,
        CANDIDATE_ANSWERED
    } state;
};

struct traversal_key {
    struct dht_id id;
    // Nearest first. The first `beam_width` are the beam, and as many again are spares in case those fail.
    struct candidate *candidates;
    uint16_t candidate_count;
    uint16_t calls_in_flight;
};

struct traversal {
    unsigned beam_width;
    // The number of replicas if the first copy of a value is enough, and otherwise 0. If it is set, a key piggybacks
    // only on calls to the nodes near enough to be its replicas, and such a call counts against the key's own calls in
    // flight.
    unsigned replicas;
    struct traversal_key *keys;
    size_t key_count;
    ARRAY(uint32_t) active; // the keys being worked on
    ARRAY(struct traversal_node) nodes;
    uint32_t *node_slots; // an open-addressing hash set of 1 + index into `nodes`; NULL until it is needed
    size_t slot_count;
    bool has_failure;
};

void traversal_init(struct traversal *traversal, const struct dht_id *keys, size_t count, unsigned beam_width);
void traversal_free(struct traversal *traversal);

void traversal_activate(struct traversal *traversal, uint32_t key);
// Returns false, and does nothing, if the key was not active.
bool traversal_deactivate(struct traversal *traversal, uint32_t key);

// Whether a node with this id would be kept as a new candidate for the key.
bool traversal_wants(const struct traversal *traversal, uint32_t key, const struct dht_id *id);
// Returns the node's number. `*added` says whether it is new to this traversal.
uint32_t traversal_add_node(struct traversal *traversal, const struct contact *contact, bool *added);
void traversal_offer(struct traversal *traversal, uint32_t key, uint32_t node);

// Picks the next call, for a key with fewer than `calls_per_key` in flight. Returns its node, or NO_NODE, and fills in
// its keys. The call is made for the first key, and the others piggyback on it.
uint32_t traversal_next(struct traversal *traversal, unsigned calls_per_key, uint32_t *keys, size_t capacity,
                        size_t *count);
// Stops counting a call as in flight, because it has ended or is too slow to wait for.
void traversal_release(struct traversal *traversal, const uint32_t *keys, size_t count);
// With `again`, the node is to be asked once more.
void traversal_answered(struct traversal *traversal, uint32_t key, uint32_t node, bool again);
void traversal_failed(struct traversal *traversal, uint32_t node);
bool traversal_is_settled(const struct traversal *traversal, uint32_t key);

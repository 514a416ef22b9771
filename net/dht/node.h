// The internal state of a DHT node, and the helpers that the files of net/dht share. Other code uses dht.h.
#pragma once

#include "base/list.h"
#include "net/dht/bans.h"
#include "net/dht/dht.h"
#include "net/dht/messages.h"
#include "net/dht/routing.h"
#include "net/dht/storage.h"

// The size of a stack arena in which a typical message is handled without the heap.
#define SCRATCH_WORDS 2048
// A call's timeout lasts at least this many round trips. A first call takes three, and a loss costs more.
#define CALL_ROUND_TRIPS 6

// An initial peer, and what redial.h knows of it.
struct bootstrap_peer {
    struct contact contact; // the node id is the last that it has answered with
    bool has_answered, is_watched;
    uint8_t brief_connections; // how many in a row it has closed early, without having restarted
    int64_t watched_ns;
};

struct dht {
    struct world *world;
    struct routing_table routing;
    struct bans bans;
    struct storage storage, cache;
    struct dht_options options;
    struct random random;
    uint64_t lookups, find_calls;
    struct list gets;                    // the gets in progress
    struct cache_refresh *cache_refresh; // NULL until a key needs it
    struct bootstrap_peer *initial_peers;
    size_t initial_peer_count;
    int64_t joined_ns; // NEVER_NS until a join has succeeded
    unsigned join_count, move_count, merge_count;
    unsigned upkeep_rounds;
    bool upkeep_started, is_refreshing, is_merging;
    bool is_client_by_choice, is_known_reachable;
};

// The `sender` argument for this node's messages.
static inline const struct dht_id *node_sender(const struct dht *dht)
{
    return dht->options.client ? NULL : &dht->routing.own_id;
}

// Returns NULL for any other peer.
struct bootstrap_peer *node_find_initial_peer(const struct dht *dht, const struct peer_id *peer);
// Registers the handlers, or withdraws them for a client.
void node_set_client(struct dht *dht, bool client);
// Call it for each request or reply. It lifts the peer's ban, adds the node to the routing table, and hands a new node
// the records that it should hold. This is hivemind's DHTProtocol.update_routing_table.
void node_update_routing(struct dht *dht, const struct peer_id *peer, const struct sender *sender);
// Updates the routing table and the bans after a call. `sender` is NULL if the call failed or the reply was malformed.
// True if the node replied with the id that was expected.
bool node_call_ended(struct dht *dht, const struct contact *called, enum failure failure, const struct sender *sender);
handle node_call(struct dht *dht, const struct peer_id *to, const char *name, struct payload *request, reply_fn *done,
                 void *context);
// These make calls in the background, and take over the reference to `request`.
void node_send_store(struct dht *dht, const struct contact *to, struct payload *request);
void node_send_ping(struct dht *dht, const struct contact *to, struct payload *request);
void node_ping(struct dht *dht, const struct contact *to);
// Pings those of the first 3 neighbours in the reply's first result that are not in the routing table.
void node_ping_strangers(struct dht *dht, const struct find_reply *reply);

// Returns the value that storage and the cache hold together, or NULL. Two dictionaries are merged into `merged`, which
// the caller clears; but if one alone exceeds `room_bytes`, the larger is returned unmerged.
const struct dht_value *node_read(struct dht *dht, const struct dht_id *key, double now_s, size_t room_bytes,
                                  struct dht_value *merged);
// Turns a value into one item of a store request. A dictionary is encoded into the arena.
struct store_item node_item_of(const struct dht_id *key, const struct dht_value *value, struct arena *arena);

bool validators_accept(const struct dht *dht, struct dht_record record);
bool validators_accept_value(const struct dht *dht, const struct dht_id *key, const struct dht_value *value);
// Returns the value to store, which lives in the arena if a validator has changed it.
struct span validators_sign(const struct dht *dht, struct dht_record record, struct arena *arena);
struct span validators_strip(const struct dht *dht, struct dht_record record);

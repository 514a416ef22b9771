// One node of hivemind's Kademlia DHT (DHTNode), running on one peer. This is the interface; the parts are:
//
//   file        job                                  in hivemind
//   ----        ---                                  -----------
//   join.c      bootstrap through the initial peers  DHTNode.create
//   store.c     write records to their replicas      DHTNode.store_many
//   get.h       read values                          DHTNode.get_many_by_id
//   lookup.h    find the nodes nearest to keys       traverse_dht
//   handlers.h  answer other nodes                   DHTProtocol.rpc_ping, rpc_store and rpc_find
//   storage.h   hold records, and expire them        DHTLocalStorage, TimedStorage._remove_outdated
//   value.h     decide which write wins              DHTLocalStorage.store, store_subkey
//   cache.h     refresh cached values                DHTNode._refresh_stale_cache_entries
//   routing.h   keep the k-buckets                   RoutingTable
//   bans.h      skip peers that do not answer        Blacklist
//   upkeep.h    refresh the routing table            DHTNode._refresh_routing_table
//   redial.h    find lost initial peers again        none
//   merge.h     unite a young swarm with an old one  none
//   announce.h  be found again after a move          none
//
//   state    entered by                        what the node does
//   -----    ----------                        ------------------
//   serving  dht_create                        It answers calls, holds replicas, and puts its node id in its messages.
//   client   the option, or a join behind NAT  It only makes calls, without a node id, so no routing table lists it.
//
//   message    request               reply                                        default deadline
//   -------    -------               -----                                        ----------------
//   rpc_ping   whether to dial back  the time, and whether that worked            3 s; 6 s in a join
//   rpc_store  records               a verdict for each                           3 s
//   rpc_find   keys                  each key's value, if any, and nearest nodes  3 s
//
// Unlike in hivemind, storage and record lifetimes are bounded, a refused store gives its reason, and between Apiary
// peers a find reply is compact: it names each neighbour once, with its address.
//
// Callbacks follow world.h: each comes exactly once, never inside the call, and also when the peer stops.
#pragma once

#include "net/dht/value.h"
#include "net/world.h"

// How far apart the calendar clocks of a swarm may be.
#define DHT_CLOCK_TOLERANCE_S 3.0

// hivemind's RecordValidatorBase. It checks incoming records, from stores and from find replies. Validators run in
// order, each on the value as the previous one has stripped it, and they sign in the opposite order.
struct dht_validator {
    bool (*validate)(const struct dht_validator *self, const struct dht_record *record);
    // Set both of these or neither. `sign` appends the bytes to store in place of the value. `strip` returns the
    // original value, which must be a prefix of the stored bytes.
    void (*sign)(const struct dht_validator *self, const struct dht_record *record, struct buffer *stored);
    struct span (*strip)(const struct dht_validator *self, const struct dht_record *record);
};

struct dht_options {
    unsigned bucket_size; // Kademlia's k; also the beam width of a lookup
    unsigned depth_modulo;
    unsigned replicas;
    unsigned parallel_calls;   // for each key of a lookup
    int64_t call_timeout_ns;   // the least; it stretches with the round trip, and while bulk data moves
    int64_t join_timeout_ns;   // how long to keep trying initial peers that do not answer
    int64_t refresh_period_ns; // the mean time between rounds of upkeep (upkeep.h)
    int64_t first_ban_ns;      // doubles with each further failure
    bool client;               // use the DHT without serving it
    bool cache;
    size_t storage_bytes, cache_bytes;
    size_t key_bytes; // the most bytes that one key may hold
    double lifetime_limit_s;
    const struct dht_validator *const *validators; // they must outlive the node
    size_t validator_count;
};

struct dht_status {
    bool client;
    size_t nodes; // in the routing table
    // Peers that failed to answer and have not been heard from since (bans.h).
    size_t silent_peers;
    size_t keys, bytes, cached_keys;
    uint64_t lookups, find_calls; // `lookups` counts each key of a lookup
};

struct dht_joined {
    const char *error;   // NULL if the node has joined
    const char *warning; // NULL, or why it has become a client
};

struct dht;

typedef void dht_joined_fn(void *context, struct dht_joined joined);
// Receives one verdict for each record, in order.
typedef void dht_stored_fn(void *context, const enum dht_verdict *verdicts, size_t count);
// Receives one borrowed value for each key, in order. A value has no entries if nothing was found.
typedef void dht_found_fn(void *context, const struct dht_value *values, size_t count);

// Returns hivemind's defaults, and bounds where hivemind has none.
struct dht_options dht_default_options(void);
// Unless it is a client, the node serves at once. Until dht_join it is a swarm of its own.
struct dht *dht_create(struct world *world, const struct dht_options *options);
// Call it only after the peer has stopped.
void dht_free(struct dht *dht);

// The world must already know the addresses of the initial peers. With none, the node starts a new swarm.
void dht_join(struct dht *dht, const struct peer_id *initial_peers, size_t count, dht_joined_fn *done, void *context);
// Says whether this peer can be reached, which a join then need not find out. The node serves or stops serving to
// match, unless it is a client by its options. Do not call it during a join.
void dht_set_reachable(struct dht *dht, bool is_reachable);
// Copies the records.
void dht_store(struct dht *dht, const struct dht_record *records, size_t count, dht_stored_fn *done, void *context);
// Finds the first unexpired copy of each value, which may be stale or only part of a dictionary. With `latest`, it asks
// all of the nearest nodes and merges their answers.
void dht_get(struct dht *dht, const struct dht_id *keys, size_t count, bool latest, dht_found_fn *done, void *context);

// Gives up to `limit` peers of the routing table, those nearest to the key first, and returns their number.
size_t dht_known_peers(struct dht *dht, const struct dht_id *key, struct peer_id *peers, size_t limit);
struct dht_status dht_status(struct dht *dht);
struct world *dht_world(struct dht *dht);

// Encodes and decodes the messages of hivemind's DHTProtocol. `sender` is the writer's node id, or NULL for a client.
#pragma once

#include "net/dht/value.h"
#include "net/world.h"

// How the names of the three calls begin.
#define DHT_CALLS "DHTProtocol."
#define DHT_PING "DHTProtocol.rpc_ping"
#define DHT_STORE "DHTProtocol.rpc_store"
#define DHT_FIND "DHTProtocol.rpc_find"

// These two limits, with the limit on one key's bytes, keep every message under the 4 MiB that a call allows.
#define DHT_FIND_MAX_KEYS 512
#define DHT_MESSAGE_VALUE_BYTES (2 * MIB)
#define MERGE_NOTICE_NODES 4

// The writer of a message. A client is not a node, and has no id.
struct sender {
    bool is_node;
    struct dht_id id;
};

struct neighbour {
    struct contact contact;
    struct span address_hint;
};

// Tells a node that it may be cut off from an older swarm (merge.h).
struct merge_notice {
    int64_t span_ns; // it is for nodes that have joined within this time
    struct neighbour old_nodes[MERGE_NOTICE_NODES];
    size_t count;
};

struct ping {
    struct sender sender;
    bool validate;                    // in a request: asks the callee to dial back before it replies
    bool is_patient;                  // in a request: the caller waits for that as long as the round trip needs
    const struct merge_notice *merge; // in a request, or NULL
    // In a reply: whether dialing back worked, and the callee's Unix time.
    bool available;
    double time_s;
};

struct store_item {
    struct dht_record record;
    bool whole_dictionary; // the value is an encoded dictionary, to be merged entry by entry
    bool in_cache;
};

struct store_request {
    struct sender sender;
    struct store_item *items;
    size_t count;
};

struct store_reply {
    struct sender sender;
    uint8_t *verdicts; // enum dht_verdict
    size_t count;
};

struct find_request {
    struct sender sender;
    struct dht_id *keys;
    size_t count;
    // Asks for Apiary's form of the reply, which lists each neighbour once and with its address.
    bool compact;
};

struct find_result {
    enum {
        FOUND_NOTHING,
        FOUND_PLAIN,
        FOUND_DICTIONARY
    } type;
    // The node has a value, but it did not fit into this reply.
    bool withheld;
    struct span value;
    double expiration_s;
    uint32_t *nearest; // indexes into the reply's neighbours, nearest first
    size_t nearest_count;
};

struct find_reply {
    struct sender sender;
    struct find_result *results;
    size_t count;
    struct neighbour *neighbours;
    size_t neighbour_count;
};

struct payload *dht_write_ping(const struct dht_id *sender, bool validate);
// Asks for a call back, and is patient.
struct payload *dht_write_join_ping(const struct dht_id *sender);
struct payload *dht_write_merge_ping(const struct dht_id *sender, const struct merge_notice *notice);
struct payload *dht_write_ping_reply(const struct dht_id *sender, double time_s, bool available);
struct payload *dht_write_store(const struct dht_id *sender, const struct store_item *items, size_t count);
struct payload *dht_write_store_reply(const struct dht_id *sender, const uint8_t *verdicts, size_t count,
                                      bool with_reasons);
struct payload *dht_write_find(const struct dht_id *sender, const struct dht_id *keys, size_t count, bool compact);
struct payload *dht_write_find_reply(const struct dht_id *sender, const struct find_reply *reply, bool compact,
                                     struct arena *arena);

// Each returns false for a malformed message. The results live in the arena.
bool dht_read_ping(struct ping *ping, const struct payload *message, struct arena *arena);
bool dht_read_ping_reply(struct ping *ping, const struct payload *message, struct arena *arena);
bool dht_read_store(struct store_request *request, const struct payload *message, struct arena *arena);
bool dht_read_store_reply(struct store_reply *reply, const struct payload *message, struct arena *arena);
bool dht_read_find(struct find_request *request, const struct payload *message, struct arena *arena);
bool dht_read_find_reply(struct find_reply *reply, const struct payload *message, struct arena *arena);

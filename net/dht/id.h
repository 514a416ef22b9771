// The 160-bit ids of DHT keys and nodes (hivemind's DHTID), and Kademlia's XOR distance between them.
#pragma once

#include "base/digest.h"
#include "net/peer_id.h"

#define DHT_BUCKET_SIZE_MAX 64
#define DHT_ID_BYTES SHA1_BYTES
#define DHT_ID_BITS (8 * DHT_ID_BYTES)

struct dht_id {
    uint8_t bytes[DHT_ID_BYTES]; // big-endian
};

// A node, and the peer that runs it.
struct contact {
    struct dht_id id;
    struct peer_id peer;
};

// The id of a key that is a byte string. For any other key, pass its msgpack.
struct dht_id dht_id_of_bytes(struct span key);
// The id of a key that is text, as all of hivemind's own are.
struct dht_id dht_id_of_text(const char *key);

static inline bool dht_id_from_wire(struct dht_id *id, struct span bytes)
{
    if (bytes.size == DHT_ID_BYTES)
        memcpy(id->bytes, bytes.data, DHT_ID_BYTES);
    return bytes.size == DHT_ID_BYTES;
}

static inline struct span dht_id_span(const struct dht_id *id)
{
    return span_of(id->bytes, DHT_ID_BYTES);
}

static inline bool dht_id_equal(const struct dht_id *a, const struct dht_id *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

// Bit 0 is the highest.
static inline bool dht_id_bit(const struct dht_id *id, unsigned bit)
{
    return id->bytes[bit / 8] >> (7 - bit % 8) & 1;
}

// The highest 64 bits, which decide nearly every comparison.
static inline uint64_t dht_id_head(const struct dht_id *id)
{
    uint64_t head;
    memcpy(&head, id->bytes, sizeof head);
    return __builtin_bswap64(head);
}

// Whether `a` is strictly nearer to the target than `b` is.
static inline bool dht_id_nearer(const struct dht_id *target, const struct dht_id *a, const struct dht_id *b)
{
    if (dht_id_head(a) != dht_id_head(b))
        return (dht_id_head(a) ^ dht_id_head(target)) < (dht_id_head(b) ^ dht_id_head(target));
    for (size_t i = sizeof(uint64_t); i < DHT_ID_BYTES; i++)
        if (a->bytes[i] != b->bytes[i])
            return (a->bytes[i] ^ target->bytes[i]) < (b->bytes[i] ^ target->bytes[i]);
    return false;
}

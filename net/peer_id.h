// A libp2p peer id: a multihash of the peer's public key.
#pragma once

#include "base/hash.h"

// Enough for every key type of libp2p: RSA and ECDSA take 34 bytes, Ed25519 38, secp256k1 39.
#define PEER_ID_MAX_BYTES 39
#define ED25519_KEY_BYTES 32

// Unused bytes are zero, so that whole ids can be compared and hashed.
struct peer_id {
    uint8_t size;
    uint8_t bytes[PEER_ID_MAX_BYTES];
};

struct peer_id_text {
    char text[56];
};

// These three return false unless the result is a well-formed id.
bool peer_id_from_bytes(struct peer_id *id, struct span bytes);
bool peer_id_from_text(struct peer_id *id, struct span base58);
// `message` is libp2p's PublicKey protobuf message.
bool peer_id_from_public_key(struct peer_id *id, struct span message);
struct peer_id peer_id_from_ed25519(const uint8_t key[ED25519_KEY_BYTES]);
struct peer_id_text peer_id_to_text(const struct peer_id *id);

static inline struct span peer_id_span(const struct peer_id *id)
{
    return span_of(id->bytes, id->size);
}

static inline bool peer_id_equal(const struct peer_id *a, const struct peer_id *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

static inline bool peer_id_is_among(const struct peer_id *id, const struct peer_id *ids, size_t count)
{
    while (count > 0 && !peer_id_equal(id, &ids[count - 1]))
        count--;
    return count > 0;
}

static inline uint64_t peer_id_hash(uint64_t seed, const struct peer_id *id)
{
    return hash_bytes(seed, span_of(id, sizeof *id));
}

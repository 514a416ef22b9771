// One direction of an AEAD cipher from OpenSSL, with Noise's counting nonces, and the choice among the ciphers.
#pragma once

#include "base/span.h"

#include <openssl/types.h>

#define CIPHER_KEY_BYTES 32
#define CIPHER_TAG_BYTES 16
// AES-GCM gets a new key after this many messages. Of the largest records that is 256 GiB, which is within the limit
// that TLS 1.3 sets for one key (RFC 8446, 5.5).
#define CIPHER_MESSAGES_PER_KEY (UINT64_C(1) << 22)

// Peers break a tie in this order, so add new ones at the end.
enum cipher_kind {
    CIPHER_CHACHA20_POLY1305, // libp2p's, which every peer has
    CIPHER_AES_128_GCM,
    CIPHER_AES_256_GCM,
    CIPHER_KINDS
};

// On one core. 0 for a cipher that a peer does not have.
struct cipher_speeds {
    uint32_t megabytes_per_s[CIPHER_KINDS];
};

// OpenSSL's name, which is also the one on the wire.
const char *cipher_name(enum cipher_kind kind);
// This machine's. The first call in a process measures them, which takes less than a millisecond.
const struct cipher_speeds *cipher_speeds_here(void);
// The one that is fastest for the slower of two peers. The order of the two does not matter.
enum cipher_kind cipher_choose(const struct cipher_speeds *one, const struct cipher_speeds *other);

// Belongs to one thread at a time. All zeros has no key yet.
struct cipher {
    EVP_CIPHER_CTX *context; // NULL until the first message
    enum cipher_kind kind;
    uint64_t counter;    // of the next message
    uint64_t key_number; // of `key`, from 1; 0 until one has been derived
    uint8_t secret[CIPHER_KEY_BYTES], key[CIPHER_KEY_BYTES];
};

void cipher_set_key(struct cipher *cipher, enum cipher_kind kind, const uint8_t secret[CIPHER_KEY_BYTES]);
// Gives the next `count` messages to a new cipher, which another thread may use. This one goes on after them.
void cipher_split_off(struct cipher *cipher, struct cipher *part, uint64_t count);
void cipher_free(struct cipher *cipher);

// Whole messages. `sealed` is longer than `plain` by the tag.
bool cipher_seal(struct cipher *cipher, uint8_t *sealed, struct span plain, struct span associated);
bool cipher_open(struct cipher *cipher, uint8_t *plain, struct span sealed, struct span associated);

// A message whose plaintext lies in several pieces.
bool cipher_seal_begin(struct cipher *cipher);
bool cipher_seal_piece(struct cipher *cipher, uint8_t *sealed, struct span plain);
bool cipher_seal_end(struct cipher *cipher, uint8_t tag[CIPHER_TAG_BYTES]);

// HKDF with SHA-256.
bool cipher_derive_keys(uint8_t *keys, size_t size, const uint8_t salt[CIPHER_KEY_BYTES], struct span input);

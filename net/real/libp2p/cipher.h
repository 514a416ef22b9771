// Encryption and decryption: this is where a connection's bytes are encrypted ("sealed") and decrypted ("opened"). A
// `struct cipher` is one direction of an AEAD cipher from OpenSSL (ChaCha20-Poly1305 or AES-GCM), with Noise's counter
// as the nonce. noise.h agrees on the cipher and the keys.
//
//   sending    loop/socket_writer.c -> cipher_queue.c -> records_seal (records.c) -> cipher_seal_piece
//   receiving  loop/socket_reader.c -> cipher_queue.c -> records_open (records.c) -> cipher_open
#pragma once

#include "base/span.h"

#include <openssl/types.h>

#define CIPHER_KEY_BYTES 32
#define CIPHER_TAG_BYTES 16
// AES-GCM gets a new key after this many messages. With the largest records that is 256 GiB, which is within the limit
// that TLS 1.3 sets for one key (RFC 8446, 5.5).
#define CIPHER_MESSAGES_PER_KEY (UINT64_C(1) << 22)

// Peers break a tie in this order, so add new ones at the end.
enum cipher_kind {
    CIPHER_CHACHA20_POLY1305, // the one that libp2p specifies, which every peer has
    CIPHER_AES_128_GCM,
    CIPHER_AES_256_GCM,
    CIPHER_KINDS
};

// The speed of each cipher on one core, or 0 for a cipher that the peer does not have.
struct cipher_speeds {
    uint32_t megabytes_per_s[CIPHER_KINDS];
};

// Returns OpenSSL's name for the cipher, which is also its name on the wire.
const char *cipher_name(enum cipher_kind kind);
// Returns this machine's speeds. The first call in a process measures them, which takes less than a millisecond.
const struct cipher_speeds *cipher_speeds_here(void);
// Picks the cipher that is fastest for the slower of the two peers. The order of the arguments does not matter.
enum cipher_kind cipher_choose(const struct cipher_speeds *one, const struct cipher_speeds *other);

// Only one thread at a time may use a cipher. Zero-initialize it, and then call cipher_set_key.
struct cipher {
    EVP_CIPHER_CTX *context; // NULL until the first message
    enum cipher_kind kind;
    uint64_t counter;    // the nonce of the next message
    uint64_t key_number; // which derived key `key` holds, from 1; 0 before the first
    uint8_t secret[CIPHER_KEY_BYTES], key[CIPHER_KEY_BYTES];
};

void cipher_set_key(struct cipher *cipher, enum cipher_kind kind, const uint8_t secret[CIPHER_KEY_BYTES]);
// Reserves the next `count` nonces for a new cipher, `part`, which another thread may use. `cipher` continues after
// them.
void cipher_split_off(struct cipher *cipher, struct cipher *part, uint64_t count);
void cipher_free(struct cipher *cipher);

// These encrypt and decrypt one whole message. `sealed` is CIPHER_TAG_BYTES longer than `plain`.
bool cipher_seal(struct cipher *cipher, uint8_t *sealed, struct span plain, struct span associated);
bool cipher_open(struct cipher *cipher, uint8_t *plain, struct span sealed, struct span associated);

// These encrypt one message whose plaintext lies in several pieces.
bool cipher_seal_begin(struct cipher *cipher);
bool cipher_seal_piece(struct cipher *cipher, uint8_t *sealed, struct span plain);
bool cipher_seal_end(struct cipher *cipher, uint8_t tag[CIPHER_TAG_BYTES]);

// HKDF with SHA-256.
bool cipher_derive_keys(uint8_t *keys, size_t size, const uint8_t salt[CIPHER_KEY_BYTES], struct span input);

// The Noise XX handshake, which authenticates two peers and agrees on the keys for encryption (cipher.h). It follows
// the noise-libp2p specification (libp2p/specs, noise/README.md).
//
//   message  sender              Noise's tokens  payload
//   -------  ------------------  --------------  ---------------------------------------------------------
//   1        initiator (dialer)  e               none
//   2        responder           e, ee, s, es    identity key, its signature of the static key, extensions
//   3        initiator           s, se           the same
//
// The deadline is the upgrade's. Afterwards noise_split gives a cipher for each direction.
//
// An Apiary peer's payload also lists its ciphers with their speeds, and both sides then choose the same one for the
// records. Payloads are encrypted and hashed into the handshake, so it fails if anybody on the path changes a list. A
// peer that sends no list gets ChaCha20-Poly1305, as libp2p specifies.
#pragma once

#include "base/digest.h"
#include "net/real/libp2p/identity.h"
#include "net/real/libp2p/records.h"

#define X25519_KEY_BYTES 32
#define YAMUX_PROTOCOL "/yamux/1.0.0"

struct x25519_pair {
    EVP_PKEY *secret;
    uint8_t public_key[X25519_KEY_BYTES];
};

// The static key and the signed payload. All of a peer's connections share them, which saves a key generation and a
// signature for each.
struct noise_credentials {
    struct x25519_pair static_key;
    struct buffer payload;
    struct cipher_speeds speeds; // as the payload states them
};

struct noise {
    const struct noise_credentials *credentials;
    bool initiator;
    int messages_done; // 0 to 3
    uint8_t hash[SHA256_BYTES], chaining_key[SHA256_BYTES];
    struct cipher cipher;
    struct x25519_pair ephemeral;
    uint8_t remote_ephemeral[X25519_KEY_BYTES], remote_static[X25519_KEY_BYTES];
    struct peer_id remote; // proven, once the other side's payload has been read
    bool remote_offers_yamux;
    struct cipher_speeds remote_speeds;
};

bool noise_credentials_init(struct noise_credentials *credentials, const struct identity *identity,
                            const struct cipher_speeds *speeds);
void noise_credentials_free(struct noise_credentials *credentials);

void noise_init(struct noise *noise, const struct noise_credentials *credentials, bool initiator);
// The two sides take turns, the initiator first. The caller adds and removes each message's length prefix.
bool noise_write(struct noise *noise, struct buffer *message);
bool noise_read(struct noise *noise, struct span message);
// Derives the cipher for each direction. Call it after the third message.
bool noise_split(struct noise *noise, struct cipher *sending, struct cipher *receiving);
void noise_free(struct noise *noise);

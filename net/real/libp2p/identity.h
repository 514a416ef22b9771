// A peer's libp2p key pair.
#pragma once

#include "base/buffer.h"
#include "net/peer_id.h"

#include <openssl/types.h>

struct identity {
    EVP_PKEY *key;
    struct buffer public_key; // libp2p's PublicKey message
    struct peer_id id;
};

// A new Ed25519 key.
bool identity_generate(struct identity *identity, struct error *error);
// Reads an identity file of hivemind or libp2p, RSA or Ed25519. If there is none, makes an RSA key, the only kind that
// hivemind reads, and saves it for its owner's eyes only.
bool identity_open(struct identity *identity, const char *path, struct error *error);
// From libp2p's PrivateKey message.
bool identity_decode(struct identity *identity, struct span message, struct error *error);
void identity_free(struct identity *identity);

bool identity_sign(const struct identity *identity, struct span message, struct buffer *signature);
// `public_key` is a stranger's PublicKey message.
bool identity_verify(struct span public_key, struct span message, struct span signature);

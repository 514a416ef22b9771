// A peer's identity: its libp2p key pair (Ed25519 or RSA), identity files, and signatures.
#pragma once

#include "base/buffer.h"
#include "net/peer_id.h"

#include <openssl/types.h>

struct identity {
    EVP_PKEY *key;
    struct buffer public_key; // libp2p's PublicKey message
    struct peer_id id;
};

// Generates a new Ed25519 key.
bool identity_generate(struct identity *identity, struct error *error);
// Reads an identity file of hivemind or libp2p, RSA or Ed25519. If the file does not exist, it is created with mode
// 0600 and an RSA key, the only kind that hivemind reads.
bool identity_open(struct identity *identity, const char *path, struct error *error);
// `message` is libp2p's PrivateKey protobuf message.
bool identity_decode(struct identity *identity, struct span message, struct error *error);
void identity_free(struct identity *identity);

bool identity_sign(const struct identity *identity, struct span message, struct buffer *signature);
// `public_key` is another peer's PublicKey message, and may be malformed.
bool identity_verify(struct span public_key, struct span message, struct span signature);

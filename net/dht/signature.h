// hivemind's RSASignatureValidator. A record whose subkey contains "[owner:<OpenSSH RSA key>]" is accepted only with
// that key's signature, so nobody else can overwrite it.
#pragma once

#include "net/dht/dht.h"

#include <openssl/types.h>

struct signature_validator {
    struct dht_validator validator;
    EVP_PKEY *key;
    struct buffer owner; // the marker to put into a subkey, as a byte string
};

// Takes its own reference to the RSA private key. With NULL, the validator checks records but signs none.
bool signature_validator_init(struct signature_validator *validator, EVP_PKEY *key, struct error *error);
void signature_validator_free(struct signature_validator *validator);

// SHA-1, SHA-256 and SHA-512 digests, from OpenSSL.
#pragma once

#include "base/span.h"

#define SHA1_BYTES 20
#define SHA256_BYTES 32
#define SHA512_BYTES 64

void digest_sha1(uint8_t digest[SHA1_BYTES], struct span bytes);
void digest_sha512(uint8_t digest[SHA512_BYTES], struct span bytes);
// Hashes `first` followed by `second`.
void digest_sha256(uint8_t digest[SHA256_BYTES], struct span first, struct span second);

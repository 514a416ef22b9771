#include "base/digest.h"

// OpenSSL's low-level functions allocate nothing and cannot fail. On short input they are several times as fast as EVP.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

void digest_sha1(uint8_t digest[SHA1_BYTES], struct span bytes)
{
    SHA_CTX state;
    SHA1_Init(&state);
    SHA1_Update(&state, bytes.data, bytes.size);
    SHA1_Final(digest, &state);
}

void digest_sha256(uint8_t digest[SHA256_BYTES], struct span first, struct span second)
{
    SHA256_CTX state;
    SHA256_Init(&state);
    SHA256_Update(&state, first.data, first.size);
    SHA256_Update(&state, second.data, second.size);
    SHA256_Final(digest, &state);
}

void digest_sha512(uint8_t digest[SHA512_BYTES], struct span bytes)
{
    SHA512_CTX state;
    SHA512_Init(&state);
    SHA512_Update(&state, bytes.data, bytes.size);
    SHA512_Final(digest, &state);
}

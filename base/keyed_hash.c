#include "base/keyed_hash.h"

#include <pthread.h>
#include <sodium.h>

static uint8_t key[crypto_shorthash_KEYBYTES];
static pthread_once_t key_once = PTHREAD_ONCE_INIT;

static void draw_key(void)
{
    crypto_shorthash_keygen(key);
}

uint64_t keyed_hash(struct span bytes)
{
    uint64_t hash;
    _Static_assert(sizeof hash == crypto_shorthash_BYTES, "the hash is one word");
    pthread_once(&key_once, draw_key);
    crypto_shorthash((uint8_t *)&hash, bytes.size ? bytes.data : (const uint8_t *)"", bytes.size, key);
    return hash;
}

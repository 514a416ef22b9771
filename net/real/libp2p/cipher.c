#include "net/real/libp2p/cipher.h"

#include "base/machine.h"
#include "base/memory.h"

#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define NONCE_BYTES 12
// The best of several short trials counts, so that one interrupted trial does not spoil the result.
#define TRIALS 8
#define TRIAL_BYTES (32 * KIB)

// Cached, since looking an algorithm up takes longer than encrypting a small message. NULL if OpenSSL lacks it.
static EVP_CIPHER *algorithms[CIPHER_KINDS];
static struct cipher_speeds speeds_here;

const char *cipher_name(enum cipher_kind kind)
{
    static const char *const NAMES[CIPHER_KINDS] = {"ChaCha20-Poly1305", "AES-128-GCM", "AES-256-GCM"};
    return NAMES[kind];
}

static void fetch_algorithms(void)
{
    for (enum cipher_kind kind = 0; kind < CIPHER_KINDS; kind++)
        algorithms[kind] = EVP_CIPHER_fetch(NULL, cipher_name(kind), NULL);
    ERR_clear_error();
}

static void measure_speeds(void)
{
    uint8_t *bytes = NEW_ARRAY(uint8_t, TRIAL_BYTES + CIPHER_TAG_BYTES);
    for (enum cipher_kind kind = 0; kind < CIPHER_KINDS; kind++) {
        struct cipher cipher = {.kind = kind};
        for (int trial = 0; trial < TRIALS; trial++) {
            int64_t started_ns = machine_monotonic_ns();
            if (!cipher_seal(&cipher, bytes, span_of(bytes, TRIAL_BYTES), (struct span){0}))
                break;
            size_t elapsed_ns = (size_t)(machine_monotonic_ns() - started_ns) + 1;
            speeds_here.megabytes_per_s[kind] =
                MAX(speeds_here.megabytes_per_s[kind], (uint32_t)divide_up(1000 * TRIAL_BYTES, elapsed_ns));
        }
        cipher_free(&cipher);
    }
    free(bytes);
}

const struct cipher_speeds *cipher_speeds_here(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, measure_speeds);
    return &speeds_here;
}

enum cipher_kind cipher_choose(const struct cipher_speeds *one, const struct cipher_speeds *other)
{
    enum cipher_kind best = CIPHER_CHACHA20_POLY1305;
    for (enum cipher_kind kind = 0; kind < CIPHER_KINDS; kind++)
        if (MIN(one->megabytes_per_s[kind], other->megabytes_per_s[kind]) >
            MIN(one->megabytes_per_s[best], other->megabytes_per_s[best]))
            best = kind;
    return best;
}

bool cipher_derive_keys(uint8_t *keys, size_t size, const uint8_t salt[CIPHER_KEY_BYTES], struct span input)
{
    OSSL_PARAM parameters[] = {
        OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, (char *)"SHA256", 0),
        OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_SALT, (void *)salt, CIPHER_KEY_BYTES),
        OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, (void *)input.data, input.size),
        OSSL_PARAM_construct_end(),
    };
    EVP_KDF *hkdf = EVP_KDF_fetch(NULL, "HKDF", NULL);
    EVP_KDF_CTX *context = hkdf ? EVP_KDF_CTX_new(hkdf) : NULL;
    bool derived = context && EVP_KDF_derive(context, keys, size, parameters) == 1;
    EVP_KDF_CTX_free(context);
    EVP_KDF_free(hkdf);
    return derived;
}

void cipher_free(struct cipher *cipher)
{
    EVP_CIPHER_CTX_free(cipher->context);
    OPENSSL_cleanse(cipher, sizeof *cipher);
}

void cipher_set_key(struct cipher *cipher, enum cipher_kind kind, const uint8_t secret[CIPHER_KEY_BYTES])
{
    cipher_free(cipher);
    cipher->kind = kind;
    memcpy(cipher->secret, secret, CIPHER_KEY_BYTES);
}

// libp2p's cipher uses the secret as its only key. The other ciphers derive each key from the secret, their name and
// the key's number, so any thread can derive the key for any message.
static bool update_key(struct cipher *cipher)
{
    bool is_libp2p = cipher->kind == CIPHER_CHACHA20_POLY1305;
    uint64_t number = 1 + (is_libp2p ? 0 : cipher->counter / CIPHER_MESSAGES_PER_KEY);
    if (number == cipher->key_number)
        return true;
    char label[64];
    snprintf(label, sizeof label, "apiary %s %llu", cipher_name(cipher->kind), (unsigned long long)number);
    if (is_libp2p)
        memcpy(cipher->key, cipher->secret, CIPHER_KEY_BYTES);
    else if (!cipher_derive_keys(cipher->key, CIPHER_KEY_BYTES, cipher->secret, span_of_text(label)))
        return false;
    cipher->key_number = number;
    EVP_CIPHER_CTX_free(cipher->context);
    cipher->context = NULL;
    return true;
}

void cipher_split_off(struct cipher *cipher, struct cipher *part, uint64_t count)
{
    // Deriving the key here saves every part from doing so. If this fails, the part's first message fails too.
    update_key(cipher);
    *part = *cipher;
    part->context = NULL;
    cipher->counter += count;
}

static bool begin(struct cipher *cipher, bool sealing)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!update_key(cipher))
        return false;
    uint8_t nonce[NONCE_BYTES] = {0};
    memcpy(nonce + NONCE_BYTES - sizeof cipher->counter, &cipher->counter, sizeof cipher->counter);
    cipher->counter++;
    if (cipher->context)
        return EVP_CipherInit_ex2(cipher->context, NULL, NULL, nonce, sealing, NULL) == 1;
    pthread_once(&once, fetch_algorithms);
    cipher->context = algorithms[cipher->kind] ? EVP_CIPHER_CTX_new() : NULL;
    return cipher->context &&
           EVP_CipherInit_ex2(cipher->context, algorithms[cipher->kind], cipher->key, nonce, sealing, NULL) == 1;
}

// With a NULL `output`, the input is associated data.
static bool transform(struct cipher *cipher, uint8_t *output, struct span input)
{
    int written;
    return input.size == 0 || EVP_CipherUpdate(cipher->context, output, &written, input.data, (int)input.size) == 1;
}

bool cipher_seal_begin(struct cipher *cipher)
{
    return begin(cipher, true);
}

bool cipher_seal_piece(struct cipher *cipher, uint8_t *sealed, struct span plain)
{
    return transform(cipher, sealed, plain);
}

bool cipher_seal_end(struct cipher *cipher, uint8_t tag[CIPHER_TAG_BYTES])
{
    int written;
    return EVP_CipherFinal_ex(cipher->context, tag, &written) == 1 &&
           EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_AEAD_GET_TAG, CIPHER_TAG_BYTES, tag) == 1;
}

static bool check_tag(struct cipher *cipher, const uint8_t *tag)
{
    uint8_t nothing[1];
    int written;
    return EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_AEAD_SET_TAG, CIPHER_TAG_BYTES, (void *)tag) == 1 &&
           EVP_CipherFinal_ex(cipher->context, nothing, &written) == 1;
}

bool cipher_seal(struct cipher *cipher, uint8_t *sealed, struct span plain, struct span associated)
{
    return begin(cipher, true) && transform(cipher, NULL, associated) && transform(cipher, sealed, plain) &&
           cipher_seal_end(cipher, sealed + plain.size);
}

bool cipher_open(struct cipher *cipher, uint8_t *plain, struct span sealed, struct span associated)
{
    struct span body;
    return sealed.size >= CIPHER_TAG_BYTES && span_take(&sealed, sealed.size - CIPHER_TAG_BYTES, &body) &&
           begin(cipher, false) && transform(cipher, NULL, associated) && transform(cipher, plain, body) &&
           check_tag(cipher, sealed.data);
}

#include "net/real/libp2p/identity.h"

#include "net/wire/libp2p.pb-c.h"
#include "net/wire/proto.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/rsa.h>
#include <openssl/x509.h>
#include <unistd.h>

#define KEY_RSA 0
#define KEY_ED25519 1
#define RSA_MIN_BITS 2048
#define RSA_MAX_BITS 8192
#define FILE_MAX_BYTES (64 * KIB)

static void encode_key(struct buffer *message, uint32_t type, struct span data)
{
    Pb__Key key = PB__KEY__INIT;
    key.type = type;
    key.data = proto_bytes(data);
    proto_append(message, &key.base);
}

static bool is_acceptable_rsa(const EVP_PKEY *key)
{
    return EVP_PKEY_is_a(key, "RSA") && EVP_PKEY_get_bits(key) >= RSA_MIN_BITS &&
           EVP_PKEY_get_bits(key) <= RSA_MAX_BITS;
}

static EVP_PKEY *decode_key(struct span message, bool secret)
{
    struct arena arena = {0};
    const Pb__Key *fields = proto_unpack(&pb__key__descriptor, message, &arena);
    const uint8_t *data = fields ? fields->data.data : NULL;
    EVP_PKEY *key = NULL;
    if (data && fields->type == KEY_RSA) {
        long size = (long)fields->data.len;
        key = secret ? d2i_PrivateKey(EVP_PKEY_RSA, NULL, &data, size) : d2i_PUBKEY(NULL, &data, size);
        if (key && !is_acceptable_rsa(key)) {
            EVP_PKEY_free(key);
            key = NULL;
        }
    } else if (data && fields->type == KEY_ED25519 && !secret) {
        key = EVP_PKEY_new_raw_public_key(EVP_PKEY_ED25519, NULL, data, fields->data.len);
    } else if (data && fields->type == KEY_ED25519 && fields->data.len >= ED25519_KEY_BYTES) {
        key = EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, NULL, data, ED25519_KEY_BYTES); // the public half follows
    }
    arena_free(&arena);
    ERR_clear_error();
    return key;
}

// Takes over the key, which may be NULL.
static bool adopt(struct identity *identity, EVP_PKEY *key)
{
    *identity = (struct identity){.key = key};
    uint8_t raw[ED25519_KEY_BYTES], *der = NULL;
    size_t raw_size = sizeof raw;
    int der_size = key && EVP_PKEY_is_a(key, "RSA") ? i2d_PUBKEY(key, &der) : 0;
    if (der_size > 0)
        encode_key(&identity->public_key, KEY_RSA, span_of(der, (size_t)der_size));
    else if (key && EVP_PKEY_get_raw_public_key(key, raw, &raw_size))
        encode_key(&identity->public_key, KEY_ED25519, span_of(raw, raw_size));
    OPENSSL_free(der);
    if (peer_id_from_public_key(&identity->id, buffer_span(&identity->public_key)))
        return true;
    identity_free(identity);
    return false;
}

bool identity_generate(struct identity *identity, struct error *error)
{
    return adopt(identity, EVP_PKEY_Q_keygen(NULL, NULL, "ED25519")) || FAIL(error, "OpenSSL made no Ed25519 key");
}

bool identity_decode(struct identity *identity, struct span message, struct error *error)
{
    return adopt(identity, decode_key(message, true)) ||
           FAIL(error, "not a libp2p private key (Ed25519, or RSA of %d to %d bits)", RSA_MIN_BITS, RSA_MAX_BITS);
}

// The file appears whole or not at all. If another process has created it meanwhile, that file is kept.
static bool write_new_file(const char *path, struct span contents, struct error *error)
{
    struct buffer draft = {0};
    buffer_print(&draft, "%s.XXXXXX", path);
    int file = mkstemp(buffer_text(&draft)); // mode 0600
    bool written = file >= 0 && write(file, contents.data, contents.size) == (ssize_t)contents.size &&
                   fsync(file) == 0 && (link(buffer_text(&draft), path) == 0 || errno == EEXIST);
    if (!written)
        error_set(error, "cannot write the identity file %s: %s", path, strerror(errno));
    if (file >= 0) {
        close(file);
        unlink(buffer_text(&draft));
    }
    buffer_free(&draft);
    return written;
}

static void free_secret(struct buffer *secret)
{
    if (secret->data)
        OPENSSL_cleanse(secret->data, secret->size);
    buffer_free(secret);
}

static bool create_file(const char *path, struct error *error)
{
    EVP_PKEY *key = EVP_RSA_gen(RSA_MIN_BITS);
    uint8_t *der = NULL;
    int size = key ? i2d_PrivateKey(key, &der) : 0;
    EVP_PKEY_free(key);
    if (size <= 0)
        return FAIL(error, "OpenSSL made no RSA key");
    struct buffer message = {0};
    encode_key(&message, KEY_RSA, span_of(der, (size_t)size));
    OPENSSL_clear_free(der, (size_t)size);
    bool written = write_new_file(path, buffer_span(&message), error);
    free_secret(&message);
    return written;
}

bool identity_open(struct identity *identity, const char *path, struct error *error)
{
    if (access(path, F_OK) != 0 && errno == ENOENT && !create_file(path, error))
        return false;
    struct buffer message = {0};
    bool opened = buffer_read_file(&message, path, FILE_MAX_BYTES, error) &&
                  (identity_decode(identity, buffer_span(&message), error) || FAIL_WITHIN(error, "%s", path));
    free_secret(&message);
    return opened;
}

void identity_free(struct identity *identity)
{
    EVP_PKEY_free(identity->key);
    buffer_free(&identity->public_key);
    identity->key = NULL;
}

// Ed25519 takes no separate digest.
static const char *digest_for(const EVP_PKEY *key)
{
    return EVP_PKEY_is_a(key, "RSA") ? "SHA256" : NULL;
}

bool identity_sign(const struct identity *identity, struct span message, struct buffer *signature)
{
    uint8_t bytes[RSA_MAX_BITS / 8];
    size_t size = sizeof bytes;
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool made = context &&
                EVP_DigestSignInit_ex(context, NULL, digest_for(identity->key), NULL, NULL, identity->key, NULL) == 1 &&
                EVP_DigestSign(context, bytes, &size, message.data, message.size) == 1;
    EVP_MD_CTX_free(context);
    if (made)
        buffer_append(signature, span_of(bytes, size));
    return made;
}

bool identity_verify(struct span public_key, struct span message, struct span signature)
{
    EVP_PKEY *key = decode_key(public_key, false);
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool valid = key && context && signature.size &&
                 EVP_DigestVerifyInit_ex(context, NULL, digest_for(key), NULL, NULL, key, NULL) == 1 &&
                 EVP_DigestVerify(context, signature.data, signature.size, message.data, message.size) == 1;
    EVP_MD_CTX_free(context);
    EVP_PKEY_free(key);
    ERR_clear_error();
    return valid;
}

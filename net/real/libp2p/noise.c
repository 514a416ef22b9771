#include "net/real/libp2p/noise.h"

#include "net/wire/libp2p.pb-c.h"
#include "net/wire/proto.h"

#include <openssl/err.h>
#include <openssl/evp.h>

#define PROTOCOL_NAME "Noise_XX_25519_ChaChaPoly_SHA256"
#define SIGNED_PREFIX "noise-libp2p-static-key:"

struct signed_key {
    uint8_t bytes[sizeof SIGNED_PREFIX - 1 + X25519_KEY_BYTES];
};

static struct signed_key signed_form(const uint8_t *static_key)
{
    struct signed_key form = {SIGNED_PREFIX};
    memcpy(form.bytes + sizeof SIGNED_PREFIX - 1, static_key, X25519_KEY_BYTES);
    return form;
}

static bool generate(struct x25519_pair *pair)
{
    size_t size = sizeof pair->public_key;
    pair->secret = EVP_PKEY_Q_keygen(NULL, NULL, "X25519");
    return pair->secret && EVP_PKEY_get_raw_public_key(pair->secret, pair->public_key, &size) == 1;
}

bool noise_credentials_init(struct noise_credentials *credentials, const struct identity *identity,
                            const struct cipher_speeds *speeds)
{
    *credentials = (struct noise_credentials){.speeds = *speeds};
    if (!generate(&credentials->static_key))
        return false;
    struct signed_key form = signed_form(credentials->static_key.public_key);
    struct buffer signature = {0};
    if (!identity_sign(identity, span_of(&form, sizeof form), &signature))
        return false;
    ProtobufCBinaryData muxer = proto_bytes(span_of_text(YAMUX_PROTOCOL));
    Pb__NoiseExtensions extensions = PB__NOISE_EXTENSIONS__INIT;
    extensions.n_stream_muxers = 1;
    extensions.stream_muxers = &muxer;
    Pb__NoiseCipher ciphers[CIPHER_KINDS], *listed[CIPHER_KINDS];
    extensions.ciphers = listed;
    for (enum cipher_kind kind = 0; kind < CIPHER_KINDS; kind++) {
        pb__noise_cipher__init(&ciphers[kind]);
        ciphers[kind].name = proto_bytes(span_of_text(cipher_name(kind)));
        ciphers[kind].megabytes_per_s = speeds->megabytes_per_s[kind];
        if (speeds->megabytes_per_s[kind])
            listed[extensions.n_ciphers++] = &ciphers[kind];
    }
    Pb__NoisePayload payload = PB__NOISE_PAYLOAD__INIT;
    payload.identity_key = proto_bytes(buffer_span(&identity->public_key));
    payload.identity_sig = proto_bytes(buffer_span(&signature));
    payload.extensions = &extensions;
    proto_append(&credentials->payload, &payload.base);
    buffer_free(&signature);
    return true;
}

void noise_credentials_free(struct noise_credentials *credentials)
{
    EVP_PKEY_free(credentials->static_key.secret);
    buffer_free(&credentials->payload);
}

static void mix_hash(struct noise *noise, struct span bytes)
{
    digest_sha256(noise->hash, span_of(noise->hash, sizeof noise->hash), bytes);
}

static bool mix_agreement(struct noise *noise, const struct x25519_pair *own, const uint8_t *remote_key)
{
    uint8_t shared[X25519_KEY_BYTES], keys[2][CIPHER_KEY_BYTES] = {0};
    size_t size = sizeof shared;
    EVP_PKEY *remote = EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, NULL, remote_key, X25519_KEY_BYTES);
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_pkey(NULL, own->secret, NULL);
    bool mixed = remote && context && EVP_PKEY_derive_init(context) == 1 &&
                 EVP_PKEY_derive_set_peer(context, remote) == 1 && EVP_PKEY_derive(context, shared, &size) == 1 &&
                 cipher_derive_keys(keys[0], sizeof keys, noise->chaining_key, span_of(shared, size));
    cipher_set_key(&noise->cipher, CIPHER_CHACHA20_POLY1305, keys[1]);
    memcpy(noise->chaining_key, keys[0], sizeof noise->chaining_key);
    EVP_PKEY_CTX_free(context);
    EVP_PKEY_free(remote);
    OPENSSL_cleanse(shared, sizeof shared);
    OPENSSL_cleanse(keys, sizeof keys);
    ERR_clear_error();
    return mixed;
}

static bool write_sealed(struct noise *noise, struct buffer *message, struct span plain)
{
    uint8_t *sealed = buffer_extend(message, plain.size + CIPHER_TAG_BYTES);
    if (!cipher_seal(&noise->cipher, sealed, plain, span_of(noise->hash, sizeof noise->hash)))
        return false;
    mix_hash(noise, span_of(sealed, plain.size + CIPHER_TAG_BYTES));
    return true;
}

static bool read_sealed(struct noise *noise, uint8_t *plain, struct span sealed)
{
    if (!cipher_open(&noise->cipher, plain, sealed, span_of(noise->hash, sizeof noise->hash)))
        return false;
    mix_hash(noise, sealed);
    return true;
}

static bool write_ephemeral(struct noise *noise, struct buffer *message)
{
    if (!generate(&noise->ephemeral))
        return false;
    struct span key = span_of(noise->ephemeral.public_key, X25519_KEY_BYTES);
    buffer_append(message, key);
    mix_hash(noise, key);
    return true;
}

static bool read_ephemeral(struct noise *noise, struct span *message)
{
    struct span key;
    if (!span_take(message, X25519_KEY_BYTES, &key))
        return false;
    memcpy(noise->remote_ephemeral, key.data, key.size);
    mix_hash(noise, key);
    return true;
}

// Writes what messages 2 and 3 both end with: the static key, mixed with the other side's ephemeral key, and the
// payload.
static bool write_proof(struct noise *noise, struct buffer *message)
{
    const struct noise_credentials *own = noise->credentials;
    return write_sealed(noise, message, span_of(own->static_key.public_key, X25519_KEY_BYTES)) &&
           mix_agreement(noise, &own->static_key, noise->remote_ephemeral) &&
           write_sealed(noise, message, buffer_span(&own->payload));
}

static void read_extensions(struct noise *noise, const Pb__NoiseExtensions *extensions)
{
    for (size_t i = 0; i < extensions->n_stream_muxers; i++)
        if (span_equal(proto_span(extensions->stream_muxers[i]), span_of_text(YAMUX_PROTOCOL)))
            noise->remote_offers_yamux = true;
    for (size_t i = 0; i < extensions->n_ciphers; i++)
        for (enum cipher_kind kind = 0; kind < CIPHER_KINDS; kind++)
            if (span_equal(proto_span(extensions->ciphers[i]->name), span_of_text(cipher_name(kind))))
                noise->remote_speeds.megabytes_per_s[kind] = extensions->ciphers[i]->megabytes_per_s;
}

static bool check_payload(struct noise *noise, const Pb__NoisePayload *payload)
{
    struct signed_key form = signed_form(noise->remote_static);
    if (!payload || !identity_verify(proto_span(payload->identity_key), span_of(&form, sizeof form),
                                     proto_span(payload->identity_sig)))
        return false;
    if (payload->extensions)
        read_extensions(noise, payload->extensions);
    return peer_id_from_public_key(&noise->remote, proto_span(payload->identity_key));
}

static bool read_proof(struct noise *noise, struct span message)
{
    struct span sealed_key;
    if (!span_take(&message, X25519_KEY_BYTES + CIPHER_TAG_BYTES, &sealed_key) ||
        !read_sealed(noise, noise->remote_static, sealed_key) ||
        !mix_agreement(noise, &noise->ephemeral, noise->remote_static))
        return false;
    struct arena arena = {0};
    uint8_t *plain = arena_allocate(&arena, message.size);
    bool proven = read_sealed(noise, plain, message) &&
                  check_payload(noise, proto_unpack(&pb__noise_payload__descriptor,
                                                    span_of(plain, message.size - CIPHER_TAG_BYTES), &arena));
    arena_free(&arena);
    return proven;
}

void noise_init(struct noise *noise, const struct noise_credentials *credentials, bool initiator)
{
    *noise = (struct noise){.credentials = credentials, .initiator = initiator};
    memcpy(noise->hash, PROTOCOL_NAME, sizeof noise->hash);
    memcpy(noise->chaining_key, PROTOCOL_NAME, sizeof noise->chaining_key);
    mix_hash(noise, (struct span){0}); // the prologue
}

bool noise_write(struct noise *noise, struct buffer *message)
{
    int number = ++noise->messages_done;
    if (number < 3 && !write_ephemeral(noise, message))
        return false;
    if (number == 1) {
        mix_hash(noise, (struct span){0}); // the payload, which is empty
        return true;
    }
    return (number == 3 || mix_agreement(noise, &noise->ephemeral, noise->remote_ephemeral)) &&
           write_proof(noise, message);
}

bool noise_read(struct noise *noise, struct span message)
{
    int number = ++noise->messages_done;
    if (number < 3 && !read_ephemeral(noise, &message))
        return false;
    if (number == 1) {
        mix_hash(noise, message);
        return true;
    }
    return (number == 3 || mix_agreement(noise, &noise->ephemeral, noise->remote_ephemeral)) &&
           read_proof(noise, message);
}

bool noise_split(struct noise *noise, struct cipher *sending, struct cipher *receiving)
{
    uint8_t keys[2][CIPHER_KEY_BYTES] = {0};
    bool split = cipher_derive_keys(keys[0], sizeof keys, noise->chaining_key, span_of_text(""));
    enum cipher_kind kind = cipher_choose(&noise->credentials->speeds, &noise->remote_speeds);
    cipher_set_key(sending, kind, keys[!noise->initiator]);
    cipher_set_key(receiving, kind, keys[noise->initiator]);
    OPENSSL_cleanse(keys, sizeof keys);
    return split;
}

void noise_free(struct noise *noise)
{
    cipher_free(&noise->cipher);
    EVP_PKEY_free(noise->ephemeral.secret);
    OPENSSL_cleanse(noise, sizeof *noise);
}

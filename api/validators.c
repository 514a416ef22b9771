// Implements apiary_sign_records and apiary_set_validator.
#include "api/peer.h"

#include <openssl/evp.h>
#include <openssl/rsa.h>

// As hivemind's.
#define SIGNING_KEY_BITS 2048

struct signing_call {
    apiary_peer *peer;
    EVP_PKEY *key; // a new one, or NULL
    bool signs;
    struct error error;
};

static void begin_signing(void *context)
{
    struct signing_call *call = context;
    struct swarm_peer *self = &call->peer->self;
    EVP_PKEY *key = EVP_PKEY_is_a(self->peer->identity.key, "RSA") ? self->peer->identity.key : call->key;
    call->signs = self->signatures.key || (key && signature_validator_init(&self->signatures, key, &call->error));
}

bool apiary_sign_records(apiary_peer *peer, apiary_error *error)
{
    struct signing_call call = {peer};
    peer_run(peer, begin_signing, &call);
    if (call.signs)
        return true;
    // That takes a tenth of a second, which the peer's thread cannot spare.
    call.key = EVP_RSA_gen(SIGNING_KEY_BITS);
    error_set(&call.error, "cannot generate an RSA key");
    peer_run(peer, begin_signing, &call);
    EVP_PKEY_free(call.key);
    return call.signs || error_export(&call.error, error);
}

static const apiary_validator *given_of(const struct dht_validator *self)
{
    return &((const struct caller_validator *)self)->given;
}

static apiary_bytes key_of(const struct dht_record *record)
{
    return (apiary_bytes){record->key.bytes, sizeof record->key.bytes};
}

static apiary_entry entry_of(const struct dht_record *record)
{
    return (apiary_entry){
        {record->subkey.data, record->subkey.size}, {record->value.data, record->value.size}, record->expiration_s};
}

static bool validate(const struct dht_validator *self, const struct dht_record *record)
{
    apiary_entry entry = entry_of(record);
    return given_of(self)->validate(given_of(self)->context, key_of(record), &entry);
}

static void sign(const struct dht_validator *self, const struct dht_record *record, struct buffer *stored)
{
    apiary_entry entry = entry_of(record);
    apiary_bytes signed_value = entry.value;
    given_of(self)->sign(given_of(self)->context, key_of(record), &entry, &signed_value);
    buffer_append(stored, span_of_bytes(signed_value));
}

static struct span strip(const struct dht_validator *self, const struct dht_record *record)
{
    apiary_entry entry = entry_of(record);
    size_t size = given_of(self)->strip(given_of(self)->context, key_of(record), &entry);
    return span_of(record->value.data, MIN(size, record->value.size));
}

struct validator_call {
    apiary_peer *peer;
    apiary_validator given;
};

static void set_validator(void *context)
{
    const struct validator_call *call = context;
    const apiary_validator *given = &call->given;
    call->peer->validator =
        (struct caller_validator){{validate, given->sign ? sign : NULL, given->strip ? strip : NULL}, *given};
    call->peer->self.validators[1] = given->validate ? &call->peer->validator.validator : &ACCEPTS_ALL;
}

bool apiary_set_validator(apiary_peer *peer, const apiary_validator *validator, apiary_error *error)
{
    struct validator_call call = {peer};
    struct error cause;
    bool is_sound = options_read(&call.given, sizeof call.given, validator, &cause) &&
                    (((call.given.validate || !validator) && !call.given.sign == !call.given.strip) ||
                     FAIL(&cause, "a validator needs `validate`, and both or neither of `sign` and `strip`"));
    if (is_sound)
        peer_run(peer, set_validator, &call);
    return is_sound || error_export(&cause, error);
}

#include "net/dht/signature.h"

#include "net/wire/pack.h"

#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/param_build.h>
#include <openssl/rsa.h>

#define OWNER_TAG "[owner:"
#define SIGNATURE_TAG "[signature:"
#define SSH_KEY_TYPE "ssh-rsa"
#define RSA_MAX_BYTES 1024
#define SSH_LENGTH_BYTES 4

// Finds the next "<tag><content>]" and moves `rest` past it.
static bool take_tagged(struct span *rest, const char *tag, struct span *content)
{
    const uint8_t *start = rest->size ? memmem(rest->data, rest->size, tag, strlen(tag)) : NULL;
    if (!start)
        return false;
    struct span after = span_from(*rest, (size_t)(start - rest->data) + strlen(tag));
    const uint8_t *end = after.size > 1 ? memchr(after.data + 1, ']', after.size - 1) : NULL;
    if (!end)
        return false;
    *content = span_of(after.data, (size_t)(end - after.data));
    *rest = span_from(after, content->size + 1);
    return true;
}

static void append_base64(struct buffer *text, struct span bytes)
{
    size_t size = divide_up(bytes.size, 3) * 4;
    // The final NUL goes in the buffer's spare byte.
    EVP_EncodeBlock(buffer_extend(text, size), bytes.data, (int)bytes.size);
}

static bool decode_base64(struct buffer *bytes, struct span text)
{
    if (text.size < 4 || text.size % 4 != 0 || text.size > 4 * RSA_MAX_BYTES)
        return false;
    int size = EVP_DecodeBlock(buffer_extend(bytes, text.size), text.data, (int)text.size);
    int padding = (text.data[text.size - 1] == '=') + (text.data[text.size - 2] == '=');
    bytes->size = (size_t)MAX(size - padding, 0);
    return size > padding;
}

static void append_ssh_string(struct buffer *blob, struct span bytes)
{
    write_big_endian(buffer_extend(blob, SSH_LENGTH_BYTES), SSH_LENGTH_BYTES, bytes.size);
    buffer_append(blob, bytes);
}

static bool take_ssh_string(struct span *blob, struct span *bytes)
{
    return span_take(blob, SSH_LENGTH_BYTES, bytes) &&
           span_take(blob, read_big_endian(bytes->data, bytes->size), bytes);
}

static bool append_ssh_number(struct buffer *blob, const EVP_PKEY *key, const char *name)
{
    BIGNUM *number = NULL;
    uint8_t bytes[RSA_MAX_BYTES + 1];
    if (EVP_PKEY_get_bn_param(key, name, &number) != 1)
        return false;
    size_t size = (size_t)BN_num_bits(number) / 8 + 1; // with room for a sign bit of zero
    bool fits = size <= sizeof bytes && BN_bn2binpad(number, bytes, (int)size) > 0;
    BN_free(number);
    if (fits)
        append_ssh_string(blob, span_of(bytes, size));
    return fits;
}

static EVP_PKEY *public_key_from(struct span exponent, struct span modulus)
{
    BIGNUM *e = BN_bin2bn(exponent.data, (int)exponent.size, NULL),
           *n = BN_bin2bn(modulus.data, (int)modulus.size, NULL);
    OSSL_PARAM_BLD *builder = OSSL_PARAM_BLD_new();
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, "RSA", NULL);
    OSSL_PARAM *parameters = NULL;
    EVP_PKEY *key = NULL;
    if (e && n && builder && context && OSSL_PARAM_BLD_push_BN(builder, OSSL_PKEY_PARAM_RSA_E, e) &&
        OSSL_PARAM_BLD_push_BN(builder, OSSL_PKEY_PARAM_RSA_N, n) && (parameters = OSSL_PARAM_BLD_to_param(builder)) &&
        EVP_PKEY_fromdata_init(context) == 1)
        EVP_PKEY_fromdata(context, &key, EVP_PKEY_PUBLIC_KEY, parameters);
    OSSL_PARAM_free(parameters);
    EVP_PKEY_CTX_free(context);
    OSSL_PARAM_BLD_free(builder);
    BN_free(e);
    BN_free(n);
    return key;
}

static EVP_PKEY *parse_ssh_key(struct span text)
{
    struct buffer decoded = {0};
    struct span type, exponent, modulus;
    bool valid = span_take(&text, strlen(SSH_KEY_TYPE " "), &type) &&
                 span_equal(type, span_of_text(SSH_KEY_TYPE " ")) && decode_base64(&decoded, text);
    struct span blob = buffer_span(&decoded);
    valid = valid && take_ssh_string(&blob, &type) && take_ssh_string(&blob, &exponent) &&
            take_ssh_string(&blob, &modulus) && exponent.size <= sizeof(uint64_t) && modulus.size <= RSA_MAX_BYTES + 1;
    EVP_PKEY *key = valid ? public_key_from(exponent, modulus) : NULL;
    buffer_free(&decoded);
    return key;
}

static void append_signed_bytes(struct buffer *bytes, const struct dht_record *record)
{
    msgpack_packer packer = pack_into(bytes);
    msgpack_pack_array(&packer, 4);
    pack_binary(bytes, dht_id_span(&record->key));
    pack_binary(bytes, record->subkey);
    pack_binary(bytes, record->value);
    msgpack_pack_double(&packer, record->expiration_s);
    pack_wrap(bytes, 0, PACK_TUPLE);
}

// RSA-PSS over SHA-256 with the longest salt. It signs if `signature` is empty, and otherwise verifies it.
static bool run_pss(EVP_PKEY *key, const struct dht_record *record, struct buffer *signature)
{
    bool signing = signature->size == 0;
    struct buffer message = {0};
    append_signed_bytes(&message, record);
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    EVP_PKEY_CTX *options = NULL;
    bool succeeded =
        context &&
        (signing ? EVP_DigestSignInit : EVP_DigestVerifyInit)(context, &options, EVP_sha256(), NULL, key) == 1 &&
        EVP_PKEY_CTX_set_rsa_padding(options, RSA_PKCS1_PSS_PADDING) > 0 &&
        EVP_PKEY_CTX_set_rsa_pss_saltlen(options, RSA_PSS_SALTLEN_MAX) > 0;
    if (signing)
        buffer_extend(signature, RSA_MAX_BYTES);
    succeeded =
        succeeded &&
        (signing ? EVP_DigestSign(context, signature->data, &signature->size, message.data, message.size)
                 : EVP_DigestVerify(context, signature->data, signature->size, message.data, message.size)) == 1;
    EVP_MD_CTX_free(context);
    buffer_free(&message);
    ERR_clear_error();
    return succeeded;
}

// Splits the stored bytes into the value and its signature. There must be exactly one, at the end, where every signer
// puts it.
static bool split_value(struct span stored, struct span *value, struct span *signature)
{
    struct span rest = stored;
    if (!take_tagged(&rest, SIGNATURE_TAG, signature) || rest.size > 0)
        return false;
    *value = span_of(stored.data, stored.size - strlen(SIGNATURE_TAG) - signature->size - 1);
    return true;
}

static struct span strip(const struct dht_validator *self, const struct dht_record *record)
{
    (void)self;
    struct span value, signature;
    return split_value(record->value, &value, &signature) ? value : record->value;
}

static bool validate(const struct dht_validator *self, const struct dht_record *record)
{
    (void)self;
    struct span rest = record->subkey, owner, other, encoded_signature;
    if (!take_tagged(&rest, OWNER_TAG, &owner))
        return true;
    while (take_tagged(&rest, OWNER_TAG, &other))
        if (!span_equal(owner, other))
            return false;
    struct dht_record unsigned_record = *record;
    struct buffer signature = {0};
    EVP_PKEY *key = NULL;
    bool valid = split_value(record->value, &unsigned_record.value, &encoded_signature) &&
                 decode_base64(&signature, encoded_signature) && (key = parse_ssh_key(owner)) &&
                 run_pss(key, &unsigned_record, &signature);
    EVP_PKEY_free(key);
    buffer_free(&signature);
    return valid;
}

// A record that cannot be signed is left unsigned, and validation then refuses it.
static void sign(const struct dht_validator *self, const struct dht_record *record, struct buffer *stored)
{
    const struct signature_validator *signer = (const struct signature_validator *)self;
    struct buffer signature = {0};
    buffer_append(stored, record->value);
    if (signer->key && record->subkey.size &&
        memmem(record->subkey.data, record->subkey.size, signer->owner.data, signer->owner.size) &&
        run_pss(signer->key, record, &signature)) {
        buffer_print(stored, SIGNATURE_TAG);
        append_base64(stored, buffer_span(&signature));
        buffer_print(stored, "]");
    }
    buffer_free(&signature);
}

bool signature_validator_init(struct signature_validator *validator, EVP_PKEY *key, struct error *error)
{
    *validator = (struct signature_validator){.validator = {validate, sign, strip}};
    if (!key)
        return true;
    struct buffer blob = {0};
    append_ssh_string(&blob, span_of_text(SSH_KEY_TYPE));
    bool usable = EVP_PKEY_is_a(key, "RSA") && append_ssh_number(&blob, key, OSSL_PKEY_PARAM_RSA_E) &&
                  append_ssh_number(&blob, key, OSSL_PKEY_PARAM_RSA_N) && EVP_PKEY_up_ref(key) == 1;
    if (usable) {
        validator->key = key;
        buffer_print(&validator->owner, OWNER_TAG SSH_KEY_TYPE " ");
        append_base64(&validator->owner, buffer_span(&blob));
        buffer_print(&validator->owner, "]");
    }
    buffer_free(&blob);
    return usable || FAIL(error, "records are signed with an RSA key of up to %d bits", 8 * RSA_MAX_BYTES);
}

void signature_validator_free(struct signature_validator *validator)
{
    EVP_PKEY_free(validator->key);
    buffer_free(&validator->owner);
}

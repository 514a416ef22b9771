#include "net/peer_id.h"

#include "base/digest.h"

#define MULTIHASH_IDENTITY 0x00
#define MULTIHASH_SHA256 0x12
#define INLINED_KEY_MAX_BYTES 42

static const char BASE58[] = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";

bool peer_id_from_bytes(struct peer_id *id, struct span bytes)
{
    if (bytes.size < 3 || bytes.size > PEER_ID_MAX_BYTES || bytes.data[1] != bytes.size - 2)
        return false;
    if (bytes.data[0] != MULTIHASH_IDENTITY && bytes.data[0] != MULTIHASH_SHA256)
        return false;
    *id = (struct peer_id){.size = (uint8_t)bytes.size};
    memcpy(id->bytes, bytes.data, bytes.size);
    return true;
}

bool peer_id_from_public_key(struct peer_id *id, struct span message)
{
    uint8_t hash[2 + INLINED_KEY_MAX_BYTES] = {MULTIHASH_SHA256, SHA256_BYTES};
    if (message.size == 0)
        return false;
    if (message.size > INLINED_KEY_MAX_BYTES) {
        digest_sha256(hash + 2, message, (struct span){0});
    } else {
        hash[0] = MULTIHASH_IDENTITY;
        hash[1] = (uint8_t)message.size;
        memcpy(hash + 2, message.data, message.size);
    }
    return peer_id_from_bytes(id, span_of(hash, 2 + (size_t)hash[1]));
}

struct peer_id peer_id_from_ed25519(const uint8_t key[ED25519_KEY_BYTES])
{
    struct peer_id id = {6 + ED25519_KEY_BYTES, {MULTIHASH_IDENTITY, 36, 0x08, 0x01, 0x12, ED25519_KEY_BYTES}};
    memcpy(id.bytes + 6, key, ED25519_KEY_BYTES);
    return id;
}

// Converts big-endian digits to another base, keeping leading zeros. Returns their count, or 0 if they do not fit.
static size_t change_base(uint8_t *output, size_t capacity, unsigned to_base, struct span digits, unsigned from_base)
{
    size_t count = 0;
    for (size_t i = 0; i < digits.size; i++) {
        unsigned carry = digits.data[i];
        for (size_t place = 0; place < count || carry; place++, carry /= to_base) {
            if (place == capacity)
                return 0;
            if (place == count)
                output[count++] = 0;
            carry += output[place] * from_base;
            output[place] = (uint8_t)(carry % to_base);
        }
    }
    for (size_t i = 0; i < digits.size && digits.data[i] == 0; i++) {
        if (count == capacity)
            return 0;
        output[count++] = 0;
    }
    for (size_t i = 0; i < count / 2; i++) {
        uint8_t low = output[i];
        output[i] = output[count - 1 - i];
        output[count - 1 - i] = low;
    }
    return count;
}

bool peer_id_from_text(struct peer_id *id, struct span base58)
{
    uint8_t digits[sizeof(struct peer_id_text)], bytes[PEER_ID_MAX_BYTES];
    if (base58.size > sizeof digits)
        return false;
    for (size_t i = 0; i < base58.size; i++) {
        const char *digit = memchr(BASE58, base58.data[i], sizeof BASE58 - 1);
        if (!digit)
            return false;
        digits[i] = (uint8_t)(digit - BASE58);
    }
    size_t size = change_base(bytes, sizeof bytes, 256, span_of(digits, base58.size), 58);
    return peer_id_from_bytes(id, span_of(bytes, size));
}

struct peer_id_text peer_id_to_text(const struct peer_id *id)
{
    struct peer_id_text result = {0};
    uint8_t digits[sizeof result.text - 1];
    size_t count = change_base(digits, sizeof digits, 58, peer_id_span(id), 256);
    for (size_t i = 0; i < count; i++)
        result.text[i] = BASE58[digits[i]];
    return result;
}

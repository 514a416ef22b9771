// Tests encryption: the choice of a cipher in the Noise handshake, its keys, and records.
#include "base/random.h"
#include "net/real/libp2p/noise.h"

#include <criterion/criterion.h>

static const uint8_t SECRET[CIPHER_KEY_BYTES] = {7};
static const struct cipher_speeds NO_LIST, WITH_AES = {{2000, 4800, 2900}}, WITHOUT_AES = {{900, 150, 120}};

struct side {
    struct identity identity;
    struct noise_credentials credentials;
    struct cipher sending, receiving;
};

static void side_init(struct side *side, const struct cipher_speeds *speeds)
{
    struct error error;
    *side = (struct side){0};
    cr_assert(identity_generate(&side->identity, &error) &&
              noise_credentials_init(&side->credentials, &side->identity, speeds));
}

static void side_free(struct side *side)
{
    cipher_free(&side->sending);
    cipher_free(&side->receiving);
    noise_credentials_free(&side->credentials);
    identity_free(&side->identity);
}

// Runs a handshake in which one bit of `flipped_byte`, counted through all three messages, is flipped on the way.
// Returns the number of bytes sent, or 0 if the handshake has failed.
static size_t run_handshake(struct side sides[2], size_t flipped_byte)
{
    struct noise noises[2];
    size_t sent_bytes = 0;
    bool is_valid = true;
    for (int i = 0; i < 2; i++)
        noise_init(&noises[i], &sides[i].credentials, i == 0);
    for (int number = 0; is_valid && number < 3; number++) {
        struct buffer message = {0};
        is_valid = noise_write(&noises[number % 2], &message);
        if (flipped_byte >= sent_bytes && flipped_byte < sent_bytes + message.size)
            message.data[flipped_byte - sent_bytes] ^= 1;
        sent_bytes += message.size;
        is_valid = is_valid && noise_read(&noises[1 - number % 2], buffer_span(&message));
        buffer_free(&message);
    }
    for (int i = 0; i < 2; i++) {
        is_valid = is_valid && noise_split(&noises[i], &sides[i].sending, &sides[i].receiving);
        noise_free(&noises[i]);
    }
    return is_valid ? sent_bytes : 0;
}

static void expect_choice(const struct cipher_speeds *one, const struct cipher_speeds *other, enum cipher_kind kind)
{
    for (int swapped = 0; swapped < 2; swapped++) {
        struct side sides[2];
        side_init(&sides[swapped], one);
        side_init(&sides[!swapped], other);
        cr_assert(run_handshake(sides, SIZE_MAX));
        for (int i = 0; i < 2; i++) {
            uint8_t sealed[4 + CIPHER_TAG_BYTES], plain[4];
            cr_expect_str_eq(cipher_name(sides[i].sending.kind), cipher_name(kind));
            cr_expect(cipher_seal(&sides[i].sending, sealed, span_of_text("hive"), (struct span){0}) &&
                      cipher_open(&sides[!i].receiving, plain, span_of(sealed, sizeof sealed), (struct span){0}) &&
                      memcmp(plain, "hive", 4) == 0);
        }
        side_free(&sides[0]);
        side_free(&sides[1]);
    }
}

Test(cipher, both_sides_take_what_is_fastest_for_the_slower)
{
    expect_choice(&WITH_AES, &WITH_AES, CIPHER_AES_128_GCM);
    expect_choice(&WITH_AES, &WITHOUT_AES, CIPHER_CHACHA20_POLY1305);
    expect_choice(&WITH_AES, &(struct cipher_speeds){{1000, 0, 2500}}, CIPHER_AES_256_GCM);
    expect_choice(&(struct cipher_speeds){{1, 5, 5}}, &WITH_AES, CIPHER_AES_128_GCM);
}

Test(cipher, a_peer_without_a_list_gets_libp2p_s)
{
    expect_choice(&WITH_AES, &NO_LIST, CIPHER_CHACHA20_POLY1305);
}

Test(cipher, this_machine_offers_all_that_openssl_has)
{
    for (enum cipher_kind kind = 0; kind < CIPHER_KINDS; kind++)
        cr_expect_gt(cipher_speeds_here()->megabytes_per_s[kind], 0, "%s", cipher_name(kind));
}

Test(cipher, nobody_on_the_path_can_change_a_byte_of_the_handshake)
{
    struct side sides[2], bare[2];
    for (int i = 0; i < 2; i++) {
        side_init(&sides[i], &WITH_AES);
        side_init(&bare[i], &NO_LIST);
    }
    size_t size = run_handshake(sides, SIZE_MAX);
    cr_assert_gt(size, run_handshake(bare, SIZE_MAX), "the lists are not in the handshake");
    for (size_t byte = 0; byte < size; byte++)
        cr_assert_eq(run_handshake(sides, byte), 0, "byte %zu", byte);
    for (int i = 0; i < 2; i++) {
        side_free(&sides[i]);
        side_free(&bare[i]);
    }
}

// Checks the last message under the first key, and the first under the second. Python's cryptography package gave the
// expected values from the description in docs/security.md.
Test(cipher, keys_and_nonces_are_those_of_the_wire_format)
{
    static const char *const EXPECTED[CIPHER_KINDS][2] = {
        {"306f2f6e67cd4f68658b22ffc5573a621b1f2076", "1a9a6fc367571286b4dda15621ba6b9d1612c792"},
        {"0b1bce29b7c2b64f5dca3208dfee6e79fa5055cc", "7d963cf6477d465aa79aaa56b6bd1163d8ab5b57"},
        {"95c7e84f3a03cbce450169bbf1c41ebf4cc497fc", "1586ee4776b358d439453ff48fd1ccd5da7276c2"},
    };
    for (enum cipher_kind kind = 0; kind < CIPHER_KINDS; kind++) {
        struct cipher cipher = {0};
        cipher_set_key(&cipher, kind, SECRET);
        cipher.counter = CIPHER_MESSAGES_PER_KEY - 1;
        for (int i = 0; i < 2; i++) {
            uint8_t sealed[4 + CIPHER_TAG_BYTES];
            struct buffer hex = {0};
            cr_assert(cipher_seal(&cipher, sealed, span_of_text("hive"), (struct span){0}));
            for (size_t byte = 0; byte < sizeof sealed; byte++)
                buffer_print(&hex, "%02x", sealed[byte]);
            cr_expect_str_eq(buffer_text(&hex), EXPECTED[kind][i]);
            buffer_free(&hex);
        }
        cipher_free(&cipher);
    }
}

// Three batches are split off and encrypted in reverse order, across a change of key. One cipher decrypts them from
// reads that end anywhere.
Test(cipher, batches_that_are_sealed_apart_open_as_one_stream)
{
    enum {
        BATCHES = 3,
        BATCH_BYTES = 2 * RECORD_PLAIN_MAX_BYTES + 5
    };
    static uint8_t original[BATCHES * BATCH_BYTES], opened[sizeof original];
    static const size_t READ_BYTES[] = {1, 1460, RECORD_MAX_BYTES - 1, RECORD_MAX_BYTES + 1, SIZE_MAX};
    random_bytes(&(struct random){1}, original, sizeof original);
    for (size_t round = 0; round < CIPHER_KINDS * COUNT_OF(READ_BYTES); round++) {
        struct cipher sending = {0}, receiving = {0}, parts[BATCHES];
        struct rope batches[BATCHES] = {0}, plain = {0}, whole = {0};
        cipher_set_key(&sending, round % CIPHER_KINDS, SECRET);
        cipher_set_key(&receiving, round % CIPHER_KINDS, SECRET);
        sending.counter = receiving.counter = CIPHER_MESSAGES_PER_KEY - 4;
        for (size_t i = 0; i < BATCHES; i++)
            cipher_split_off(&sending, &parts[i], records_needed_for(BATCH_BYTES));
        for (size_t i = BATCHES; i-- > 0;) {
            rope_append_copy(&plain, span_of(original + i * BATCH_BYTES, BATCH_BYTES));
            cr_assert(records_seal(&parts[i], &batches[i], &plain));
            cipher_free(&parts[i]);
        }
        struct record_splitter splitter = {0};
        struct read_buffer buffer = {0};
        size_t count = 0;
        bool is_valid = true;
        for (struct rope *batch = batches; batch < batches + BATCHES; batch++) {
            while (batch->size) {
                struct slice read = batch->slices[batch->first];
                read.size = MIN(read.size, READ_BYTES[round / CIPHER_KINDS]);
                count += records_split(&splitter, &whole, read);
                is_valid &= records_open(&receiving, &plain, &whole, &buffer);
                rope_drop(batch, read.size);
            }
        }
        cr_assert(is_valid && !splitter.partial && count == BATCHES * 3 && plain.size == sizeof original);
        rope_drop(&plain, rope_peek(&plain, opened, sizeof opened));
        cr_assert_eq(memcmp(opened, original, sizeof original), 0);
        block_release(buffer.block);
        cipher_free(&sending);
        cipher_free(&receiving);
    }
}

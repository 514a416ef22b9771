// Fuzzes the Noise handshake and its records. A fuzzer cannot forge a tag, so two of the modes encrypt for it.
#include "net/real/libp2p/noise.h"
#include "tests/fuzz/fuzz.h"

enum mode {
    BARE_MESSAGE,   // the input is one of the three handshake messages
    SEALED_PAYLOAD, // the input is the responder's payload, inside a valid handshake
    BARE_RECORDS,
    SEALED_RECORDS, // the input is encrypted, perhaps damaged, and decrypted again
    MODES
};

static const uint8_t KEY[CIPHER_KEY_BYTES] = {7};
static struct identity identity;
static struct noise_credentials credentials;

static void prepare(void)
{
    struct error error;
    if (!identity.key)
        REQUIRE(identity_generate(&identity, &error) &&
                noise_credentials_init(&credentials, &identity, cipher_speeds_here()));
}

// Replaces message number `replaced`, counted from 1. Returns true if the handshake succeeds.
static bool run_handshake(const struct noise_credentials *responder, int replaced, struct span replacement)
{
    struct noise sides[2];
    noise_init(&sides[0], &credentials, true);
    noise_init(&sides[1], responder, false);
    bool valid = true;
    for (int number = 1; valid && number <= 3; number++) {
        struct buffer message = {0};
        valid = noise_write(&sides[1 - number % 2], &message) &&
                noise_read(&sides[number % 2], number == replaced ? replacement : buffer_span(&message));
        buffer_free(&message);
    }
    REQUIRE(!valid || peer_id_equal(&sides[0].remote, &identity.id));
    noise_free(&sides[0]);
    noise_free(&sides[1]);
    return valid;
}

static enum cipher_kind kind_for(size_t piece_bytes)
{
    return piece_bytes % CIPHER_KINDS;
}

static void open_records(struct span records, size_t piece_bytes, struct buffer *opened)
{
    static struct read_buffer buffer;
    struct cipher cipher = {0};
    struct record_splitter splitter = {0};
    struct rope sealed = {0}, plain = {0};
    struct payload *pieces = fuzz_payload(records, piece_bytes);
    cipher_set_key(&cipher, kind_for(piece_bytes), KEY);
    for (uint32_t i = 0; i < pieces->slice_count; i++) {
        uint64_t end = cipher.counter + records_split(&splitter, &sealed, pieces->slices[i]);
        if (!records_open(&cipher, &plain, &sealed, &buffer))
            break;
        REQUIRE(cipher.counter == end);
    }
    rope_drop(&plain, rope_peek(&plain, buffer_extend(opened, plain.size), plain.size));
    block_release(splitter.partial);
    payload_release(pieces);
    cipher_free(&cipher);
}

static void seal_and_open(struct span input, size_t piece_bytes)
{
    size_t record_bytes = fuzz_take_byte(&input) + 1U, damaged_at = fuzz_take_byte(&input);
    uint8_t damage = fuzz_take_byte(&input);
    struct cipher cipher = {0};
    struct rope plain = {0}, sealed = {0};
    cipher_set_key(&cipher, kind_for(piece_bytes), KEY);
    for (struct span rest = input; rest.size > 0;) {
        rope_append_copy(&plain, fuzz_take_piece(&rest, record_bytes));
        REQUIRE(records_seal(&cipher, &sealed, &plain));
    }
    struct buffer records = {0}, opened = {0};
    rope_drop(&sealed, rope_peek(&sealed, buffer_extend(&records, sealed.size), sealed.size));
    bool is_damaged = damage && damaged_at < records.size;
    if (is_damaged)
        records.data[damaged_at] ^= damage;
    open_records(buffer_span(&records), piece_bytes, &opened);
    REQUIRE(is_damaged ? opened.size < input.size : opened.size == input.size);
    REQUIRE(span_equal(buffer_span(&opened), span_of(input.data, opened.size)));
    buffer_free(&records);
    buffer_free(&opened);
    cipher_free(&cipher);
}

static void run(struct span input)
{
    prepare();
    uint8_t first = fuzz_take_byte(&input), variant = first / MODES;
    struct noise_credentials fuzzed_credentials = {credentials.static_key, {(uint8_t *)input.data, input.size}};
    struct buffer opened = {0};
    if (first % MODES == BARE_MESSAGE)
        REQUIRE(!run_handshake(&credentials, 1 + variant % 3, input));
    else if (first % MODES == SEALED_PAYLOAD)
        run_handshake(&fuzzed_credentials, 0, input);
    else if (first % MODES == BARE_RECORDS)
        open_records(input, variant + 1U, &opened);
    else
        seal_and_open(input, variant + 1U);
    REQUIRE(opened.size == 0);
    buffer_free(&opened);
}

static void write_seeds(void)
{
    prepare();
    REQUIRE(run_handshake(&credentials, 0, (struct span){0}));
    for (int variant = 0; variant < 3; variant++)
        fuzz_add_seed((uint8_t)(BARE_MESSAGE + variant * MODES), buffer_span(&credentials.payload));
    fuzz_add_seed(SEALED_PAYLOAD, buffer_span(&credentials.payload));
    fuzz_add_seed(BARE_RECORDS, span_of("\0\x14"
                                        "bodyand a tag of 16 b",
                                        22));
    fuzz_add_seed(SEALED_RECORDS, span_of("\5\0\0several records", 18));
}

const struct fuzz_target FUZZ_NOISE = {"noise", run, write_seeds};

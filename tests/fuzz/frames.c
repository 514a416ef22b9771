// The parsers that take a stream's bytes as they come. Each must find the same, however the bytes are cut into reads.
#include "net/real/libp2p/framing.h"
#include "net/real/libp2p/multistream.h"
#include "tests/fuzz/fuzz.h"

static const uint8_t CALL_ID[CALL_ID_BYTES] = "an id of 16 byte";

struct reading {
    uint8_t kind;
    struct rope input;
    struct multistream negotiation;
    uint64_t digest; // of all that was found
};

typedef enum parsed read_fn(struct reading *reading);

static uint64_t read_in_pieces(read_fn *read, uint8_t kind, struct span input, size_t piece_bytes)
{
    struct reading reading = {kind};
    enum parsed parsed = PARSED_PARTLY;
    while (input.size > 0 && parsed != PARSED_INVALID) {
        rope_append_copy(&reading.input, fuzz_take_piece(&input, piece_bytes));
        size_t before = reading.input.size;
        while ((parsed = read(&reading)) == PARSED_WHOLE) {
            REQUIRE(reading.input.size < before);
            before = reading.input.size;
        }
    }
    rope_clear(&reading.input);
    return hash_combine(reading.digest, parsed);
}

static void compare_readings(read_fn *read, struct span input)
{
    uint8_t mode = fuzz_take_byte(&input);
    REQUIRE(read_in_pieces(read, mode % 4, input, SIZE_MAX) == read_in_pieces(read, mode % 4, input, mode / 4 + 1U));
}

static void note_payload(struct reading *reading, struct payload *payload)
{
    struct arena arena = {0};
    if (payload)
        reading->digest = hash_bytes(reading->digest, payload_flatten(payload, &arena));
    arena_free(&arena);
    payload_release(payload);
}

static enum parsed read_token(struct reading *reading)
{
    char token[MULTISTREAM_TOKEN_MAX_BYTES];
    struct payload *message = NULL;
    bool is_delimited = reading->kind == 1;
    enum parsed parsed = is_delimited ? delimited_read(&reading->input, 300, &message)
                                      : multistream_read(&reading->negotiation, &reading->input, token);
    REQUIRE(!message || message->size <= 300);
    note_payload(reading, message);
    if (parsed == PARSED_WHOLE && !is_delimited)
        reading->digest = hash_bytes(reading->digest, span_of_text(token));
    return parsed;
}

static void run_multistream(struct span input)
{
    compare_readings(read_token, input);
}

static void write_multistream_seeds(void)
{
    for (uint8_t mode = 0; mode < 2; mode++) {
        struct rope output = {0};
        struct multistream state = {0};
        multistream_write(&state, &output, "/noise");
        multistream_write(&state, &output, MULTISTREAM_REFUSAL);
        fuzz_add_seed_of_rope(mode, &output);
    }
}

const struct fuzz_target FUZZ_MULTISTREAM = {"multistream", run_multistream, write_multistream_seeds};

enum {
    REQUESTS,
    RESPONSES,
    FROM_CALLER,
    FROM_CALLEE
};

static enum parsed read_frame(struct reading *reading)
{
    uint8_t call_id[CALL_ID_BYTES];
    struct frame frame;
    enum parsed parsed = reading->kind == REQUESTS ? framing_read_request(&reading->input, call_id, &frame)
                         : reading->kind == RESPONSES
                             ? framing_read_response(&reading->input, CALL_ID, &frame)
                             : framing_read_marked(&reading->input, reading->kind == FROM_CALLER, &frame);
    if (parsed == PARSED_WHOLE) {
        REQUIRE((frame.kind == FRAME_END) == (frame.payload == NULL));
        reading->digest = hash_combine(reading->digest, frame.kind);
        note_payload(reading, frame.payload);
    }
    return parsed;
}

static void run_framing(struct span input)
{
    compare_readings(read_frame, input);
}

static void write_framing_seeds(void)
{
    struct payload *text = payload_copy_of(span_of_text("some bytes"));
    struct peer_id callee = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){1});
    struct rope output = {0};
    framing_write_request(&output, CALL_ID, &callee, "Echo.rpc_call", text);
    fuzz_add_seed_of_rope(REQUESTS, &output);
    framing_write_response(&output, CALL_ID, (struct frame){FRAME_MESSAGE, text});
    framing_write_response(&output, CALL_ID, (struct frame){FRAME_ERROR, text});
    fuzz_add_seed_of_rope(RESPONSES, &output);
    framing_write_marked(&output, (struct frame){FRAME_MESSAGE, text});
    framing_write_marked(&output, (struct frame){FRAME_END, NULL});
    fuzz_add_seed_of_rope(FROM_CALLER, &output);
    framing_write_marked(&output, (struct frame){FRAME_MESSAGE, text});
    framing_write_marked(&output, (struct frame){FRAME_ERROR, text});
    fuzz_add_seed_of_rope(FROM_CALLEE, &output);
    payload_release(text);
}

const struct fuzz_target FUZZ_FRAMING = {"framing", run_framing, write_framing_seeds};

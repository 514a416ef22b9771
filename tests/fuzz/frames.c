// Fuzzes multistream-select and message framing. Each parser must give the same result however the bytes are cut into
// reads.
#include "net/real/libp2p/framing.h"
#include "net/real/libp2p/multistream.h"
#include "tests/fuzz/fuzz.h"

static const uint8_t CALL_ID[CALL_ID_BYTES] = "an id of 16 byte";

struct parser {
    uint8_t kind;
    struct rope input;
    struct multistream negotiation;
    uint64_t digest; // a hash of all that was parsed
};

typedef enum parsed read_fn(struct parser *parser);

static uint64_t parse_in_pieces(read_fn *read, uint8_t kind, struct span input, size_t piece_bytes)
{
    struct parser parser = {kind};
    enum parsed parsed = PARSED_PARTLY;
    while (input.size > 0 && parsed != PARSED_INVALID) {
        rope_append_copy(&parser.input, fuzz_take_piece(&input, piece_bytes));
        size_t before = parser.input.size;
        while ((parsed = read(&parser)) == PARSED_WHOLE) {
            REQUIRE(parser.input.size < before);
            before = parser.input.size;
        }
    }
    rope_clear(&parser.input);
    return hash_combine(parser.digest, parsed);
}

static void compare_parses(read_fn *read, struct span input)
{
    uint8_t mode = fuzz_take_byte(&input);
    REQUIRE(parse_in_pieces(read, mode % 4, input, SIZE_MAX) == parse_in_pieces(read, mode % 4, input, mode / 4 + 1U));
}

static void hash_payload(struct parser *parser, struct payload *payload)
{
    struct arena arena = {0};
    if (payload)
        parser->digest = hash_bytes(parser->digest, payload_flatten(payload, &arena));
    arena_free(&arena);
    payload_release(payload);
}

static enum parsed read_token(struct parser *parser)
{
    char token[MULTISTREAM_TOKEN_MAX_BYTES];
    struct payload *message = NULL;
    bool is_delimited = parser->kind == 1;
    enum parsed parsed = is_delimited ? delimited_read(&parser->input, 300, &message)
                                      : multistream_read(&parser->negotiation, &parser->input, token);
    REQUIRE(!message || message->size <= 300);
    hash_payload(parser, message);
    if (parsed == PARSED_WHOLE && !is_delimited)
        parser->digest = hash_bytes(parser->digest, span_of_text(token));
    return parsed;
}

static void run_multistream(struct span input)
{
    compare_parses(read_token, input);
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

static enum parsed read_frame(struct parser *parser)
{
    uint8_t call_id[CALL_ID_BYTES];
    struct frame frame;
    enum parsed parsed = parser->kind == REQUESTS ? framing_read_request(&parser->input, call_id, &frame)
                         : parser->kind == RESPONSES
                             ? framing_read_response(&parser->input, CALL_ID, &frame)
                             : framing_read_marked(&parser->input, parser->kind == FROM_CALLER, &frame);
    if (parsed == PARSED_WHOLE) {
        REQUIRE((frame.kind == FRAME_END) == (frame.payload == NULL));
        parser->digest = hash_combine(parser->digest, frame.kind);
        hash_payload(parser, frame.payload);
    }
    return parsed;
}

static void run_framing(struct span input)
{
    compare_parses(read_frame, input);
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

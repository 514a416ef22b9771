#include "net/real/libp2p/multistream.h"

#define HEADER "/multistream/1.0.0"
// This limit keeps a peer from making our refusals pile up.
#define TOKENS_MAX 16

void delimited_write_length(struct rope *output, size_t size)
{
    uint8_t length[VARINT_MAX_BYTES];
    rope_append_copy(output, span_of(length, varint_write(length, size)));
}

// Consumes the length prefix, but only once the whole message has come.
static enum parsed take_length(struct rope *input, size_t limit_bytes, uint64_t *size)
{
    uint8_t front[VARINT_MAX_BYTES];
    size_t peeked = rope_peek(input, front, sizeof front);
    struct span rest = span_of(front, peeked);
    enum parsed parsed = varint_take(&rest, size);
    if (parsed != PARSED_WHOLE)
        return parsed;
    if (*size > limit_bytes)
        return PARSED_INVALID;
    if (input->size < peeked - rest.size + *size)
        return PARSED_PARTLY;
    rope_drop(input, peeked - rest.size);
    return PARSED_WHOLE;
}

enum parsed delimited_read(struct rope *input, size_t limit_bytes, struct payload **message)
{
    uint64_t size;
    enum parsed parsed = take_length(input, limit_bytes, &size);
    if (parsed == PARSED_WHOLE)
        *message = rope_take(input, size);
    return parsed;
}

static void write_token(struct rope *output, const char *token)
{
    delimited_write_length(output, strlen(token) + 1);
    rope_append_copy(output, span_of_text(token));
    rope_append_copy(output, span_of_text("\n"));
}

void multistream_write_header(struct multistream *state, struct rope *output)
{
    if (!state->header_sent)
        write_token(output, HEADER);
    state->header_sent = true;
}

void multistream_write(struct multistream *state, struct rope *output, const char *token)
{
    multistream_write_header(state, output);
    write_token(output, token);
}

static enum parsed read_token(struct rope *input, char token[MULTISTREAM_TOKEN_MAX_BYTES])
{
    uint64_t size;
    enum parsed parsed = take_length(input, MULTISTREAM_TOKEN_MAX_BYTES, &size);
    if (parsed != PARSED_WHOLE)
        return parsed;
    rope_drop(input, rope_peek(input, token, size));
    if (size == 0 || token[size - 1] != '\n' || memchr(token, '\0', size))
        return PARSED_INVALID;
    token[size - 1] = '\0';
    return PARSED_WHOLE;
}

enum parsed multistream_read(struct multistream *state, struct rope *input, char token[MULTISTREAM_TOKEN_MAX_BYTES])
{
    enum parsed parsed = read_token(input, token);
    if (parsed == PARSED_WHOLE && !state->header_seen) {
        state->header_seen = true;
        parsed = strcmp(token, HEADER) == 0 ? read_token(input, token) : PARSED_INVALID;
    }
    return parsed == PARSED_WHOLE && ++state->tokens_seen > TOKENS_MAX ? PARSED_INVALID : parsed;
}

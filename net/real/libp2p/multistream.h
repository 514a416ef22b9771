// multistream-select, with which libp2p agrees on each next protocol.
#pragma once

#include "base/rope.h"
#include "base/varint.h"

#define MULTISTREAM_TOKEN_MAX_BYTES 1024
#define MULTISTREAM_REFUSAL "na"

// One negotiation, from either side. All zeros is the start.
struct multistream {
    bool header_sent, header_seen;
    uint8_t tokens_seen;
};

// Writes a proposal, its echo or the refusal, with the header before the first.
void multistream_write(struct multistream *state, struct rope *output, const char *token);
// For a listener that must speak first: a dialer may wait for the header before it proposes.
void multistream_write_header(struct multistream *state, struct rope *output);
// Takes the other side's next token after its header, as a C string.
enum parsed multistream_read(struct multistream *state, struct rope *input, char token[MULTISTREAM_TOKEN_MAX_BYTES]);

// Takes a varint length and that many bytes.
enum parsed delimited_read(struct rope *input, size_t limit_bytes, struct payload **message);
void delimited_write_length(struct rope *output, size_t size);

// multistream-select 1.0, with which libp2p negotiates each protocol (libp2p/specs, connections/README.md). Every token
// is a varint length, the text and a newline.
//
//   state        dialer sends           listener sends
//   -----------  ---------------------  ------------------------------------------
//   start        /multistream/1.0.0     /multistream/1.0.0
//   negotiating  a protocol's name      the same name to accept, or "na" to refuse
//   agreed       that protocol's bytes  that protocol's bytes
//
// After a refusal the dialer may propose another name, up to 16 in all. The deadline is that of the upgrade or the
// stream that is negotiating.
#pragma once

#include "base/rope.h"
#include "base/varint.h"

#define MULTISTREAM_TOKEN_MAX_BYTES 1024
#define MULTISTREAM_REFUSAL "na"

// The state of one negotiation, on either side. Zero-initialize it to start.
struct multistream {
    bool header_sent, header_seen;
    uint8_t tokens_seen;
};

// Writes a proposal, its echo or MULTISTREAM_REFUSAL. The header goes before the first token.
void multistream_write(struct multistream *state, struct rope *output, const char *token);
// A listener must send its header first, because a dialer may wait for that before it proposes.
void multistream_write_header(struct multistream *state, struct rope *output);
// Reads the other side's next token as a C string, skipping its header.
enum parsed multistream_read(struct multistream *state, struct rope *input, char token[MULTISTREAM_TOKEN_MAX_BYTES]);

// Reads a varint length and that many bytes.
enum parsed delimited_read(struct rope *input, size_t limit_bytes, struct payload **message);
void delimited_write_length(struct rope *output, size_t size);

// How messages lie in a stream's bytes.
#pragma once

#include "base/rope.h"
#include "base/varint.h"
#include "net/core/peer.h"

#define CALL_ID_BYTES 16

struct frame {
    enum frame_kind kind;
    struct payload *payload; // the reader's to release; NULL for FRAME_END
};

// hivemind's unary calls: one delimited envelope of libp2p's daemon each way.
void framing_write_request(struct rope *output, const uint8_t call_id[CALL_ID_BYTES], const struct peer_id *callee,
                           const char *name, const struct payload *request);
void framing_write_response(struct rope *output, const uint8_t call_id[CALL_ID_BYTES], struct frame frame);
enum parsed framing_read_request(struct rope *input, uint8_t call_id[CALL_ID_BYTES], struct frame *frame);
enum parsed framing_read_response(struct rope *input, const uint8_t call_id[CALL_ID_BYTES], struct frame *frame);

// hivemind's streaming calls: a marker, an 8-byte length and the message.
void framing_write_marked(struct rope *output, struct frame frame);
// Drops the header of a message of 1 to `limit_bytes`, and gives its size. 0 for anything else, which then stays.
size_t framing_begin_marked(struct rope *input, size_t limit_bytes);
// The second marker means END from a caller, and an error from a callee.
enum parsed framing_read_marked(struct rope *input, bool from_caller, struct frame *frame);

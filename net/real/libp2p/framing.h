// Message framing: how hivemind's unary and streaming calls are laid out in the bytes of a libp2p stream.
#pragma once

#include "base/rope.h"
#include "base/varint.h"
#include "net/core/peer.h"

#define CALL_ID_BYTES 16

struct frame {
    enum frame_kind kind;
    struct payload *payload; // whoever reads the frame releases it; NULL for FRAME_END
};

// A unary call is one length-delimited protobuf envelope of libp2p's daemon (p2pd) in each direction.
void framing_write_request(struct rope *output, const uint8_t call_id[CALL_ID_BYTES], const struct peer_id *callee,
                           const char *name, const struct payload *request);
void framing_write_response(struct rope *output, const uint8_t call_id[CALL_ID_BYTES], struct frame frame);
enum parsed framing_read_request(struct rope *input, uint8_t call_id[CALL_ID_BYTES], struct frame *frame);
enum parsed framing_read_response(struct rope *input, const uint8_t call_id[CALL_ID_BYTES], struct frame *frame);

// Each frame of a streaming call is a marker byte, an 8-byte length and the body. The marker is 0 for a message.
void framing_write_marked(struct rope *output, struct frame frame);
// If a message of 1 to `limit_bytes` comes next, drops its header and returns its size. Otherwise returns 0 and leaves
// the input alone.
size_t framing_begin_marked(struct rope *input, size_t limit_bytes);
// The marker 1 means FRAME_END from a caller, and FRAME_ERROR from a callee.
enum parsed framing_read_marked(struct rope *input, bool from_caller, struct frame *frame);

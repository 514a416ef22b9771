// Cuts the bytes of one stream into frames as they arrive, and fills the destination buffer of world_receive_into. It
// does not touch the channel, so it can run on any I/O thread.
#pragma once

#include "net/real/libp2p/framing.h"

enum framing_kind {
    FRAMING_CALL,      // hivemind's unary calls
    FRAMING_MARKED,    // hivemind's streaming calls
    FRAMING_DELIMITED, // libp2p's own protocols
    FRAMING_OPENING,   // a relay's: one delimited message, and then bytes
    FRAMING_BYTES,     // a ping's: whatever has come is a message
};

struct frame_reader {
    enum framing_kind kind;
    bool is_callee;
    uint8_t call_id[CALL_ID_BYTES]; // a caller sets it, and a callee reads it from the request
    ARRAY(struct frame) frames;     // read but not taken yet; whoever takes them resets the count
    bool has_ended;                 // no further frame may come
    bool is_malformed;
    struct slice destination; // where the next messages go; holds its own reference
    // The size of the message that is arriving in `destination`, and how much of it is there.
    size_t arriving_bytes, filled_bytes;
};

// Takes whole frames from `input`. The `direct_bytes` that precede `input` in the stream have already been written to
// frame_reader_destination.
void frame_reader_read(struct frame_reader *reader, struct rope *input, size_t direct_bytes);
// Returns where the stream's next bytes belong. It is empty unless a message is arriving in the destination.
struct slice frame_reader_destination(const struct frame_reader *reader);
// `destination` starts with the first message that has not been taken. An earlier destination must be full.
void frame_reader_set_destination(struct frame_reader *reader, struct slice destination);
void frame_reader_free(struct frame_reader *reader);

// Cuts the bytes of one stream into frames as they arrive, and fills the place that the receiver has named. It knows
// nothing of the channel, so that it can run on any I/O thread.
#pragma once

#include "net/real/libp2p/framing.h"

enum framing_kind {
    FRAMING_CALL,      // hivemind's unary calls
    FRAMING_MARKED,    // its streaming calls
    FRAMING_DELIMITED, // libp2p's own protocols
};

struct frame_reader {
    enum framing_kind kind;
    bool is_callee;
    uint8_t call_id[CALL_ID_BYTES]; // a caller sets it, and a callee learns it from the request
    ARRAY(struct frame) frames;     // that have been read; whoever takes them resets the count
    bool has_ended;                 // no further frame may come
    bool is_malformed;
    struct slice place;                 // for the next messages; with a reference of its own
    size_t placing_bytes, placed_bytes; // of a message that is arriving there
};

// Takes whole frames from `input`. `placed_bytes` have been written to frame_reader_place ahead of it.
void frame_reader_read(struct frame_reader *reader, struct rope *input, size_t placed_bytes);
// Where the stream's next bytes belong; empty unless a message is arriving in the place.
struct slice frame_reader_place(const struct frame_reader *reader);
// `place` starts with the first message that has not been taken. An earlier place must be full.
void frame_reader_set_place(struct frame_reader *reader, struct slice place);
void frame_reader_free(struct frame_reader *reader);

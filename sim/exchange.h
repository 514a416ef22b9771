// A call or stream between two simulated peers: its two ends, and the frames that pass between them in order.
#pragma once

#include "sim/model.h"

enum signal {
    SIGNAL_MESSAGE = FRAME_MESSAGE,
    SIGNAL_END = FRAME_END,
    SIGNAL_ERROR = FRAME_ERROR,
    SIGNAL_OPEN,  // of a stream; a call opens with its request
    SIGNAL_CLOSE, // the callee has finished
    SIGNAL_RESET,
    SIGNAL_UNSUPPORTED,
    SIGNAL_WINDOW, // the only one that may overtake others
};

struct end {
    struct exchange *exchange;
    struct channel *channel; // NULL before the callee has heard of it, and after the peer has let go
    struct host *host;
    uint32_t serial;       // the host's, when the exchange began
    struct list waiting;   // frames that have not started to leave
    struct frame *leaving; // a bulk frame in its pipe
    int64_t last_arrival_ns, last_delivery_ns;
    uint64_t sent_bytes, send_limit_bytes; // of a stream's messages
    uint64_t received_bytes, granted_bytes;
};

struct exchange {
    struct end caller, callee;
    struct list dialing; // in a dial's list until the connection stands
    const char *name;
    uint64_t link_id;
    unsigned connection;
    enum handler_kind kind;
    bool connected, heard;
    bool owns_name;      // its caller has gone before the callee heard of it
    bool is_dht;         // its messages are records and contacts, which cost more than their bytes
    uint32_t references; // channels and frames
};

struct frame {
    struct task task;
    struct list link;
    struct end *from;
    struct host *to;
    struct payload *payload;
    enum signal signal;
    bool is_bulk;
    union {
        uint64_t window_bytes;
        double unsent_bytes; // in a pipe
    };
};

static inline struct end *other_end(struct end *end)
{
    return end == &end->exchange->caller ? &end->exchange->callee : &end->exchange->caller;
}

// The parts of a `struct world_backend`.
void exchange_open(struct channel *channel);
void exchange_send(struct channel *channel, enum frame_kind kind, struct payload *payload);
void exchange_resume(struct channel *channel);
void exchange_detach(struct channel *channel, bool graceful);
bool exchange_is_moving(struct channel *channel);

// For dials.
void exchange_connected(struct exchange *exchange);
// For pipes: the last byte of a bulk frame has left.
void exchange_frame_left(struct frame *frame);
// For the network: the frame has passed the receiver's processor. Frees it.
void exchange_deliver(struct frame *frame);
void frame_free(struct frame *frame);

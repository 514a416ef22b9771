// A simulated RPC, that is, a call or a stream between two peers: its two ends, ordered frames and flow control.
#pragma once

#include "sim/simulation.h"

enum frame_type {
    FRAME_TYPE_MESSAGE = FRAME_MESSAGE,
    FRAME_TYPE_END = FRAME_END,
    FRAME_TYPE_ERROR = FRAME_ERROR,
    FRAME_TYPE_OPEN,  // opens a stream; a call is opened by its request
    FRAME_TYPE_CLOSE, // the callee has finished
    FRAME_TYPE_RESET,
    FRAME_TYPE_UNSUPPORTED,
    FRAME_TYPE_WINDOW, // a flow-control update; the only type that may overtake others
};

struct rpc_end {
    struct rpc *rpc;
    struct channel *channel; // NULL until the callee accepts the RPC, and after the peer detaches
    struct host *host;
    uint32_t serial;       // the host's serial number when the RPC began
    uint32_t id_serial;    // and the one in its peer id
    struct list waiting;   // frames that have not started to be sent
    struct frame *sending; // the bulk frame that is being sent by a TCP flow, or NULL
    int64_t last_relayed_ns, last_arrival_ns, last_delivery_ns;
    uint64_t sent_bytes, send_limit_bytes; // flow control of a stream's messages
    uint64_t received_bytes, granted_bytes;
};

struct rpc {
    struct rpc_end caller, callee;
    struct list dialing;        // in a dial's list until the connection is established
    struct nat_connection *via; // NULL unless it is connected, with a NAT on the way
    struct list in_via;
    const char *name;
    uint64_t link_id;
    unsigned connection;
    struct stream_bundle bundle;
    enum handler_kind kind;
    bool connected, reached_callee;
    bool owns_name;      // `name` is a copy, because the caller detached before the callee was reached
    bool is_dht;         // DHT messages cost extra CPU time, for their records and contacts
    uint32_t references; // held by channels and frames
};

struct frame {
    struct task task;
    struct list link;
    struct rpc *rpc;
    struct rpc_end *from;
    struct host *to; // the relay, until a relayed frame has passed that
    struct payload *payload;
    enum frame_type type;
    bool is_bulk;
    bool is_prefetched; // for its next event
    uint64_t digest;    // for the fingerprint. It is taken at the sender, where the bytes are in the cache
    union {
        uint64_t window_bytes;
        double unsent_bytes; // while a TCP flow is sending it
    };
};

static inline struct rpc_end *other_end(struct rpc_end *end)
{
    return end == &end->rpc->caller ? &end->rpc->callee : &end->rpc->caller;
}

// These implement functions of `struct world_backend`.
void rpc_open(struct channel *channel);
void rpc_send(struct channel *channel, enum frame_kind kind, struct payload *payload);
void rpc_resume(struct channel *channel);
void rpc_detach(struct channel *channel, bool graceful);
bool rpc_is_moving(struct channel *channel);

// dial.c calls this when the connection is established.
void rpc_connected(struct rpc *rpc);
// tcp_flow.c calls this when the last byte of a bulk frame has been sent.
void rpc_frame_sent(struct frame *frame);
// network_path.c calls this when the frame has passed the receiver's processor. It frees the frame.
void rpc_deliver(struct frame *frame);
void frame_free(struct frame *frame);

// A channel is one end of a call (unary RPC) or stream. channel.c implements world_call, world_open, world_send and the
// rest of world.h's messaging for both worlds, with their timeouts and flow control.
//
// A backend reports network events through the functions below. They only record the event, and the protocol's
// callbacks run later, from the scheduler.
#pragma once

#include "net/core/patience.h"
#include "net/core/peer.h"

// The flow-control window: the most that a sender may have in flight, and so the most that a receiver may still be sent
// after its credit has run out.
#define CHANNEL_WINDOW_BYTES (8 * MIB)
// The window until the receiver first grants credit. This is yamux's initial window size.
#define CHANNEL_FIRST_WINDOW_BYTES (256 * KIB)
// How much may wait to be sent in a tunnel.
#define TUNNEL_QUEUE_BYTES (128 * KIB)

struct channel {
    struct operation operation;
    void *wire; // the backend's state for this channel; the backend clears it if it frees that state first
    struct peer_id remote;
    const char *name;
    enum handler_kind kind;
    bool inbound;
    bool fresh_connection, measures_round_trip;
    uint64_t link_id; // pairs the two ends in traces: the backend gives both the same id

    bool is_connected;
    bool handler_called;  // inbound only
    bool finished;        // this side has sent all that it will
    bool remote_finished; // the other side has sent all that it will
    bool end_delivered;
    bool wants_writable;
    struct stream_reader reader; // a backend may give an inbound stream the `bundle` of its other end
    reply_fn *done;
    int64_t credit_bytes;
    size_t unsent_bytes;
    // A backend sets this for a stream that carries a connection, where small calls wait behind whatever is queued. The
    // stream then takes little at a time, and the backend is resumed after each delivery.
    bool is_tunnel;
    int64_t progress_ns;
    int64_t connected_ns;         // when an outbound channel got its connection
    struct patience patience;     // used only if reader.round_trips is set
    struct payload *sole_message; // a call's request or reply
    ARRAY(struct payload *) inbox;
    size_t inbox_next, undelivered_bytes;
    // The unfilled part of the buffer given to world_receive_into. A backend may write the next message there itself.
    struct slice destination;
    char *detail;
};

static inline unsigned bundle_connections(struct stream_bundle bundle)
{
    return MAX(bundle.connections, 1);
}

// How many messages one of this size stands for. One without data is sent on each of the connections.
static inline unsigned bundle_messages(struct stream_bundle bundle, size_t size)
{
    if (!bundle.message_bytes || size < KIB)
        return bundle_connections(bundle);
    return (unsigned)MAX((size + bundle.message_bytes / 2) / bundle.message_bytes, 1);
}

// Returns NULL unless the handle names a call or stream that has not closed.
struct channel *channel_find(struct world *world, handle id);
struct channel *channel_inbound(struct peer *peer, const struct handler *handler, const struct peer_id *from);
// An outbound channel has got its connection, so dialing is over.
void channel_connected(struct channel *channel);
// A message has arrived. The channel takes over the reference.
void channel_receive(struct channel *channel, struct payload *message);
// The other side has finished: a caller has sent FRAME_END, or a callee has closed in good order.
void channel_remote_finished(struct channel *channel);
// The callee has sent FRAME_ERROR.
void channel_remote_error(struct channel *channel, struct span text);
// Only the first failure is kept, except that FAILURE_STOPPED replaces any. `detail` is copied, and may be NULL.
void channel_fail(struct channel *channel, enum failure failure, const char *detail);
// Frames of this total weight (see frame_weight) have left.
void channel_sent(struct channel *channel, size_t bytes);
// Restarts the idle timeout, because part of a message has been sent or received.
void channel_progress(struct channel *channel);
// Whether the other side should be allowed to send more.
bool channel_wants_more(const struct channel *channel);
// Whether this side is waiting for the other. The idle timeout applies only then.
bool channel_awaits_remote(const struct channel *channel);

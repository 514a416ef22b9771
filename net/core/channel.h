// One end of a call or stream. A backend reports what the network does through the functions here; they only take
// note, and the peer's callbacks follow from the scheduler.
#pragma once

#include "net/core/peer.h"

// What a sender may have under way, and what a receiver without credit may still be sent.
#define CHANNEL_WINDOW_BYTES (8 * MIB)
// The same, before the receiver has first shown credit. This one is yamux's.
#define CHANNEL_FIRST_WINDOW_BYTES (256 * KIB)

struct channel {
    struct operation operation;
    void *wire; // the backend's half; the backend clears it if that goes first
    struct peer_id remote;
    const char *name;
    enum handler_kind kind;
    bool inbound;
    bool fresh_connection;
    uint64_t link_id; // the backend gives both ends the same one

    bool announced;       // the handler has seen it
    bool finished;        // this side has sent all that it will
    bool remote_finished; // and so has the other
    bool end_delivered;
    bool wants_writable;
    struct stream_reader reader;
    reply_fn *done;
    int64_t credit_bytes;
    size_t unsent_bytes;
    int64_t progress_ns;
    struct payload *sole_message; // a call's request or reply
    ARRAY(struct payload *) inbox;
    size_t inbox_next;
    struct slice place; // what is left of world_receive_into's; a backend may put the next message there itself
    char *detail;
};

struct channel *channel_inbound(struct peer *peer, const struct handler *handler, const struct peer_id *from);
// Takes the payload.
void channel_receive(struct channel *channel, struct payload *message);
// A caller's END, or a callee's orderly close.
void channel_remote_finished(struct channel *channel);
// A callee's error frame.
void channel_remote_error(struct channel *channel, struct span text);
// The first failure counts, except that a stop overrides it. `detail` is copied, and may be NULL.
void channel_fail(struct channel *channel, enum failure failure, const char *detail);
void channel_sent(struct channel *channel, size_t bytes);
// Part of a message has moved, so the other side is not idle.
void channel_progress(struct channel *channel);
// Whether the other side should be allowed to send more.
bool channel_wants_more(const struct channel *channel);
// Whether the next move is the other side's.
bool channel_awaits_remote(const struct channel *channel);

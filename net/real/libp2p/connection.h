// One TCP connection: its life, and its place in the loop's bounded pool.
//
// Its two halves (socket_reader.h, socket_writer.h) may run on other I/O threads. There they change only yamux and its
// streams, under the connection's lock, and note what has changed. The loop's thread then reports that to the channels.
// Everything here is for the loop's thread, unless noted.
#pragma once

#include "net/real/libp2p/yamux.h"
#include "net/real/loop/socket_reader.h"
#include "net/real/loop/socket_writer.h"
#include "net/real/real_peer.h"

// What one half may move before the others of its thread get their turn.
#define TURN_BYTES (1 * MIB)

struct connection {
    struct real_peer *peer;
    struct remote *remote; // once it is ready
    struct dial *dial;     // while it is an attempt of one
    struct list in_peer, in_remote_or_dial, in_idle;
    union socket_address address;
    unsigned number;      // above 0 for a further connection, which only streams that ask for it take
    enum refusal refusal; // to be told as it closes
    struct task flush, expiry;
    int64_t idle_since_ns;
    size_t users;            // calls and streams
    bool must_copy_borrowed; // the writer may hold borrowed memory of a stream that has been released

    // Any thread may read these, since they change only while no other has a half.
    bool dialed, encrypted;
    bool is_pinned;          // to the loop's thread: during the upgrade, and as it closes
    struct upgrade *upgrade; // until yamux starts

    _Atomic(const char *) fault; // why it is about to close
    struct task report;          // for the loop's mailbox
    struct socket_reader reader;
    struct socket_writer writer;

    pthread_mutex_t lock; // guards these two, and yamux's streams
    struct rope output;   // plaintext that the writer has not taken
    struct yamux yamux;
};

// Takes the descriptor.
void connection_accept(struct real_peer *peer, int descriptor, const union socket_address *from);
// NULL with errno set if the attempt fails at once. Otherwise the dial hears of the result.
struct connection *connection_dial(struct real_peer *peer, const struct multiaddr *address, const struct peer_id *to);
// Everything written from here on is encrypted, and so is everything that has not been parsed.
void connection_start_encryption(struct connection *connection);
// The handshakes are over.
void connection_ready(struct connection *connection, const struct peer_id *remote);

// On any I/O thread: there is something to write.
void connection_flush(struct connection *connection);
// The same for something that can wait a little for other traffic to share a packet with.
void connection_flush_lazily(struct connection *connection);
// On any I/O thread: closes it at the end of the loop's turn. `fault` must be static text.
void connection_fail(struct connection *connection, const char *fault);
// The same, and it tells that peer why.
void connection_refuse(struct connection *connection, enum refusal refusal, const struct peer_id *remote);
// Closes and frees it now, so never while its input is being parsed, nor under its lock.
void connection_close(struct connection *connection);
// A connection without users is idle, and may be evicted.
void connection_add_user(struct connection *connection);
void connection_drop_user(struct connection *connection);

// For whoever may have released a stream under the lock. Afterwards the connection refers to none of its memory.
void connection_unlock(struct connection *connection);
// Tells the channels what the halves have done.
void connection_report(struct connection *connection);
// For the halves, on their threads. The first wakes the loop's thread for a report, which otherwise may take a while.
void connection_report_soon(struct connection *connection);
// It has a fault, or its writer has failed.
void connection_close_soon(struct connection *connection);
// The last thing of a run: the half may belong to another thread afterwards.
void connection_count_traffic(struct connection *connection, struct io_load *load, size_t moved_bytes);

// Closes idle connections until another descriptor fits under the loop's limit, or none is idle.
void connections_make_room(struct loop *loop);
bool connections_evict_one(struct loop *loop);
bool is_out_of_descriptors(int error_number);
// Static text.
const char *describe_errno(int error_number);

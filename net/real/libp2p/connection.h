// One libp2p connection over TCP, or through a relay (nat/tunnel.h): its life cycle, and the loop's bounded pool of
// connections. It follows libp2p's specification "Connection Establishment" (libp2p/specs, connections/README.md).
//
//   state      what happens                                                   deadline
//   ---------  -------------------------------------------------------------  -------------------------------
//   upgrading  TCP connects, and upgrade.h agrees on encryption and yamux     15 s, or 10 round trips
//   idle       no stream uses it; it may be evicted when descriptors run out  900 s, then GO_AWAY and close
//   in use     `users` > 0: calls and streams run over yamux.h                each stream has its own
//   ending     `fault` is set; if it is refused, GO_AWAY says why             closes in this turn of the loop
//
// The kernel also sends keepalives after 30 s of silence, and gives up when data stays unacknowledged for 90 s, or
// for 15 minutes on a slow connection (loop/send_limit.h). liveness.h notices a dead connection sooner.
//
// Bytes pass through: stream.h <-> yamux.h <-> cipher.h (encryption) <-> the socket.
//
// The reading and writing halves (loop/socket_reader.h, loop/socket_writer.h) may run on other I/O threads. There they
// change only yamux and its streams, under the connection's lock, and record what has changed. The loop's thread then
// reports that to the channels. Everything here is for the loop's thread, unless noted.
#pragma once

#include "net/real/libp2p/liveness.h"
#include "net/real/libp2p/yamux.h"
#include "net/real/loop/socket_reader.h"
#include "net/real/loop/socket_writer.h"
#include "net/real/real_peer.h"

// The most that one socket half may move before the other halves of its thread get their turn.
#define TURN_BYTES (1 * MIB)

struct connection {
    struct real_peer *peer;
    struct remote *remote; // NULL until the upgrade is done
    struct dial *dial;     // the dial that this connection is an attempt of, until it is ready
    struct list in_peer, in_remote_or_dial, in_idle;
    union socket_address address;  // of the other end; all zeros through a relay
    union socket_address observed; // this end, as the other side has said that it sees it; all zeros until then
    struct tunnel *tunnel;         // NULL for a direct connection
    bool is_punched;               // both sides have dialed, and `dialed` says which has begun the handshake
    unsigned number;               // above 0 for an extra connection; see stream_reader.connection
    enum refusal refusal;          // sent to the other side when the connection closes
    struct task flush, expiry;
    int64_t created_ns, idle_since_ns;
    size_t users;              // the calls and streams that use it
    bool must_copy_borrowed;   // the writer may hold borrowed memory of a stream that has been released
    bool has_lost_its_address; // no interface has its local address now; see addresses/interfaces.h
    struct liveness liveness;

    // Any thread may read these four fields, since they change only while the loop's thread owns both halves.
    bool dialed, encrypted;
    bool is_pinned;          // the halves must stay on the loop's thread: during the upgrade, and while closing
    struct upgrade *upgrade; // NULL once yamux has started

    _Atomic(const char *) fault; // why it is about to close
    struct task report;          // other threads post this to the loop's mailbox
    struct socket_reader reader;
    struct socket_writer writer;

    pthread_mutex_t lock; // guards `output`, `yamux` and yamux's streams
    struct rope output;   // plaintext that the writer has not taken
    struct yamux yamux;
};

// Takes over the descriptor. The caller then starts the upgrade.
struct connection *connection_create(struct real_peer *peer, int descriptor, const union socket_address *address,
                                     bool dialed, bool is_connecting);
// Starts the upgrade of an accepted socket, and takes over the descriptor.
void connection_accept(struct real_peer *peer, int descriptor, const union socket_address *from);
// Returns NULL with errno set if the attempt fails at once. Otherwise the result goes to dial_succeeded or
// dial_attempt_failed.
struct connection *connection_dial(struct real_peer *peer, const struct multiaddr *address, const struct peer_id *to);
// From here on, everything written is encrypted, and all input that has not been parsed yet is decrypted.
void connection_start_encryption(struct connection *connection);
// The upgrade calls this when it is done. It checks admission, and starts yamux and identify.
void connection_ready(struct connection *connection, const struct peer_id *remote);

// Schedules a write of the pending output. Any I/O thread may call it.
void connection_flush(struct connection *connection);
// Schedules a write that can wait up to 100 ms for other traffic to share a packet with.
void connection_flush_lazily(struct connection *connection);
// Closes the connection at the end of the loop's turn. Any I/O thread may call it. `fault` must be static text.
void connection_fail(struct connection *connection, const char *fault);
// Like connection_fail, but also sends the other peer the reason.
void connection_refuse(struct connection *connection, enum refusal refusal, const struct peer_id *remote);
// Closes and frees the connection now. Never call it while the input is being parsed, or under the connection's lock.
void connection_close(struct connection *connection);
// Like connection_close, but tells the other side that it may retry the streams that it has just opened.
void connection_close_idle(struct connection *connection);
// Has a relayed connection look soon whether it is still needed.
void connection_review_idleness(struct connection *connection);
// The address of the other end, with its relay if it has one.
struct multiaddr connection_address(const struct connection *connection);
// It costs a system call.
struct link_stats connection_stats(const struct connection *connection);
// A connection without users is idle, and may be evicted.
void connection_add_user(struct connection *connection);
void connection_drop_user(struct connection *connection);

// Use this to unlock if a stream may have been released under the lock. Afterwards the connection no longer refers to
// memory that the stream had borrowed.
void connection_unlock(struct connection *connection);
// Passes what the halves have sent and received on to the channels.
void connection_report(struct connection *connection);
// The next three are for the halves, on their own threads. This one wakes the loop's thread to run connection_report,
// which otherwise may not happen for a while.
void connection_report_soon(struct connection *connection);
// Has the loop's thread close a connection that has a fault, or whose writer has failed.
void connection_close_soon(struct connection *connection);
// Counts traffic for load balancing. Call it last in a half's run: afterwards the half may belong to another thread.
void connection_count_traffic(struct connection *connection, struct io_load *load, size_t moved_bytes);

// Closes idle connections until another descriptor fits under the loop's limit, or none is idle.
void connections_make_room(struct loop *loop);
// Closes the connection that has been idle longest. Returns false if none is idle.
bool connections_evict_one(struct loop *loop);
bool is_out_of_descriptors(int error_number);
// Returns static text.
const char *describe_errno(int error_number);

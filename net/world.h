// The seam: everything that protocol code may ask of the world around one peer, whether that is simulated or real. It
// offers clocks, timers, random numbers, calls (unary RPCs), streams and compute jobs. net/core implements it.
//
// The contract, which tests/net/contract_test.c checks in both worlds:
// - All calls and callbacks happen on one thread. Only a job's `run` may happen on another.
// - A callback never runs inside the call that started its operation.
// - Every timer, call, stream and job completes exactly once, also after cancellation or the peer's stop. Its context
//   must live until then. Owners free protocol objects after the peer has stopped, when nothing is left pending.
// - A handle of a completed operation, or of the wrong kind of operation, is ignored, like the handle 0.
// - Passing a payload in gives up one reference. A payload passed to a callback is borrowed; retain it to keep it.
// - Handler names and event tables must outlive their operations.
#pragma once

#include "base/handles.h"
#include "base/payload.h"
#include "base/random.h"
#include "base/units.h"
#include "net/failure.h"
#include "net/peer_id.h"

// libp2p's daemon accepts 4 MiB for a unary message, including its envelope.
#define CALL_MAX_BYTES (4 * MIB - 1 * KIB)
// Stock peers cut tensors into chunks of 4 MiB, and each chunk has a header.
#define STREAM_MESSAGE_MAX_BYTES (8 * MIB)

// `failure` is FAILURE_NONE if the time has come, and else FAILURE_CANCELLED or FAILURE_STOPPED.
typedef void timer_fn(void *context, enum failure failure);
// `reply` is NULL after a failure.
typedef void reply_fn(void *context, struct outcome outcome, struct payload *reply);

struct call {
    const struct peer_id *to;
    const char *name;
    struct payload *request;
    int64_t timeout_ns;    // for the whole call, dialing included
    bool fresh_connection; // dial even if connected, to learn whether strangers can reach that peer
    reply_fn *done;
    void *context;
    // The callee answers at once, so the call's duration counts towards world_typical_round_trip_ns.
    bool measures_round_trip;
    // Above 0, the timeout fits itself to the link. It lasts at least this many of the link's measured round trips, and
    // starts anew while bulk data moves between the two peers, for up to 10 minutes or 32 MiB.
    unsigned round_trips;
};

// A stream's callbacks. Only `closed` is required.
struct stream_events {
    // Delivers messages in order, while the credit is positive. Each message takes its size off the credit.
    void (*message)(void *context, struct payload *message);
    // Callee only: the caller has finished, and all of its messages have been delivered.
    void (*ended)(void *context);
    // There is room again after SEND_FULL.
    void (*writable)(void *context);
    // Always runs, and runs last. Success means that the callee has finished, and that its messages were delivered (on
    // the caller's side) or sent (on the callee's).
    void (*closed)(void *context, struct outcome outcome);
};

// Lets one stream stand for several that run side by side, and one message for several in a row. A simulation then has
// fewer events. A real world carries such a stream like any other. All zeros stand for a plain stream.
struct stream_bundle {
    uint32_t connections;   // it stands for one stream on each of so many, numbered from the reader's `connection`
    uint32_t message_bytes; // a longer message, in either direction, stands for several of this size
};

struct stream_reader {
    const struct stream_events *events;
    void *context;
    size_t credit_bytes;
    int64_t idle_timeout_ns; // how long to wait for the other side while nothing moves
    // Only for world_open. 0 uses the usual connection to the peer, and each higher number an extra one of its own.
    unsigned connection;
    unsigned round_trips; // only for world_open; stretches the idle timeout as in struct call
    bool ends_by_cancel;  // only for world_open: either side ends it so, which then counts as no failed call
    bool avoids_relays;   // only for world_open: it takes a direct connection, or fails
    // Only for world_open. If this address list is not empty, the stream gets a new connection, dialed there alone.
    // It must last until the stream has closed.
    struct span address;
    struct stream_bundle bundle; // only for world_open
};

enum send_result {
    SEND_QUEUED,
    SEND_FULL,   // not taken, and the caller keeps its reference: try again after `writable`
    SEND_CLOSED, // dropped: the stream has closed, or is about to
};

enum handler_kind {
    HANDLER_CALL,   // answer with world_reply or world_refuse, now or later
    HANDLER_STREAM, // answer with world_accept or world_refuse before returning
};

struct request {
    handle id;
    const struct peer_id *from;
    struct payload *message; // NULL for a stream
};

typedef void handler_fn(void *context, const struct request *request);

struct device_queue;

// A compute job: any work that reads or writes the contents of payloads. The caller owns the job, and must not touch
// the job's data until `done`.
struct job {
    // May run on any thread. `queue` is the device's queue (compute/device.h), or NULL for a job on the host.
    void (*run)(struct job *job, struct device_queue *queue);
    // `failure` is FAILURE_NONE after `run`. It is FAILURE_STOPPED if the peer stopped first, and then `run` may or may
    // not have happened.
    void (*done)(struct job *job, enum failure failure);
    const char *name; // for traces
    bool on_device;
    // Set this for a host job that never waits, and takes less than a round trip to a worker thread, about 50 µs.
    // `run` may then happen inside world_compute.
    bool is_brief;
    // The remaining fields describe the job's cost, from which the simulator computes its duration. These two are its
    // arithmetic and its memory traffic.
    double flops, bytes;
    int codec; // the codec (compute/codec.h) that encodes or decodes `coded_bytes` of float32
    double coded_bytes;
    double staged_bytes; // bytes copied between the host and its device
    unsigned bundled;    // it stands for so many more jobs, whose work the fields above include
};

struct world {
    struct peer_id self;
    unsigned device_queues; // how many device jobs it takes to keep the device busy
};

// A monotonic clock, for durations.
int64_t world_now_ns(struct world *world);

// This peer's wall clock, which may be wrong.
double world_unix_time_s(struct world *world);

// Returns this peer's own random stream for one purpose. Call it once and keep the result: it always starts anew.
struct random world_random(struct world *world, const char *purpose);

// Starts a timer.
handle world_after(struct world *world, int64_t delay_ns, timer_fn *done, void *context);

// Ends a timer, call or stream. Its callback follows, with FAILURE_CANCELLED unless it had failed already.
void world_cancel(struct world *world, handle id);

// Returns false once an operation has failed or ended. For an unanswered request, that means that its caller has gone.
bool world_is_pending(struct world *world, handle operation);

// Registers the handler for inbound calls or streams of that name. A NULL handler unregisters the name.
void world_serve(struct world *world, const char *name, enum handler_kind kind, handler_fn *run, void *context);

// Starts a call: one request and one reply.
handle world_call(struct world *world, const struct call *call);

void world_reply(struct world *world, handle request, struct payload *reply);

// Ends an inbound call or stream with an error. The caller sees FAILURE_REFUSED and the reason.
void world_refuse(struct world *world, handle request, const char *reason);

// Opens a stream. Messages may be sent at once, before it is connected.
handle world_open(struct world *world, const struct peer_id *to, const char *name, const struct stream_reader *reader);

void world_accept(struct world *world, handle stream, const struct stream_reader *reader);

// An empty message is a keepalive: it restarts the other side's idle timeout, and not this side's.
// A message may have slices of a borrowed block (base/block.h). The world keeps no reference to that block once the
// stream has closed.
enum send_result world_send(struct world *world, handle stream, struct payload *message);

// Adds credit, usually a message's size once it has been used. Without credit the sender comes to a halt.
void world_grant(struct world *world, handle stream, size_t credit_bytes);

// Receives without a copy: the stream's next messages are delivered as consecutive slices of `destination` until that
// is full, and a socket is read straight into it. A shadow (a payload without data), or a message that does not fit
// what is left, ends this and is delivered as usual. The stream takes a reference of its own, and may write there until
// it has closed. An earlier destination must be full.
void world_receive_into(struct world *world, handle stream, struct slice destination);

// Says that this side will send no more messages. When the callee finishes, the whole stream ends, so a callee should
// wait for `ended` first.
void world_finish(struct world *world, handle stream);

void world_compute(struct world *world, struct job *job);

// Returns opaque bytes that help a third peer to dial `other`, or an empty span if nothing is known. They are valid
// until the next callback.
struct span world_address_hint(struct world *world, const struct peer_id *other);

// Takes such a hint. It is unverified, so it is tried after the addresses that the peer itself has given, and the
// handshake proves who answers.
void world_learn_address(struct world *world, const struct peer_id *other, struct span hint);

// What this peer has measured of its connections with another.
struct link_stats {
    // These count what has come from that peer, and what it has acknowledged of this peer's, over all open connections.
    // They move with every segment of a large message, long before that is delivered, and may leave small messages out.
    // Only a change means anything: a connection that closes takes its share with it.
    uint64_t received_bytes, delivered_bytes;
    // With the queues on the way, as they are now. Without a connection, it is world_typical_round_trip_ns, or
    // more while a dial waits in this host's own queues.
    int64_t round_trip_ns;
    bool is_loopback; // the two share a machine, and its cores carry the link
};

// It costs a system call for each connection, so ask when a deadline is near, and not for each message.
struct link_stats world_link_stats(struct world *world, const struct peer_id *other);
// A smoothed round trip to the peers that this one has lately called in the DHT, or 0 before the first answer.
int64_t world_typical_round_trip_ns(struct world *world);
// Whether a stream with that peer is open, in either direction. It looks through all of this peer's operations.
bool world_has_stream(struct world *world, const struct peer_id *peer);
// How many connections other peers have made to this one. Each shows that this peer can be dialed.
uint32_t world_accepted_connections(struct world *world);

// Changes in the network around a peer. These are no operations: nothing runs for them once the peer is stopping.
struct network_events {
    // Ends a world_watch. The other peer may have stopped, been cut off, or only closed an idle connection.
    void (*lost)(void *context, const struct peer_id *peer);
    // This peer's own addresses have changed, so others may no longer know where it is.
    void (*moved)(void *context);
};

// A peer has one observer, which is its DHT node. Both events are required.
void world_observe(struct world *world, const struct network_events *events, void *context);
// Has `lost` run once, when the present connection with that peer closes, or soon if there is none. A connection that
// dies without a reset is noticed within a few `period_ns`, at the cost of a keepalive in each. Watch a peer again only
// after `lost`.
void world_watch(struct world *world, const struct peer_id *peer, int64_t period_ns);

// The rest is for NAT traversal (net/nat). An address list is a string of addresses, each behind its length as a
// varint. Only the world can read an address. A list that is returned is valid until the next of these calls.
//
// A world reaches a peer through its relays by itself (net/nat/circuit.h). Streams of libp2p's ping, and those of a
// relay after their first message, carry bytes: their messages may be cut and joined on the way.

enum path {
    PATH_NONE,
    PATH_DIRECT,
    PATH_RELAYED, // the only connections are circuits
};

// How this peer is connected with another now.
enum path world_path(struct world *world, const struct peer_id *other);
// Gives up to `limit` peers that can be dialed and have said that they are relays or serve AutoNAT, whichever of the
// two protocols is named. Returns their number.
size_t world_peers_serving(struct world *world, const char *name, struct peer_id *peers, size_t limit);
// Where this peer might be dialed without a relay. It is empty if the peer does not listen.
struct span world_own_addresses(struct world *world);
// Moves the addresses to the host from which `other` is connected. The result is empty without a direct connection.
struct span world_addresses_as_seen(struct world *world, const struct peer_id *other, struct span addresses);
// Where a third peer sees the port from which this one would punch a hole to `other`.
struct span world_observed_addresses(struct world *world, const struct peer_id *other);
// Replaces what this peer tells others besides its own addresses: those at which it has been reached, and its relays.
// It accepts circuits from those relays only.
void world_announce(struct world *world, struct span confirmed, const struct peer_id *relays, size_t relay_count);

#define PUNCH_TIMEOUT_NS (5 * NS_PER_S)

// Dials from that port, for PUNCH_TIMEOUT_NS. It is no operation: world_path shows whether it has worked.
void world_punch(struct world *world, const struct peer_id *other, struct span addresses, bool begins_handshake);

typedef void circuit_fn(void *context, const struct peer_id *caller);

// Has `accepted` run for each peer that connects to this one through a relay. A peer has one such observer.
void world_observe_circuits(struct world *world, circuit_fn *accepted, void *context);

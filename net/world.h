// The seam: everything that protocol code may ask of the world around one peer.
//
// The contract, which tests/net/contract_test.c holds both worlds to:
// - All calls and callbacks happen on one thread. Only a job's `run` does not.
// - A callback never runs inside the call that started its operation.
// - Every timer, call, stream and job completes exactly once, also after cancellation or the peer's stop. Its context
//   must live until then. Owners free protocol objects after the peer has stopped, when nothing is left pending.
// - A handle of a completed operation, like the handle 0, is ignored.
// - A payload passed in gives up one reference. A payload passed to a callback is borrowed; retain it to keep it.
// - Handler names and event tables must outlive their operations.
#pragma once

#include "base/handles.h"
#include "base/payload.h"
#include "base/random.h"
#include "base/units.h"
#include "net/failure.h"
#include "net/peer_id.h"

// libp2p's daemon takes 4 MiB for a unary message with its envelope.
#define CALL_MAX_BYTES (4 * MIB - 1 * KIB)
// Stock peers cut tensors into chunks of 4 MiB, and each chunk has a header.
#define STREAM_MESSAGE_MAX_BYTES (8 * MIB)

// `failure` is none if the time has come, else cancelled or stopped.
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
};

// Only `closed` is required.
struct stream_events {
    // In order, while credit is positive. Each message takes its size off the credit.
    void (*message)(void *context, struct payload *message);
    // Callee only: the caller has finished, and all of its messages have been delivered.
    void (*ended)(void *context);
    // There is room again after SEND_FULL.
    void (*writable)(void *context);
    // Always comes, and comes last. Success means that the callee finished and its messages were delivered (caller) or
    // sent (callee).
    void (*closed)(void *context, struct outcome outcome);
};

struct stream_reader {
    const struct stream_events *events;
    void *context;
    size_t credit_bytes;
    int64_t idle_timeout_ns; // how long to wait for the other side while nothing moves
    // For world_open. Above 0, the stream takes that one of several further connections to the peer.
    unsigned connection;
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

// Work that looks inside payloads. The caller owns the job, and leaves what it touches alone until `done`.
struct job {
    // On any thread. `queue` is the device's queue (compute/device.h), or NULL for a job on the host.
    void (*run)(struct job *job, struct device_queue *queue);
    // `failure` is none after `run`, and stopped if the peer stopped first; then `run` may or may not have happened.
    void (*done)(struct job *job, enum failure failure);
    const char *name; // for traces
    bool on_device;
    // A host job that never waits, and takes less than the 50 µs or so of waking a thread and hearing back from it.
    // `run` may then happen inside world_compute.
    bool is_brief;
    double flops, bytes; // the arithmetic and the memory traffic, from which a simulated host takes its time
    int codec;           // of compute/codec.h, through which `coded_bytes` of float32 go one way or the other
    double coded_bytes;
    double staged_bytes; // copied between the host and its device
};

struct world {
    struct peer_id self;
    unsigned device_queues; // how many device jobs it takes to keep the device busy
};

// A monotonic clock, for durations.
int64_t world_now_ns(struct world *world);

// This peer's calendar clock, which may be wrong.
double world_unix_time_s(struct world *world);

// This peer's own stream for one purpose. Ask once and keep it.
struct random world_random(struct world *world, const char *purpose);

handle world_after(struct world *world, int64_t delay_ns, timer_fn *done, void *context);

// Ends a timer, call or stream. Its callback follows, with FAILURE_CANCELLED unless it had failed already.
void world_cancel(struct world *world, handle operation);

// False once an operation has ended. For a request, that tells that its caller has gone.
bool world_is_pending(struct world *world, handle operation);

// A NULL handler withdraws the name.
void world_serve(struct world *world, const char *name, enum handler_kind kind, handler_fn *handler, void *context);

handle world_call(struct world *world, const struct call *call);

void world_reply(struct world *world, handle request, struct payload *reply);

// Ends a call or stream that came in. The caller sees FAILURE_REFUSED and the reason.
void world_refuse(struct world *world, handle request, const char *reason);

// Messages may be sent at once.
handle world_open(struct world *world, const struct peer_id *to, const char *name, const struct stream_reader *reader);

void world_accept(struct world *world, handle stream, const struct stream_reader *reader);

// An empty message is a sign of life: it restarts the other side's idle timeout, and not this side's.
// A message may have slices of a borrowed block (base/block.h). The world keeps no reference to that block once the
// stream has closed.
enum send_result world_send(struct world *world, handle stream, struct payload *message);

// Adds credit, usually a message's size once it has been used. Without credit the sender comes to a halt.
void world_grant(struct world *world, handle stream, size_t credit_bytes);

// The stream's next messages are delivered as consecutive slices of `place`, until that is full: a socket is read
// straight into it. A shadow, or a message that does not fit what is left, ends this and is delivered as usual. The
// stream takes a reference of its own, and may write there until it has closed. An earlier place must be full.
void world_receive_into(struct world *world, handle stream, struct slice place);

// No more messages from this side. The callee's finish ends the whole stream, so it waits for `ended` first.
void world_finish(struct world *world, handle stream);

void world_compute(struct world *world, struct job *job);

// Opaque bytes that help another peer to dial that one; empty if nothing is known. Valid until the next callback.
struct span world_address_hint(struct world *world, const struct peer_id *peer);

// The hint is hearsay: it is tried after what the peer itself has said, and a connection proves who answers.
void world_learn_address(struct world *world, const struct peer_id *peer, struct span hint);

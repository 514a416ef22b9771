// The part of a peer that both worlds share: handles, timers, handlers, jobs and stopping. It implements the contract
// of world.h. A `struct world_backend`, simulated or real, supplies how bytes travel and where jobs run.
#pragma once

#include "base/scheduler.h"
#include "net/core/round_trips.h"
#include "net/world.h"

struct channel;
struct peer;

enum operation_kind {
    OPERATION_TIMER,
    OPERATION_CHANNEL,
    OPERATION_JOB,
};

// A pending timer, channel or job.
struct operation {
    struct task task;
    struct list link; // in the peer's operations
    struct peer *peer;
    handle id;
    int64_t started_ns;
    enum operation_kind kind;
    enum failure failure;
};

struct job_operation {
    struct operation operation;
    struct job *job;
    struct list queued; // for the backend's use
};

enum frame_kind {
    FRAME_MESSAGE,
    FRAME_END,   // from a stream's caller; no payload
    FRAME_ERROR, // from a callee; the payload is text
};

// How much a frame adds to channel->unsent_bytes until it has left. It is never 0, so that the channel waits for an
// empty frame too.
static inline size_t frame_weight(const struct payload *payload)
{
    return (payload ? payload->size : 0) + 1;
}

// A world's part of NAT traversal. Each function implements its namesake in world.h.
struct path_backend {
    enum path (*path)(struct peer *peer, const struct peer_id *other);
    size_t (*peers_serving)(struct peer *peer, const char *name, struct peer_id *peers, size_t limit);
    struct span (*own_addresses)(struct peer *peer);
    struct span (*addresses_as_seen)(struct peer *peer, const struct peer_id *other, struct span addresses);
    struct span (*observed_addresses)(struct peer *peer, const struct peer_id *other);
    void (*announce)(struct peer *peer, struct span confirmed, const struct peer_id *relays, size_t relay_count);
    void (*punch)(struct peer *peer, const struct peer_id *other, struct span addresses, bool begins_handshake);
};

// What a world must implement. None of these functions may call back into protocol code.
struct world_backend {
    // Starts an outbound channel: sets channel->wire, or fails the channel.
    void (*open)(struct channel *channel);
    // Takes over the payload, and reports the frame's weight through channel_sent as it leaves.
    void (*send)(struct channel *channel, enum frame_kind kind, struct payload *payload);
    // Lets the other side send again, because channel_wants_more has become true.
    void (*resume)(struct channel *channel);
    // Optional. channel->destination has been set, so the next messages may be written there as they arrive.
    void (*receive_into)(struct channel *channel);
    // The channel is about to be freed. Unless `graceful`, the other side must see a failure.
    void (*detach)(struct channel *channel, bool graceful);
    // Optional. Whether bytes are in flight that the backend has not reported yet, which postpones the idle timeout.
    bool (*is_moving)(struct channel *channel);
    // Runs the job, then calls job_finished.
    void (*submit)(struct job_operation *job);
    // Tries to cancel a job. Returns true if it had not started, and now never will.
    bool (*withdraw)(struct job_operation *job);
    double (*unix_time_s)(struct peer *peer);
    struct span (*address_hint)(struct peer *peer, const struct peer_id *other);
    void (*learn_address)(struct peer *peer, const struct peer_id *other, struct span hint);
    // Like world_link_stats, but the round trip may be 0 without a connection.
    struct link_stats (*link_stats)(struct peer *peer, const struct peer_id *other);
    // Optional. Implements world_watch, and ends it with peer_report_lost (changes.h).
    void (*watch)(struct peer *peer, const struct peer_id *other, int64_t period_ns);
    const struct path_backend *paths;
};

// Counts protocol messages, without the framing and encryption below the seam.
struct traffic {
    uint64_t messages, bytes_sent;
    uint64_t failures[FAILURE_COUNT]; // counts only outbound calls and streams
};

// A call, stream or job that has ended.
struct activity {
    uint32_t peer_number;
    const char *name;
    int64_t started_ns, ended_ns;
    const struct peer_id *remote; // NULL for a job
    uint64_t link_id;             // the same at both ends of a call
    bool inbound;
    enum failure failure;
};

// What the peers of one thread share.
struct thread_context {
    struct scheduler scheduler;
    struct handles handles;
    struct traffic traffic;
    void (*observe)(void *context, const struct activity *activity); // optional
    void *observer_context;
};

struct handler {
    const char *name;
    enum handler_kind kind;
    handler_fn *run;
    void *context;
};

typedef void stopped_fn(void *context);

struct peer {
    struct world world;
    struct thread_context *thread_context;
    const struct world_backend *backend;
    struct list operations;
    ARRAY(struct handler) handlers;
    bool stopping, paused;
    uint32_t number;               // names the peer in traces and reports
    uint32_t accepted_connections; // counted after the handshake, without circuits and punched holes
    struct round_trips round_trips;
    uint64_t seed;
    struct list parked; // tasks that came due during a pause
    struct task stop_task;
    stopped_fn *stopped;
    void *stopped_context;
    const struct network_events *network_events; // NULL without an observer
    void *network_context;
    circuit_fn *circuit_accepted; // NULL unless the peer punches holes
    void *circuit_context;
};

void thread_context_init(struct thread_context *thread_context, int64_t (*read_clock_ns)(void));
void thread_context_free(struct thread_context *thread_context);

// The caller sets world.self, world.device_queues and number.
void peer_init(struct peer *peer, struct thread_context *thread_context, const struct world_backend *backend,
               uint64_t seed);
// Fails every operation, and any that their callbacks start, with FAILURE_STOPPED. Once none is left, `stopped` runs;
// it may free the peer.
void peer_stop(struct peer *peer, stopped_fn *stopped, void *context);
// A paused peer runs no callback, as if its process were suspended.
void peer_pause(struct peer *peer, bool paused);
const struct handler *peer_find_handler(const struct peer *peer, struct span name);

void job_finished(struct job_operation *job);

static inline struct peer *peer_of(struct world *world)
{
    return CONTAINER_OF(world, struct peer, world);
}

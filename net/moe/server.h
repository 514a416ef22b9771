// The expert server: hivemind's ConnectionHandler, task pools and runtime in one.
#pragma once

#include "compute/safetensors.h"
#include "net/moe/batcher.h"

struct expert_server_options {
    const char *const *uids; // copied; they must differ
    size_t expert_count;
    struct expert_spec spec; // its seed and an expert's uid together give that expert's weights
    size_t max_batch_rows, min_batch_rows;
    // Streamed requests wait, unread, while the server holds this much, or an eighth of it for their caller. Unary
    // ones cannot be made to wait, and are refused at eight times either. 0 takes the default.
    size_t held_bytes_limit;
    // Optional. It runs within a job, for each expert that has just been made, with the context of `ready`.
    bool (*restore)(void *context, size_t index, struct expert *expert, struct device_queue *queue,
                    struct error *error);
};

struct server_status {
    struct batch_counts counts;
    uint64_t refusals;
    size_t requests, held_bytes; // in hand now
};

// `error` is NULL once the experts exist and are served.
typedef void server_ready_fn(void *context, const char *error);
// The callee takes over what `state` holds. It is NULL after an error.
typedef void snapshot_fn(void *context, struct tensor_file *state, const char *error);

struct expert_server *expert_server_start(struct world *world, const struct expert_server_options *options,
                                          server_ready_fn *ready, void *context);
struct server_status expert_server_status(const struct expert_server *server);
// A number that grows whenever the expert may have changed.
uint64_t expert_server_version(const struct expert_server *server, size_t index);
// A copy of an expert's state, from between two of its steps. Once it is ready.
void expert_server_snapshot(struct expert_server *server, size_t index, snapshot_fn *done, void *context);
// Refuses all further requests. Those in hand go on.
void expert_server_drain(struct expert_server *server);
// After the peer has stopped.
void expert_server_free(struct expert_server *server);

// The expert server. It matches hivemind's ConnectionHandler; batcher.h does the work of TaskPool and Runtime.
//
//   message                            reply
//   -------                            -----
//   rpc_info                           the expert's input and output schemas
//   rpc_forward, rpc_forward_stream    the outputs
//   rpc_backward, rpc_backward_stream  the gradients of the inputs; the expert also takes an optimizer step
//
//   state of a request  applies to  how it ends
//   ------------------  ----------  -----------
//   unadmitted          streams     It gets credit when the server and its caller are under their memory limits.
//                                   Callers take turns.
//   receiving           streams     The caller finishes. Each chunk is checked as it arrives.
//   in the batcher      all         Its batch has run. It is dropped if its caller has gone before then.
//   replying            all         The reply has been sent.
//
// A stream fails after waiting 60 s for its caller without progress. A unary call has only its caller's deadline.
//
// Unlike in hivemind, the memory for requests is bounded, and a request with a wrong uid, shape, type or size fails
// alone, with the reason, instead of failing its batch.
#pragma once

#include "compute/safetensors.h"
#include "net/moe/batcher.h"

struct expert_server_options {
    const char *const *uids; // copied; they must differ
    size_t expert_count;
    struct expert_spec spec; // an expert's initial weights follow from this seed and its uid
    size_t max_batch_rows, min_batch_rows;
    // Streamed requests wait, unread, while the server holds this many bytes, or an eighth of that for their caller.
    // Unary requests cannot be made to wait, and are refused at eight times either limit. 0 means 1 GiB.
    size_t held_bytes_limit;
    // Optional. It is called inside a job for each newly created expert, with the same context as `ready`.
    bool (*restore)(void *context, size_t index, struct expert *expert, struct device_queue *queue,
                    struct error *error);
    // Optional. It computes the experts, and must outlive the server. Its signatures then stand in place of `spec` and
    // the two batch sizes, and there are no snapshots.
    struct expert_host *host;
};

struct server_status {
    struct batch_counts counts;
    uint64_t refusals;
    size_t requests, held_bytes; // of the requests in progress
};

// `error` is NULL once the experts exist and are served.
typedef void server_ready_fn(void *context, const char *error);
// The callback takes ownership of the contents of `state`, which is NULL after an error.
typedef void snapshot_fn(void *context, struct tensor_file *state, const char *error);

struct expert_server *expert_server_start(struct world *world, const struct expert_server_options *options,
                                          server_ready_fn *ready, void *context);
struct server_status expert_server_status(const struct expert_server *server);
// A number that grows whenever the expert may have changed.
uint64_t expert_server_version(const struct expert_server *server, size_t index);
// Copies an expert's state between two of its steps. Call it only once the server is ready.
void expert_server_snapshot(struct expert_server *server, size_t index, snapshot_fn *done, void *context);
// Refuses all further requests. Those in progress still finish.
void expert_server_drain(struct expert_server *server);
// Call it only after the peer has stopped.
void expert_server_free(struct expert_server *server);

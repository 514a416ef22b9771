// libapiary's mixture of experts: serve experts that your own code computes, and call those of others. Both sides speak
// hivemind's protocol. The rules at the top of apiary.h hold here too, and docs/experts.md is the manual.
//
// All tensors are in the host's memory, and have one row for each sample along their first axis.
#ifndef APIARY_EXPERTS_H
#define APIARY_EXPERTS_H

#include "apiary.h"

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct apiary_server apiary_server;
typedef struct apiary_grid apiary_grid;

// An expert's inputs and outputs together, at most.
#define APIARY_EXPERT_TENSORS_MAX 16

// Finding experts

typedef struct apiary_expert {
    const char *uid;    // a word, and then numbers after dots, such as "ffn.3.7"
    const char *server; // a peer's id
} apiary_expert;

// Looks the uids up in the DHT. The task has an expert for each, whose server is NULL if nobody has declared it.
apiary_task *apiary_find_experts(apiary_peer *peer, const char *const *uids, size_t count);
// Draws `count` uids that no other server has declared, from a pattern such as "ffn.[0:16].[0:16]", or without one
// from "expert.0" on. It first takes those of `preferred` that fit the pattern.
apiary_task *apiary_choose_uids(apiary_peer *peer, const char *pattern, size_t count, const char *const *preferred,
                                size_t preferred_count);
// Returns an expert of one of those two tasks once it has ended, or NULL if `index` is past the last.
const apiary_expert *apiary_expert_at(const apiary_task *task, size_t index);
// Asks a server for the expert's schemas. apiary_result gives hivemind's serialized_info, which is msgpack.
apiary_task *apiary_get_expert_info(apiary_peer *peer, const apiary_expert *expert, double timeout_s);

// Calling experts

// The rows of a call's tensors that go to one expert.
typedef struct apiary_share {
    apiary_expert expert;
    size_t first_row, row_count;
} apiary_share;

typedef struct apiary_call {
    size_t size;
    const apiary_share *shares; // each becomes one request, and all travel at once
    size_t share_count;
    const apiary_state_tensor *tensors; // the inputs, and in a backward pass then the outputs' gradients
    size_t tensor_count;
    const char *const *compressions; // optional: a codec's name for each tensor
    bool is_backward;                // the experts then also take their optimizers' steps
    // How large the reply to one row is, if that is more than the request. A reply may be 8 times as large as the
    // greater of the two, and 64 MiB more.
    size_t reply_row_bytes;
    // When to give up on all requests. By default each has 10 minutes, which begin anew while a long one moves.
    double timeout_s;
    // If this is set, it gives up on the rest this long after every sample has had k_min answers, and at least one.
    double timeout_after_k_min_s;
    size_t k_min;
    const int64_t *samples; // for each row, the sample that it belongs to; by default each row is one
} apiary_call;

typedef struct apiary_reply {
    const char *error;                  // NULL if the expert has answered
    const apiary_state_tensor *tensors; // the outputs, or a gradient for each input; you may write to them
    size_t tensor_count;
} apiary_reply;

// The task is APIARY_DONE if all experts have answered, APIARY_PARTIAL if some have, and else APIARY_FAILED.
apiary_task *apiary_call_experts(apiary_peer *peer, const apiary_call *call);
// Returns the reply to a share of an ended call, or NULL if `index` is past the last. It lives as long as the task.
const apiary_reply *apiary_reply_at(const apiary_task *call, size_t index);

// A grid of experts, such as "ffn.X.Y", in which a beam search finds the best ones for each sample

typedef struct apiary_routes {
    const apiary_share *shares; // one for each expert that some sample has chosen
    size_t share_count;
    // For each row of the shares: its sample, its rank among that sample's choices, and its expert's index on each
    // axis.
    const int64_t *samples, *ranks, *coordinates;
    size_t row_count;
} apiary_routes;

// `prefix` is the part of the uids before their first dot. Returns NULL on failure. A grid is freed with its peer.
apiary_grid *apiary_grid_open(apiary_peer *peer, const char *prefix, const int64_t *sizes, size_t axis_count,
                              apiary_error *error);
// `scores` has a row for each sample, with a score for each index of each axis. An expert's score is the sum of its
// indices', and -INFINITY is never chosen. What it learns of the grid lasts 10 s, or until a sample finds fewer than
// k_min experts. After timeout_s, by default a minute, it goes by what it knows.
apiary_task *apiary_grid_search(apiary_grid *grid, const float *scores, size_t sample_count, size_t k_best,
                                size_t k_min, double timeout_s);
// Returns what an ended search has found, or NULL. It lives as long as the task.
const apiary_routes *apiary_routes_of(const apiary_task *search);
// Makes searches pass over an expert that has failed, until it is looked up again.
void apiary_grid_exclude(apiary_grid *grid, const int64_t *coordinates);

// Serving experts

// One input or output. Callers may send other types and lengths, and your function gets them as they came.
typedef struct apiary_schema_tensor {
    const int64_t *shape; // after the batch's axis
    size_t rank;
    const char *dtype;
    const char *compression; // optional: the codec in which it and its gradient travel
} apiary_schema_tensor;

typedef struct apiary_served_expert {
    const char *uid;
    const apiary_schema_tensor *inputs, *outputs;
    size_t input_count, output_count;
    // Optional: hivemind's serialized_info, for keyword inputs or nested outputs. By default the inputs are positional,
    // and several outputs are a tuple.
    apiary_bytes info;
    size_t min_batch_size; // a smaller batch waits up to 1 s for more; the default is 1
    size_t max_batch_size; // the default is 16,384
} apiary_served_expert;

typedef struct apiary_server_options {
    size_t size;
    double update_period_s; // between declarations in the DHT; the default is 30
    double expiration_s;    // of those; the default is two periods
    size_t memory_limit;    // the bytes of waiting requests; the default is 1 GiB
    // How many batches may be ready or in your function at once; the default is 1. With 2, the next batch is decoded
    // and the last one encoded while a GPU computes. A backward batch always has its expert to itself.
    size_t batches_at_once;
} apiary_server_options;

// Requests for one expert that agree in their types and shapes, joined along the first axis.
typedef struct apiary_batch {
    size_t expert; // its index among the served ones
    bool is_backward;
    const apiary_state_tensor *tensors; // as in apiary_call; you may write to them
    size_t tensor_count;
} apiary_batch;

// It must call apiary_batch_answer or apiary_batch_fail. The batch is valid until it returns.
typedef void apiary_compute_fn(void *context, apiary_batch *batch);

typedef struct apiary_server_info {
    size_t size;
    uint64_t forward_batches, forward_samples, backward_batches, backward_samples;
    uint64_t refusals;           // requests that were answered with an error
    size_t requests, held_bytes; // in hand
    double busy_s;               // the time with a batch under way
    char problem[128];           // why the last declaration has failed, or ""
} apiary_server_info;

// A peer has one server at a time. It takes requests at once. Returns NULL on failure, as when nobody can reach the
// peer and it seeks no relay. `options` may be NULL.
apiary_server *apiary_server_create(apiary_peer *peer, const apiary_server_options *options,
                                    const apiary_served_expert *experts, size_t count, apiary_error *error);
// Declares the experts in the DHT, from now on. The task ends after the first time, with a warning if that has failed.
apiary_task *apiary_server_declare(apiary_server *server);
// Calls `compute` on this thread for each batch, until `duration_s` has passed, which may be APIARY_FOREVER. Returns
// false once the server has stopped.
bool apiary_serve(apiary_server *server, apiary_compute_fn *compute, void *context, double duration_s);
// Refuses new requests, and stops once those in hand have been answered, or after `grace_s`. It does not wait. A later
// call may shorten the time.
void apiary_server_stop(apiary_server *server, double grace_s);
// Fills in `info`. Set info->size to sizeof *info first.
void apiary_server_describe(apiary_server *server, apiary_server_info *info);
// Stops the server at once. No call of apiary_serve may be running, here and in apiary_peer_stop.
void apiary_server_close(apiary_server *server);

// Copies the results: the outputs, or in a backward pass a gradient for each input. Tensors that do not fit the batch
// fail it, with the reason.
void apiary_batch_answer(apiary_batch *batch, const apiary_state_tensor *tensors, size_t count);
// Fails the batch's requests with this text. The server goes on.
void apiary_batch_fail(apiary_batch *batch, const char *reason);
// Keeps the batch's tensors valid until you release the task that it returns.
apiary_task *apiary_batch_keep(apiary_batch *batch);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif

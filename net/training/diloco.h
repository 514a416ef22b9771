// DiLoCo, streaming DiLoCo and SparseLoCo: an outer optimizer around the owner's local training steps.
//
// All peers hold the same outer state: the weights, their momenta, and a revision that counts the outer steps. A sync
// is one atomic step (net/averaging/step.h) of a group of all peers, on the pseudo-gradients of one fragment of the
// model. The fragments take turns. Downloads give the outer state, so a donor's training goes on meanwhile.
//
// A state has a digest, which is a hash of the first weights and then of each sync, and a priority. Of two states that
// differ, the one with the higher priority wins: the later revision, then the larger last group. At revision 0 it is
// the older one, unless an owner has changed its first weights.
//
// state     event                                        action
// training  a sync is due                                takes the pseudo-gradients, and starts a step
//           it has just joined, and others wait for it   an extra sync at once, with a smaller weight
//           a peer has said that it is further           downloads, and overwrites the model
// syncing   the step commits                             takes the outer step
//           its state is not the group's, or is behind   downloads; without a better state, starts another step
//           it has downloaded a state of its revision    starts another step, with the weight 0
//           the step fails in a group                    starts another, until the timeout
//           there is no group                            gives up; the next sync then covers these local steps too
// synced    delay_steps have passed since it began       waits for the above, and mixes the weights into the model
//
// Callbacks follow the contract of net/world.h. The owner starts one operation at a time, and leaves the model alone
// until its callback.
#pragma once

#include "net/averaging/averager.h"

#define FRAGMENTS_MAX 4096

struct model_tensor {
    struct tensor layout; // its shape and dtype, without data
    // The owner's memory. Only the types up to DTYPE_FLOAT64 are trained. Any other is carried: its bytes, in the order
    // of its memory, are a part of the state.
    struct view view;
    unsigned fragment;
    bool is_buffer; // it becomes the group's mean, without outer rate, momentum or compression
    bool is_shadow; // it has no memory, and only costs what it would (base/block.h). It comes first in its fragment
};

struct diloco_options {
    // It sets the class, the group's size and bits, `atomic` and what concerns the state by itself.
    struct averager_options averager;
    size_t enough_members; // a first group forms at once when it has so many; 0 if that is not known
    uint64_t sync_every, delay_steps;
    unsigned fragment_count;
    float outer_rate, outer_momentum, mixing;
    bool takes_adam;       // in place of Nesterov's momentum
    unsigned top_k;        // above 0 it is SparseLoCo, with this many values from each chunk, and without momentum
    float error_decay;     // SparseLoCo's
    bool compresses_small; // even tensors of up to SMALL_TENSOR_VALUES get an 8-bit codec
    // How long a sync waits for a group, and for slower peers. With 0 it is twice the time of a round's local steps,
    // and a minute at least.
    int64_t timeout_ns;
    struct device *device; // that holds the model; NULL for the host
};

enum diloco_outcome {
    DILOCO_NOTHING,    // no sync has ended
    DILOCO_SYNCED,     // it has taken an outer step
    DILOCO_DOWNLOADED, // the model now has the weights of other peers, and its local steps are lost
    DILOCO_MISSED,     // a sync or a download has failed, and the model is as it was
    DILOCO_BROKEN,     // nothing more will work
};

// A report, and all that it points to, is valid only during the callback.
struct diloco_report {
    enum diloco_outcome outcome;
    const char *cause; // of a failure, of a download, or of the losses in a sync; else NULL
    unsigned fragment;
    size_t member_count; // whose pseudo-gradients count
    uint64_t sync_id;    // the same for all members of a sync that has committed
    uint64_t bytes_sent;
    int64_t matchmaking_ns, allreduce_ns, download_ns;
    const char *plan; // as in struct step_report
};

typedef void diloco_done_fn(void *context, const struct diloco_report *report);

// With the arrays, all that a checkpoint needs.
struct diloco_progress {
    uint64_t revision, digest;
    double priority;
    uint64_t run_steps; // the local steps of a peer that has been there from the start
    uint64_t own_steps;
    uint64_t steps_since_sync; // since the last one began
    uint64_t steps_since_download;
    enum diloco_outcome pending; // of a sync that has yet to be worked into the model
};

enum outer_array {
    OUTER_WEIGHTS,
    OUTER_MOMENTA,
    OUTER_ERRORS, // what sparsity or a lossy codec has held back; each peer has its own
    OUTER_ARRAY_COUNT,
};

struct diloco_checkpoint {
    struct diloco_progress progress;
    // On the host, with a value for each of the trained tensors' in their order. NULL stands for zeros, or for no use.
    float *arrays[OUTER_ARRAY_COUNT];
};

// The algorithm's published settings, for one fragment and no compression.
struct diloco_options diloco_default_options(const char *prefix);
bool diloco_check_options(const struct diloco_options *options, struct error *error);
// NULL if a fragment has no values, or memory runs out. The model's memory is borrowed until diloco_close has ended.
struct diloco *diloco_create(struct dht *dht, const struct diloco_options *options, const struct model_tensor *tensors,
                             size_t count, struct error *error);
// Call it after the peer has stopped.
void diloco_free(struct diloco *diloco);

// Takes the model as the first weights, and then the swarm's state if that is better. The owner may call it again
// before its first step, in case that it has changed the model. After revision 0, that overwrites the model.
void diloco_start(struct diloco *diloco, diloco_done_fn *done, void *context);
// How many more local steps the owner may take before it calls diloco_advance. Other peers may make that fewer.
uint64_t diloco_steps_until_due(const struct diloco *diloco);
// Counts that many local steps, and does what is due. False, without a callback, if nothing is.
bool diloco_advance(struct diloco *diloco, uint64_t steps, diloco_done_fn *done, void *context);
// Only counts them. What has become due waits for the next call.
void diloco_count_steps(struct diloco *diloco, uint64_t steps);
// Waits for a sync that is under way, and works it into the model now. False, without a callback, if there is none.
bool diloco_finish_sync(struct diloco *diloco, diloco_done_fn *done, void *context);
// The checkpoint must last until the callback. Both first wait for a sync that is under way. A load leaves the model
// as it is.
void diloco_save(struct diloco *diloco, struct diloco_checkpoint *checkpoint, diloco_done_fn *done, void *context);
void diloco_load(struct diloco *diloco, struct diloco_checkpoint *checkpoint, diloco_done_fn *done, void *context);
// Makes a sync or a download that is under way end soon.
void diloco_cancel(struct diloco *diloco);
// Leaves the swarm for good, and frees the outer state. It may be called during an operation, and may call back at
// once.
void diloco_close(struct diloco *diloco, void (*closed)(void *context), void *context);

struct diloco_status {
    struct diloco_progress progress;
    size_t value_count;   // of the trained tensors
    double message_bytes; // of this peer's pseudo-gradients of all fragments, as they travel
    bool has_array[OUTER_ARRAY_COUNT];
    bool is_syncing; // the outer state may change at any time
};

struct diloco_status diloco_status(const struct diloco *diloco);
// The weights and momenta, which may be read in the callback of an operation.
const struct part *diloco_state_parts(const struct diloco *diloco, size_t *count);

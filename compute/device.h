// The interface to compute devices: the plain reference, the tuned CPU path and the CUDA module.
//
// Work is put on a device queue and may run later; only `finish` says that it is done, and whether it went well. After
// a failure, the rest of a queue's work up to `finish` does nothing. A queue belongs to one thread, and queues run side
// by side, so that one's copies overlap another's arithmetic. Pointers are in the device's memory unless named `host`.
#pragma once

#include "base/error.h"
#include "base/payload.h"
#include "compute/operations.h"

#include <stddef.h>

// Raise it with any change to this file, operations.h or the blocks of base: the CUDA module is built separately, and
// refuses another version.
#define DEVICE_INTERFACE_VERSION 8

// The precision of the operands of matrix products. Everything is stored and summed in float32 either way.
#define PRECISION_NAMES "fp32|tf32|bf16"
enum precision {
    PRECISION_FP32,
    PRECISION_TF32,
    PRECISION_BF16,
};

struct device;

// A back end embeds this at the start of its own queue struct.
struct device_queue {
    struct device *device;
    void *workspace;
    size_t workspace_bytes;
};

struct device_ops {
    void (*close)(struct device *device);
    // Returns NULL after a failure. If it leaves `cause` empty, the device is out of memory.
    void *(*allocate)(struct device *device, size_t bytes, struct error *cause);
    // It never waits for the device, so an event loop may call it.
    void (*release)(struct device *device, void *memory);
    // A queue that could not be set up says so in `finish`.
    struct device_queue *(*open_queue)(struct device *device);
    void (*close_queue)(struct device_queue *queue);
    // Successive copies to adjacent device addresses may be merged, so call `finish` between copies for two allocations
    // that did not come from `allocate`. `host` may be reused at once.
    void (*upload)(struct device_queue *queue, void *destination, const void *host, size_t bytes);
    // `host` must stay valid until `finish`, and holds the result only then.
    void (*download)(struct device_queue *queue, void *host, const void *source, size_t bytes);
    // Copies within the device, between ranges that do not overlap.
    void (*copy)(struct device_queue *queue, void *destination, const void *source, size_t bytes);
    void (*multiply)(struct device_queue *queue, const struct product *product);
    void (*map)(struct device_queue *queue, const struct map *operation);
    void (*layer_norm)(struct device_queue *queue, const struct layer_norm *operation);
    void (*layer_norm_backward)(struct device_queue *queue, const struct layer_norm_backward *operation);
    void (*softmax)(struct device_queue *queue, const struct softmax *operation);
    void (*softmax_backward)(struct device_queue *queue, const struct softmax_backward *operation);
    void (*column_sums)(struct device_queue *queue, const struct column_sums *operation);
    void (*square_sum)(struct device_queue *queue, const struct square_sum *operation);
    void (*update)(struct device_queue *queue, const struct update *operation);
    void (*accumulate)(struct device_queue *queue, const struct accumulate *operation);
    void (*delta)(struct device_queue *queue, const struct delta *operation);
    void (*pack_halves)(struct device_queue *queue, const struct pack_halves *operation);
    void (*flag_non_finite)(struct device_queue *queue, const struct flag_non_finite *operation);
    void (*convert)(struct device_queue *queue, const struct convert *operation);
    void (*combine)(struct device_queue *queue, const struct combine *operation);
    void (*top_k)(struct device_queue *queue, const struct top_k *operation);
    void (*scatter)(struct device_queue *queue, const struct scatter *operation);
    bool (*finish)(struct device_queue *queue, struct error *error);
    // Only a GPU has this. Returns whether an address that somebody else has allocated is in this device's memory.
    bool (*holds)(struct device *device, const void *address);
    // Only a device with a `host_pool` has these. They work like `upload` and `download`, but a long slice of that pool
    // moves without a copy on the host. The queue keeps the block until `finish`, and an upload's bytes must not change
    // until then.
    void (*upload_slice)(struct device_queue *queue, void *destination, struct slice host);
    void (*download_slice)(struct device_queue *queue, struct slice host, const void *source);
};

struct device {
    const struct device_ops *ops;
    char name[160];
    unsigned queues;               // how many queues it takes to keep the device busy
    size_t block_rows;             // a larger batch is computed in blocks of about this many rows
    size_t used_bytes, peak_bytes; // through device_allocate; accessed atomically
    bool is_gpu;                   // if set, the host cannot dereference its pointers
    enum precision precision;
    // Pinned memory for bytes on their way to or from this device and the others in its list. NULL on the CPU. Blocks
    // may be allocated in it until the device closes, and may outlive it.
    struct block_pool *host_pool;
    const char *blas_path; // GPU only: the cuBLAS library that was loaded
    void *module;          // GPU only: the CUDA module that it came from, for dlsym
    struct device *next;   // the next device, if several were named; it is closed with this one
};

// The reference device runs plain loops in a fixed order, with the same bits on every machine. The simulator computes
// with it, and tests compare with it.
struct device *reference_device_open(void);
// The reference device's optimizer step, for weights in the host's memory.
void reference_update(const struct update *update);
void device_close(struct device *device);

void *device_allocate(struct device *device, size_t bytes, struct error *error);
void device_release(struct device *device, void *memory, size_t bytes);
// Returns the sum of the peaks of this device and of those after it in the list.
size_t device_peak_bytes(const struct device *device);

struct device_queue *device_queue_open(struct device *device);
void device_queue_close(struct device_queue *queue);
// Returns scratch memory that is kept between jobs and only ever grows. Ask for it while nothing is queued.
void *device_queue_workspace(struct device_queue *queue, size_t bytes, struct error *error);
// These two avoid a staging copy where the memory allows. A download's slice holds the result only after `finish`.
void device_queue_upload_payload(struct device_queue *queue, void *destination, const struct payload *payload);
void device_queue_download_slice(struct device_queue *queue, struct slice host, const void *source);
// Allocates a payload for the result of a download, as one slice, in the device's pinned memory if there is any.
// `queue` may be NULL.
struct payload *device_queue_allocate_payload(const struct device_queue *queue, size_t size, uint8_t **bytes);

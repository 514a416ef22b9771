// The library's tasks, through which the peer's thread hands a result to the caller's thread; and helpers for the
// options and errors of apiary.h.
#pragma once

#include "api/apiary_experts.h"
#include "base/arena.h"
#include "base/error.h"
#include "base/memory.h"
#include "compute/tensor.h"

#include <pthread.h>

struct downloaded_tensor {
    apiary_state_tensor description;
    struct payload *data; // NULL if it has gone into the averager's own tensor
};

struct apiary_task {
    // The lock guards `status` and `references`. The peer's thread owns the other fields until the task ends, and then
    // they are constant.
    pthread_mutex_t lock;
    apiary_status status;
    unsigned references;
    pthread_cond_t ended;
    const char *message;
    ARRAY(apiary_entry) entries;
    ARRAY(apiary_member) members;
    apiary_step_info step;
    ARRAY(apiary_donor) donors;
    ARRAY(struct downloaded_tensor) tensors;
    apiary_download_info download;
    apiary_diloco_info diloco;
    apiary_bytes result;
    ARRAY(apiary_expert) experts;
    ARRAY(apiary_reply) replies;
    apiary_routes routes;
    ARRAY(struct payload *) kept; // the data of task_keep_tensors
    struct arena arena;
};

// A new task has two references: one for the library's user, and one that task_end gives up.
apiary_task *task_create(void);
apiary_task *task_retain(apiary_task *task);
// `message` may be NULL.
void task_end(apiary_task *task, apiary_status status, const char *message);
// Returns a task that has ended as APIARY_INVALID.
apiary_task *task_invalid(const char *message);
bool task_has_ended(const apiary_task *task);
// Copies the bytes into memory that lives as long as the task.
apiary_bytes task_keep(apiary_task *task, struct span bytes);
// Describes plain tensors, each of which is one slice, and keeps their data for as long as the task lives.
const apiary_state_tensor *task_keep_tensors(apiary_task *task, const struct tensor_list *tensors);

// The monotonic time at which a caller's wait ends; see APIARY_FOREVER.
int64_t task_deadline_ns(double timeout_s);
// Its timed waits go by the monotonic clock.
void condition_init(pthread_cond_t *condition);
// Leaves *timeout_ns as it is for 0.
bool timeout_read(const char *name, double timeout_s, int64_t *timeout_ns, struct error *error);

// Copies a caller's options struct into ours. It may be NULL, or from an older or a newer version of apiary.h.
bool options_read(void *ours, size_t size, const void *theirs, struct error *error);
// Copies the message to the caller's error, if there is one. Returns NULL, for the failed function to return.
void *error_export(const struct error *error, apiary_error *theirs);

static inline struct span span_of_bytes(apiary_bytes bytes)
{
    return span_of(bytes.data, bytes.size);
}

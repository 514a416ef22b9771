#include "net/averaging/state/adoption.h"

#include <stdlib.h>

// Enough to repay a job, and little enough to keep all cores busy.
#define JOB_BYTES (8 * MIB)

struct adoption {
    const struct averaging_context *context;
    struct tensor_lock *lock;
    const struct local_state *own;
    struct snapshot *snapshot;
    struct local_state received; // a tensor has no data there if it is written straight from its pieces
    size_t target_count, running_jobs;
    bool is_writing;
    enum adoption_outcome outcome;
    struct error error;
    adoption_done_fn *done;
    void *owner;
};

// Works on a run of one tensor's pieces, or on the whole tensor if that has data in `received`.
struct adoption_job {
    struct job job;
    struct adoption *adoption;
    size_t tensor, first_piece, end_piece;
    bool is_sound;
    struct error error;
};

bool adoption_fits_tensor(const struct averaging_context *context, size_t index, const struct tensor *tensor,
                          struct error *error)
{
    if (index >= context->tensors.tensor_count)
        return FAIL(error, "it has more than this peer's %zu tensors", context->tensors.tensor_count);
    const struct tensor *own = &context->tensors.tensors[index];
    return (tensor->dtype <= DTYPE_FLOAT64 && tensors_have_same_shape(tensor, own)) ||
           FAIL(error, "its tensor %zu is %s, and this peer's is %s", index, tensor_describe(tensor).text,
                tensor_describe(own).text);
}

bool adoption_fits(const struct averaging_context *context, const struct tensor *tensors, size_t count,
                   struct error *error)
{
    for (size_t i = 0; i < MIN(count, context->tensors.tensor_count); i++)
        if (!adoption_fits_tensor(context, i, &tensors[i], error))
            return false;
    return count >= context->tensors.tensor_count || FAIL(error, "it has too few tensors");
}

size_t adoption_target_count(const struct averaging_context *context, const struct local_state *own,
                             const struct snapshot *snapshot)
{
    struct error ignored;
    if (!adoption_fits(context, snapshot->tensors, snapshot->tensor_count, &ignored))
        return 0;
    bool fits_all = snapshot->tensor_count == own->tensors.count;
    for (size_t i = own->averaged_count; fits_all && i < own->tensors.count; i++)
        fits_all = own->tensors.items[i].dtype == snapshot->tensors[i].dtype &&
                   tensors_have_same_shape(&own->tensors.items[i], &snapshot->tensors[i]);
    return fits_all ? own->tensors.count : own->averaged_count;
}

static bool is_averaged(const struct adoption *adoption, size_t tensor)
{
    return tensor < MIN(adoption->target_count, adoption->own->averaged_count);
}

static void check(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct adoption_job *self = CONTAINER_OF(job, struct adoption_job, job);
    const struct adoption *adoption = self->adoption;
    const struct tensor_set *set = &adoption->context->tensors;
    struct tensor *whole = &adoption->received.tensors.items[self->tensor];
    if (!is_averaged(adoption, self->tensor)) {
        self->is_sound = tensor_to_plain(whole, &self->error);
    } else if (whole->data) {
        struct payload *values = tensor_decode(whole, &self->error);
        payload_release(whole->data);
        whole->data = values;
        self->is_sound = values && tensor_set_accepts(set, self->tensor, values);
    } else {
        self->is_sound = true;
        for (size_t i = self->first_piece; i < self->end_piece; i++)
            self->is_sound &= tensor_set_accepts(set, self->tensor, adoption->snapshot->data[i]);
    }
}

static void write_values(struct job *job, struct device_queue *queue)
{
    struct adoption_job *self = CONTAINER_OF(job, struct adoption_job, job);
    const struct adoption *adoption = self->adoption;
    const struct tensor_set *set = &adoption->context->tensors;
    const struct payload *whole = adoption->received.tensors.items[self->tensor].data;
    self->is_sound = true;
    if (!is_averaged(adoption, self->tensor)) {
        const struct slice *target = adoption->own->tensors.items[self->tensor].data->slices;
        payload_read(whole, 0, target->block->data + target->offset, whole->size);
    } else if (whole) {
        self->is_sound = tensor_set_write(set, self->tensor, 0, whole, queue, &self->error);
    } else {
        for (size_t i = self->first_piece; self->is_sound && i < self->end_piece; i++)
            self->is_sound = tensor_set_write(set, self->tensor, adoption->snapshot->pieces[i].offset / sizeof(float),
                                              adoption->snapshot->data[i], queue, &self->error);
    }
}

static void finish(struct adoption *adoption)
{
    if (adoption->is_writing && adoption->outcome != ADOPTION_DONE) {
        error_append(&adoption->error, "; the tensors may hold a part of the donor's state");
        tensor_unlock_write(adoption->lock);
    }
    for (size_t i = 0; is_averaged(adoption, i); i++) {
        payload_release(adoption->received.tensors.items[i].data);
        adoption->received.tensors.items[i] = adoption->own->tensors.items[i];
    }
    adoption->done(adoption->owner, adoption->outcome, &adoption->received, adoption->error.message);
    local_state_clear(&adoption->received);
    snapshot_release(adoption->snapshot);
    free(adoption);
}

static void start_writing(void *context);

static void end_job(struct adoption *adoption)
{
    if (--adoption->running_jobs > 0)
        return;
    if (adoption->is_writing || adoption->outcome != ADOPTION_DONE)
        finish(adoption);
    else
        tensor_lock_write(adoption->lock, start_writing, adoption);
}

static void on_job_done(struct job *job, enum failure failure)
{
    struct adoption_job *self = CONTAINER_OF(job, struct adoption_job, job);
    struct adoption *adoption = self->adoption;
    if (failure || (!self->is_sound && adoption->is_writing)) {
        adoption->outcome = adoption->is_writing ? ADOPTION_BROKEN : ADOPTION_STOPPED;
        error_set(&adoption->error, "%s", failure ? outcome_of(failure).detail : self->error.message);
    } else if (!self->is_sound && adoption->outcome == ADOPTION_DONE) {
        adoption->outcome = ADOPTION_REFUSED;
        error_set(&adoption->error, "its state is malformed, or not finite, in tensor %zu", self->tensor);
    }
    free(self);
    end_job(adoption);
}

static void start_jobs_of(struct adoption *adoption, size_t tensor)
{
    const struct snapshot *snapshot = adoption->snapshot;
    bool is_whole = adoption->received.tensors.items[tensor].data != NULL;
    for (size_t next = snapshot->first_pieces[tensor], end = snapshot->first_pieces[tensor + 1]; next < end;) {
        struct adoption_job *self = NEW(struct adoption_job);
        *self = (struct adoption_job){{check, on_job_done, "check state"}, adoption, tensor, next};
        while (next < end && (is_whole || self->job.bytes < JOB_BYTES))
            self->job.bytes += (double)snapshot->pieces[next++].size;
        self->end_piece = next;
        adoption->running_jobs++;
        if (!adoption->is_writing) {
            world_compute(adoption->context->world, &self->job);
            continue;
        }
        self->job = (struct job){write_values, on_job_done, "adopt state", .bytes = 2 * self->job.bytes};
        averaging_compute(adoption->context, &self->job);
    }
}

static void on_started(void *context, enum failure failure)
{
    (void)failure;
    end_job(context);
}

// The timer counts as a job, since a state without values needs none.
static void start_jobs(struct adoption *adoption, size_t tensor_count)
{
    adoption->running_jobs++;
    world_after(adoption->context->world, 0, on_started, adoption);
    for (size_t i = 0; i < tensor_count; i++)
        start_jobs_of(adoption, i);
}

static void start_writing(void *context)
{
    struct adoption *adoption = context;
    adoption->is_writing = true;
    start_jobs(adoption, adoption->target_count);
}

void adoption_start(const struct averaging_context *context, struct tensor_lock *lock, const struct local_state *own,
                    struct snapshot *snapshot, adoption_done_fn *done, void *owner)
{
    struct adoption *adoption = NEW(struct adoption);
    *adoption = (struct adoption){context,
                                  lock,
                                  own,
                                  snapshot_retain(snapshot),
                                  .target_count = adoption_target_count(context, own, snapshot),
                                  .done = done,
                                  .owner = owner};
    buffer_append(&adoption->received.metadata, snapshot->metadata);
    for (size_t i = 0; i < snapshot->tensor_count; i++) {
        const struct tensor *tensor = &snapshot->tensors[i];
        bool is_direct = is_averaged(adoption, i) && tensor->dtype == DTYPE_FLOAT32 && tensor->codec == CODEC_NONE;
        struct tensor *received = ARRAY_APPEND(adoption->received.tensors);
        *received = is_direct ? *tensor : snapshot_tensor(snapshot, i);
        if (tensor_bytes(tensor) == 0)
            received->codec = CODEC_NONE;
    }
    start_jobs(adoption, snapshot->tensor_count);
}

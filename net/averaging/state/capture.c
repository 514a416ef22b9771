#include "net/averaging/state/capture.h"

#include "net/marks.h"

#include <stdlib.h>

// Enough to repay a job, and little enough to keep all cores busy.
#define JOB_BYTES (8 * MIB)

struct capture {
    const struct averaging_context *context;
    struct local_state state;
    enum codec codec;
    struct snapshot *snapshot;
    struct payload **found; // by piece; each job writes only its own
    size_t running_jobs;
    void (*next)(struct capture *capture); // what follows once the jobs have ended
    struct error error;
    capture_done_fn *done;
    void *owner;
};

struct capture_job {
    struct job job;
    struct capture *capture;
    size_t first, end; // tensors to encode, or pieces to read
    bool has_failed;
};

static void finish(struct capture *capture)
{
    struct snapshot *snapshot = capture->snapshot;
    for (size_t i = 0; capture->found && i < snapshot->piece_count; i++) {
        mark_if(capture->found[i] && snapshot->manifest, MARK_PIECE_REUSED);
        if (capture->found[i])
            snapshot_put(snapshot, i, capture->found[i]);
    }
    bool is_whole = !capture->error.message[0] && (snapshot->manifest || snapshot_seal(snapshot, &capture->error));
    capture->done(capture->owner, is_whole ? snapshot : NULL, is_whole ? NULL : capture->error.message);
    snapshot_release(snapshot);
    local_state_clear(&capture->state);
    free(capture->found);
    free(capture);
}

static void on_job_done(struct job *job, enum failure failure)
{
    struct capture_job *self = CONTAINER_OF(job, struct capture_job, job);
    struct capture *capture = self->capture;
    if (failure || self->has_failed)
        error_set(&capture->error, "%s",
                  failure ? outcome_of(failure).detail
                          : "there is no memory for a copy of the state, or the device failed");
    free(self);
    if (--capture->running_jobs == 0)
        (capture->error.message[0] ? finish : capture->next)(capture);
}

static void start_job(struct capture *capture, struct job job, size_t first, size_t end)
{
    struct capture_job *self = NEW(struct capture_job);
    *self = (struct capture_job){job, capture, first, end};
    self->job.done = on_job_done;
    capture->running_jobs++;
    averaging_compute(capture->context, &self->job);
}

// NULL if there is no memory, or the device fails.
static struct payload *read_bytes(const struct capture *capture, size_t index, size_t offset, size_t size,
                                  struct device_queue *queue)
{
    const struct payload *data = capture->state.tensors.items[index].data;
    if (!data)
        return tensor_set_read(&capture->context->tensors, index, offset / sizeof(float), size / sizeof(float), queue);
    if (!payload_has_borrowed(data))
        return payload_part(data, offset, size);
    struct block *copy = block_try_allocate(size);
    if (copy)
        payload_read(data, offset, copy->data, size);
    return copy ? payload_of_block(copy, size) : NULL;
}

static bool is_to_be_read(const struct capture *capture, size_t piece)
{
    size_t index = capture->snapshot->pieces[piece].tensor;
    const struct tensor *wanted = &capture->snapshot->tensors[index], *own = capture->state.tensors.items;
    return !capture->snapshot->data[piece] && index < capture->state.tensors.count &&
           own[index].dtype == wanted->dtype && own[index].codec == wanted->codec &&
           tensor_bytes(&own[index]) == tensor_bytes(wanted);
}

static void read_pieces(struct job *job, struct device_queue *queue)
{
    struct capture_job *self = CONTAINER_OF(job, struct capture_job, job);
    struct capture *capture = self->capture;
    for (size_t i = self->first; i < self->end && !self->has_failed; i++) {
        if (!is_to_be_read(capture, i))
            continue;
        struct piece *piece = &capture->snapshot->pieces[i];
        struct payload *data = read_bytes(capture, piece->tensor, piece->offset, piece->size, queue);
        self->has_failed = !data;
        struct checksum checksum = data ? checksum_of(data) : piece->checksum;
        if (!capture->snapshot->manifest)
            piece->checksum = checksum;
        if (checksum_equal(&checksum, &piece->checksum))
            capture->found[i] = data;
        else
            payload_release(data);
    }
}

// There is one job at least, so that the callback always comes later.
static void start_reading(struct capture *capture)
{
    const struct snapshot *snapshot = capture->snapshot;
    capture->found = NEW_ARRAY(struct payload *, snapshot->piece_count + 1);
    capture->next = finish;
    size_t next = 0;
    do {
        size_t first = next, bytes = 0;
        for (; next < snapshot->piece_count && bytes < JOB_BYTES; next++)
            bytes += is_to_be_read(capture, next) ? snapshot->pieces[next].size : 0;
        start_job(capture, (struct job){read_pieces, .name = "copy state", .bytes = 3 * (double)bytes}, first, next);
    } while (next < snapshot->piece_count);
}

static void plan(struct capture *capture)
{
    capture->snapshot = snapshot_plan(&capture->state, capture->context, &capture->error);
    (capture->snapshot ? start_reading : finish)(capture);
}

// A tensor whose values do not fit the codec stays as it is.
static void encode(struct job *job, struct device_queue *queue)
{
    struct capture_job *self = CONTAINER_OF(job, struct capture_job, job);
    for (size_t i = self->first; i < self->end; i++) {
        struct tensor *tensor = &self->capture->state.tensors.items[i], encoded = *tensor;
        encoded.data =
            tensor->data ? payload_retain(tensor->data) : read_bytes(self->capture, i, 0, tensor_bytes(tensor), queue);
        bool fits = encoded.data && tensor_encode(&encoded, self->capture->codec) && !tensor_may_be_clamped(&encoded);
        payload_release(fits ? tensor->data : encoded.data);
        *tensor = fits ? encoded : *tensor;
    }
}

static struct capture *create(const struct averaging_context *context, const struct local_state *state,
                              capture_done_fn *done, void *owner)
{
    struct capture *capture = NEW(struct capture);
    *capture = (struct capture){context, local_state_share(state), .done = done, .owner = owner};
    return capture;
}

void capture_state(const struct averaging_context *context, const struct local_state *state, enum codec codec,
                   capture_done_fn *done, void *owner)
{
    struct capture *capture = create(context, state, done, owner);
    capture->codec = codec;
    capture->next = plan;
    for (size_t i = 0; codec != CODEC_NONE && i < state->tensors.count; i++) {
        const struct tensor *tensor = &state->tensors.items[i];
        // Small tensors beside the averaged ones are counters and statistics, which must stay exact.
        size_t spared_values = i < state->averaged_count && codec <= CODEC_FLOAT16 ? 0 : SMALL_TENSOR_VALUES;
        double bytes = (double)tensor_bytes(tensor);
        if (tensor->dtype == DTYPE_FLOAT32 && tensor->codec == CODEC_NONE && tensor_count(tensor) > spared_values)
            start_job(capture,
                      (struct job){encode, .name = "encode state", .bytes = 3 * bytes, .codec = (int)codec,
                                   .coded_bytes = bytes},
                      i, i + 1);
    }
    if (capture->running_jobs == 0) // an empty job, so that the callback always comes later
        start_job(capture, (struct job){encode, .name = "encode state"}, 0, 0);
}

void capture_matching(const struct averaging_context *context, const struct local_state *state,
                      struct snapshot *snapshot, capture_done_fn *done, void *owner)
{
    struct capture *capture = create(context, state, done, owner);
    capture->snapshot = snapshot_retain(snapshot);
    start_reading(capture);
}

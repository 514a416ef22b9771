#include "net/averaging/allreduce/staging.h"

#include <stdlib.h>

// Enough to repay a job, and little enough to keep all cores busy.
#define JOB_BYTES (2 * MIB)

struct apply_job {
    struct job job;
    struct staging *staging;
    size_t first_part, end_part;
    bool is_applied;
};

void staging_init(struct staging *staging, struct averaging_context *context)
{
    *staging = (struct staging){context, NEW_ARRAY(struct part_answer, context->tensors.parts.count)};
}

void staging_put(struct staging *staging, size_t part, struct part_answer answer)
{
    staging->answers[part] = answer;
    staging->staged_count++;
}

bool staging_is_complete(const struct staging *staging)
{
    return staging->staged_count == staging->context->tensors.parts.count;
}

static void apply(struct job *job, struct device_queue *queue)
{
    struct apply_job *self = CONTAINER_OF(job, struct apply_job, job);
    const struct averaging_context *context = self->staging->context;
    self->is_applied = true;
    for (size_t i = self->first_part; i < self->end_part; i++) {
        struct part_answer *answer = &self->staging->answers[i];
        self->is_applied &= part_apply(&context->tensors.parts.items[i], queue, answer, context->options.alpha);
        payload_release(answer->tensor.data);
        answer->tensor.data = NULL;
    }
}

static void on_applied(struct job *job, enum failure failure)
{
    struct apply_job *self = CONTAINER_OF(job, struct apply_job, job);
    struct staging *staging = self->staging;
    staging->is_applied &= !failure && self->is_applied;
    free(self);
    if (--staging->running_jobs == 0)
        staging->applied(staging->owner, staging->is_applied);
}

void staging_apply(struct staging *staging, void (*applied)(void *owner, bool is_whole), void *owner)
{
    const struct tensor_set *tensors = &staging->context->tensors;
    staging->applied = applied;
    staging->owner = owner;
    staging->is_applied = true;
    for (size_t next = 0; next < tensors->parts.count;) {
        struct apply_job *self = NEW(struct apply_job);
        *self = (struct apply_job){{apply, on_applied, "apply result"}, staging, next};
        for (size_t bytes = 0; next < tensors->parts.count && bytes < JOB_BYTES; next++) {
            bytes += tensors->parts.items[next].count * sizeof(float);
            answer_add_cost(&self->job, &tensors->parts.items[next], &staging->answers[next]);
        }
        self->end_part = next;
        staging->running_jobs++;
        averaging_compute(staging->context, &self->job);
    }
}

void staging_clear(struct staging *staging)
{
    for (size_t i = 0; staging->answers && i < staging->context->tensors.parts.count; i++) {
        payload_release(staging->answers[i].tensor.data);
        staging->answers[i].tensor.data = NULL;
    }
    staging->staged_count = 0;
}

void staging_free(struct staging *staging)
{
    staging_clear(staging);
    free(staging->answers);
}

void answer_add_cost(struct job *job, const struct part *part, const struct part_answer *answer)
{
    job->bytes += (double)((answer->is_mean ? 1 : 2) * part->count * sizeof(float) + answer->tensor.data->size);
    if (answer->tensor.codec == CODEC_NONE)
        return;
    job->codec = answer->tensor.codec;
    job->coded_bytes += (double)(part->count * sizeof(float));
}

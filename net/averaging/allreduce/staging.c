#include "net/averaging/allreduce/staging.h"

#include <stdlib.h>

// Enough to repay a job, and little enough to keep all cores busy.
#define JOB_BYTES (2 * MIB)
// A scan for NaNs of this many bytes, which have just arrived and are in the cache, is quicker than a worker's wake-up.
#define BRIEF_CHECK_BYTES (512 * KIB)

struct apply_job {
    struct job job;
    struct staging *staging;
    size_t first_part, end_part;
    bool is_applied;
};

void staging_begin(struct staging *staging, struct averaging_context *context, const struct part *parts, size_t count)
{
    staging_free(staging);
    *staging = (struct staging){context, parts, NEW_ARRAY(struct part_answer, count), count};
}

void staging_put(struct staging *staging, size_t part, struct part_answer answer)
{
    if (staging->parts[part].is_blank)
        payload_release(answer.tensor.data);
    else
        staging->answers[part] = answer;
    staging->staged_count += 1 + answer.joined;
}

bool staging_is_complete(const struct staging *staging)
{
    return staging->staged_count == staging->part_count;
}

static bool apply_answer(const struct staging *staging, size_t index, struct device_queue *queue)
{
    struct part part = parts_join(&staging->parts[index], 1 + staging->answers[index].joined);
    if (!staging->exchange)
        return part_apply(&part, queue, &staging->answers[index], staging->context->options.alpha);
    return staging->exchange->apply(staging->exchange_context, &staging->parts[index], &staging->answers[index],
                                    staging->group->members, staging->group->count, queue);
}

static void apply(struct job *job, struct device_queue *queue)
{
    struct apply_job *self = CONTAINER_OF(job, struct apply_job, job);
    self->is_applied = true;
    for (size_t i = self->first_part; i < self->end_part; i++) {
        struct part_answer *answer = &self->staging->answers[i];
        self->is_applied &= !answer->tensor.data || apply_answer(self->staging, i, queue);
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
    staging->applied = applied;
    staging->owner = owner;
    staging->is_applied = true;
    for (size_t next = 0; next < staging->part_count;) {
        struct apply_job *self = NEW(struct apply_job);
        *self = (struct apply_job){{apply, on_applied, "apply result"}, staging, next};
        for (size_t bytes = 0; next < staging->part_count && bytes < JOB_BYTES;
             next += 1 + staging->answers[next].joined) {
            if (staging->parts[next].is_blank)
                continue;
            struct part part = parts_join(&staging->parts[next], 1 + staging->answers[next].joined);
            bytes += part.count * sizeof(float);
            self->job.bundled = part.joined && bytes > JOB_BYTES ? (unsigned)(bytes / JOB_BYTES) - 1 : 0;
            answer_add_cost(&self->job, &part, &staging->answers[next]);
            if (staging->exchange)
                self->job.bytes += staging->exchange->applied_bytes(staging->exchange_context, &staging->parts[next],
                                                                    staging->group->count);
        }
        self->end_part = next;
        staging->running_jobs++;
        averaging_compute(staging->context, &self->job);
    }
}

void staging_free(struct staging *staging)
{
    for (size_t i = 0; i < staging->part_count; i++)
        payload_release(staging->answers[i].tensor.data);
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

void answer_set_check_cost(struct job *job, const struct part *part, const struct part_answer *answer)
{
    bool needs_decoding = answer->tensor.codec != CODEC_NONE && answer->tensor.codec != CODEC_FLOAT16;
    job->bytes = (double)answer->tensor.data->size;
    job->codec = answer->tensor.codec;
    job->coded_bytes = needs_decoding ? (double)(part->count * sizeof(float)) : 0;
    job->is_brief = !needs_decoding && answer->tensor.data->size <= BRIEF_CHECK_BYTES * (part->joined + 1);
    job->bundled = part->joined;
}

#include "api/task.h"

#include "base/machine.h"
#include "base/units.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define OPTIONS_MAX_BYTES 4096
#define WAIT_MAX_S 1e9

const char *apiary_version(void)
{
    return APIARY_VERSION;
}

void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

apiary_task *task_create(void)
{
    apiary_task *task = NEW(apiary_task);
    condition_init(&task->ended);
    pthread_mutex_init(&task->lock, NULL);
    task->references = 2;
    return task;
}

apiary_task *task_retain(apiary_task *task)
{
    pthread_mutex_lock(&task->lock);
    task->references++;
    pthread_mutex_unlock(&task->lock);
    return task;
}

void task_end(apiary_task *task, apiary_status status, const char *message)
{
    task->message = arena_print(&task->arena, "%s", message ? message : "");
    pthread_mutex_lock(&task->lock);
    task->status = status;
    pthread_cond_broadcast(&task->ended);
    pthread_mutex_unlock(&task->lock);
    apiary_release(task);
}

apiary_task *task_invalid(const char *message)
{
    apiary_task *task = task_create();
    task_end(task, APIARY_INVALID, message);
    return task;
}

apiary_bytes task_keep(apiary_task *task, struct span bytes)
{
    return (apiary_bytes){arena_copy(&task->arena, bytes).data, bytes.size};
}

const apiary_state_tensor *task_keep_tensors(apiary_task *task, const struct tensor_list *tensors)
{
    apiary_state_tensor *descriptions = ARENA_ARRAY(&task->arena, apiary_state_tensor, tensors->count);
    for (size_t i = 0; i < tensors->count; i++) {
        const struct tensor *tensor = &tensors->items[i];
        int64_t *shape = ARENA_ARRAY(&task->arena, int64_t, tensor->rank);
        for (unsigned axis = 0; axis < tensor->rank; axis++)
            shape[axis] = tensor->shape[axis];
        *ARRAY_APPEND(task->kept) = payload_retain(tensor->data);
        descriptions[i] = (apiary_state_tensor){(void *)slice_span(tensor->data->slices).data, shape, tensor->rank,
                                                dtype_name(tensor->dtype)};
    }
    return descriptions;
}

int64_t task_deadline_ns(double timeout_s)
{
    return machine_monotonic_ns() + to_ns(timeout_s >= 0 ? MIN(timeout_s, WAIT_MAX_S) : WAIT_MAX_S);
}

bool timeout_read(const char *name, double timeout_s, int64_t *timeout_ns, struct error *error)
{
    if (!(timeout_s >= 0 && timeout_s <= WAIT_MAX_S))
        return FAIL(error, "%s must be a positive number of seconds, and is %g", name, timeout_s);
    *timeout_ns = timeout_s > 0 ? to_ns(timeout_s) : *timeout_ns;
    return true;
}

apiary_status apiary_wait(apiary_task *task, double timeout_s)
{
    int64_t deadline_ns = task_deadline_ns(timeout_s);
    struct timespec deadline = {deadline_ns / NS_PER_S, deadline_ns % NS_PER_S};
    pthread_mutex_lock(&task->lock);
    while (task->status == APIARY_PENDING && timeout_s != 0 &&
           pthread_cond_timedwait(&task->ended, &task->lock, &deadline) != ETIMEDOUT)
        continue;
    apiary_status status = task->status;
    pthread_mutex_unlock(&task->lock);
    return status;
}

bool task_has_ended(const apiary_task *task)
{
    return apiary_wait((apiary_task *)task, 0) != APIARY_PENDING;
}

const char *apiary_message(const apiary_task *task)
{
    return task_has_ended(task) ? task->message : "";
}

apiary_bytes apiary_result(const apiary_task *task)
{
    return task_has_ended(task) ? task->result : (apiary_bytes){0};
}

const apiary_entry *apiary_entry_at(const apiary_task *get, size_t index)
{
    return task_has_ended(get) && index < get->entries.count ? &get->entries.items[index] : NULL;
}

const apiary_member *apiary_member_at(const apiary_task *step, size_t index)
{
    return task_has_ended(step) && index < step->members.count ? &step->members.items[index] : NULL;
}

void apiary_step_describe(const apiary_task *step, apiary_step_info *info)
{
    apiary_step_info ours = task_has_ended(step) ? step->step : (apiary_step_info){0};
    ours.plan = ours.plan ? ours.plan : "";
    ours.size = MIN(info->size, sizeof ours);
    memcpy(info, &ours, ours.size);
}

void apiary_release(apiary_task *task)
{
    if (!task)
        return;
    pthread_mutex_lock(&task->lock);
    unsigned references = --task->references;
    pthread_mutex_unlock(&task->lock);
    if (references > 0)
        return;
    pthread_mutex_destroy(&task->lock);
    pthread_cond_destroy(&task->ended);
    free(task->entries.items);
    free(task->members.items);
    free(task->donors.items);
    for (size_t i = 0; i < task->tensors.count; i++)
        payload_release(task->tensors.items[i].data);
    free(task->tensors.items);
    for (size_t i = 0; i < task->kept.count; i++)
        payload_release(task->kept.items[i]);
    free(task->kept.items);
    free(task->experts.items);
    free(task->replies.items);
    arena_free(&task->arena);
    free(task);
}

bool options_read(void *ours, size_t size, const void *theirs, struct error *error)
{
    size_t their_size = theirs ? *(const size_t *)theirs : 0;
    if (theirs && (their_size < sizeof their_size || their_size > OPTIONS_MAX_BYTES))
        return FAIL(error, "the options must start with their own size, as in {.size = sizeof options}");
    for (size_t i = size; i < their_size; i++)
        if (((const uint8_t *)theirs)[i])
            return FAIL(error, "an option is set that version %s of the library does not know", apiary_version());
    memset(ours, 0, size);
    if (theirs)
        memcpy(ours, theirs, MIN(size, their_size));
    return true;
}

void *error_export(const struct error *error, apiary_error *theirs)
{
    if (theirs)
        snprintf(theirs->message, sizeof theirs->message, "%s", error->message);
    return NULL;
}

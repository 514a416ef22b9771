// Implements the functions of apiary.h that say which state other peers get, and whether they do.
#include "api/averager.h"

struct sharing_call {
    apiary_averager *averager;
    bool is_allowed;
    double priority;
    struct caller_state state;
    const char *refusal;
    struct error error; // empty unless the call has failed
};

static bool conclude(struct sharing_call *call, apiary_error *error)
{
    caller_tensors_free(&call->state.tensors);
    if (call->error.message[0])
        error_export(&call->error, error);
    return !call->error.message[0];
}

static void allow(void *context)
{
    const struct sharing_call *call = context;
    averager_allow_sharing(call->averager->inner, call->is_allowed);
}

void apiary_allow_sharing(apiary_averager *averager, bool is_allowed)
{
    peer_run(averager->peer, allow, &(struct sharing_call){averager, .is_allowed = is_allowed});
}

static void set_priority(void *context)
{
    const struct sharing_call *call = context;
    averager_set_priority(call->averager->inner, call->priority);
}

void apiary_set_priority(apiary_averager *averager, double priority)
{
    peer_run(averager->peer, set_priority, &(struct sharing_call){averager, .priority = priority});
}

static void set_state(void *context)
{
    struct sharing_call *call = context;
    const struct caller_state *state = &call->state;
    if (call->averager->request != REQUESTS_OFF)
        error_set(&call->error, "this averager gives its whole state on request, so it can have no further state");
    else if (!call->averager->is_locked)
        error_set(&call->error, "the state can be set only under apiary_lock");
    else
        averager_set_state(call->averager->inner, state->metadata, state->tensors.items, state->tensors.count);
}

bool apiary_set_state(apiary_averager *averager, const apiary_state *state, apiary_error *error)
{
    struct sharing_call call = {averager};
    if (caller_state_borrow(&call.state, state, &averager->averaged, &call.error))
        peer_run(averager->peer, set_state, &call);
    return conclude(&call, error);
}

void end_waiting(apiary_task **task, apiary_status status, const char *message)
{
    if (*task)
        task_end(*task, status, message);
    *task = NULL;
}

static void tell_of_request(apiary_averager *averager)
{
    if (averager->request != REQUEST_WAITING || !averager->awaiting_request)
        return;
    averager->request = REQUEST_TOLD;
    end_waiting(&averager->awaiting_request, APIARY_DONE, NULL);
}

static void on_asked(void *context)
{
    apiary_averager *averager = context;
    averager->request = REQUEST_WAITING;
    tell_of_request(averager);
}

void sharing_begin_requests(apiary_averager *averager)
{
    averager->request = REQUEST_NONE;
    averager_ask_for_state(averager->inner, on_asked, averager);
}

static void begin_awaiting(void *context)
{
    const struct averager_call *call = context;
    apiary_averager *averager = call->averager;
    if (averager->request == REQUESTS_OFF) {
        task_end(call->task, APIARY_INVALID, "the averager was created without gives_state_on_request");
    } else if (averager->request == REQUEST_TOLD) {
        task_end(call->task, APIARY_INVALID, "the last request has not been answered");
    } else if (averager->awaiting_request) {
        task_end(call->task, APIARY_INVALID, "another task waits for the next request already");
    } else {
        averager->awaiting_request = call->task;
        tell_of_request(averager);
    }
}

apiary_task *apiary_await_state_request(apiary_averager *averager)
{
    return run_task(averager, begin_awaiting, NULL);
}

static void answer(void *context)
{
    struct sharing_call *call = context;
    const struct caller_state *state = &call->state;
    if (call->averager->request != REQUEST_TOLD) {
        error_set(&call->error, "no download has asked for the state; see apiary_await_state_request");
        return;
    }
    call->averager->request = REQUEST_NONE;
    if (call->refusal)
        averager_withhold_state(call->averager->inner, call->refusal);
    else
        averager_give_state(call->averager->inner, state->metadata, state->tensors.items, state->tensors.count);
}

bool apiary_give_state(apiary_averager *averager, const apiary_state *state, apiary_error *error)
{
    struct sharing_call call = {averager};
    if (!caller_state_copy(&call.state, state, &call.error))
        call.refusal = call.error.message;
    peer_run(averager->peer, answer, &call);
    return conclude(&call, error);
}

void apiary_withhold_state(apiary_averager *averager, const char *reason)
{
    struct error refusal; // which cuts a long text short
    error_set(&refusal, "%s", reason && *reason ? reason : "its owner has withheld the state");
    peer_run(averager->peer, answer, &(struct sharing_call){averager, .refusal = refusal.message});
}

static void on_may_read(void *context)
{
    end_waiting(&((apiary_averager *)context)->awaiting_read, APIARY_DONE, NULL);
}

static void begin_reading(void *context)
{
    const struct averager_call *call = context;
    if (call->averager->has_reader) {
        task_end(call->task, APIARY_INVALID, "the tensors have a reader already");
        return;
    }
    call->averager->has_reader = true;
    call->averager->awaiting_read = call->task;
    averager_lock_reading(call->averager->inner, on_may_read, call->averager);
}

apiary_task *apiary_lock_reading(apiary_averager *averager)
{
    return run_task(averager, begin_reading, NULL);
}

static void unlock_reading(void *context)
{
    apiary_averager *averager = context;
    if (!averager->has_reader)
        return;
    averager->has_reader = false;
    end_waiting(&averager->awaiting_read, APIARY_FAILED, "it was cancelled");
    averager_unlock_reading(averager->inner);
}

void apiary_unlock_reading(apiary_averager *averager)
{
    peer_run(averager->peer, unlock_reading, averager);
}

void sharing_dismiss_owner(apiary_averager *averager, const char *reason)
{
    end_waiting(&averager->awaiting_request, APIARY_FAILED, reason);
    end_waiting(&averager->awaiting_read, APIARY_FAILED, reason);
    end_waiting(&averager->locking, APIARY_FAILED, reason);
    unlock_reading(averager);
}

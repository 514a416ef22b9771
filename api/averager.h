// The library's averager. averager.c creates, locks and closes it, step.c and download.c run its work, and sharing.c
// gives its state to other peers.
#pragma once

#include "api/peer.h"
#include "api/tensors.h"
#include "net/averaging/averager.h"

struct apiary_averager {
    apiary_peer *peer;
    struct averager *inner;
    struct caller_tensors averaged;
    bool has_no_values;

    // Only the peer's thread may use the rest.
    struct list link;
    char *prefix;
    apiary_task *running; // a step, a download or a lock
    apiary_task *closing;
    bool is_locked, is_closed;

    bool awaits_trigger;  // the running step does, and so the tensors may be locked
    apiary_task *locking; // such a lock, until it is granted
    bool has_trigger;     // which waits for the tensors to be unlocked
    double trigger_weight;

    handle download_timer;
    bool has_timed_out;

    enum {
        REQUESTS_OFF,
        REQUEST_NONE,
        REQUEST_WAITING, // a download wants the state, and the owner has not been told
        REQUEST_TOLD,
    } request;
    apiary_task *awaiting_request, *awaiting_read;
    bool has_reader; // that holds the read lock or waits for it
};

struct averager_call {
    apiary_averager *averager;
    apiary_task *task;
    const void *argument;
};

// Runs `begin` on the peer's thread, with a struct averager_call that has a new task.
apiary_task *run_task(apiary_averager *averager, void (*begin)(void *call), const void *argument);

// The rest belongs on the peer's thread.

// Makes the task the running one. If the averager is busy or locked, ends the task and returns false.
bool begin_running(const struct averager_call *call);
void end_running(apiary_averager *averager, apiary_status status, const char *message);
// Ends a task that may be NULL, and forgets it.
void end_waiting(apiary_task **task, apiary_status status, const char *message);
void trigger_if_due(apiary_averager *averager);
// From now on, downloads get only what the owner answers.
void sharing_begin_requests(apiary_averager *averager);
// Fails the tasks that wait for a request or for the read lock, and takes that lock back.
void sharing_dismiss_owner(apiary_averager *averager, const char *reason);

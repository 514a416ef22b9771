// A queue of tasks that any thread may post to and one thread runs.
#pragma once

#include "base/error.h"
#include "base/scheduler.h"

#include <pthread.h>

struct mailbox {
    pthread_mutex_t lock;
    struct list tasks;
    bool is_signalled;   // the eventfd has been written since the last mailbox_run began
    int wake_descriptor; // an eventfd that is never read, so watch it edge-triggered
};

bool mailbox_open(struct mailbox *mailbox, struct error *error);
void mailbox_close(struct mailbox *mailbox);

// Does nothing if the task is in this mailbox already. It must not be in a scheduler or in another mailbox.
void mailbox_post(struct mailbox *mailbox, struct task *task);
void mailbox_withdraw(struct mailbox *mailbox, struct task *task);
// Runs the tasks that are there now. Later ones signal the descriptor again.
void mailbox_run(struct mailbox *mailbox);

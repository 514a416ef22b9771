// A queue of tasks that any thread may post to and one thread runs.
#pragma once

#include "base/error.h"
#include "base/scheduler.h"

#include <pthread.h>

struct mailbox {
    pthread_mutex_t lock;
    struct list tasks;
    bool is_signalled;   // since the latest mailbox_run began
    int wake_descriptor; // an eventfd that is never read, so watch it edge-triggered
};

bool mailbox_open(struct mailbox *mailbox, struct error *error);
void mailbox_close(struct mailbox *mailbox);

// Does nothing to a task that waits here already. The task must not be on an scheduler or in another mailbox.
void mailbox_post(struct mailbox *mailbox, struct task *task);
void mailbox_withdraw(struct mailbox *mailbox, struct task *task);
// Runs the tasks that are there now. Later ones signal the descriptor again.
void mailbox_run(struct mailbox *mailbox);

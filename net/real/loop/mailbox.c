#include "net/real/loop/mailbox.h"

#include <errno.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

bool mailbox_open(struct mailbox *mailbox, struct error *error)
{
    *mailbox =
        (struct mailbox){.lock = PTHREAD_MUTEX_INITIALIZER, .wake_descriptor = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
    list_init(&mailbox->tasks);
    return mailbox->wake_descriptor >= 0 || FAIL(error, "cannot create an eventfd: %s", strerror(errno));
}

void mailbox_close(struct mailbox *mailbox)
{
    close(mailbox->wake_descriptor);
    pthread_mutex_destroy(&mailbox->lock);
}

void mailbox_post(struct mailbox *mailbox, struct task *task)
{
    pthread_mutex_lock(&mailbox->lock);
    bool is_new = !list_is_linked(&task->ready), signals = is_new && !mailbox->is_signalled;
    if (is_new)
        list_append(&mailbox->tasks, &task->ready);
    mailbox->is_signalled |= signals;
    pthread_mutex_unlock(&mailbox->lock);
    if (signals) // outside the lock, because the woken thread takes that first
        eventfd_write(mailbox->wake_descriptor, 1);
}

void mailbox_withdraw(struct mailbox *mailbox, struct task *task)
{
    pthread_mutex_lock(&mailbox->lock);
    list_remove(&task->ready);
    pthread_mutex_unlock(&mailbox->lock);
}

void mailbox_run(struct mailbox *mailbox)
{
    struct task end = {0};
    pthread_mutex_lock(&mailbox->lock);
    mailbox->is_signalled = false;
    list_append(&mailbox->tasks, &end.ready);
    for (struct task *task; (task = LIST_POP(&mailbox->tasks, struct task, ready)) != &end;) {
        pthread_mutex_unlock(&mailbox->lock);
        task->run(task);
        pthread_mutex_lock(&mailbox->lock);
    }
    pthread_mutex_unlock(&mailbox->lock);
}

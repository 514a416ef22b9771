#include "net/averaging/tensor_lock.h"

void tensor_lock_init(struct tensor_lock *lock)
{
    *lock = (struct tensor_lock){0};
    list_init(&lock->waiting_readers);
}

void tensor_lock_read(struct tensor_lock *lock, struct read_lock_request *request)
{
    if (lock->has_writer) {
        list_append(&lock->waiting_readers, &request->link);
        return;
    }
    lock->reader_count++;
    request->granted(request);
}

static void grant_writer_if_free(struct tensor_lock *lock)
{
    void (*granted)(void *) = lock->writer_granted;
    if (!granted || lock->reader_count)
        return;
    lock->writer_granted = NULL;
    granted(lock->writer_context);
}

void tensor_lock_write(struct tensor_lock *lock, void (*granted)(void *context), void *context)
{
    lock->has_writer = true;
    lock->writer_granted = granted;
    lock->writer_context = context;
    grant_writer_if_free(lock);
}

void tensor_unlock_read(struct tensor_lock *lock)
{
    lock->reader_count--;
    grant_writer_if_free(lock);
}

void tensor_unlock_write(struct tensor_lock *lock)
{
    lock->has_writer = lock->writer_is_busy = false;
    for (struct read_lock_request *request;
         (request = LIST_POP(&lock->waiting_readers, struct read_lock_request, link));)
        tensor_lock_read(lock, request);
}

// A readers-writer lock on an averager's tensors, with callbacks in place of blocking. The readers are copies of the
// state for other peers' downloads. The one writer is an all-reduce, a download or the tensors' owner.
#pragma once

#include "base/list.h"

struct read_lock_request {
    struct list link; // in the lock's waiting readers; remove it to give up
    void (*granted)(struct read_lock_request *request);
};

struct tensor_lock {
    struct list waiting_readers;
    unsigned reader_count;
    bool has_writer;     // one that holds the lock or waits for it
    bool writer_is_busy; // it is sure to finish by itself, so readers may wait for it without a deadline
    void (*writer_granted)(void *context); // NULL unless a writer waits
    void *writer_context;
};

void tensor_lock_init(struct tensor_lock *lock);
// In both of these, the callback runs at once if the lock is free. New readers wait behind a writer.
void tensor_lock_read(struct tensor_lock *lock, struct read_lock_request *request);
void tensor_lock_write(struct tensor_lock *lock, void (*granted)(void *context), void *context);
void tensor_unlock_read(struct tensor_lock *lock);
void tensor_unlock_write(struct tensor_lock *lock);

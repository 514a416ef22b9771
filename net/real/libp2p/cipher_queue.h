// Parallel encryption: encrypts or decrypts one direction's records in batches, and returns the results in order. A
// batch may go to a spare I/O thread (a "helper"), so that one busy connection uses several cores. Only the thread that
// owns the socket half may call these functions.
#pragma once

#include "net/real/libp2p/records.h"
#include "net/real/loop/socket_half.h"

// A batch is small enough that its ciphertext stays in the cache between the cipher and the kernel's copy.
#define CIPHER_BATCH_RECORDS 4

struct cipher_queue {
    struct socket_half *half; // a writing half encrypts, and a reading half decrypts
    struct cipher cipher;
    struct list batches; // not yet collected, the oldest first
    unsigned batch_count;
    bool takes_no_help;
    atomic_size_t helped_batches; // the total given to helpers; any thread may read it
};

void cipher_queue_init(struct cipher_queue *queue, struct socket_half *half);
// Call socket_half_quiesce first.
void cipher_queue_free(struct cipher_queue *queue);

// Consumes `input`, which holds or will make `record_count` records, and then collects. `helper` does the work, or the
// calling thread if it is NULL. This and cipher_queue_collect return false if a record is forged or OpenSSL fails.
bool cipher_queue_add(struct cipher_queue *queue, struct rope *output, struct rope *input, size_t record_count,
                      struct io_thread *helper);
// Appends the finished results that are next in order. The half is woken when there are more.
bool cipher_queue_collect(struct cipher_queue *queue, struct rope *output);

bool cipher_queue_is_full(const struct cipher_queue *queue);
// Returns a helper for the next batch if the half's own thread is the bottleneck and another is spare, and else NULL.
// `burst_bytes` is what the half has moved since it last had to wait.
struct io_thread *cipher_queue_find_helper(const struct cipher_queue *queue, size_t burst_bytes);

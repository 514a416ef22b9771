// Seals or opens one direction's records in batches, and gives the results back in order. A batch may go to a spare I/O
// thread, so that one busy connection uses several cores. Only the owner of the socket half calls these.
#pragma once

#include "net/real/libp2p/records.h"
#include "net/real/loop/socket_half.h"

// Small enough that the ciphertext stays in the cache between the cipher and the kernel's copy.
#define CIPHER_BATCH_RECORDS 4

struct cipher_queue {
    struct socket_half *half; // a writer seals, and a reader opens
    struct cipher cipher;
    struct list batches; // that have not been collected, the oldest first
    unsigned batch_count;
    bool takes_no_help;
    atomic_size_t helped_batches; // ever given to other threads; any thread may look
};

void cipher_queue_init(struct cipher_queue *queue, struct socket_half *half);
// The half must have settled.
void cipher_queue_free(struct cipher_queue *queue);

// Empties `input`, which has or makes that many records. `helper` does the work, or with NULL the caller does. Then it
// collects. These two are false if a record is forged or OpenSSL fails.
bool cipher_queue_add(struct cipher_queue *queue, struct rope *output, struct rope *input, size_t record_count,
                      struct io_thread *helper);
// Appends the results that are next in order. The half is woken when there are more.
bool cipher_queue_collect(struct cipher_queue *queue, struct rope *output);

bool cipher_queue_is_full(const struct cipher_queue *queue);
// A thread for the next batch, if the half is limited by its own thread and another is spare; else NULL. `burst_bytes`
// is what the half has moved since it last had to wait.
struct io_thread *cipher_queue_find_helper(const struct cipher_queue *queue, size_t burst_bytes);

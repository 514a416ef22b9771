#include "net/real/libp2p/cipher_queue.h"

#include "net/real/loop/io_balance.h"

#include <stdlib.h>

#define BATCHES_MAX 12
// A shorter burst is over before another thread has woken up.
#define HELPED_BURST_BYTES (1 * MIB)

struct cipher_batch {
    struct task task;
    struct list in_queue;
    struct socket_half *half;
    struct cipher cipher; // used only by a helper
    struct rope input, output;
    bool is_valid;
    atomic_bool is_done; // once set, the helper no longer touches the batch
};

static bool transform(struct socket_half *half, struct cipher *cipher, struct rope *output, struct rope *input)
{
    return half->ops->writes ? records_seal(cipher, output, input)
                             : records_open(cipher, output, input, &io_pool_current(half->pool)->plain);
}

static void help(struct task *task)
{
    struct cipher_batch *batch = CONTAINER_OF(task, struct cipher_batch, task);
    struct socket_half *half = batch->half;
    batch->is_valid = transform(half, &batch->cipher, &batch->output, &batch->input);
    cipher_free(&batch->cipher);
    io_pool_current(half->pool)->cipher_batches--;
    batch->is_done = true;
    socket_half_end_help(half);
}

static void free_batch(struct cipher_queue *queue, struct cipher_batch *batch)
{
    list_remove(&batch->in_queue);
    queue->batch_count--;
    rope_clear(&batch->output);
    free(batch);
}

// A failed batch stays at the front, so that no later batch is ever returned.
bool cipher_queue_collect(struct cipher_queue *queue, struct rope *output)
{
    LIST_EACH (batch, &queue->batches, struct cipher_batch, in_queue) {
        if (!batch->is_done)
            break;
        if (!batch->is_valid)
            return false;
        rope_move(output, &batch->output, batch->output.size);
        free_batch(queue, batch);
    }
    return true;
}

bool cipher_queue_add(struct cipher_queue *queue, struct rope *output, struct rope *input, size_t record_count,
                      struct io_thread *helper)
{
    if (!helper && queue->batch_count == 0)
        return transform(queue->half, &queue->cipher, output, input);
    struct cipher_batch *batch = NEW(struct cipher_batch);
    batch->task.run = help;
    batch->half = queue->half;
    list_append(&queue->batches, &batch->in_queue);
    queue->batch_count++;
    if (helper) {
        rope_move(&batch->input, input, input->size);
        cipher_split_off(&queue->cipher, &batch->cipher, record_count);
        helper->cipher_batches++;
        queue->helped_batches++;
        socket_half_begin_help(queue->half);
        mailbox_post(&helper->mailbox, &batch->task);
    } else {
        batch->is_valid = transform(queue->half, &queue->cipher, &batch->output, input);
        batch->is_done = true;
    }
    return cipher_queue_collect(queue, output);
}

bool cipher_queue_is_full(const struct cipher_queue *queue)
{
    return queue->batch_count >= BATCHES_MAX;
}

struct io_thread *cipher_queue_find_helper(const struct cipher_queue *queue, size_t burst_bytes)
{
    bool is_limited = burst_bytes >= HELPED_BURST_BYTES || queue->batch_count > 0;
    return is_limited && !queue->takes_no_help && !cipher_queue_is_full(queue)
               ? io_balance_spare_thread(queue->half->pool)
               : NULL;
}

void cipher_queue_init(struct cipher_queue *queue, struct socket_half *half)
{
    *queue = (struct cipher_queue){half};
    list_init(&queue->batches);
}

void cipher_queue_free(struct cipher_queue *queue)
{
    LIST_EACH (batch, &queue->batches, struct cipher_batch, in_queue)
        free_batch(queue, batch);
    cipher_free(&queue->cipher);
}

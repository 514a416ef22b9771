#include "net/real/loop/socket_writer.h"

#include "net/real/libp2p/connection.h"

#include <errno.h>

#define SEALED_WRITE_BYTES (CIPHER_BATCH_RECORDS * RECORD_PLAIN_MAX_BYTES)
#define PLAIN_WRITE_BYTES (1 * MIB)
// Refill only when less than this share of the send limit is unwritten. Behind a longer remainder, new data would just
// go cold in the cache. A shorter remainder should share its packet with new data.
#define REFILL_DIVISOR 4
// Helper threads encrypt no further ahead of the socket than this.
#define SEALED_AHEAD_BYTES (1 * MIB)
#define WRITE_SLICES_MAX 64

static struct connection *connection_of(struct socket_half *half)
{
    return CONTAINER_OF(half, struct connection, writer.half);
}

void socket_writer_start_encrypting(struct connection *connection)
{
    rope_move(&connection->writer.unwritten, &connection->output, connection->output.size);
}

static size_t batch_bytes(const struct connection *connection)
{
    const struct send_limit *limit = &connection->writer.limit;
    size_t most_bytes = connection->encrypted ? SEALED_WRITE_BYTES : PLAIN_WRITE_BYTES;
    return send_limit_binds(limit) ? MIN(limit->bytes, most_bytes) : most_bytes;
}

// Takes the next frames from yamux, and encrypts them here or has `helper` do it. Returns false if there were none.
static bool refill(struct connection *connection, struct io_thread *helper)
{
    struct socket_writer *writer = &connection->writer;
    struct rope plain = {0};
    pthread_mutex_lock(&connection->lock);
    if (!connection->is_pinned && !connection->fault)
        yamux_write(connection, batch_bytes(connection));
    rope_move(&plain, &connection->output, connection->output.size);
    writer->batches_taken += plain.size > 0;
    bool is_urgent = connection->yamux.is_urgent;
    pthread_mutex_unlock(&connection->lock);
    if (plain.size == 0)
        return false;
    if (is_urgent)
        connection_report_soon(connection);
    if (!connection->encrypted)
        rope_move(&writer->unwritten, &plain, plain.size);
    else if (!cipher_queue_add(&writer->queue, &writer->unwritten, &plain, records_needed_for(plain.size),
                               plain.size > RECORD_PLAIN_MAX_BYTES ? helper : NULL))
        connection_fail(connection, "OpenSSL cannot encrypt");
    return true;
}

// Helper threads get their batches first, so that they work while this thread encrypts or writes.
static bool prepare(struct connection *connection)
{
    struct socket_writer *writer = &connection->writer;
    if (!cipher_queue_collect(&writer->queue, &writer->unwritten))
        connection_fail(connection, "OpenSSL cannot encrypt");
    bool has_more = true;
    for (struct io_thread *helper; has_more && connection->encrypted && !connection->is_pinned &&
                                   writer->unwritten.size < SEALED_AHEAD_BYTES &&
                                   (helper = cipher_queue_find_helper(&writer->queue, writer->burst_bytes));)
        has_more = refill(connection, helper);
    if (has_more && writer->unwritten.size < writer->limit.bytes / REFILL_DIVISOR)
        has_more = !cipher_queue_is_full(&writer->queue) && refill(connection, NULL);
    return has_more;
}

// Calls sendmsg for the unwritten slices, up to the first that is better sent by zero copy.
static ssize_t send_copy(struct socket_writer *writer, size_t *offered_bytes)
{
    struct rope *unwritten = &writer->unwritten;
    struct iovec pieces[WRITE_SLICES_MAX];
    struct msghdr message = {.msg_iov = pieces};
    int flags = MSG_NOSIGNAL;
    for (uint32_t i = unwritten->first; i < unwritten->end && message.msg_iovlen < WRITE_SLICES_MAX; i++) {
        if (zero_copy_wants(&writer->zero_copy, &unwritten->slices[i])) {
            flags |= MSG_MORE;
            break;
        }
        struct span bytes = slice_span(&unwritten->slices[i]);
        pieces[message.msg_iovlen++] = (struct iovec){(void *)bytes.data, bytes.size};
        *offered_bytes += bytes.size;
    }
    // The kernel checks its limit only when it starts a packet, and would otherwise add up to 64 KiB to the last one.
    if (send_limit_binds(&writer->limit) && *offered_bytes >= writer->limit.bytes / 2)
        flags |= MSG_EOR;
    return sendmsg(writer->half.descriptor, &message, flags);
}

// Returns the number of bytes written.
static size_t write_some(struct socket_writer *writer)
{
    struct rope *unwritten = &writer->unwritten;
    size_t offered = 0;
    ssize_t result = zero_copy_take(&writer->zero_copy, &unwritten->slices[unwritten->first])
                         ? zero_copy_send(&writer->zero_copy, writer->half.descriptor, &offered)
                         : send_copy(writer, &offered);
    size_t written = (size_t)MAX(result, 0);
    if ((result < 0 && errno != EAGAIN && errno != EINTR) ||
        (written < offered && !socket_half_watch(&writer->half, true)))
        writer->failure = describe_errno(errno);
    rope_drop(unwritten, written);
    send_limit_count(&writer->limit, writer->half.descriptor, written, written < offered);
    writer->burst_bytes = written < offered ? 0 : writer->burst_bytes + written;
    return written;
}

static bool may_write(const struct socket_writer *writer)
{
    return !writer->failure && !socket_half_is_watched(&writer->half);
}

static void finish_connecting(struct connection *connection)
{
    int cause = 0;
    socklen_t size = sizeof cause;
    if (getsockopt(connection->writer.half.descriptor, SOL_SOCKET, SO_ERROR, &cause, &size) == 0 && cause)
        connection_fail(connection, describe_errno(cause));
    connection->writer.is_connecting = false;
}

static void run(struct socket_half *half)
{
    struct connection *connection = connection_of(half);
    struct socket_writer *writer = &connection->writer;
    if (writer->is_connecting && may_write(writer))
        finish_connecting(connection);
    if (may_write(writer))
        send_limit_resume(&writer->limit);
    size_t total_bytes = 0;
    while (may_write(writer) && !connection->fault) {
        if (total_bytes >= TURN_BYTES) {
            socket_half_wake(half);
            break;
        }
        bool has_more = prepare(connection);
        if (writer->unwritten.size) {
            total_bytes += write_some(writer);
        } else if (!has_more) {
            writer->burst_bytes = 0;
            break;
        }
    }
    if (writer->queue.batch_count == 0 && (connection->encrypted || writer->unwritten.size == 0))
        writer->batches_released = writer->batches_taken;
    if (writer->failure)
        connection_close_soon(connection);
    connection_count_traffic(connection, &writer->load, total_bytes);
}

void socket_writer_finish(struct connection *connection)
{
    struct socket_writer *writer = &connection->writer;
    if (send_limit_binds(&writer->limit) && !writer->is_connecting) {
        send_limit_lift(&writer->limit, writer->half.descriptor);
        socket_half_watch(&writer->half, false);
    }
    while (may_write(writer)) {
        prepare(connection);
        if (writer->unwritten.size == 0)
            return;
        write_some(writer);
    }
}

static void report(struct socket_half *half)
{
    connection_report(connection_of(half));
}

void socket_writer_init(struct connection *connection, int descriptor, bool is_connecting)
{
    static const struct socket_half_ops OPS = {.writes = true, .run = run, .report = report};
    struct socket_writer *writer = &connection->writer;
    socket_half_init(&writer->half, &OPS, &connection->peer->loop->io, &connection->reader.half, descriptor);
    cipher_queue_init(&writer->queue, &writer->half);
    send_limit_init(&writer->limit, descriptor);
    writer->load.half = &writer->half;
    writer->is_connecting = is_connecting;
    socket_half_watch(&writer->half, is_connecting);
}

void socket_writer_free(struct socket_writer *writer)
{
    socket_half_close(&writer->half);
    cipher_queue_free(&writer->queue);
    zero_copy_close(&writer->zero_copy);
    rope_clear(&writer->unwritten);
}

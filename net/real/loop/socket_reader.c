#include "net/real/loop/socket_reader.h"

#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/upgrade.h"

#include <errno.h>

#define READ_MIN_BYTES (32 * KIB)
// Between two direct reads, only this much is read: enough for the headers between two messages. Any bytes of the
// second message that come along must be copied.
#define HEADERS_READ_BYTES (4 * KIB)
// Credit holds streams back, so output can pile up this far only as answers to a peer that sends and never reads.
#define OUTPUT_MAX_BYTES (4 * MIB)
// The limit on queued bytes is checked on the loop's thread. Another thread reads no further ahead of it than this.
#define UNREPORTED_MAX_BYTES (4 * MIB)
// The most that a socket buffer is likely to hold.
#define LAST_READ_BYTES (8 * MIB)

static struct connection *connection_of(struct socket_half *half)
{
    return CONTAINER_OF(half, struct connection, reader.half);
}

// The `direct_bytes` that precede the input have been read straight into the slice from yamux_begin_direct_read.
static void parse(struct connection *connection, size_t direct_bytes)
{
    struct socket_reader *reader = &connection->reader;
    if (connection->upgrade && !connection->fault)
        upgrade_advance(connection);
    if (connection->upgrade)
        return;
    pthread_mutex_lock(&connection->lock);
    yamux_end_direct_read(connection, direct_bytes);
    yamux_read(connection, &reader->input);
    connection->yamux.unreported_bytes += reader->unreported_bytes;
    reader->unreported_bytes = 0;
    if (connection->output.size > OUTPUT_MAX_BYTES)
        connection_fail(connection, "the peer sends but does not read");
    bool is_urgent = connection->yamux.is_urgent || connection->yamux.unreported_bytes >= UNREPORTED_MAX_BYTES / 2;
    if (connection->yamux.unreported_bytes >= UNREPORTED_MAX_BYTES)
        reader->is_paused = true;
    pthread_mutex_unlock(&connection->lock);
    if (is_urgent)
        connection_report_soon(connection);
}

static void decrypt(struct connection *connection, struct slice bytes, bool may_get_help)
{
    struct socket_reader *reader = &connection->reader;
    struct rope sealed = {0};
    size_t count = records_split(&reader->splitter, &sealed, bytes);
    struct io_thread *helper = may_get_help ? cipher_queue_find_helper(&reader->queue, reader->burst_bytes) : NULL;
    if (count && !cipher_queue_add(&reader->queue, &reader->input, &sealed, count, helper))
        reader->has_forgery = true;
    size_t partial_bytes = reader->splitter.partial ? reader->splitter.partial->capacity : 0;
    reader->unreported_bytes += partial_bytes - MIN(partial_bytes, reader->partial_bytes);
    reader->partial_bytes = partial_bytes;
}

void socket_reader_start_decrypting(struct connection *connection)
{
    struct rope *input = &connection->reader.input;
    struct slice early = {block_allocate(input->size), 0, input->size};
    rope_drop(input, rope_peek(input, early.block->data, early.size));
    decrypt(connection, early, false);
    block_release(early.block);
}

// Fills `destination` and then `room`, and returns the number of bytes.
static size_t receive(struct socket_reader *reader, struct slice destination, struct slice room)
{
    struct iovec pieces[] = {{destination.size ? destination.block->data + destination.offset : NULL, destination.size},
                             {room.block->data + room.offset, room.size}};
    ssize_t result = destination.size
                         ? recvmsg(reader->half.descriptor, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 2}, 0)
                         : recv(reader->half.descriptor, pieces[1].iov_base, room.size, 0);
    if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR))
        reader->end = result ? describe_errno(errno) : "the peer closed the connection";
    size_t size = (size_t)MAX(result, 0);
    reader->burst_bytes = size == destination.size + room.size ? reader->burst_bytes + size : 0;
    return size;
}

// The ciphertext goes into a block that stays in the cache. The cipher then writes to new memory, and its arithmetic
// hides those cache misses, which the kernel's copy would have to wait for.
static size_t read_sealed(struct connection *connection, struct io_thread *thread)
{
    struct slice room = read_buffer_room(&thread->sealed, READ_MIN_BYTES);
    room.size = MIN(room.size, CIPHER_BATCH_RECORDS * RECORD_MAX_BYTES);
    size_t size = receive(&connection->reader, (struct slice){0}, room);
    if (size == 0)
        return 0;
    bool has_backlog = size == room.size && !connection->is_pinned;
    decrypt(connection, read_buffer_commit(&thread->sealed, size), has_backlog);
    parse(connection, 0);
    return size;
}

static size_t read_plain(struct connection *connection, struct io_thread *thread)
{
    struct socket_reader *reader = &connection->reader;
    struct slice room = read_buffer_room(&thread->plain, READ_MIN_BYTES),
                 destination = yamux_begin_direct_read(connection);
    if (destination.size || reader->expects_direct_read)
        room.size = HEADERS_READ_BYTES;
    size_t size = receive(reader, destination, room), direct_bytes = MIN(size, destination.size);
    if (size)
        reader->expects_direct_read = direct_bytes || (reader->expects_direct_read && size < room.size);
    rope_append_slice(&reader->input, read_buffer_commit(&thread->plain, size - direct_bytes));
    if (size || destination.size)
        parse(connection, direct_bytes);
    return size;
}

static bool may_read(const struct connection *connection)
{
    const struct socket_reader *reader = &connection->reader;
    return !connection->fault && !reader->end && !reader->has_forgery && !reader->is_paused &&
           !cipher_queue_is_full(&reader->queue);
}

static size_t read_up_to(struct connection *connection, size_t limit_bytes)
{
    struct socket_reader *reader = &connection->reader;
    struct io_thread *thread = io_pool_current(reader->half.pool);
    if (reader->queue.batch_count && !connection->fault) {
        if (!cipher_queue_collect(&reader->queue, &reader->input))
            reader->has_forgery = true;
        parse(connection, 0);
    }
    size_t total_bytes = 0;
    while (may_read(connection) && total_bytes < limit_bytes) {
        total_bytes += (connection->encrypted ? read_sealed : read_plain)(connection, thread);
        if (!reader->burst_bytes)
            break;
        if (is_loop_thread())
            connection_report(connection);
    }
    if (reader->has_forgery || (reader->end && reader->queue.batch_count == 0))
        connection_fail(connection, reader->has_forgery ? "a record failed its integrity check" : reader->end);
    return total_bytes;
}

static void run(struct socket_half *half)
{
    struct connection *connection = connection_of(half);
    size_t moved_bytes = read_up_to(connection, TURN_BYTES);
    if (!socket_half_watch(half, may_read(connection)))
        connection_fail(connection, describe_errno(errno));
    connection_count_traffic(connection, &connection->reader.load, moved_bytes);
}

void socket_reader_finish(struct connection *connection)
{
    connection_report(connection);
    read_up_to(connection, LAST_READ_BYTES);
}

static void report(struct socket_half *half)
{
    connection_report(connection_of(half));
}

void socket_reader_init(struct connection *connection, int descriptor)
{
    static const struct socket_half_ops OPS = {.run = run, .report = report};
    struct socket_reader *reader = &connection->reader;
    socket_half_init(&reader->half, &OPS, &connection->peer->loop->io, &connection->writer.half, descriptor);
    cipher_queue_init(&reader->queue, &reader->half);
    reader->load.half = &reader->half;
    socket_half_watch(&reader->half, true);
}

void socket_reader_free(struct socket_reader *reader)
{
    socket_half_close(&reader->half);
    cipher_queue_free(&reader->queue);
    block_release(reader->splitter.partial);
    rope_clear(&reader->input);
}

#include "net/real/loop/socket_reader.h"

#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/upgrade.h"

#include <errno.h>

#define READ_MIN_BYTES (32 * KIB)
// Enough for what lies between two messages that have places. Whatever of the second comes along must be copied.
#define HEADERS_READ_BYTES (4 * KIB)
// Streams are held back by credit, so only answers to a peer that sends and never reads can pile up like this.
#define OUTPUT_MAX_BYTES (4 * MIB)
// The limit on queued bytes is checked on the loop's thread. Another thread reads no further ahead of it than this.
#define UNREPORTED_MAX_BYTES (4 * MIB)
// The most that a socket buffer is likely to hold.
#define LAST_READ_BYTES (8 * MIB)

static struct connection *connection_of(struct socket_half *half)
{
    return CONTAINER_OF(half, struct connection, reader.half);
}

// `placed_bytes` have been read straight into the place that yamux_begin_placing gave, ahead of the input.
static void parse(struct connection *connection, size_t placed_bytes)
{
    struct socket_reader *reader = &connection->reader;
    if (connection->upgrade && !connection->fault)
        upgrade_advance(connection);
    if (connection->upgrade)
        return;
    pthread_mutex_lock(&connection->lock);
    yamux_end_placing(connection, placed_bytes);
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

// Fills `place` and then `room`, and gives the number of bytes.
static size_t receive(struct socket_reader *reader, struct slice place, struct slice room)
{
    struct iovec pieces[] = {{place.size ? place.block->data + place.offset : NULL, place.size},
                             {room.block->data + room.offset, room.size}};
    ssize_t result = place.size
                         ? recvmsg(reader->half.descriptor, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 2}, 0)
                         : recv(reader->half.descriptor, pieces[1].iov_base, room.size, 0);
    if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR))
        reader->end = result ? describe_errno(errno) : "the peer closed the connection";
    size_t size = (size_t)MAX(result, 0);
    reader->burst_bytes = size == place.size + room.size ? reader->burst_bytes + size : 0;
    return size;
}

// The ciphertext goes into a block that stays in the cache. The cipher then writes to new memory, and its arithmetic
// hides those misses, which the kernel's copy would have to wait for.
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
    struct slice room = read_buffer_room(&thread->plain, READ_MIN_BYTES), place = yamux_begin_placing(connection);
    if (place.size || reader->expects_places)
        room.size = HEADERS_READ_BYTES;
    size_t size = receive(reader, place, room), placed_bytes = MIN(size, place.size);
    if (size)
        reader->expects_places = placed_bytes || (reader->expects_places && size < room.size);
    rope_append_slice(&reader->input, read_buffer_commit(&thread->plain, size - placed_bytes));
    if (size || place.size)
        parse(connection, placed_bytes);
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

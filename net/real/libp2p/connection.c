#include "net/real/libp2p/connection.h"

#include "net/core/changes.h"
#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/dialer.h"
#include "net/real/libp2p/identify.h"
#include "net/real/libp2p/tcp_stats.h"
#include "net/real/libp2p/upgrade.h"
#include "net/real/loop/sockets.h"
#include "net/real/nat/relayed.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#define HANDSHAKE_TIMEOUT_NS (15 * NS_PER_S)
// Once TCP is up, the handshake may take this many round trips instead. The other side can inflate those, hence the
// cap.
#define HANDSHAKE_ROUND_TRIPS 10
#define HANDSHAKE_MAX_NS (120 * NS_PER_S)
#define IDLE_TIMEOUT_NS (900 * NS_PER_S)
// A circuit takes one of its relay's places, so it is given up sooner.
#define RELAYED_IDLE_TIMEOUT_NS (120 * NS_PER_S)
#define SPENT_IDLE_TIMEOUT_NS NS_PER_S
#define LAZY_FLUSH_NS (100 * NS_PER_MS)

static struct scheduler *scheduler_of(const struct connection *connection)
{
    return &connection->peer->loop->thread_context.scheduler;
}

void connection_flush(struct connection *connection)
{
    if (is_loop_thread())
        loop_flush_later(connection->peer->loop, &connection->flush);
    else
        socket_half_wake(&connection->writer.half);
}

void connection_flush_lazily(struct connection *connection)
{
    if (!task_is_scheduled(&connection->flush))
        scheduler_after(scheduler_of(connection), &connection->flush, LAZY_FLUSH_NS);
}

static struct mailbox *mailbox_of(const struct connection *connection)
{
    return &io_pool_loop_thread(&connection->peer->loop->io)->mailbox;
}

// The loop's own thread reports after each run of a half.
void connection_report_soon(struct connection *connection)
{
    if (!is_loop_thread())
        mailbox_post(mailbox_of(connection), &connection->report);
}

void connection_close_soon(struct connection *connection)
{
    if (is_loop_thread())
        connection_flush(connection);
    else
        connection_report_soon(connection);
}

void connection_fail(struct connection *connection, const char *fault)
{
    const char *none = NULL;
    atomic_compare_exchange_strong(&connection->fault, &none, fault);
    connection_close_soon(connection);
}

void connection_refuse(struct connection *connection, enum refusal refusal, const struct peer_id *remote)
{
    connection->refusal = refusal;
    admission_record_refusal(&connection->peer->admission, refusal, remote);
    connection_fail(connection, "this peer has closed the connection, for one of its limits");
}

const char *describe_errno(int error_number)
{
    const char *description = strerrordesc_np(error_number);
    return description ? description : "unknown error";
}

void connection_start_encryption(struct connection *connection)
{
    connection->encrypted = true;
    socket_writer_start_encrypting(connection);
    socket_reader_start_decrypting(connection);
}

void connection_count_traffic(struct connection *connection, struct io_load *load, size_t moved_bytes)
{
    if (!connection->is_pinned)
        io_balance_count(&connection->peer->loop->balance, load, moved_bytes);
}

static void quiesce(struct io_load *load)
{
    io_balance_release(load);
    socket_half_quiesce(load->half);
}

// The copy is rare: it is needed only when a stream fails while its last bytes are waiting for the socket.
void connection_unlock(struct connection *connection)
{
    pthread_mutex_unlock(&connection->lock);
    if (!connection->must_copy_borrowed)
        return;
    connection->must_copy_borrowed = false;
    quiesce(&connection->writer.load);
    rope_copy_borrowed(&connection->writer.unwritten);
}

void connection_report(struct connection *connection)
{
    if (connection->upgrade)
        return;
    pthread_mutex_lock(&connection->lock);
    size_t queued_bytes = yamux_report(connection);
    bool was_paused = connection->reader.is_paused && atomic_exchange(&connection->reader.is_paused, false);
    connection_unlock(connection);
    admission_add_queued(connection->peer, queued_bytes);
    if (was_paused)
        socket_half_wake(&connection->reader.half);
}

static bool is_ending(const struct connection *connection)
{
    return connection->fault || connection->writer.failure;
}

static void on_report_wanted(struct task *task)
{
    struct connection *connection = CONTAINER_OF(task, struct connection, report);
    connection_report(connection);
    if (is_ending(connection))
        connection_close_soon(connection);
}

// Brings both halves to the loop's thread for good. Afterwards no other thread touches the connection.
static void pin(struct connection *connection)
{
    quiesce(&connection->reader.load);
    quiesce(&connection->writer.load);
    connection->is_pinned = true;
}

static void flush(struct task *task)
{
    struct connection *connection = CONTAINER_OF(task, struct connection, flush);
    if (!is_ending(connection))
        socket_half_run(&connection->writer.half);
    if (!is_ending(connection))
        return;
    if (connection->writer.failure) {
        pin(connection);
        socket_reader_finish(connection); // a final GO_AWAY from the other side may show that a retry is safe
        connection_fail(connection, connection->writer.failure);
    } else if (connection->refusal) {
        pin(connection);
        yamux_go_away(connection, connection->refusal);
        socket_writer_finish(connection); // one try, which a peer that does not read will miss
    }
    connection_close(connection);
}

void connection_close_idle(struct connection *connection)
{
    pin(connection);
    if (!connection->upgrade)
        yamux_go_away(connection, REFUSAL_NONE);
    connection_close(connection);
}

static void expire_handshake(struct connection *connection, int64_t now_ns)
{
    int64_t round_trip_ns = connection_stats(connection).round_trip_ns;
    int64_t due_ns = connection->created_ns + MIN(HANDSHAKE_ROUND_TRIPS * round_trip_ns, HANDSHAKE_MAX_NS);
    if (due_ns > now_ns)
        scheduler_at(scheduler_of(connection), &connection->expiry, due_ns);
    else
        connection_fail(connection, "the handshake took too long");
}

static int64_t idle_timeout_ns(const struct connection *connection)
{
    return !connection->tunnel                                                      ? IDLE_TIMEOUT_NS
           : relayed_is_spent(connection->tunnel) && dialer_can_replace(connection) ? SPENT_IDLE_TIMEOUT_NS
                                                                                    : RELAYED_IDLE_TIMEOUT_NS;
}

void connection_review_idleness(struct connection *connection)
{
    if (!connection->upgrade)
        scheduler_after(scheduler_of(connection), &connection->expiry, SPENT_IDLE_TIMEOUT_NS);
}

static void expire(struct task *task)
{
    struct connection *connection = CONTAINER_OF(task, struct connection, expiry);
    int64_t now_ns = scheduler_now_ns(scheduler_of(connection));
    if (connection->upgrade) {
        expire_handshake(connection, now_ns);
        return;
    }
    int64_t due_ns = (connection->users ? now_ns : connection->idle_since_ns) + idle_timeout_ns(connection);
    if (due_ns > now_ns)
        scheduler_at(scheduler_of(connection), task, due_ns);
    else
        connection_close_idle(connection);
}

static void set_option(int descriptor, int level, int name, int value)
{
    setsockopt(descriptor, level, name, &value, sizeof value); // every option is only tuning, so errors are ignored
}

static bool is_loopback(const struct connection *connection)
{
    struct multiaddr remote;
    return multiaddr_from_socket(&remote, &connection->address.any) && multiaddr_is_loopback(&remote);
}

static void tune_for_loopback(struct connection *connection)
{
    static const char RENO[] = "reno";
    if (!is_loopback(connection))
        return;
    // Loopback has no congestion to control, and where BBR is the default its pacing halves the rate. Choosing Reno
    // needs no privilege.
    setsockopt(connection->reader.half.descriptor, IPPROTO_TCP, TCP_CONGESTION, RENO, sizeof RENO - 1);
    // With two cores, the other end of the connection needs the second. A helper thread would take it away, and cost
    // about 15%.
    connection->reader.queue.takes_no_help = connection->writer.queue.takes_no_help =
        connection->peer->loop->io_thread_count <= 2;
}

struct connection *connection_create(struct real_peer *peer, int descriptor, const union socket_address *address,
                                     bool dialed, bool is_connecting)
{
    set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
    struct connection *connection = NEW(struct connection);
    connection->peer = peer;
    connection->dialed = dialed;
    connection->is_pinned = true;
    connection->address = *address;
    connection->created_ns = scheduler_now_ns(scheduler_of(connection));
    connection->flush.run = flush;
    connection->expiry.run = expire;
    connection->report.run = on_report_wanted;
    pthread_mutex_init(&connection->lock, NULL);
    socket_reader_init(connection, descriptor);
    socket_writer_init(connection, descriptor, is_connecting);
    tune_for_loopback(connection);
    liveness_init(connection);
    scheduler_after(scheduler_of(connection), &connection->expiry, HANDSHAKE_TIMEOUT_NS);
    list_append(&peer->connections, &connection->in_peer);
    peer->connection_count++;
    peer->loop->descriptor_count++;
    return connection;
}

static void mark_idle(struct connection *connection)
{
    connection->idle_since_ns = scheduler_of(connection)->now_ns;
    list_move_to_end(&connection->peer->loop->idle_connections, &connection->in_idle);
}

void connection_accept(struct real_peer *peer, int descriptor, const union socket_address *from)
{
    if (peer->loop->descriptor_count >= peer->loop->descriptor_limit)
        admission_evict_one(peer);
    struct connection *connection = connection_create(peer, descriptor, from, false, false);
    mark_idle(connection); // evictable, so that handshakes that never finish cannot fill the pool
    upgrade_start(connection, NULL);
}

struct connection *connection_dial(struct real_peer *peer, const struct multiaddr *address, const struct peer_id *to)
{
    if (address->relay.size)
        return tunnel_dial(peer, address, to);
    union socket_address target;
    socklen_t size = multiaddr_to_socket(address, &target);
    connections_make_room(peer->loop);
    int descriptor = socket_open(target.any.sa_family);
    if (descriptor < 0)
        return NULL;
    if (connect(descriptor, &target.any, size) != 0 && errno != EINPROGRESS) {
        socket_close(descriptor);
        return NULL;
    }
    struct connection *connection = connection_create(peer, descriptor, &target, true, true);
    upgrade_start(connection, to);
    return connection;
}

void connection_ready(struct connection *connection, const struct peer_id *remote)
{
    struct dial *dial = connection->dial;
    enum refusal refusal = connection->dialed ? REFUSAL_NONE : admission_check_inbound(connection->peer, remote);
    yamux_init(&connection->yamux, connection->dialed);
    if (refusal) {
        connection_refuse(connection, refusal, remote);
        return;
    }
    connection->dial = NULL;
    connection->is_pinned = false;
    connection->peer->core.accepted_connections +=
        !connection->dialed && !connection->tunnel && !connection->is_punched;
    connection->remote = address_book_get(connection->peer, remote);
    list_move_to_end(&connection->remote->connections, &connection->in_remote_or_dial);
    mark_idle(connection);
    liveness_doubt_older(connection);
    identify_ask(connection);
    relayed_on_ready(connection);
    if (connection->tunnel && !connection->dialed)
        peer_report_circuit(&connection->peer->core, remote, 0);
    if (dial)
        dial_succeeded(dial, connection);
    else
        dialer_wake(connection->peer, connection->remote);
}

struct multiaddr connection_address(const struct connection *connection)
{
    struct multiaddr address = {HOST_IP4};
    multiaddr_from_socket(&address, &connection->address.any);
    return connection->tunnel ? connection->tunnel->address : address;
}

struct link_stats connection_stats(const struct connection *connection)
{
    if (connection->tunnel)
        return tunnel_stats(connection->tunnel);
    struct link_stats stats = tcp_stats_read(connection->reader.half.descriptor);
    stats.is_loopback = is_loopback(connection);
    return stats;
}

void connection_add_user(struct connection *connection)
{
    connection->users++;
    list_remove(&connection->in_idle);
}

void connection_drop_user(struct connection *connection)
{
    if (--connection->users == 0)
        mark_idle(connection);
}

void connection_close(struct connection *connection)
{
    pin(connection);
    // Streams count bytes as sent once the writer has taken them, but a helper may only just have encrypted those.
    if (!connection->upgrade && !is_ending(connection))
        socket_writer_finish(connection);
    connection_report(connection);
    const char *fault = connection->fault ? connection->fault : "the connection was closed";
    liveness_end(connection);
    list_remove(&connection->in_peer);
    list_remove(&connection->in_remote_or_dial);
    if (connection->upgrade)
        upgrade_free(connection->upgrade);
    else
        yamux_close(connection, fault);
    list_remove(&connection->in_idle);
    scheduler_cancel(scheduler_of(connection), &connection->flush);
    scheduler_cancel(scheduler_of(connection), &connection->expiry);
    mailbox_withdraw(mailbox_of(connection), &connection->report);
    socket_reader_free(&connection->reader);
    socket_writer_free(&connection->writer);
    socket_close(connection->reader.half.descriptor);
    connection->peer->connection_count--;
    connection->peer->loop->descriptor_count--;
    if (connection->dial)
        dial_attempt_failed(connection->dial, connection, fault);
    if (connection->tunnel)
        tunnel_on_connection_closed(connection->tunnel);
    rope_clear(&connection->output);
    pthread_mutex_destroy(&connection->lock);
    free(connection);
}

bool connections_evict_one(struct loop *loop)
{
    struct connection *oldest = LIST_FIRST(&loop->idle_connections, struct connection, in_idle);
    if (!oldest)
        return false;
    loop->evictions++;
    connection_close_idle(oldest);
    return true;
}

void connections_make_room(struct loop *loop)
{
    while (loop->descriptor_count >= loop->descriptor_limit && connections_evict_one(loop))
        continue;
}

bool is_out_of_descriptors(int error_number)
{
    return error_number == EMFILE || error_number == ENFILE || error_number == ENOBUFS || error_number == ENOMEM;
}

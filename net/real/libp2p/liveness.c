#include "net/real/libp2p/liveness.h"

#include "net/core/changes.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/dialer.h"
#include "net/real/libp2p/tcp_stats.h"
#include "net/real/nat/tunnel.h"

#include <netinet/tcp.h>

#define USUAL_PERIOD_NS (30 * NS_PER_S)
#define DOUBT_PERIOD_NS NS_PER_S
#define DOUBT_NS (10 * NS_PER_S)
// A keepalive must have time for its answer before the next one counts it as lost.
#define PERIOD_ROUND_TRIPS 2
#define MOVED "the peer has moved to another address"

static struct scheduler *scheduler_of(const struct connection *connection)
{
    return &connection->peer->loop->thread_context.scheduler;
}

// The options are only tuning, so errors are ignored.
static void set_period(struct connection *connection, int64_t period_ns)
{
    int descriptor = connection->reader.half.descriptor, period_s = (int)((period_ns + NS_PER_S - 1) / NS_PER_S);
    if (period_s == connection->liveness.period_s)
        return;
    setsockopt(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, &period_s, sizeof period_s);
    setsockopt(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, &period_s, sizeof period_s);
    connection->liveness.period_s = period_s;
}

static void end_watch(struct connection *connection)
{
    if (connection->liveness.watch_period_ns)
        peer_report_lost(&connection->peer->core, &connection->remote->id, 0);
    connection->liveness.watch_period_ns = 0;
}

static bool are_to_one_host(const struct connection *a, const struct connection *b)
{
    struct multiaddr first, second;
    return multiaddr_from_socket(&first, &a->address.any) && multiaddr_from_socket(&second, &b->address.any) &&
           multiaddr_same_host(&first, &second);
}

static bool is_superseded(const struct connection *connection)
{
    const struct connection *newest = NULL;
    LIST_EACH (each, &connection->remote->connections, struct connection, in_remote_or_dial)
        newest = each;
    return newest && !newest->liveness.is_stalled && !are_to_one_host(connection, newest);
}

static void check(struct task *task)
{
    struct connection *connection = CONTAINER_OF(task, struct connection, liveness.check);
    struct liveness *liveness = &connection->liveness;
    liveness->is_stalled = tcp_is_stalled(connection->reader.half.descriptor);
    if (liveness->is_stalled)
        end_watch(connection);
    if (liveness->is_stalled && is_superseded(connection)) {
        connection_fail(connection, MOVED);
        return;
    }
    bool is_doubted = liveness->is_stalled || scheduler_now_ns(scheduler_of(connection)) < liveness->doubted_until_ns;
    if (!is_doubted && liveness->watch_period_ns == 0) {
        set_period(connection, USUAL_PERIOD_NS);
        return;
    }
    int64_t period_ns = MAX(is_doubted ? DOUBT_PERIOD_NS : liveness->watch_period_ns,
                            PERIOD_ROUND_TRIPS * connection_stats(connection).round_trip_ns);
    set_period(connection, MIN(period_ns, USUAL_PERIOD_NS));
    scheduler_after(scheduler_of(connection), task, liveness->period_s * NS_PER_S / 2);
}

void liveness_init(struct connection *connection)
{
    int on = 1;
    setsockopt(connection->reader.half.descriptor, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    set_period(connection, USUAL_PERIOD_NS);
    connection->liveness.check.run = check;
}

void liveness_end(struct connection *connection)
{
    end_watch(connection);
    scheduler_cancel(scheduler_of(connection), &connection->liveness.check);
}

void liveness_watch(struct peer *core, const struct peer_id *other, int64_t period_ns)
{
    struct remote *remote = address_book_find(real_peer_of(core), other);
    struct connection *connection = remote ? dialer_usable_connection(remote, 0) : NULL;
    if (!connection) {
        peer_report_lost(core, other, 0);
        return;
    }
    connection->liveness.watch_period_ns = MAX(period_ns, 1);
    scheduler_soon(scheduler_of(connection), &connection->liveness.check);
}

void liveness_doubt(struct connection *connection)
{
    // A circuit has no keepalives of its own.
    connection = connection->tunnel ? tunnel_carrier(connection->tunnel) : connection;
    if (!connection)
        return;
    connection->liveness.doubted_until_ns = scheduler_now_ns(scheduler_of(connection)) + DOUBT_NS;
    connection->liveness.is_stalled = tcp_is_stalled(connection->reader.half.descriptor);
    scheduler_soon(scheduler_of(connection), &connection->liveness.check);
}

void liveness_doubt_older(struct connection *newest)
{
    LIST_EACH (older, &newest->remote->connections, struct connection, in_remote_or_dial)
        if (!older->tunnel && !are_to_one_host(older, newest))
            liveness_doubt(older);
}

static bool lists_host(struct span list, const struct multiaddr *host)
{
    for (struct multiaddr listed; address_list_next(&list, &listed);)
        if (multiaddr_same_host(&listed, host))
            return true;
    return false;
}

void liveness_take_announced(struct remote *remote, struct span announced, const struct multiaddr *seen_at)
{
    LIST_EACH (connection, &remote->connections, struct connection, in_remote_or_dial) {
        struct multiaddr host;
        if (!multiaddr_from_socket(&host, &connection->address.any))
            continue;
        if (lists_host(announced, &host))
            connection->liveness.was_announced = true;
        else if (connection->liveness.was_announced && !multiaddr_same_host(&host, seen_at))
            connection_fail(connection, MOVED);
    }
}

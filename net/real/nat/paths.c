#include "net/real/nat/paths.h"

#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/upgrade.h"
#include "net/real/loop/sockets.h"
#include "net/real/nat/relayed.h"

#include <errno.h>

#define PUNCHED_ADDRESSES_MAX 4

// The newest direct connection that works, or NULL.
static struct connection *find_direct(const struct remote *remote)
{
    struct connection *newest = NULL;
    if (remote)
        LIST_EACH (connection, &remote->connections, struct connection, in_remote_or_dial)
            if (!connection->tunnel && !connection->fault && !connection->liveness.is_stalled)
                newest = connection;
    return newest;
}

// The newest, or NULL.
static struct tunnel *find_tunnel(const struct remote *remote)
{
    struct tunnel *newest = NULL;
    if (remote)
        LIST_EACH (connection, &remote->connections, struct connection, in_remote_or_dial)
            if (connection->tunnel && !connection->fault)
                newest = connection->tunnel;
    return newest;
}

static enum path path(struct peer *core, const struct peer_id *other)
{
    const struct remote *remote = address_book_find(real_peer_of(core), other);
    return find_direct(remote) ? PATH_DIRECT : find_tunnel(remote) ? PATH_RELAYED : PATH_NONE;
}

static size_t peers_serving(struct peer *core, const char *name, struct peer_id *peers, size_t limit)
{
    bool wants_relays = strcmp(name, HOP_PROTOCOL) == 0;
    size_t count = 0;
    TABLE_EACH (remote, &real_peer_of(core)->remotes, struct remote)
        if (count < limit && (wants_relays ? remote->serves_relay : remote->serves_autonat) && remote->addresses.size &&
            !remote_is_hidden(remote) && (!remote->last_dial_failed || wants_relays))
            peers[count++] = remote->id;
    return count;
}

static struct span own_addresses(struct peer *core)
{
    struct real_peer *peer = real_peer_of(core);
    peer->scratch.size = 0;
    announced_list_direct(peer, &peer->scratch);
    return buffer_span(&peer->scratch);
}

static struct span addresses_as_seen(struct peer *core, const struct peer_id *other, struct span addresses)
{
    struct real_peer *peer = real_peer_of(core);
    const struct connection *connection = find_direct(address_book_find(peer, other));
    peer->scratch.size = 0;
    for (struct multiaddr offered; connection && address_list_next(&addresses, &offered);) {
        struct multiaddr seen = connection_address(connection);
        seen.port = offered.port;
        if (!offered.relay.size && offered.port)
            address_list_add(&peer->scratch, &seen, ADDRESS_LIST_MAX);
    }
    return buffer_span(&peer->scratch);
}

static bool shows_a_mapping(const struct connection *connection)
{
    return connection->observed.any.sa_family && connection->dialed && !connection->is_punched && !connection->fault;
}

// The connection whose port a hole to that peer is punched from, or NULL.
static struct connection *find_origin(struct real_peer *peer, const struct peer_id *other)
{
    const struct tunnel *tunnel = find_tunnel(address_book_find(peer, other));
    const struct remote *relay = tunnel ? address_book_find(peer, &tunnel->circuit.relay) : NULL;
    if (relay)
        LIST_EACH (connection, &relay->connections, struct connection, in_remote_or_dial)
            if (shows_a_mapping(connection))
                return connection;
    return NULL;
}

static struct span observed_addresses(struct peer *core, const struct peer_id *other)
{
    struct real_peer *peer = real_peer_of(core);
    const struct connection *origin = find_origin(peer, other);
    struct multiaddr observed;
    peer->scratch.size = 0;
    if (origin && multiaddr_from_socket(&observed, &origin->observed.any))
        address_list_add(&peer->scratch, &observed, 1);
    return buffer_span(&peer->scratch);
}

// Returns a socket that is connecting from the port of `origin`, or -1. Linux lets sockets share a port that none of
// them listens on, if all have SO_REUSEADDR.
static int connect_beside(int origin, const union socket_address *target, socklen_t target_size)
{
    union socket_address local = {0};
    socklen_t size = sizeof local;
    int on = 1, descriptor = socket_open(target->any.sa_family);
    if (descriptor < 0)
        return -1;
    if (setsockopt(origin, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        getsockname(origin, &local.any, &size) == 0 && bind(descriptor, &local.any, size) == 0 &&
        (connect(descriptor, &target->any, target_size) == 0 || errno == EINPROGRESS))
        return descriptor;
    socket_close(descriptor);
    return -1;
}

static void punch(struct peer *core, const struct peer_id *other, struct span addresses, bool begins_handshake)
{
    struct real_peer *peer = real_peer_of(core);
    connections_make_room(peer->loop);
    const struct connection *origin = find_origin(peer, other);
    struct multiaddr address;
    for (size_t i = 0; origin && i < PUNCHED_ADDRESSES_MAX && address_list_next(&addresses, &address); i++) {
        if (multiaddr_is_name(&address) || address.relay.size)
            continue;
        union socket_address target;
        socklen_t size = multiaddr_to_socket(&address, &target);
        int descriptor = connect_beside(origin->reader.half.descriptor, &target, size);
        if (descriptor < 0)
            continue;
        struct connection *connection = connection_create(peer, descriptor, &target, begins_handshake, true);
        connection->is_punched = true;
        scheduler_after(&peer->loop->thread_context.scheduler, &connection->expiry, PUNCH_TIMEOUT_NS);
        upgrade_start(connection, begins_handshake ? other : NULL);
    }
}

static void announce(struct peer *core, struct span confirmed, const struct peer_id *relays, size_t relay_count)
{
    struct real_peer *peer = real_peer_of(core);
    struct announced *announced = &peer->announced;
    LIST_EACH (connection, &peer->connections, struct connection, in_peer) {
        const struct peer_id *relay = connection->tunnel ? &connection->tunnel->circuit.relay : NULL;
        if (relay && peer_id_is_among(relay, announced->relays, announced->relay_count) &&
            !peer_id_is_among(relay, relays, relay_count))
            relayed_retire(connection->tunnel);
    }
    announced->relay_count = MIN(relay_count, COUNT_OF(announced->relays));
    for (size_t i = 0; i < announced->relay_count; i++)
        announced->relays[i] = relays[i];
    announced->confirmed.size = 0;
    address_list_merge(&announced->confirmed, confirmed, 1);
    if (relay_count)
        tunnels_serve(peer);
    if (announced_update(peer))
        announced_spread(peer);
}

const struct path_backend REAL_PATHS = {path,     peers_serving, own_addresses, addresses_as_seen, observed_addresses,
                                        announce, punch};

struct path_counts paths_count(struct real_peer *peer)
{
    struct path_counts counts = {0};
    LIST_EACH (connection, &peer->connections, struct connection, in_peer) {
        counts.relayed += connection->remote && connection->tunnel;
        counts.punched += connection->remote && connection->is_punched;
    }
    return counts;
}

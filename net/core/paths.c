// The seam's functions for NAT traversal, which only pass on to the backend.
#include "net/core/peer.h"

enum path world_path(struct world *world, const struct peer_id *other)
{
    return peer_of(world)->backend->paths->path(peer_of(world), other);
}

size_t world_peers_serving(struct world *world, const char *name, struct peer_id *peers, size_t limit)
{
    return peer_of(world)->backend->paths->peers_serving(peer_of(world), name, peers, limit);
}

struct span world_own_addresses(struct world *world)
{
    return peer_of(world)->backend->paths->own_addresses(peer_of(world));
}

struct span world_addresses_as_seen(struct world *world, const struct peer_id *other, struct span addresses)
{
    return peer_of(world)->backend->paths->addresses_as_seen(peer_of(world), other, addresses);
}

struct span world_observed_addresses(struct world *world, const struct peer_id *other)
{
    return peer_of(world)->backend->paths->observed_addresses(peer_of(world), other);
}

void world_announce(struct world *world, struct span confirmed, const struct peer_id *relays, size_t relay_count)
{
    if (!peer_of(world)->stopping)
        peer_of(world)->backend->paths->announce(peer_of(world), confirmed, relays, relay_count);
}

void world_punch(struct world *world, const struct peer_id *other, struct span addresses, bool begins_handshake)
{
    if (!peer_of(world)->stopping)
        peer_of(world)->backend->paths->punch(peer_of(world), other, addresses, begins_handshake);
}

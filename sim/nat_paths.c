#include "sim/nat_paths.h"

#include "net/core/changes.h"
#include "net/nat/circuit.h"
#include "sim/addresses.h"
#include "sim/circuits.h"
#include "sim/dial.h"

// Returns NULL unless both peers run.
static struct host *running_host(struct peer *peer, const struct peer_id *id)
{
    bool is_current;
    struct host *host = host_with_id(simulation_of(host_of(peer)), id, &is_current);
    return host && is_current && host_of(peer)->serial ? host : NULL;
}

static enum path path(struct peer *peer, const struct peer_id *other)
{
    struct host *remote = running_host(peer, other);
    return remote ? dial_path(host_of(peer), remote) : PATH_NONE;
}

static size_t peers_serving(struct peer *peer, const char *name, struct peer_id *peers, size_t limit)
{
    const struct simulation *simulation = simulation_of(host_of(peer));
    size_t count = 0;
    for (size_t i = 0; i < simulation->topology->groups.count; i++) {
        const struct host_group *group = &simulation->topology->groups.items[i];
        for (size_t member = 0; group->relay && member < group->count && count < limit; member++) {
            const struct host *host = &simulation->hosts[group->first_peer + member];
            if (host->serial && peer_find_handler(&host->peer, span_of_text(name)))
                peers[count++] = host->peer.world.self;
        }
    }
    return count;
}

static struct span own_addresses(struct peer *peer)
{
    return host_of(peer)->listens ? addresses_hint(peer, &peer->world.self) : (struct span){0};
}

static struct span addresses_as_seen(struct peer *peer, const struct peer_id *other, struct span addresses)
{
    return addresses.size && path(peer, other) == PATH_DIRECT ? addresses_hint(peer, other) : (struct span){0};
}

static struct span observed_addresses(struct peer *peer, const struct peer_id *other)
{
    (void)other;
    return addresses_hint(peer, &peer->world.self);
}

static void retire_lost_circuits(struct host *host, const struct host_relays *before)
{
    TABLE_EACH (pair, &simulation_of(host)->nat_pairs, struct nat_pair) {
        if (!pair->relayed || (pair->hosts[0] != host && pair->hosts[1] != host))
            continue;
        const struct peer_id *relay = &pair->relayed->circuit->relay;
        if (peer_id_is_among(relay, before->ids, before->count) &&
            !peer_id_is_among(relay, host->relays->ids, host->relays->count))
            nat_connection_retire(pair->relayed);
    }
}

static void announce(struct peer *peer, struct span confirmed, const struct peer_id *relays, size_t relay_count)
{
    (void)confirmed;
    struct host *host = host_of(peer);
    if (!host->relays && relay_count == 0)
        return;
    host->relays = host->relays ? host->relays : NEW(struct host_relays);
    struct host_relays before = *host->relays;
    size_t kept = 0;
    host->relays->count = MIN(relay_count, COUNT_OF(host->relays->ids));
    for (size_t i = 0; i < host->relays->count; i++) {
        host->relays->ids[i] = relays[i];
        kept += peer_id_is_among(&relays[i], before.ids, before.count);
    }
    if (kept < before.count)
        retire_lost_circuits(host, &before);
    if (kept == host->relays->count)
        return;
    circuits_serve(host);
    peer_report_moved(peer);
}

static bool keeps_its_port(const struct host *host)
{
    return host_is_reachable(host) || (host->group->nat == NAT_CONE && host->group->reachable);
}

static void on_punched(struct task *task)
{
    struct nat_pair *pair = CONTAINER_OF(task, struct nat_pair, punch);
    if (!nat_pair_is_running(pair))
        return;
    fingerprint_add(pair->hosts[0], pair->serials[1]);
    nat_pair_connect(pair, NULL, NULL);
}

static void punch(struct peer *peer, const struct peer_id *other, struct span addresses, bool begins_handshake)
{
    struct host *host = host_of(peer), *remote = running_host(peer, other);
    if (!remote || addresses.size == 0 || !has_nat_between(host, remote))
        return;
    struct nat_pair *pair = nat_pair_get(host, remote);
    struct scheduler *scheduler = host_scheduler(host);
    size_t side = nat_pair_side(pair, host);
    pair->punching_until_ns[side] = scheduler->now_ns + PUNCH_TIMEOUT_NS;
    pair->begins_handshake[side] = begins_handshake;
    if (pair->punching_until_ns[!side] <= scheduler->now_ns || pair->begins_handshake[!side] == begins_handshake ||
        !keeps_its_port(host) || !keeps_its_port(remote) || is_partitioned(host, remote) ||
        is_partitioned(remote, host))
        return;
    int64_t round_trip_ns = to_ns(route_between(host, remote)->path.rtt_s);
    pair->punch.run = on_punched;
    scheduler_after(scheduler, &pair->punch, time_after(round_trip_ns, dial_handshake_ns(host, remote, round_trip_ns)));
}

const struct path_backend SIM_PATHS = {path,     peers_serving, own_addresses, addresses_as_seen, observed_addresses,
                                       announce, punch};

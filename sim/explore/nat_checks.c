#include "sim/explore/nat_checks.h"

#include "net/nat/circuit.h"
#include "sim/explore/invariants.h"
#include "sim/nat_pair.h"

// Three attempts to punch take less.
#define PUNCHED_WITHIN_NS (60 * NS_PER_S)

static void check_relays(struct run *run, uint32_t peer, const struct auto_relay_status *relays, struct dht *dht)
{
    size_t alive = 0, held = 0;
    for (uint32_t other = 0; other < run->scenario->peer_count; other++) {
        if (!topology_group_of(&run->scenario->topology, other)->relay || !run_peer_is_alive(run, other))
            continue;
        alive++;
        held += peer_id_is_among(&run->peers[other].world->self, relays->relays, relays->count);
    }
    if (held < relays->count || held < MIN(alive, RELAYS_MAX))
        violate(run, INVARIANT_HIDDEN_REACHED, "peer %u announces %zu relays, of which %zu run, and there are %zu",
                peer, relays->count, held, alive);
    if (held > 0 && dht_status(dht).client)
        violate(run, INVARIANT_HIDDEN_REACHED, "peer %u has a relay, and is still a client", peer);
}

static void check_holes(struct run *run, const struct host *host)
{
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++) {
        if (!run_peer_is_alive(run, peer))
            continue;
        const struct host *other = &simulation_of(host)->hosts[peer];
        const struct nat_pair *pair = other->group->nat == NAT_CONE ? nat_pair_find(host, other) : NULL;
        if (pair && pair->relayed && pair->relayed->circuit->opened_ns < run_now_ns(run) - PUNCHED_WITHIN_NS)
            violate(run, INVARIANT_HIDDEN_REACHED, "peers %u and %u are behind cone NATs, and still use a relay",
                    host_number(host), peer);
    }
}

void nat_check_settled(struct run *run, uint32_t peer, struct dht *dht)
{
    const struct host *host = host_of(peer_of(run->peers[peer].world));
    if (!is_behind_nat(host))
        return;
    struct nat_status status = nat_status(run->peers[peer].nat);
    if (status.reachability == REACHABILITY_PUBLIC)
        violate(run, INVARIANT_HIDDEN_REACHED, "peer %u is behind NAT, and takes itself for public", peer);
    check_relays(run, peer, &status.relays, dht);
    // A fault may use up a circuit's attempts.
    if (host->group->nat == NAT_CONE && run->scenario->faults.count == 0)
        check_holes(run, host);
}

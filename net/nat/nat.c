#include "net/nat/nat.h"

#include "net/marks.h"
#include "net/nat/autonat_service.h"
#include "net/nat/hole_punch.h"
#include "net/nat/ping.h"

#include <stdlib.h>

// How long a join waits for a relay to turn up.
#define RELAY_SEARCH_NS (5 * NS_PER_S)
// An initial peer's call back that takes this long is likely to fail, so AutoNAT starts meanwhile.
#define CALL_BACK_WAIT_NS (500 * NS_PER_MS)

enum join_step {
    NOT_JOINING,
    AWAITING_VERDICT,
    AWAITING_RELAYS,
    JOINING,
    REVIEWING, // the DHT has been joined, and AutoNAT has yet to say whether rightly as a server
};

struct nat {
    struct world *world;
    struct nat_options options;
    struct autonat autonat;
    struct autonat_service *autonat_service;
    struct auto_relay *auto_relay;       // NULL unless it uses relays
    struct relay_service *relay_service; // NULL unless it is a relay
    struct hole_puncher puncher;
    struct dht *dht; // NULL until a join

    enum join_step step;
    struct peer_id *initial_peers;
    size_t initial_peer_count;
    int64_t relay_search_ends_ns;
    handle alarm; // pending while the join waits for this module, so that it also ends if the peer stops
    bool wanted_to_serve;
    bool has_met_anybody; // an initial peer was up while it looked for relays
    dht_joined_fn *joined;
    void *context;
};

// Without relays, any stranger that has got through is proof enough, also at a host that AutoNAT did not try.
static enum reachability reachability_of(const struct nat *nat)
{
    if (nat->options.forced)
        return nat->options.forced;
    bool was_dialed = world_accepted_connections(nat->world) > 0;
    return was_dialed && !(nat->auto_relay && nat->autonat.verdict) ? REACHABILITY_PUBLIC : nat->autonat.verdict;
}

static struct auto_relay_status relays_of(const struct nat *nat)
{
    return nat->auto_relay ? auto_relay_status(nat->auto_relay) : (struct auto_relay_status){.failure = ""};
}

// Passes what is known on to the other parts, the world and the DHT.
static void apply(struct nat *nat)
{
    enum reachability verdict = nat->options.forced ? nat->options.forced : nat->autonat.verdict;
    bool is_private = reachability_of(nat) == REACHABILITY_PRIVATE;
    autonat_service_switch(nat->autonat_service, !nat->options.is_passive && !is_private);
    if (nat->auto_relay && (verdict || !nat->autonat.is_asking))
        auto_relay_want(nat->auto_relay, verdict != REACHABILITY_PUBLIC);
    struct auto_relay_status relays = relays_of(nat);
    world_announce(nat->world, addresses_span(&nat->autonat.confirmed), relays.relays, relays.count);
    if (!nat->dht || nat->step == JOINING)
        return;
    // A peer that has lost its relays goes on serving, since it will soon have others.
    if (verdict == REACHABILITY_PUBLIC || relays.count > 0)
        dht_set_reachable(nat->dht, true);
    else if (is_private && nat->step != NOT_JOINING && nat->initial_peer_count > 0)
        dht_set_reachable(nat->dht, false);
}

static void report(struct nat *nat, const char *error)
{
    struct error warning = {0};
    if (!error && nat->wanted_to_serve && dht_status(nat->dht).client) {
        const char *failure = relays_of(nat).failure;
        error_set(&warning, "%s; it goes on as a client, which uses the DHT and stores nothing for others",
                  nat->options.forced ? "this peer cannot be dialed"
                                      : "the initial peers cannot dial this peer back, so it is probably behind NAT or "
                                        "a firewall");
        if (nat->auto_relay)
            error_append(&warning, ". It has found no relay yet%s%s", *failure ? "; it tried " : "", failure);
        else
            error_append(&warning, ". With --use_auto_relay it could serve through a relay");
    }
    nat->step = NOT_JOINING;
    world_cancel(nat->world, nat->alarm);
    nat->joined(nat->context, (struct dht_joined){error, warning.message[0] ? warning.message : NULL});
}

static size_t list_connected(const struct nat *nat, struct peer_id peers[AUTONAT_SERVERS_MAX])
{
    size_t count = 0;
    for (size_t i = 0; i < nat->initial_peer_count && count < AUTONAT_SERVERS_MAX; i++)
        if (world_path(nat->world, &nat->initial_peers[i]) == PATH_DIRECT)
            peers[count++] = nat->initial_peers[i];
    return count;
}

// For a peer without relays. It asks no initial peer that is down, since the join would wait for that.
static void ask_if_in_doubt(struct nat *nat)
{
    struct peer_id servers[AUTONAT_SERVERS_MAX];
    size_t count = list_connected(nat, servers);
    if (count && !nat->auto_relay && nat->wanted_to_serve && !nat->options.has_named_addresses &&
        reachability_of(nat) == REACHABILITY_UNKNOWN)
        autonat_ask(&nat->autonat, servers, count);
}

static void advance(void *context);

static void on_alarm(void *context, enum failure failure)
{
    struct nat *nat = context;
    if (failure == FAILURE_STOPPED && nat->step != NOT_JOINING && nat->step != JOINING)
        report(nat, outcome_of(failure).detail);
    else if (!failure && nat->step == JOINING)
        ask_if_in_doubt(nat);
    else if (!failure)
        advance(nat);
}

static void set_alarm(struct nat *nat, int64_t delay_ns)
{
    world_cancel(nat->world, nat->alarm);
    nat->alarm = world_after(nat->world, delay_ns, on_alarm, nat);
}

static void prepare(struct nat *nat)
{
    if (nat->auto_relay) {
        auto_relay_prefer(nat->auto_relay, nat->initial_peers, nat->initial_peer_count);
        if (!nat->options.forced && !nat->autonat.verdict)
            autonat_ask(&nat->autonat, nat->initial_peers, nat->initial_peer_count);
    }
    nat->step = AWAITING_VERDICT;
    set_alarm(nat, 0);
}

static void on_dht_joined(void *context, struct dht_joined joined)
{
    struct nat *nat = context;
    if (joined.error) {
        report(nat, joined.error);
        return;
    }
    // Initial peers that were down at first may lead to relays now.
    struct peer_id connected[AUTONAT_SERVERS_MAX];
    if (nat->auto_relay && !nat->has_met_anybody && list_connected(nat, connected)) {
        nat->has_met_anybody = true;
        prepare(nat);
        return;
    }
    ask_if_in_doubt(nat);
    nat->step = REVIEWING;
    set_alarm(nat, 0);
}

static bool awaits_relays(const struct nat *nat, int64_t now_ns)
{
    struct auto_relay_status relays = relays_of(nat);
    bool may_find_any = nat->initial_peer_count + nat->options.trusted_relay_count > 0;
    if (!nat->auto_relay || !may_find_any || reachability_of(nat) == REACHABILITY_PUBLIC)
        return false;
    // Candidates that keep failing must not hold the join up for ever.
    return now_ns < nat->relay_search_ends_ns + (relays.is_reserving ? 2 * RELAY_SEARCH_NS : 0) &&
           (relays.is_reserving || relays.count == 0);
}

static void advance(void *context)
{
    struct nat *nat = context;
    int64_t now_ns = world_now_ns(nat->world);
    bool awaits_verdict = nat->autonat.is_asking && !nat->autonat.verdict;
    apply(nat);
    if (nat->step == AWAITING_VERDICT && !awaits_verdict) {
        nat->step = AWAITING_RELAYS;
        nat->relay_search_ends_ns = now_ns + RELAY_SEARCH_NS;
    }
    if (nat->step == AWAITING_RELAYS && !awaits_relays(nat, now_ns)) {
        mark_if(relays_of(nat).count > 0, MARK_JOINED_HIDDEN);
        struct peer_id connected[AUTONAT_SERVERS_MAX];
        nat->has_met_anybody |= list_connected(nat, connected) > 0;
        nat->step = JOINING;
        set_alarm(nat, CALL_BACK_WAIT_NS);
        dht_join(nat->dht, nat->initial_peers, nat->initial_peer_count, on_dht_joined, nat);
    } else if (nat->step == REVIEWING && (!awaits_verdict || reachability_of(nat) || nat->auto_relay)) {
        report(nat, NULL);
    } else if (nat->step != NOT_JOINING && nat->step != JOINING) {
        set_alarm(nat, NS_PER_S);
    }
}

void nat_join(struct nat *nat, struct dht *dht, const struct peer_id *initial_peers, size_t count, dht_joined_fn *done,
              void *context)
{
    nat->wanted_to_serve |= !dht_status(dht).client;
    nat->dht = dht;
    nat->joined = done;
    nat->context = context;
    free(nat->initial_peers);
    nat->initial_peers = NEW_ARRAY(struct peer_id, count);
    nat->initial_peer_count = 0;
    for (size_t i = 0; i < count; i++)
        if (!peer_id_equal(&initial_peers[i], &nat->world->self))
            nat->initial_peers[nat->initial_peer_count++] = initial_peers[i];
    prepare(nat);
}

struct nat *nat_create(struct world *world, const struct nat_options *options)
{
    struct nat *nat = NEW(struct nat);
    *nat = (struct nat){world, *options, {world, advance, nat}, autonat_service_create(world)};
    if (world_own_addresses(world).size == 0)
        nat->options.forced = REACHABILITY_PRIVATE;
    if (options->uses_relays) {
        nat->auto_relay = auto_relay_create(world, advance, nat);
        auto_relay_prefer(nat->auto_relay, options->trusted_relays, options->trusted_relay_count);
    }
    if (options->relay_service)
        nat->relay_service = relay_service_create(world, options->relay_service);
    if (!options->is_passive)
        hole_puncher_start(&nat->puncher, world);
    autonat_service_switch(nat->autonat_service, !options->is_passive && nat->options.forced != REACHABILITY_PRIVATE);
    ping_serve(world);
    return nat;
}

void nat_free(struct nat *nat)
{
    if (!nat)
        return;
    autonat_service_free(nat->autonat_service);
    auto_relay_free(nat->auto_relay);
    relay_service_free(nat->relay_service);
    free(nat->initial_peers);
    free(nat);
}

struct nat_status nat_status(struct nat *nat)
{
    struct nat_status status = {reachability_of(nat), relays_of(nat), nat->relay_service != NULL};
    if (nat->relay_service)
        status.service = relay_service_status(nat->relay_service);
    return status;
}

void nat_describe(struct buffer *text, const struct nat_status *status)
{
    if (status->relays.count)
        buffer_print(text, "reached through %zu relay%s", status->relays.count, status->relays.count > 1 ? "s" : "");
    else
        buffer_print(text, "%s",
                     status->reachability == REACHABILITY_PUBLIC    ? "reached directly"
                     : status->reachability == REACHABILITY_PRIVATE ? "not reachable"
                                                                    : "not dialed yet");
}

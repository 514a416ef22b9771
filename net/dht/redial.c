#include "net/dht/redial.h"

#include "net/dht/announce.h"
#include "net/dht/merge.h"
#include "net/marks.h"

#include <stdlib.h>

#define FIRST_PAUSE_NS (125 * NS_PER_MS)
#define USUAL_PAUSE_NS (2 * NS_PER_S)
#define PAUSE_PER_NODE_NS (2 * NS_PER_MS)
#define OUTAGE_DIVISOR 1800
#define LONGEST_PAUSE_PERIODS 4
// A peer that closes a younger connection without having restarted is probably short of descriptors.
#define LASTING_CONNECTION_NS (60 * NS_PER_S)
#define DOUBLINGS_MAX 16
// A loss is noticed up to this many periods of the watch after it has happened.
#define NOTICE_PERIODS 5

struct redial {
    struct dht *dht;
    struct peer_id peer;
    unsigned join_number;
    unsigned failures, refusals;
    bool was_brief; // the lost connection was young
    int64_t lost_ns, attempted_ns;
};

// Returns NULL if the node has begun another join since.
static struct bootstrap_peer *target_of(const struct redial *redial)
{
    return redial->join_number == redial->dht->join_count ? node_find_initial_peer(redial->dht, &redial->peer) : NULL;
}

static int64_t limit_pause(const struct dht *dht, double pause_ns)
{
    return (int64_t)MIN(pause_ns, LONGEST_PAUSE_PERIODS * (double)dht->options.refresh_period_ns);
}

static int64_t crowd_pause_ns(const struct dht *dht)
{
    return limit_pause(dht, routing_estimate_swarm(&dht->routing) * PAUSE_PER_NODE_NS);
}

static int64_t watch_period_ns(const struct dht *dht)
{
    return MAX(USUAL_PAUSE_NS, crowd_pause_ns(dht));
}

static int64_t doubled_pause_ns(unsigned count)
{
    return count ? FIRST_PAUSE_NS << MIN(count - 1, DOUBLINGS_MAX) : 0;
}

static int64_t draw_pause_ns(const struct redial *redial, const struct bootstrap_peer *target)
{
    struct dht *dht = redial->dht;
    int64_t pause_ns = MIN(doubled_pause_ns(redial->failures), USUAL_PAUSE_NS);
    pause_ns = MAX(pause_ns, (world_now_ns(dht->world) - redial->lost_ns) / OUTAGE_DIVISOR);
    pause_ns = MAX(pause_ns, doubled_pause_ns(redial->failures ? redial->refusals : target->brief_connections));
    pause_ns = MAX(limit_pause(dht, (double)pause_ns), crowd_pause_ns(dht));
    // The first attempts of a large swarm start at once too, but spread out.
    return (redial->failures ? pause_ns / 2 : 0) + (int64_t)random_below(&dht->random, (uint64_t)pause_ns + 1);
}

static void watch(struct dht *dht, struct bootstrap_peer *target)
{
    target->is_watched = true;
    target->watched_ns = world_now_ns(dht->world);
    world_watch(dht->world, &target->contact.peer, watch_period_ns(dht));
}

static void take_reply(const struct redial *redial, struct bootstrap_peer *target, const struct find_reply *reply)
{
    struct dht *dht = redial->dht;
    bool has_restarted = !target->has_answered || !dht_id_equal(&target->contact.id, &reply->sender.id);
    bool was_needless = !has_restarted && redial->failures == 0;
    int64_t apart_since_ns = redial->lost_ns - NOTICE_PERIODS * watch_period_ns(dht);
    mark_if(has_restarted && target->has_answered, MARK_INITIAL_PEER_BACK);
    if (has_restarted && target->has_answered)
        routing_remove(&dht->routing, &target->contact);
    target->contact.id = reply->sender.id;
    target->has_answered = true;
    target->brief_connections =
        was_needless && redial->was_brief ? MIN(target->brief_connections + 1, DOUBLINGS_MAX) : 0;
    if (has_restarted)
        merge_tell_restarted(dht, &target->contact, reply, apart_since_ns);
    else if (!was_needless)
        node_ping_strangers(dht, reply);
    node_update_routing(dht, &redial->peer, &reply->sender);
    if (!was_needless)
        announce_to_lost(dht, apart_since_ns);
    watch(dht, target);
}

static timer_fn attempt;

static void on_reply(void *context, struct outcome outcome, struct payload *message)
{
    struct redial *redial = context;
    struct world *world = redial->dht->world;
    struct bootstrap_peer *target = outcome.failure == FAILURE_STOPPED ? NULL : target_of(redial);
    struct arena arena = {0};
    struct find_reply reply;
    bool valid = message && dht_read_find_reply(&reply, message, &arena) && reply.count == 1 && reply.sender.is_node;
    if (target && valid)
        take_reply(redial, target, &reply);
    arena_free(&arena);
    if (!target || valid) {
        free(redial);
        return;
    }
    bool was_silent = outcome.failure == FAILURE_TIMEOUT || outcome.failure == FAILURE_UNREACHABLE ||
                      outcome.failure == FAILURE_DISCONNECTED;
    redial->failures++;
    redial->refusals = was_silent ? 0 : redial->refusals + 1;
    // The pause counts from the attempt's start, so that a timeout does not add to it.
    world_after(world, redial->attempted_ns + draw_pause_ns(redial, target) - world_now_ns(world), attempt, redial);
}

static void attempt(void *context, enum failure failure)
{
    struct redial *redial = context;
    struct dht *dht = redial->dht;
    if (failure || !target_of(redial)) {
        free(redial);
        return;
    }
    redial->attempted_ns = world_now_ns(dht->world);
    node_call(dht, &redial->peer, DHT_FIND, dht_write_find(node_sender(dht), &dht->routing.own_id, 1, true), on_reply,
              redial);
}

static void start_redialing(struct dht *dht, struct bootstrap_peer *target)
{
    int64_t now_ns = world_now_ns(dht->world);
    struct redial *redial = NEW(struct redial);
    *redial = (struct redial){.dht = dht,
                              .peer = target->contact.peer,
                              .join_number = dht->join_count,
                              .was_brief = now_ns - target->watched_ns < LASTING_CONNECTION_NS,
                              .lost_ns = now_ns};
    target->is_watched = false;
    target->brief_connections = redial->was_brief ? target->brief_connections : 0;
    world_after(dht->world, draw_pause_ns(redial, target), attempt, redial);
}

void redial_on_lost(void *context, const struct peer_id *peer)
{
    struct bootstrap_peer *target = node_find_initial_peer(context, peer);
    if (target && target->is_watched)
        start_redialing(context, target);
}

void redial_start(struct dht *dht)
{
    for (size_t i = 0; i < dht->initial_peer_count; i++) {
        if (dht->initial_peers[i].has_answered)
            watch(dht, &dht->initial_peers[i]);
        else
            start_redialing(dht, &dht->initial_peers[i]);
    }
}

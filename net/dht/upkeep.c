#include "net/dht/upkeep.h"

#include "net/dht/lookup.h"
#include "net/marks.h"

#include <stdlib.h>

#define RETRIES_PER_ROUND 3
#define OWN_LOOKUP_EVERY_ROUNDS 4
#define QUIET_ROUNDS 5

static timer_fn run_round;

static void schedule_round(struct dht *dht)
{
    // The delay is random, so that peers that started together do not all run their rounds at once.
    uint64_t period_ns = (uint64_t)dht->options.refresh_period_ns;
    world_after(dht->world, (int64_t)(period_ns / 2 + random_below(&dht->random, period_ns)), run_round, dht);
}

static void on_looked_up(void *context, const struct lookup *lookup)
{
    (void)lookup;
    ((struct dht *)context)->is_refreshing = false;
}

// On a link that cannot keep up, lookups that overlapped would lengthen its queue without end.
static void look_up(struct dht *dht, const struct dht_id *keys, size_t count)
{
    static const struct lookup_events EVENTS = {.done = on_looked_up};
    if (!count || dht->is_refreshing)
        return;
    dht->is_refreshing = true;
    lookup_start(dht, keys, count, &EVENTS, dht);
}

struct probe {
    struct dht *dht;
    struct contact to;
    bool is_lost; // a banned peer; otherwise an initial peer, whose node id may have changed
};

// A peer that replies may be in another part of a partitioned swarm. Its reply names this node's neighbours in that
// part. An ordinary lookup would ask it only if it happened to be near.
static void on_probed(void *context, struct outcome outcome, struct payload *message)
{
    struct probe *probe = context;
    struct dht *dht = probe->dht;
    struct arena arena = {0};
    struct find_reply reply;
    bool valid = message && dht_read_find_reply(&reply, message, &arena) && reply.count == 1;
    mark_if(probe->is_lost && valid, MARK_LOST_NODE_BACK);
    if (probe->is_lost)
        node_call_ended(dht, &probe->to, outcome.failure, valid ? &reply.sender : NULL);
    else if (valid)
        node_update_routing(dht, &probe->to.peer, &reply.sender);
    if (valid)
        node_ping_strangers(dht, &reply);
    arena_free(&arena);
    free(probe);
}

static void send_probe(struct dht *dht, const struct contact *to, bool is_lost)
{
    struct probe *probe = NEW(struct probe);
    *probe = (struct probe){dht, *to, is_lost};
    node_call(dht, &to->peer, DHT_FIND, dht_write_find(node_sender(dht), &dht->routing.own_id, 1, true), on_probed,
              probe);
}

static void run_round(void *context, enum failure failure)
{
    if (failure)
        return;
    struct dht *dht = context;
    int64_t now_ns = world_now_ns(dht->world);
    bool thorough =
        ++dht->upkeep_rounds % OWN_LOOKUP_EVERY_ROUNDS == 0 || dht->routing.node_count < dht->options.bucket_size;
    struct contact lost;
    for (size_t i = 0;
         i < MIN(RETRIES_PER_ROUND, dht->bans.table.count) && bans_pick_for_retry(&dht->bans, now_ns, &lost); i++)
        send_probe(dht, &lost, true);
    if (thorough && dht->initial_peer_count) {
        size_t chosen = random_below(&dht->random, dht->initial_peer_count);
        send_probe(dht, &dht->initial_peers[chosen].contact, false);
    }
    struct dht_id keys[2] = {dht->routing.own_id};
    size_t count = thorough;
    count += routing_pick_stale(&dht->routing, now_ns - QUIET_ROUNDS * dht->options.refresh_period_ns, now_ns,
                                &dht->random, &keys[count]);
    look_up(dht, keys, count);
    double now_s = world_unix_time_s(dht->world);
    storage_drop_expired(&dht->storage, now_s);
    storage_drop_expired(&dht->cache, now_s);
    schedule_round(dht);
}

void upkeep_start(struct dht *dht)
{
    if (!dht->upkeep_started)
        schedule_round(dht);
    dht->upkeep_started = true;
}

#include "net/dht/announce.h"

#include <stdlib.h>

#define LOST_PEERS_MAX 256
#define LATELY_NS (60 * NS_PER_S)
#define FIRST_PAUSE_NS (250 * NS_PER_MS)
#define RETRIES_MAX 5

struct announcement {
    struct dht *dht;
    struct contact to;
    unsigned move_number, retries;
};

static timer_fn send_ping;

static void on_reply(void *context, struct outcome outcome, struct payload *message)
{
    struct announcement *call = context;
    struct arena arena = {0};
    struct ping ping;
    if (message && dht_read_ping_reply(&ping, message, &arena))
        node_call_ended(call->dht, &call->to, FAILURE_NONE, &ping.sender);
    arena_free(&arena);
    if (outcome.failure && outcome.failure != FAILURE_STOPPED && call->retries < RETRIES_MAX)
        world_after(call->dht->world, FIRST_PAUSE_NS << call->retries++, send_ping, call);
    else
        free(call);
}

// A later move makes announcements of its own.
static void send_ping(void *context, enum failure failure)
{
    struct announcement *call = context;
    if (failure || call->move_number != call->dht->move_count)
        free(call);
    else
        node_call(call->dht, &call->to.peer, DHT_PING, dht_write_ping(node_sender(call->dht), false), on_reply, call);
}

static void announce_to(struct dht *dht, const struct contact *to, unsigned retries_left)
{
    struct announcement *call = NEW(struct announcement);
    *call = (struct announcement){dht, *to, dht->move_count, RETRIES_MAX - retries_left};
    send_ping(call, FAILURE_NONE);
}

static void announce_to_banned(struct dht *dht, int64_t since_ns, unsigned retries)
{
    struct contact lost[LOST_PEERS_MAX];
    size_t count = bans_list_since(&dht->bans, since_ns, lost, COUNT_OF(lost));
    for (size_t i = 0; i < count; i++)
        announce_to(dht, &lost[i], retries);
}

void announce_to_lost(struct dht *dht, int64_t since_ns)
{
    announce_to_banned(dht, since_ns, 0);
}

void announce_on_moved(void *context)
{
    struct dht *dht = context;
    dht->move_count++;
    announce_to_banned(dht, world_now_ns(dht->world) - LATELY_NS, RETRIES_MAX);
    if (dht->options.client)
        return;
    ROUTING_EACH (entry, &dht->routing)
        announce_to(dht, &entry->contact, RETRIES_MAX);
}

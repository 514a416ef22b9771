#include "net/dht/node.h"

#include "net/dht/announce.h"
#include "net/dht/cache.h"
#include "net/dht/handlers.h"
#include "net/dht/redial.h"
#include "net/marks.h"

#include <stdlib.h>

#define REPLACEMENTS_PER_BUCKET 8
#define HAND_OFF_MAX_BYTES (1 * MIB)
#define STRANGERS_MAX 3

struct dht_options dht_default_options(void)
{
    return (struct dht_options){
        .bucket_size = 20,
        .depth_modulo = 5,
        .replicas = 5,
        .parallel_calls = 4,
        .call_timeout_ns = 3 * NS_PER_S,
        .join_timeout_ns = 30 * NS_PER_S,
        .refresh_period_ns = 120 * NS_PER_S,
        .first_ban_ns = 5 * NS_PER_S,
        .cache = true,
        .storage_bytes = 512 * MIB,
        .cache_bytes = 64 * MIB,
        .key_bytes = DHT_MESSAGE_VALUE_BYTES,
        .lifetime_limit_s = 30 * 86400,
    };
}

struct dht *dht_create(struct world *world, const struct dht_options *options)
{
    static const struct network_events EVENTS = {redial_on_lost, announce_on_moved};
    struct dht *dht = NEW(struct dht);
    dht->joined_ns = NEVER_NS;
    dht->world = world;
    dht->options = *options;
    dht->options.bucket_size = MIN(options->bucket_size, DHT_BUCKET_SIZE_MAX);
    dht->options.replicas = MIN(options->replicas, dht->options.bucket_size);
    dht->options.key_bytes = MIN(options->key_bytes, DHT_MESSAGE_VALUE_BYTES);
    dht->random = world_random(world, "dht");
    struct dht_id id;
    random_bytes(&dht->random, id.bytes, sizeof id.bytes);
    routing_init(&dht->routing, &id, dht->options.bucket_size, options->depth_modulo, REPLACEMENTS_PER_BUCKET);
    bans_init(&dht->bans, options->first_ban_ns);
    struct storage_limits limits = {options->storage_bytes, dht->options.key_bytes, options->lifetime_limit_s, false};
    dht->storage = (struct storage){.limits = limits};
    limits.total_bytes = options->cache_bytes;
    limits.evicts = true;
    dht->cache = (struct storage){.limits = limits};
    list_init(&dht->gets);
    dht->is_client_by_choice = options->client;
    node_set_client(dht, options->client);
    world_observe(world, &EVENTS, dht);
    return dht;
}

void dht_free(struct dht *dht)
{
    if (!dht)
        return;
    routing_free(&dht->routing);
    bans_free(&dht->bans);
    storage_free(&dht->storage);
    storage_free(&dht->cache);
    cache_refresh_free(dht->cache_refresh);
    free(dht->initial_peers);
    free(dht);
}

size_t dht_known_peers(struct dht *dht, const struct dht_id *key, struct peer_id *peers, size_t limit)
{
    const struct contact **nearest = NEW_ARRAY(const struct contact *, limit);
    size_t count = routing_nearest(&dht->routing, key, NULL, nearest, limit);
    for (size_t i = 0; i < count; i++)
        peers[i] = nearest[i]->peer;
    free(nearest);
    return count;
}

struct dht_status dht_status(struct dht *dht)
{
    double now_s = world_unix_time_s(dht->world);
    storage_drop_expired(&dht->storage, now_s);
    storage_drop_expired(&dht->cache, now_s);
    return (struct dht_status){
        .client = dht->options.client,
        .nodes = dht->routing.node_count,
        .silent_peers = dht->bans.table.count,
        .keys = dht->storage.values.count,
        .bytes = dht->storage.bytes,
        .cached_keys = dht->cache.values.count,
        .lookups = dht->lookups,
        .find_calls = dht->find_calls,
    };
}

struct world *dht_world(struct dht *dht)
{
    return dht->world;
}

struct bootstrap_peer *node_find_initial_peer(const struct dht *dht, const struct peer_id *peer)
{
    for (size_t i = 0; i < dht->initial_peer_count; i++)
        if (peer_id_equal(&dht->initial_peers[i].contact.peer, peer))
            return &dht->initial_peers[i];
    return NULL;
}

void node_set_client(struct dht *dht, bool client)
{
    dht->options.client = client;
    world_serve(dht->world, DHT_FIND, HANDLER_CALL, client ? NULL : handle_find, dht);
    world_serve(dht->world, DHT_PING, HANDLER_CALL, client ? NULL : handle_ping, dht);
    world_serve(dht->world, DHT_STORE, HANDLER_CALL, client ? NULL : handle_store, dht);
}

void dht_set_reachable(struct dht *dht, bool is_reachable)
{
    dht->is_known_reachable = is_reachable;
    if (dht->is_client_by_choice || dht->options.client != is_reachable)
        return;
    node_set_client(dht, !is_reachable);
    if (is_reachable && dht->joined_ns != NEVER_NS)
        announce_on_moved(dht);
}

const struct dht_value *node_read(struct dht *dht, const struct dht_id *key, double now_s, size_t room_bytes,
                                  struct dht_value *merged)
{
    const struct dht_value *stored = storage_read(&dht->storage, key, now_s);
    const struct dht_value *cached = storage_read(&dht->cache, key, now_s);
    if (stored && cached && dht_value_is_dictionary(stored) && dht_value_is_dictionary(cached)) {
        if (MAX(stored->bytes, cached->bytes) > room_bytes)
            return stored->bytes > cached->bytes ? stored : cached;
        dht_value_merge(merged, stored, now_s, dht->options.key_bytes);
        dht_value_merge(merged, cached, now_s, dht->options.key_bytes);
        return merged;
    }
    return !stored || (cached && cached->expiration_s > stored->expiration_s) ? cached : stored;
}

struct store_item node_item_of(const struct dht_id *key, const struct dht_value *value, struct arena *arena)
{
    struct store_item item = {.record = dht_value_at(value, 0), .whole_dictionary = dht_value_is_dictionary(value)};
    if (item.whole_dictionary) {
        struct buffer encoded = {0};
        dht_dictionary_encode(&encoded, value);
        item.record = (struct dht_record){.value = arena_copy(arena, buffer_span(&encoded))};
        buffer_free(&encoded);
    }
    item.record.key = *key;
    item.record.expiration_s = value->expiration_s;
    return item;
}

// Of the nodes that hold a key, only the nearest hands it off, and only to a new node that belongs among its replicas.
static bool should_hand_off(struct dht *dht, const struct dht_id *key, const struct dht_id *newcomer)
{
    const struct contact *nearest[DHT_BUCKET_SIZE_MAX];
    size_t count = routing_nearest(&dht->routing, key, NULL, nearest, dht->options.replicas);
    return count == 0 || (dht_id_nearer(key, &dht->routing.own_id, &nearest[0]->id) &&
                          (count < dht->options.replicas || dht_id_nearer(key, newcomer, &nearest[count - 1]->id)));
}

static void hand_off(struct dht *dht, const struct contact *newcomer)
{
    struct arena arena = {0};
    ARRAY(struct store_item) items = {0};
    size_t bytes = 0;
    storage_drop_expired(&dht->storage, world_unix_time_s(dht->world));
    for (size_t i = 0; i < dht->storage.values.count; i++) {
        const struct stored_value *stored = storage_at(&dht->storage, i);
        if (bytes < HAND_OFF_MAX_BYTES && should_hand_off(dht, &stored->key, &newcomer->id)) {
            *ARRAY_APPEND(items) = node_item_of(&stored->key, &stored->value, &arena);
            bytes += stored->value.bytes;
        }
    }
    mark_if(items.count, MARK_HAND_OFF);
    if (items.count)
        node_send_store(dht, newcomer, dht_write_store(node_sender(dht), items.items, items.count));
    free(items.items);
    arena_free(&arena);
}

void node_update_routing(struct dht *dht, const struct peer_id *peer, const struct sender *sender)
{
    if (!sender->is_node || dht_id_equal(&sender->id, &dht->routing.own_id))
        return;
    struct contact contact = {sender->id, *peer};
    bans_lift(&dht->bans, peer);
    if (dht->storage.values.count && !routing_knows(&dht->routing, &contact.id))
        hand_off(dht, &contact);
    const struct contact *oldest = routing_add(&dht->routing, &contact, world_now_ns(dht->world));
    mark_if(oldest, MARK_FULL_BUCKET);
    if (oldest)
        node_ping(dht, oldest);
}

bool node_call_ended(struct dht *dht, const struct contact *called, enum failure failure, const struct sender *sender)
{
    if (failure == FAILURE_STOPPED || failure == FAILURE_CANCELLED)
        return false;
    // The call may have been queued behind the stream's data. If the peer is silent, the stream will end as well.
    if (failure == FAILURE_TIMEOUT && world_has_stream(dht->world, &called->peer))
        return false;
    // A peer that restarts with its identity file keeps its peer id, but has a new node id.
    bool as_itself = sender && sender->is_node && dht_id_equal(&sender->id, &called->id);
    if (!as_itself)
        routing_remove(&dht->routing, called);
    if (sender)
        node_update_routing(dht, &called->peer, sender);
    else
        bans_add(&dht->bans, called, world_now_ns(dht->world));
    return as_itself;
}

handle node_call(struct dht *dht, const struct peer_id *to, const char *name, struct payload *request, reply_fn *done,
                 void *context)
{
    return world_call(dht->world, &(struct call){.to = to,
                                                 .name = name,
                                                 .request = request,
                                                 .timeout_ns = dht->options.call_timeout_ns,
                                                 .done = done,
                                                 .context = context,
                                                 .measures_round_trip = true,
                                                 .round_trips = CALL_ROUND_TRIPS});
}

struct background_call {
    struct dht *dht;
    struct contact to;
    bool is_ping;
};

static void on_background_reply(void *context, struct outcome outcome, struct payload *message)
{
    struct background_call *call = context;
    struct arena arena = {0};
    struct ping ping;
    struct store_reply stored;
    const struct sender *sender = NULL;
    if (message && call->is_ping && dht_read_ping_reply(&ping, message, &arena))
        sender = &ping.sender;
    else if (message && !call->is_ping && dht_read_store_reply(&stored, message, &arena))
        sender = &stored.sender;
    node_call_ended(call->dht, &call->to, outcome.failure, sender);
    arena_free(&arena);
    free(call);
}

static void call_in_background(struct dht *dht, const struct contact *to, bool is_ping, struct payload *request)
{
    struct background_call *call = NEW(struct background_call);
    *call = (struct background_call){dht, *to, is_ping};
    node_call(dht, &to->peer, is_ping ? DHT_PING : DHT_STORE, request, on_background_reply, call);
}

void node_send_store(struct dht *dht, const struct contact *to, struct payload *request)
{
    call_in_background(dht, to, false, request);
}

void node_send_ping(struct dht *dht, const struct contact *to, struct payload *request)
{
    call_in_background(dht, to, true, request);
}

void node_ping(struct dht *dht, const struct contact *to)
{
    node_send_ping(dht, to, dht_write_ping(node_sender(dht), false));
}

void node_ping_strangers(struct dht *dht, const struct find_reply *reply)
{
    for (size_t i = 0; i < MIN(reply->results[0].nearest_count, STRANGERS_MAX); i++) {
        const struct neighbour *neighbour = &reply->neighbours[reply->results[0].nearest[i]];
        if (routing_knows(&dht->routing, &neighbour->contact.id) ||
            peer_id_equal(&neighbour->contact.peer, &dht->world->self))
            continue;
        world_learn_address(dht->world, &neighbour->contact.peer, neighbour->address_hint);
        node_ping(dht, &neighbour->contact);
    }
}

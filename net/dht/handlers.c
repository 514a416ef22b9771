#include "net/dht/handlers.h"

#include "base/keyed_hash.h"
#include "net/dht/merge.h"

#include <stdlib.h>

// A joining stock peer waits 3 s for the ping reply, which is sent only after this call back has ended. Only for a
// patient peer does it stretch with the round trip.
#define CALL_BACK_TIMEOUT_NS (2500 * NS_PER_MS)

struct call_back {
    struct dht *dht;
    handle request;
    struct contact caller;
};

static void refuse_malformed(struct dht *dht, const struct request *request)
{
    world_refuse(dht->world, request->id, "the request is malformed");
}

static void answer_ping(struct dht *dht, handle request, bool available)
{
    world_reply(dht->world, request, dht_write_ping_reply(node_sender(dht), world_unix_time_s(dht->world), available));
}

static void on_called_back(void *context, struct outcome outcome, struct payload *message)
{
    (void)outcome;
    struct call_back *call = context;
    struct arena arena = {0};
    struct ping ping;
    bool available = message && dht_read_ping_reply(&ping, message, &arena) && ping.sender.is_node &&
                     dht_id_equal(&ping.sender.id, &call->caller.id);
    answer_ping(call->dht, call->request, available);
    if (available)
        node_update_routing(call->dht, &call->caller.peer, &ping.sender);
    arena_free(&arena);
    free(call);
}

// Dials the joining peer on a new connection, to learn whether it is reachable. Stock peers reuse the joiner's own
// connection, which also works behind NAT and so proves nothing.
static void call_back(struct dht *dht, const struct request *request, const struct ping *ping)
{
    struct call_back *call = NEW(struct call_back);
    *call = (struct call_back){dht, request->id, {ping->sender.id, *request->from}};
    world_call(dht->world, &(struct call){.to = request->from,
                                          .name = DHT_PING,
                                          .request = dht_write_ping(node_sender(dht), false),
                                          .timeout_ns = MIN(dht->options.call_timeout_ns, CALL_BACK_TIMEOUT_NS),
                                          .fresh_connection = true,
                                          .done = on_called_back,
                                          .context = call,
                                          .round_trips = ping->is_patient ? CALL_ROUND_TRIPS : 0});
}

void handle_ping(void *context, const struct request *request)
{
    struct dht *dht = context;
    struct arena arena = {0};
    struct ping ping;
    if (!dht_read_ping(&ping, request->message, &arena)) {
        refuse_malformed(dht, request);
    } else if (ping.validate && ping.sender.is_node) {
        call_back(dht, request, &ping);
    } else {
        answer_ping(dht, request->id, false);
        if (ping.merge)
            merge_take_notice(dht, ping.merge);
        node_update_routing(dht, request->from, &ping.sender);
    }
    arena_free(&arena);
}

static enum dht_verdict store_dictionary(struct dht *dht, struct storage *storage, const struct dht_record *record,
                                         double now_s)
{
    struct dht_value dictionary = {0};
    if (!dht_dictionary_decode(&dictionary, record->value, now_s, dht->options.key_bytes))
        return DHT_MALFORMED;
    enum dht_verdict verdict = validators_accept_value(dht, &record->key, &dictionary)
                                   ? storage_write_value(storage, &record->key, &dictionary, now_s)
                                   : DHT_INVALID;
    dht_value_clear(&dictionary);
    return verdict;
}

static enum dht_verdict store_item(struct dht *dht, const struct store_item *item, struct buffer *subkey, double now_s)
{
    struct storage *storage = item->in_cache ? &dht->cache : &dht->storage;
    struct dht_record record = item->record;
    if (item->whole_dictionary)
        return store_dictionary(dht, storage, &record, now_s);
    if (record.subkey.size) {
        if (!dht_subkey_normalize(subkey, record.subkey))
            return DHT_MALFORMED;
        record.subkey = buffer_span(subkey);
    }
    return validators_accept(dht, record) ? storage_write(storage, &record, now_s) : DHT_INVALID;
}

void handle_store(void *context, const struct request *request)
{
    struct dht *dht = context;
    uint64_t scratch[SCRATCH_WORDS];
    struct arena arena = arena_over(scratch, sizeof scratch);
    struct store_request store;
    if (dht_read_store(&store, request->message, &arena)) {
        node_update_routing(dht, request->from,
                            &store.sender); // before storing, or a new node is handed its own records
        double now_s = world_unix_time_s(dht->world);
        uint8_t *verdicts = arena_allocate(&arena, store.count);
        struct buffer subkey = {0};
        for (size_t i = 0; i < store.count; i++)
            verdicts[i] = (uint8_t)store_item(dht, &store.items[i], &subkey, now_s);
        buffer_free(&subkey);
        world_reply(dht->world, request->id, dht_write_store_reply(node_sender(dht), verdicts, store.count, true));
    } else {
        refuse_malformed(dht, request);
    }
    arena_free(&arena);
}

// A find reply that is being built.
struct answer {
    struct dht *dht;
    const struct find_request *request;
    struct arena *arena;
    struct find_reply reply;
    size_t value_bytes;
    bool is_full;        // a value did not fit, so later dictionaries are not merged in vain
    uint32_t *positions; // an open-addressing hash set of 1 + index into reply.neighbours; NULL for a single key
    size_t position_mask;
};

static uint32_t place_neighbour(struct answer *answer, const struct contact *contact)
{
    struct find_reply *reply = &answer->reply;
    if (answer->positions) {
        size_t slot = KEYED_HASH_OF(contact->id) & answer->position_mask;
        for (; answer->positions[slot]; slot = (slot + 1) & answer->position_mask)
            if (dht_id_equal(&reply->neighbours[answer->positions[slot] - 1].contact.id, &contact->id))
                return answer->positions[slot] - 1;
        answer->positions[slot] = (uint32_t)reply->neighbour_count + 1;
    }
    struct neighbour *neighbour = &reply->neighbours[reply->neighbour_count];
    neighbour->contact = *contact;
    neighbour->address_hint =
        answer->request->compact ? world_address_hint(answer->dht->world, &contact->peer) : (struct span){0};
    return (uint32_t)reply->neighbour_count++;
}

static void answer_key(struct answer *answer, const struct dht_id *key, struct find_result *result, double now_s)
{
    struct dht *dht = answer->dht;
    struct dht_value merged = {0};
    const struct dht_value *value =
        node_read(dht, key, now_s, answer->is_full ? 0 : DHT_MESSAGE_VALUE_BYTES - answer->value_bytes, &merged);
    result->withheld = value && answer->value_bytes + value->bytes > DHT_MESSAGE_VALUE_BYTES;
    answer->is_full |= result->withheld;
    if (value && !result->withheld) {
        struct store_item item = node_item_of(key, value, answer->arena);
        answer->value_bytes += value->bytes;
        result->type = item.whole_dictionary ? FOUND_DICTIONARY : FOUND_PLAIN;
        result->value = item.record.value;
        result->expiration_s = value->expiration_s;
    }
    dht_value_clear(&merged); // safe, since a dictionary has been encoded into the arena
    const struct sender *caller = &answer->request->sender;
    const struct contact *nearest[DHT_BUCKET_SIZE_MAX];
    result->nearest_count =
        routing_nearest(&dht->routing, key, caller->is_node ? &caller->id : NULL, nearest, dht->options.bucket_size);
    result->nearest = arena_allocate(answer->arena, result->nearest_count * sizeof *result->nearest);
    for (size_t i = 0; i < result->nearest_count; i++)
        result->nearest[i] = place_neighbour(answer, nearest[i]);
}

static struct payload *answer_find(struct dht *dht, const struct find_request *find, struct arena *arena)
{
    struct answer answer = {.dht = dht, .request = find, .arena = arena, .reply.count = find->count};
    size_t most_neighbours = MIN(find->count * dht->options.bucket_size, dht->routing.node_count);
    answer.reply.results = ARENA_ARRAY(arena, struct find_result, find->count);
    answer.reply.neighbours = arena_allocate(arena, most_neighbours * sizeof(struct neighbour));
    if (find->count > 1) {
        size_t slots = 4;
        while (slots < 2 * most_neighbours)
            slots *= 2;
        answer.positions = ARENA_ARRAY(arena, uint32_t, slots);
        answer.position_mask = slots - 1;
    }
    double now_s = world_unix_time_s(dht->world);
    for (size_t i = 0; i < find->count; i++)
        answer_key(&answer, &find->keys[i], &answer.reply.results[i], now_s);
    return dht_write_find_reply(node_sender(dht), &answer.reply, find->compact, arena);
}

void handle_find(void *context, const struct request *request)
{
    struct dht *dht = context;
    uint64_t scratch[SCRATCH_WORDS];
    struct arena arena = arena_over(scratch, sizeof scratch);
    struct find_request find;
    struct span buckets = routing_bucket_list(&dht->routing);
    prefetch(buckets.data, buckets.size);
    if (dht_read_find(&find, request->message, &arena)) {
        world_reply(dht->world, request->id, answer_find(dht, &find, &arena));
        node_update_routing(dht, request->from, &find.sender);
    } else {
        refuse_malformed(dht, request);
    }
    arena_free(&arena);
}

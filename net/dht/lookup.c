#include "net/dht/lookup.h"

#include <stdlib.h>

// Further keys wait, which keeps choosing each call cheap.
#define ACTIVE_KEYS_MAX 256
#define KEYS_PER_CALL_MAX 128
#define CALLS_IN_FLIGHT_MAX 64
// An honest swarm of any size needs far fewer calls. Malicious nodes could invent ever nearer nodes without end.
#define CALLS_PER_KEY_MAX 256
// A call that has been pending for a whole tick stops counting as in flight, since its node is most likely dead.
#define TICK_NS (400 * NS_PER_MS)

struct lookup {
    struct dht *dht;
    struct traversal traversal;
    bool *closed; // by key
    size_t open_keys, next_waiting_key;
    struct list calls;
    size_t counted_calls, calls_left;
    handle ticker;
    bool stopped, reported;
    const struct lookup_events *events;
    void *context;
};

struct find_call {
    struct lookup *lookup;
    struct list in_lookup;
    uint32_t node;
    unsigned ticks;
    bool is_counted; // it still counts against the limits on calls in flight
    // Where the state that its reply will touch was when it was made. These are only for prefetching.
    struct span touched[7];
    size_t key_count;
    uint32_t keys[];
};

// Adds the node to the traversal and returns its number, or NO_NODE for this peer itself. A banned node is added as
// failed.
static uint32_t admit(struct lookup *lookup, const struct contact *contact, struct span address_hint)
{
    struct dht *dht = lookup->dht;
    if (peer_id_equal(&contact->peer, &dht->world->self))
        return NO_NODE;
    bool added;
    uint32_t node = traversal_add_node(&lookup->traversal, contact, &added);
    if (added && dht->bans.table.count && bans_cover(&dht->bans, contact, world_now_ns(dht->world)))
        traversal_failed(&lookup->traversal, node);
    else if (added && address_hint.size)
        world_learn_address(dht->world, &contact->peer, address_hint);
    return node;
}

static void seed(struct lookup *lookup, uint32_t key)
{
    const struct contact *nearest[2 * DHT_BUCKET_SIZE_MAX];
    size_t count = routing_nearest(&lookup->dht->routing, &lookup->traversal.keys[key].id, NULL, nearest,
                                   2 * (size_t)lookup->traversal.beam_width);
    for (size_t i = 0; i < count; i++) {
        uint32_t node = admit(lookup, nearest[i], (struct span){0});
        if (node != NO_NODE)
            traversal_offer(&lookup->traversal, key, node);
    }
}

// `done` is called from the cancelled ticker's callback, so that it never runs inside the caller's own call.
void lookup_close_key(struct lookup *lookup, uint32_t key)
{
    if (lookup->closed[key])
        return;
    lookup->closed[key] = true;
    traversal_deactivate(&lookup->traversal, key);
    if (--lookup->open_keys == 0)
        world_cancel(lookup->dht->world, lookup->ticker);
}

static void settle(struct lookup *lookup, uint32_t key)
{
    if (lookup->closed[key])
        return;
    lookup_close_key(lookup, key);
    if (lookup->events->settled)
        lookup->events->settled(lookup->context, key);
}

static void settle_if_due(struct lookup *lookup, uint32_t key)
{
    if (!lookup->closed[key] && traversal_is_settled(&lookup->traversal, key))
        settle(lookup, key);
}

static void give_up(struct lookup *lookup)
{
    for (uint32_t key = 0; key < lookup->traversal.key_count; key++)
        settle(lookup, key);
}

static void on_reply(void *context, struct outcome outcome, struct payload *message);

// Each of these is found through the one before, so the reply would wait for their cache misses one by one.
static void note_touched(struct find_call *call)
{
    const struct lookup *lookup = call->lookup;
    const struct traversal *traversal = &lookup->traversal;
    const struct traversal_node *node = &traversal->nodes.items[call->node];
    call->touched[0] = span_of(lookup->dht, offsetof(struct dht, cache));
    call->touched[1] = span_of(node, sizeof *node);
    call->touched[2] = span_of(&traversal->keys[call->keys[0]], sizeof(struct traversal_key));
    call->touched[3] = span_of(traversal->keys[call->keys[0]].candidates,
                               2 * (size_t)traversal->beam_width * sizeof(struct candidate));
    call->touched[4] = routing_bucket_list(&lookup->dht->routing);
    call->touched[5] = routing_bucket_nodes(&lookup->dht->routing, &node->contact.id);
    call->touched[6] = span_of(lookup->context, 2 * CACHE_LINE_BYTES);
}

static bool start_call(struct lookup *lookup)
{
    struct dht *dht = lookup->dht;
    uint32_t keys[KEYS_PER_CALL_MAX];
    struct dht_id ids[KEYS_PER_CALL_MAX];
    size_t count;
    uint32_t node = traversal_next(&lookup->traversal, dht->options.parallel_calls, keys, COUNT_OF(keys), &count);
    if (node == NO_NODE)
        return false;
    struct find_call *call = allocate(sizeof *call + count * sizeof *keys);
    *call = (struct find_call){.lookup = lookup, .node = node, .is_counted = true, .key_count = count};
    for (size_t i = 0; i < count; i++) {
        call->keys[i] = keys[i];
        ids[i] = lookup->traversal.keys[keys[i]].id;
    }
    note_touched(call);
    list_append(&lookup->calls, &call->in_lookup);
    lookup->counted_calls++;
    lookup->calls_left--;
    dht->find_calls++;
    node_call(dht, &lookup->traversal.nodes.items[node].contact.peer, DHT_FIND,
              dht_write_find(node_sender(dht), ids, count, true), on_reply, call);
    return true;
}

static void advance(struct lookup *lookup)
{
    struct traversal *traversal = &lookup->traversal;
    while (traversal->active.count < ACTIVE_KEYS_MAX && lookup->next_waiting_key < traversal->key_count) {
        uint32_t key = (uint32_t)lookup->next_waiting_key++;
        if (lookup->closed[key])
            continue;
        traversal_activate(traversal, key);
        seed(lookup, key);
        settle_if_due(lookup, key);
    }
    while (lookup->counted_calls < CALLS_IN_FLIGHT_MAX && lookup->calls_left > 0 && start_call(lookup))
        continue;
    if (list_is_empty(&lookup->calls))
        give_up(lookup);
}

static void release(struct find_call *call)
{
    if (!call->is_counted)
        return;
    call->is_counted = false;
    call->lookup->counted_calls--;
    traversal_release(&call->lookup->traversal, call->keys, call->key_count);
}

// Unless the peer has answered `as_itself`, the id that was called is stale, and must not count among the nearest.
static void take_reply(struct find_call *call, const struct contact *from, const struct find_reply *reply,
                       bool as_itself, struct arena *arena)
{
    struct lookup *lookup = call->lookup;
    // Admit each neighbour once, however many keys name it. An element is 1 + the node's number, or 0 if it is not
    // admitted; NO_NODE + 1 wraps to 0 too.
    uint32_t *nodes = ARENA_ARRAY(arena, uint32_t, reply->neighbour_count);
    for (size_t i = 0; i < call->key_count; i++) {
        uint32_t key = call->keys[i];
        const struct find_result *result = &reply->results[i];
        if (!lookup->closed[key] && lookup->events->result && !result->withheld)
            lookup->events->result(lookup->context, key, from, result);
        if (lookup->closed[key])
            continue;
        if (as_itself)
            traversal_answered(&lookup->traversal, key, call->node, result->withheld && i > 0);
        for (size_t j = 0; j < MIN(result->nearest_count, DHT_BUCKET_SIZE_MAX); j++) {
            const struct neighbour *neighbour = &reply->neighbours[result->nearest[j]];
            uint32_t *node = &nodes[result->nearest[j]];
            if (!traversal_wants(&lookup->traversal, key, &neighbour->contact.id))
                continue;
            if (!*node)
                *node = admit(lookup, &neighbour->contact, neighbour->address_hint) + 1;
            if (*node)
                traversal_offer(&lookup->traversal, key, *node - 1);
        }
        if (as_itself)
            settle_if_due(lookup, key);
    }
}

static void take_failure(struct lookup *lookup, uint32_t node)
{
    struct traversal *traversal = &lookup->traversal;
    traversal_failed(traversal, node);
    for (size_t i = traversal->active.count; i-- > 0;) {
        if (i >= traversal->active.count)
            continue; // settling one key can close others
        uint32_t key = traversal->active.items[i];
        if (traversal->keys[key].candidate_count < traversal->beam_width)
            seed(lookup, key); // the routing table may have more nodes, or replacements by now
        settle_if_due(lookup, key);
    }
}

static void free_if_over(struct lookup *lookup)
{
    if (!lookup->reported || !list_is_empty(&lookup->calls))
        return;
    traversal_free(&lookup->traversal);
    free(lookup->closed);
    free(lookup);
}

// Calls go on after the lookup has reported, so that a node that never answers still gets banned.
static void on_reply(void *context, struct outcome outcome, struct payload *message)
{
    struct find_call *call = context;
    struct lookup *lookup = call->lookup;
    prefetch(lookup, sizeof *lookup);
    for (size_t i = 0; i < COUNT_OF(call->touched); i++)
        prefetch(call->touched[i].data, call->touched[i].size);
    uint64_t scratch[SCRATCH_WORDS];
    struct arena arena = arena_over(scratch, sizeof scratch);
    struct find_reply reply;
    bool valid = message && dht_read_find_reply(&reply, message, &arena) && reply.count == call->key_count;
    struct contact called = lookup->traversal.nodes.items[call->node].contact;
    bool answered = node_call_ended(lookup->dht, &called, outcome.failure, valid ? &reply.sender : NULL);
    list_remove(&call->in_lookup);
    release(call);
    if (outcome.failure == FAILURE_STOPPED) {
        lookup->stopped = true;
        give_up(lookup);
    } else if (lookup->open_keys > 0) {
        if (valid)
            take_reply(call, &called, &reply, answered, &arena);
        if (!answered)
            take_failure(lookup, call->node);
        advance(lookup);
    }
    arena_free(&arena);
    free(call);
    free_if_over(lookup);
}

static void on_tick(void *context, enum failure failure)
{
    struct lookup *lookup = context;
    if (failure == FAILURE_STOPPED) {
        lookup->stopped = true;
        give_up(lookup);
    }
    if (lookup->open_keys == 0) {
        lookup->events->done(lookup->context, lookup);
        lookup->reported = true;
        free_if_over(lookup);
        return;
    }
    lookup->ticker = world_after(lookup->dht->world, TICK_NS, on_tick, lookup);
    LIST_EACH (call, &lookup->calls, struct find_call, in_lookup)
        if (call->ticks++ > 0)
            release(call);
    advance(lookup);
}

struct lookup *lookup_start(struct dht *dht, const struct dht_id *keys, size_t count,
                            const struct lookup_events *events, void *context)
{
    struct lookup *lookup = NEW(struct lookup);
    lookup->dht = dht;
    lookup->closed = NEW_ARRAY(bool, count);
    lookup->open_keys = count;
    lookup->calls_left = count * CALLS_PER_KEY_MAX;
    lookup->events = events;
    lookup->context = context;
    list_init(&lookup->calls);
    traversal_init(&lookup->traversal, keys, count, dht->options.bucket_size);
    dht->lookups += count;
    lookup->ticker = world_after(dht->world, 0, on_tick, lookup); // the first tick starts the calls
    return lookup;
}

void lookup_seek_first_copies(struct lookup *lookup)
{
    lookup->traversal.replicas = lookup->dht->options.replicas;
}

const struct contact *lookup_next_nearest(const struct lookup *lookup, uint32_t key, size_t *cursor)
{
    const struct traversal_key *state = &lookup->traversal.keys[key];
    while (*cursor < state->candidate_count) {
        const struct candidate *candidate = &state->candidates[(*cursor)++];
        const struct traversal_node *node = &lookup->traversal.nodes.items[candidate->node];
        if (candidate->state == CANDIDATE_ANSWERED && !node->failed)
            return &node->contact;
    }
    return NULL;
}

bool lookup_was_stopped(const struct lookup *lookup)
{
    return lookup->stopped;
}

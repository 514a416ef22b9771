#include "net/dht/traversal.h"

#include "base/keyed_hash.h"

#include <stdlib.h>

// A search in a large swarm meets about so many times as many nodes as a beam has.
#define USUAL_BEAMS 8

void traversal_init(struct traversal *traversal, const struct dht_id *keys, size_t count, unsigned beam_width)
{
    *traversal = (struct traversal){.beam_width = beam_width, .key_count = count};
    traversal->keys = NEW_ARRAY(struct traversal_key, count);
    traversal->nodes.items =
        reserve(NULL, &traversal->nodes.capacity, USUAL_BEAMS * (size_t)beam_width, sizeof(struct traversal_node));
    for (size_t i = 0; i < count; i++)
        traversal->keys[i].id = keys[i];
}

void traversal_free(struct traversal *traversal)
{
    for (size_t i = 0; i < traversal->key_count; i++)
        free(traversal->keys[i].candidates);
    free(traversal->keys);
    free(traversal->active.items);
    free(traversal->nodes.items);
    free(traversal->node_slots);
}

static size_t candidate_limit(const struct traversal *traversal)
{
    return 2 * (size_t)traversal->beam_width;
}

static size_t beam_of(const struct traversal *traversal, const struct traversal_key *key)
{
    return MIN(key->candidate_count, traversal->beam_width);
}

void traversal_activate(struct traversal *traversal, uint32_t key)
{
    traversal->keys[key].candidates = allocate(candidate_limit(traversal) * sizeof(struct candidate));
    *ARRAY_APPEND(traversal->active) = key;
}

bool traversal_deactivate(struct traversal *traversal, uint32_t key)
{
    for (size_t i = 0; i < traversal->active.count; i++) {
        if (traversal->active.items[i] == key) {
            traversal->active.items[i] = traversal->active.items[--traversal->active.count];
            return true;
        }
    }
    return false;
}

static const struct dht_id *id_of(const struct traversal *traversal, uint32_t node)
{
    return &traversal->nodes.items[node].contact.id;
}

static uint32_t *slot_for(const struct traversal *traversal, const struct dht_id *id)
{
    size_t mask = traversal->slot_count - 1, slot = KEYED_HASH_OF(*id) & mask;
    while (traversal->node_slots[slot] && !dht_id_equal(id_of(traversal, traversal->node_slots[slot] - 1), id))
        slot = (slot + 1) & mask;
    return &traversal->node_slots[slot];
}

static uint64_t distance_head(const struct traversal_key *key, const struct dht_id *id)
{
    return dht_id_head(&key->id) ^ dht_id_head(id);
}

static size_t count_nearer(const struct traversal_key *key, uint64_t head)
{
    size_t place = 0;
    for (size_t left = key->candidate_count; left > 0; left /= 2)
        place += key->candidates[place + left / 2].distance_head < head ? left - left / 2 : 0;
    return place;
}

// Most nodes in a reply are candidates already, and the top 64 bits of the distance show that without reading any node.
// Two honest ids never share those bits, and an attacker who forges such an id could as well forge a whole beam of
// nearer ones.
bool traversal_wants(const struct traversal *traversal, uint32_t key, const struct dht_id *id)
{
    const struct traversal_key *state = &traversal->keys[key];
    uint64_t head = distance_head(state, id);
    size_t place = count_nearer(state, head);
    return place < candidate_limit(traversal) &&
           (place == state->candidate_count || state->candidates[place].distance_head != head);
}

// Returns the node's index among the key's candidates, or the index at which it would be inserted.
static size_t place_of(const struct traversal *traversal, const struct traversal_key *key, uint32_t node)
{
    uint64_t head = distance_head(key, id_of(traversal, node));
    size_t place = count_nearer(key, head);
    while (place < key->candidate_count && key->candidates[place].distance_head == head &&
           key->candidates[place].node != node &&
           dht_id_nearer(&key->id, id_of(traversal, key->candidates[place].node), id_of(traversal, node)))
        place++;
    return place;
}

// While a single key has lost no candidate, a node that is no longer among them can never return. So its candidates
// are all the index that it needs.
static uint32_t find_without_index(const struct traversal *traversal, const struct dht_id *id)
{
    const struct traversal_key *key = traversal->keys;
    uint64_t head = distance_head(key, id);
    for (size_t i = count_nearer(key, head); i < key->candidate_count && key->candidates[i].distance_head == head; i++)
        if (dht_id_equal(id_of(traversal, key->candidates[i].node), id))
            return key->candidates[i].node;
    return NO_NODE;
}

static void grow_index(struct traversal *traversal)
{
    free(traversal->node_slots);
    while (2 * traversal->nodes.count >= traversal->slot_count)
        traversal->slot_count = MAX(256, 4 * traversal->slot_count);
    traversal->node_slots = NEW_ARRAY(uint32_t, traversal->slot_count);
    for (uint32_t node = 0; node < traversal->nodes.count; node++)
        *slot_for(traversal, id_of(traversal, node)) = node + 1;
}

uint32_t traversal_add_node(struct traversal *traversal, const struct contact *contact, bool *added)
{
    bool has_index = traversal->key_count > 1 || traversal->has_failure;
    if (has_index && 2 * traversal->nodes.count >= traversal->slot_count)
        grow_index(traversal);
    uint32_t *slot = has_index ? slot_for(traversal, &contact->id) : NULL;
    uint32_t node = slot ? *slot - 1 : find_without_index(traversal, &contact->id);
    *added = node == NO_NODE;
    if (!*added)
        return node;
    *ARRAY_APPEND(traversal->nodes) = (struct traversal_node){.contact = *contact};
    if (slot)
        *slot = (uint32_t)traversal->nodes.count;
    return (uint32_t)traversal->nodes.count - 1;
}

static struct candidate *find_candidate(const struct traversal *traversal, const struct traversal_key *key,
                                        uint32_t node)
{
    size_t place = place_of(traversal, key, node);
    return place < key->candidate_count && key->candidates[place].node == node ? &key->candidates[place] : NULL;
}

void traversal_offer(struct traversal *traversal, uint32_t key, uint32_t node)
{
    struct traversal_key *state = &traversal->keys[key];
    size_t place = place_of(traversal, state, node);
    if (place == candidate_limit(traversal) || traversal->nodes.items[node].failed ||
        (place < state->candidate_count && state->candidates[place].node == node))
        return;
    state->candidate_count = (uint16_t)MIN(state->candidate_count + 1U, candidate_limit(traversal));
    memmove(state->candidates + place + 1, state->candidates + place,
            (state->candidate_count - 1 - place) * sizeof(struct candidate));
    state->candidates[place] = (struct candidate){distance_head(state, id_of(traversal, node)), node, CANDIDATE_NEW};
}

static struct candidate *nearest_unasked(const struct traversal *traversal, const struct traversal_key *key)
{
    for (size_t i = 0; i < beam_of(traversal, key); i++)
        if (key->candidates[i].state == CANDIDATE_NEW)
            return &key->candidates[i];
    return NULL;
}

static bool may_piggyback(const struct traversal *traversal, const struct traversal_key *key,
                          const struct candidate *candidate)
{
    size_t nearer = 0;
    for (const struct candidate *each = key->candidates; traversal->replicas && each < candidate; each++)
        nearer += each->state != CANDIDATE_ANSWERED;
    return candidate->state == CANDIDATE_NEW && nearer < MAX(traversal->replicas, 1);
}

static uint16_t calls_per_piggyback(const struct traversal *traversal)
{
    return traversal->replicas ? 2 : 0;
}

uint32_t traversal_next(struct traversal *traversal, unsigned calls_per_key, uint32_t *keys, size_t capacity,
                        size_t *count)
{
    struct traversal_key *best_key = NULL;
    struct candidate *best = NULL;
    for (size_t i = 0; i < traversal->active.count; i++) {
        struct traversal_key *key = &traversal->keys[traversal->active.items[i]];
        if (key->calls_in_flight >= calls_per_key || (best && key->calls_in_flight > best_key->calls_in_flight))
            continue;
        struct candidate *next = nearest_unasked(traversal, key);
        if (next &&
            (!best || key->calls_in_flight < best_key->calls_in_flight || next->distance_head < best->distance_head)) {
            best = next;
            best_key = key;
        }
    }
    *count = 0;
    if (!best)
        return NO_NODE;
    best->state = CANDIDATE_ASKED;
    best_key->calls_in_flight++;
    keys[(*count)++] = (uint32_t)(best_key - traversal->keys);
    for (size_t i = 0; i < traversal->active.count && *count < capacity; i++) {
        struct traversal_key *key = &traversal->keys[traversal->active.items[i]];
        size_t beam = beam_of(traversal, key);
        if (beam == 0 || distance_head(key, id_of(traversal, best->node)) > key->candidates[beam - 1].distance_head)
            continue;
        struct candidate *candidate = find_candidate(traversal, key, best->node);
        if (candidate && may_piggyback(traversal, key, candidate)) {
            key->calls_in_flight += calls_per_piggyback(traversal);
            candidate->state = CANDIDATE_ASKED;
            keys[(*count)++] = traversal->active.items[i];
        }
    }
    return best->node;
}

void traversal_release(struct traversal *traversal, const uint32_t *keys, size_t count)
{
    for (size_t i = 0; i < count; i++)
        traversal->keys[keys[i]].calls_in_flight -= i ? calls_per_piggyback(traversal) : 1;
}

void traversal_answered(struct traversal *traversal, uint32_t key, uint32_t node, bool again)
{
    struct candidate *candidate = find_candidate(traversal, &traversal->keys[key], node);
    if (candidate)
        candidate->state = again ? CANDIDATE_NEW : CANDIDATE_ANSWERED;
}

void traversal_failed(struct traversal *traversal, uint32_t node)
{
    traversal->nodes.items[node].failed = traversal->has_failure = true;
    for (size_t i = 0; i < traversal->active.count; i++) {
        struct traversal_key *key = &traversal->keys[traversal->active.items[i]];
        struct candidate *candidate = find_candidate(traversal, key, node);
        if (candidate)
            memmove(candidate, candidate + 1,
                    (size_t)(key->candidates + --key->candidate_count - candidate) * sizeof *candidate);
    }
}

bool traversal_is_settled(const struct traversal *traversal, uint32_t key)
{
    const struct traversal_key *state = &traversal->keys[key];
    for (size_t i = beam_of(traversal, state); i-- > 0;)
        if (state->candidates[i].state != CANDIDATE_ANSWERED)
            return false;
    return true;
}

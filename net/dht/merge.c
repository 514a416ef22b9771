#include "net/dht/merge.h"

#include "net/dht/join.h"
#include "net/dht/republish.h"
#include "net/marks.h"

#include <stdlib.h>

#define ISLAND_AGE_MAX_NS (600 * NS_PER_S)
// A notice takes time to arrive, in which its receiver ages.
#define SPAN_SLACK_NS NS_PER_S
#define MERGES_MAX 4
#define SECOND_REPUBLISH_NS (3 * NS_PER_S)

struct merge {
    struct dht *dht;
    size_t calls;
    bool is_answered;
};

struct merge_call {
    struct merge *merge;
    struct contact to;
};

static void send_notice(struct dht *dht, const struct contact *to, const struct merge_notice *notice)
{
    node_send_ping(dht, to, dht_write_merge_ping(node_sender(dht), notice));
}

static bool is_stranger(struct dht *dht, const struct contact *contact)
{
    return !routing_knows(&dht->routing, &contact->id) && !peer_id_equal(&contact->peer, &dht->world->self);
}

// The old nodes are this one, whose address its receivers know or are told, and its nearest neighbours.
static struct merge_notice name_old_nodes(struct dht *dht, const struct contact *restarted)
{
    struct merge_notice notice = {0};
    if (!dht->options.client)
        notice.old_nodes[notice.count++].contact = (struct contact){dht->routing.own_id, dht->world->self};
    const struct contact *nearest[MERGE_NOTICE_NODES + 1];
    size_t count = routing_nearest(&dht->routing, &dht->routing.own_id, NULL, nearest, COUNT_OF(nearest));
    for (size_t i = 0; i < count && notice.count < MERGE_NOTICE_NODES; i++)
        if (!peer_id_equal(&nearest[i]->peer, &restarted->peer))
            notice.old_nodes[notice.count++] =
                (struct neighbour){*nearest[i], world_address_hint(dht->world, &nearest[i]->peer)};
    return notice;
}

void merge_tell_restarted(struct dht *dht, const struct contact *restarted, const struct find_reply *reply,
                          int64_t apart_since_ns)
{
    const struct find_result *result = &reply->results[0];
    size_t named = result->nearest_count < dht->options.bucket_size ? result->nearest_count : 0;
    for (size_t i = 0; i < named; i++) {
        const struct neighbour *neighbour = &reply->neighbours[result->nearest[i]];
        if (is_stranger(dht, &neighbour->contact))
            world_learn_address(dht->world, &neighbour->contact.peer, neighbour->address_hint);
    }
    struct merge_notice notice = name_old_nodes(dht, restarted);
    if (notice.count == 0)
        return;
    notice.span_ns = ISLAND_AGE_MAX_NS;
    send_notice(dht, restarted, &notice);
    notice.span_ns = MIN(world_now_ns(dht->world) - apart_since_ns, ISLAND_AGE_MAX_NS);
    for (size_t i = 0; i < named; i++)
        if (is_stranger(dht, &reply->neighbours[result->nearest[i]].contact))
            send_notice(dht, &reply->neighbours[result->nearest[i]].contact, &notice);
}

static void republish_again(void *context, enum failure failure)
{
    if (!failure)
        republish(context);
}

static void on_looked(void *context, struct dht_joined joined)
{
    struct dht *dht = context;
    dht->is_merging = false;
    if (joined.error)
        return;
    republish(dht);
    world_after(dht->world, SECOND_REPUBLISH_NS, republish_again, dht);
}

static reply_fn on_found;

static void ask(struct merge *merge, const struct neighbour *node)
{
    struct dht *dht = merge->dht;
    struct merge_call *call = NEW(struct merge_call);
    *call = (struct merge_call){merge, node->contact};
    merge->calls++;
    node_call(dht, &call->to.peer, DHT_FIND, dht_write_find(node_sender(dht), &dht->routing.own_id, 1, true), on_found,
              call);
}

// The first answer is enough, so that a dead old node holds nothing up.
static void on_found(void *context, struct outcome outcome, struct payload *message)
{
    struct merge_call *call = context;
    struct merge *merge = call->merge;
    struct dht *dht = merge->dht;
    struct arena arena = {0};
    struct find_reply reply;
    bool valid = message && dht_read_find_reply(&reply, message, &arena) && reply.count == 1;
    node_call_ended(dht, &call->to, outcome.failure, valid ? &reply.sender : NULL);
    if (valid)
        node_ping_strangers(dht, &reply);
    if (valid && !merge->is_answered) {
        merge->is_answered = true;
        join_look_again(dht, &call->to.peer, on_looked, dht);
    }
    arena_free(&arena);
    free(call);
    if (--merge->calls > 0)
        return;
    dht->is_merging &= merge->is_answered;
    free(merge);
}

// A merge that has left the table small may have met only a few old nodes that were cut off themselves.
static bool should_merge(struct dht *dht, const struct merge_notice *notice, int64_t age_ns)
{
    if (dht->is_merging || dht->merge_count == MERGES_MAX || age_ns > MIN(notice->span_ns, ISLAND_AGE_MAX_NS))
        return false;
    bool names_stranger = false, names_other = false;
    for (size_t i = 0; i < notice->count; i++) {
        names_stranger |= is_stranger(dht, &notice->old_nodes[i].contact);
        names_other |= !peer_id_equal(&notice->old_nodes[i].contact.peer, &dht->world->self);
    }
    return dht->merge_count ? names_stranger && dht->routing.node_count < dht->options.bucket_size : names_other;
}

void merge_take_notice(struct dht *dht, const struct merge_notice *notice)
{
    int64_t age_ns = dht->joined_ns == NEVER_NS ? 0 : world_now_ns(dht->world) - dht->joined_ns;
    if (!should_merge(dht, notice, age_ns))
        return;
    mark_reached(MARK_ISLAND_MERGED);
    dht->is_merging = true;
    dht->merge_count++;
    struct merge *merge = NEW(struct merge);
    merge->dht = dht;
    struct merge_notice passed = {.span_ns = MIN(notice->span_ns, age_ns + SPAN_SLACK_NS)};
    for (size_t i = 0; i < notice->count; i++) {
        const struct neighbour *node = &notice->old_nodes[i];
        if (peer_id_equal(&node->contact.peer, &dht->world->self))
            continue;
        world_learn_address(dht->world, &node->contact.peer, node->address_hint);
        passed.old_nodes[passed.count++].contact = node->contact;
        ask(merge, node);
    }
    for (size_t i = 0; i < passed.count; i++)
        passed.old_nodes[i].address_hint = world_address_hint(dht->world, &passed.old_nodes[i].contact.peer);
    ROUTING_EACH (entry, &dht->routing)
        send_notice(dht, &entry->contact, &passed);
}

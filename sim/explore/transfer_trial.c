// The transfer trial: all peers offer tensors from small pools and release them after a while. They fetch each other's
// tensors, and cancel some of the fetches.
#include "net/transfer/transfer.h"
#include "sim/explore/trial.h"

#include <stdlib.h>

#define SILENCE_NS (8 * NS_PER_S)
#define LARGEST_BYTES (2200 * KIB) // three chunks
#define RECENT_OFFERS 6
#define OFFER_LIFE_S 3.0
#define PROBE_LIFE_NS (60 * NS_PER_S)

struct endpoint {
    struct transfer_node *node;
    struct region_pool *offered, *fetched;
};

struct offered_tensor {
    struct pending_op op; // the wait for its region
    size_t size;
    uint64_t seed, number;
    struct payload *reference;
    struct peer_id receiver; // an empty id means that anybody may fetch it
};

struct pending_fetch {
    struct pending_op op;
    const struct offered_tensor *offered_tensor;
    handle fetch;
};

struct offer_list {
    ARRAY(struct offered_tensor *) tensors;
};

static void begin(struct trial *trial)
{
    trial->state = ARENA_ARRAY(&trial->arena, struct offer_list, 1);
}

static void open_endpoint(struct trial_node *node)
{
    struct region_pool_options options = {.limit_bytes = node->trial->params->held_bytes};
    struct endpoint *endpoint = node->state = ARENA_ARRAY(&node->trial->arena, struct endpoint, 1);
    endpoint->node = transfer_start(node->world, SILENCE_NS);
    endpoint->offered = region_pool_open(node->world, &options);
    endpoint->fetched = region_pool_open(node->world, &options);
}

static void close_endpoint(struct trial_node *node)
{
    struct endpoint *endpoint = node->state;
    transfer_free(endpoint->node);
    region_pool_close(endpoint->offered);
    region_pool_close(endpoint->fetched);
}

static bool has_content(const struct region *region, const struct offered_tensor *offered_tensor)
{
    uint8_t *expected = allocate(offered_tensor->size);
    random_bytes(&(struct random){offered_tensor->seed}, expected, offered_tensor->size);
    bool has = region->size == offered_tensor->size && memcmp(region->block->data, expected, offered_tensor->size) == 0;
    free(expected);
    return has;
}

static void on_fetched(void *context, struct outcome outcome, const struct tensor_layout *layout, struct region *region)
{
    struct pending_fetch *pending_fetch = context;
    struct trial_node *node = pending_fetch->op.node;
    const struct offered_tensor *offered_tensor = pending_fetch->offered_tensor;
    if (!pending_op_complete(&pending_fetch->op))
        return;
    if (!region && node->trial->is_probing)
        violate(node->trial->run, INVARIANT_RECOVERS, "peer %u cannot fetch from peer %u: %s", node->number,
                offered_tensor->op.node->number, outcome.detail);
    else if (region && (layout->shape[0] != offered_tensor->size || !has_content(region, offered_tensor)))
        violate(node->trial->run, INVARIANT_WHOLE_CONTENT, "peer %u fetched other bytes than the %zu that were offered",
                node->number, offered_tensor->size);
    else if (region && offered_tensor->size > TRANSFER_INLINE_MAX_BYTES && offered_tensor->receiver.size &&
             !peer_id_equal(&offered_tensor->receiver, &node->world->self))
        violate(node->trial->run, INVARIANT_OWN_REPLY, "peer %u fetched what was offered to another", node->number);
}

static void give_up(void *context, enum failure failure)
{
    struct pending_fetch *pending_fetch = context;
    if (!failure)
        world_cancel(pending_fetch->op.node->world, pending_fetch->fetch);
}

static void fetch(struct trial_node *node, const struct offered_tensor *offered_tensor)
{
    struct trial *trial = node->trial;
    struct endpoint *endpoint = node->state;
    struct pending_fetch *pending_fetch = PENDING_OP_BEGIN(node, struct pending_fetch, "a fetch");
    pending_fetch->offered_tensor = offered_tensor;
    pending_fetch->fetch =
        transfer_fetch(endpoint->node, &(struct fetch){offered_tensor->reference, endpoint->fetched, NULL,
                                                       LARGEST_BYTES, on_fetched, pending_fetch});
    if (!trial->is_probing && trial_chance(trial, 0.2))
        world_after(node->world, to_ns(random_exponential(&trial->random, 0.3)), give_up, pending_fetch);
}

static void release(void *context, enum failure failure)
{
    (void)failure;
    struct offered_tensor *offered_tensor = context;
    transfer_release(((struct endpoint *)offered_tensor->op.node->state)->node, offered_tensor->number);
}

static void on_region(void *context, struct outcome outcome, struct region *region)
{
    (void)outcome;
    struct offered_tensor *offered_tensor = context;
    struct trial_node *node = offered_tensor->op.node;
    struct trial *trial = node->trial;
    struct endpoint *endpoint = node->state;
    if (pending_op_complete(&offered_tensor->op) && region) {
        random_bytes(&(struct random){offered_tensor->seed}, region->block->data, offered_tensor->size);
        offered_tensor->number =
            transfer_offer(endpoint->node, region, &(struct tensor_layout){DTYPE_INT8, 1, {offered_tensor->size}},
                           offered_tensor->receiver.size ? &offered_tensor->receiver : NULL);
        offered_tensor->reference = transfer_reference(endpoint->node, offered_tensor->number);
        *ARRAY_APPEND(((struct offer_list *)trial->state)->tensors) = offered_tensor;
        world_after(node->world,
                    trial->is_probing ? PROBE_LIFE_NS : to_ns(OFFER_LIFE_S * random_fraction(&trial->random)), release,
                    offered_tensor);
    }
    region_release(region);
}

static void offer(struct trial_node *node, size_t size, const struct trial_node *receiver)
{
    struct offered_tensor *offered_tensor = PENDING_OP_BEGIN(node, struct offered_tensor, "a wait for a region");
    offered_tensor->size = size;
    offered_tensor->seed = random_next(&node->trial->random);
    if (receiver && trial_node_is_ready(receiver))
        offered_tensor->receiver = receiver->world->self;
    region_take(((struct endpoint *)node->state)->offered, size, on_region, offered_tensor);
}

// Sizes repeat, so that regions are used again.
static void start_operation(struct trial_node *node)
{
    static const size_t SIZES[] = {
        1,         20 * KIB,     TRANSFER_INLINE_MAX_BYTES, TRANSFER_INLINE_MAX_BYTES + 1, 100 * KIB, 100 * KIB,
        300 * KIB, LARGEST_BYTES};
    struct trial *trial = node->trial;
    const struct offer_list *offer_list = trial->state;
    size_t count = offer_list->tensors.count, size = SIZES[random_below(&trial->random, COUNT_OF(SIZES))];
    if (count > 0 && trial_chance(trial, 0.6))
        fetch(node, offer_list->tensors.items[count - 1 - random_below(&trial->random, MIN(count, RECENT_OFFERS))]);
    else
        offer(node, size, trial_chance(trial, 0.2) ? trial_pick_node(trial) : NULL);
}

// Each peer in turn offers a tensor, and peer 0 fetches it.
static bool probe(struct trial *trial, unsigned round)
{
    const struct offer_list *offer_list = trial->state;
    uint32_t owner = 1 + round / 2;
    if (owner == trial->params->num_peers)
        return false;
    if (!trial_node_is_ready(&trial->nodes[owner]) || !run_peer_is_reachable(trial->run, owner))
        return true;
    if (round % 2 == 0)
        offer(&trial->nodes[owner], 100 * KIB, trial->nodes);
    else
        fetch(trial->nodes, offer_list->tensors.items[offer_list->tensors.count - 1]);
    return true;
}

static void end(struct trial *trial)
{
    struct offer_list *offer_list = trial->state;
    for (size_t i = 0; i < offer_list->tensors.count; i++)
        payload_release(offer_list->tensors.items[i]->reference);
    free(offer_list->tensors.items);
}

const struct trial_hooks TRANSFER_HOOKS = {begin, open_endpoint, start_operation, probe, close_endpoint, end};

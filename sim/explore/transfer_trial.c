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

struct depot {
    struct transfer_node *node;
    struct region_pool *offered, *fetched;
};

struct lot {
    struct pending_op op; // the wait for its region
    size_t size;
    uint64_t seed, number;
    struct payload *reference;
    struct peer_id receiver; // an empty id means that anybody may fetch it
};

struct pickup {
    struct pending_op op;
    const struct lot *lot;
    handle fetch;
};

struct catalogue {
    ARRAY(struct lot *) lots;
};

static void begin(struct trial *trial)
{
    trial->state = ARENA_ARRAY(&trial->arena, struct catalogue, 1);
}

static void open_depot(struct trial_node *node)
{
    struct region_pool_options options = {.limit_bytes = node->trial->params->held_bytes};
    struct depot *depot = node->state = ARENA_ARRAY(&node->trial->arena, struct depot, 1);
    depot->node = transfer_start(node->world, SILENCE_NS);
    depot->offered = region_pool_open(node->world, &options);
    depot->fetched = region_pool_open(node->world, &options);
}

static void close_depot(struct trial_node *node)
{
    struct depot *depot = node->state;
    transfer_free(depot->node);
    region_pool_close(depot->offered);
    region_pool_close(depot->fetched);
}

static bool has_content(const struct region *region, const struct lot *lot)
{
    uint8_t *expected = allocate(lot->size);
    random_bytes(&(struct random){lot->seed}, expected, lot->size);
    bool has = region->size == lot->size && memcmp(region->block->data, expected, lot->size) == 0;
    free(expected);
    return has;
}

static void on_fetched(void *context, struct outcome outcome, const struct tensor_layout *layout, struct region *region)
{
    struct pickup *pickup = context;
    struct trial_node *node = pickup->op.node;
    const struct lot *lot = pickup->lot;
    if (!pending_op_complete(&pickup->op))
        return;
    if (!region && node->trial->is_probing)
        violate(node->trial->run, INVARIANT_RECOVERS, "peer %u cannot fetch from peer %u: %s", node->number,
                lot->op.node->number, outcome.detail);
    else if (region && (layout->shape[0] != lot->size || !has_content(region, lot)))
        violate(node->trial->run, INVARIANT_WHOLE_CONTENT, "peer %u fetched other bytes than the %zu that were offered",
                node->number, lot->size);
    else if (region && lot->size > TRANSFER_INLINE_MAX_BYTES && lot->receiver.size &&
             !peer_id_equal(&lot->receiver, &node->world->self))
        violate(node->trial->run, INVARIANT_OWN_REPLY, "peer %u fetched what was offered to another", node->number);
}

static void give_up(void *context, enum failure failure)
{
    struct pickup *pickup = context;
    if (!failure)
        world_cancel(pickup->op.node->world, pickup->fetch);
}

static void fetch(struct trial_node *node, const struct lot *lot)
{
    struct trial *trial = node->trial;
    struct depot *depot = node->state;
    struct pickup *pickup = PENDING_OP_BEGIN(node, struct pickup, "a fetch");
    pickup->lot = lot;
    pickup->fetch = transfer_fetch(
        depot->node, &(struct fetch){lot->reference, depot->fetched, NULL, LARGEST_BYTES, on_fetched, pickup});
    if (!trial->is_probing && trial_chance(trial, 0.2))
        world_after(node->world, to_ns(random_exponential(&trial->random, 0.3)), give_up, pickup);
}

static void release(void *context, enum failure failure)
{
    (void)failure;
    struct lot *lot = context;
    transfer_release(((struct depot *)lot->op.node->state)->node, lot->number);
}

static void on_region(void *context, struct outcome outcome, struct region *region)
{
    (void)outcome;
    struct lot *lot = context;
    struct trial_node *node = lot->op.node;
    struct trial *trial = node->trial;
    struct depot *depot = node->state;
    if (pending_op_complete(&lot->op) && region) {
        random_bytes(&(struct random){lot->seed}, region->block->data, lot->size);
        lot->number = transfer_offer(depot->node, region, &(struct tensor_layout){DTYPE_INT8, 1, {lot->size}},
                                     lot->receiver.size ? &lot->receiver : NULL);
        lot->reference = transfer_reference(depot->node, lot->number);
        *ARRAY_APPEND(((struct catalogue *)trial->state)->lots) = lot;
        world_after(node->world,
                    trial->is_probing ? PROBE_LIFE_NS : to_ns(OFFER_LIFE_S * random_fraction(&trial->random)), release,
                    lot);
    }
    region_release(region);
}

static void offer(struct trial_node *node, size_t size, const struct trial_node *receiver)
{
    struct lot *lot = PENDING_OP_BEGIN(node, struct lot, "a wait for a region");
    lot->size = size;
    lot->seed = random_next(&node->trial->random);
    if (receiver && trial_node_is_ready(receiver))
        lot->receiver = receiver->world->self;
    region_take(((struct depot *)node->state)->offered, size, on_region, lot);
}

// Sizes repeat, so that regions are used again.
static void start_operation(struct trial_node *node)
{
    static const size_t SIZES[] = {
        1,         20 * KIB,     TRANSFER_INLINE_MAX_BYTES, TRANSFER_INLINE_MAX_BYTES + 1, 100 * KIB, 100 * KIB,
        300 * KIB, LARGEST_BYTES};
    struct trial *trial = node->trial;
    const struct catalogue *catalogue = trial->state;
    size_t count = catalogue->lots.count, size = SIZES[random_below(&trial->random, COUNT_OF(SIZES))];
    if (count > 0 && trial_chance(trial, 0.6))
        fetch(node, catalogue->lots.items[count - 1 - random_below(&trial->random, MIN(count, RECENT_OFFERS))]);
    else
        offer(node, size, trial_chance(trial, 0.2) ? trial_pick_node(trial) : NULL);
}

// Each peer in turn offers a tensor, and peer 0 fetches it.
static bool probe(struct trial *trial, unsigned round)
{
    const struct catalogue *catalogue = trial->state;
    uint32_t owner = 1 + round / 2;
    if (owner == trial->params->num_peers)
        return false;
    if (!trial_node_is_ready(&trial->nodes[owner]) || !run_peer_is_reachable(trial->run, owner))
        return true;
    if (round % 2 == 0)
        offer(&trial->nodes[owner], 100 * KIB, trial->nodes);
    else
        fetch(trial->nodes, catalogue->lots.items[catalogue->lots.count - 1]);
    return true;
}

static void end(struct trial *trial)
{
    struct catalogue *catalogue = trial->state;
    for (size_t i = 0; i < catalogue->lots.count; i++)
        payload_release(catalogue->lots.items[i]->reference);
    free(catalogue->lots.items);
}

const struct trial_hooks TRANSFER_HOOKS = {begin, open_depot, start_operation, probe, close_depot, end};

// All peers offer tensors from small pools, release them after a while, and fetch, or give up on, each other's.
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
    struct ticket ticket; // for its region
    size_t size;
    uint64_t seed, number;
    struct payload *reference;
    struct peer_id receiver; // of size 0 for anybody
};

struct pickup {
    struct ticket ticket;
    const struct lot *lot;
    handle fetch;
};

struct catalogue {
    ARRAY(struct lot *) lots;
};

static void begin(struct trial *trial)
{
    trial->own = ARENA_ARRAY(&trial->arena, struct catalogue, 1);
}

static void open_depot(struct player *player)
{
    struct region_pool_options options = {.limit_bytes = player->trial->params->held_bytes};
    struct depot *depot = player->own = ARENA_ARRAY(&player->trial->arena, struct depot, 1);
    depot->node = transfer_start(player->world, SILENCE_NS);
    depot->offered = region_pool_open(player->world, &options);
    depot->fetched = region_pool_open(player->world, &options);
}

static void close_depot(struct player *player)
{
    struct depot *depot = player->own;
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
    struct player *player = pickup->ticket.player;
    const struct lot *lot = pickup->lot;
    if (!ticket_close(&pickup->ticket))
        return;
    if (!region && player->trial->is_probing)
        violate(player->trial->run, INVARIANT_RECOVERS, "peer %u cannot fetch from peer %u: %s", player->number,
                lot->ticket.player->number, outcome.detail);
    else if (region && (layout->shape[0] != lot->size || !has_content(region, lot)))
        violate(player->trial->run, INVARIANT_WHOLE_CONTENT,
                "peer %u fetched other bytes than the %zu that were offered", player->number, lot->size);
    else if (region && lot->size > TRANSFER_INLINE_MAX_BYTES && lot->receiver.size &&
             !peer_id_equal(&lot->receiver, &player->world->self))
        violate(player->trial->run, INVARIANT_OWN_REPLY, "peer %u fetched what was offered to another", player->number);
}

static void give_up(void *context, enum failure failure)
{
    struct pickup *pickup = context;
    if (!failure)
        world_cancel(pickup->ticket.player->world, pickup->fetch);
}

static void fetch(struct player *player, const struct lot *lot)
{
    struct trial *trial = player->trial;
    struct depot *depot = player->own;
    struct pickup *pickup = TICKET_OPEN(player, struct pickup, "a fetch");
    pickup->lot = lot;
    pickup->fetch = transfer_fetch(
        depot->node, &(struct fetch){lot->reference, depot->fetched, NULL, LARGEST_BYTES, on_fetched, pickup});
    if (!trial->is_probing && trial_chance(trial, 0.2))
        world_after(player->world, to_ns(random_exponential(&trial->random, 0.3)), give_up, pickup);
}

static void release(void *context, enum failure failure)
{
    (void)failure;
    struct lot *lot = context;
    transfer_release(((struct depot *)lot->ticket.player->own)->node, lot->number);
}

static void on_region(void *context, struct outcome outcome, struct region *region)
{
    (void)outcome;
    struct lot *lot = context;
    struct player *player = lot->ticket.player;
    struct trial *trial = player->trial;
    struct depot *depot = player->own;
    if (ticket_close(&lot->ticket) && region) {
        random_bytes(&(struct random){lot->seed}, region->block->data, lot->size);
        lot->number = transfer_offer(depot->node, region, &(struct tensor_layout){DTYPE_INT8, 1, {lot->size}},
                                     lot->receiver.size ? &lot->receiver : NULL);
        lot->reference = transfer_reference(depot->node, lot->number);
        *ARRAY_APPEND(((struct catalogue *)trial->own)->lots) = lot;
        world_after(player->world,
                    trial->is_probing ? PROBE_LIFE_NS : to_ns(OFFER_LIFE_S * random_fraction(&trial->random)), release,
                    lot);
    }
    region_release(region);
}

static void offer(struct player *player, size_t size, const struct player *receiver)
{
    struct lot *lot = TICKET_OPEN(player, struct lot, "a wait for a region");
    lot->size = size;
    lot->seed = random_next(&player->trial->random);
    if (receiver && player_is_ready(receiver))
        lot->receiver = receiver->world->self;
    region_take(((struct depot *)player->own)->offered, size, on_region, lot);
}

// Sizes repeat, so that regions are used again.
static void act(struct player *player)
{
    static const size_t SIZES[] = {
        1,         20 * KIB,     TRANSFER_INLINE_MAX_BYTES, TRANSFER_INLINE_MAX_BYTES + 1, 100 * KIB, 100 * KIB,
        300 * KIB, LARGEST_BYTES};
    struct trial *trial = player->trial;
    const struct catalogue *catalogue = trial->own;
    size_t count = catalogue->lots.count, size = SIZES[random_below(&trial->random, COUNT_OF(SIZES))];
    if (count > 0 && trial_chance(trial, 0.6))
        fetch(player, catalogue->lots.items[count - 1 - random_below(&trial->random, MIN(count, RECENT_OFFERS))]);
    else
        offer(player, size, trial_chance(trial, 0.2) ? trial_pick_player(trial) : NULL);
}

// Each peer in turn offers a tensor, and peer 0 fetches it.
static bool probe(struct trial *trial, unsigned round)
{
    const struct catalogue *catalogue = trial->own;
    uint32_t owner = 1 + round / 2;
    if (owner == trial->params->num_peers)
        return false;
    if (!player_is_ready(&trial->players[owner]) || !run_peer_is_reachable(trial->run, owner))
        return true;
    if (round % 2 == 0)
        offer(&trial->players[owner], 100 * KIB, trial->players);
    else
        fetch(trial->players, catalogue->lots.items[catalogue->lots.count - 1]);
    return true;
}

static void end(struct trial *trial)
{
    struct catalogue *catalogue = trial->own;
    for (size_t i = 0; i < catalogue->lots.count; i++)
        payload_release(catalogue->lots.items[i]->reference);
    free(catalogue->lots.items);
}

const struct trial_rules TRANSFER_RULES = {begin, open_depot, act, probe, close_depot, end};

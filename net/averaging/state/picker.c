#include "net/averaging/state/picker.h"

#include <stdlib.h>

#define CANDIDATES 8

void picker_init(struct picker *picker, const struct snapshot *snapshot, struct random *random)
{
    *picker = (struct picker){snapshot, random, .demands = NEW_ARRAY(struct piece_demand, snapshot->piece_count + 1)};
    for (uint32_t i = 0; i < snapshot->piece_count; i++)
        if (!snapshot->data[i])
            *ARRAY_APPEND(picker->missing.indices) = i;
}

void picker_free(struct picker *picker)
{
    free(picker->missing.indices.items);
    free(picker->demands);
}

// False if the piece at that place has come, and the list's last has taken the place.
static bool is_missing(const struct picker *picker, struct piece_list *list, size_t place)
{
    if (!picker->snapshot->data[list->indices.items[place]])
        return true;
    list->indices.items[place] = list->indices.items[--list->indices.count];
    return false;
}

static void consider(const struct picker *picker, uint32_t piece, uint32_t *best)
{
    if (picker->demands[piece].requests == 0 &&
        (*best == NO_PIECE || picker->demands[piece].holders < picker->demands[*best].holders))
        *best = piece;
}

uint32_t picker_pick_new(struct picker *picker, struct piece_list *offered)
{
    uint32_t best = NO_PIECE;
    for (unsigned tries = 0; tries < CANDIDATES && offered->indices.count;) {
        size_t place = random_below(picker->random, offered->indices.count);
        if (is_missing(picker, offered, place)) {
            consider(picker, offered->indices.items[place], &best);
            tries++;
        }
    }
    // Near the end, most of what is missing has been asked for.
    for (size_t place = 0; best == NO_PIECE && place < offered->indices.count;)
        if (is_missing(picker, offered, place))
            consider(picker, offered->indices.items[place++], &best);
    return best;
}

uint32_t picker_pick_awaited(struct picker *picker, struct piece_list *offered)
{
    uint32_t best = NO_PIECE;
    for (size_t place = 0; place < offered->indices.count;) {
        if (!is_missing(picker, offered, place))
            continue;
        uint32_t piece = offered->indices.items[place++];
        if (best == NO_PIECE || picker->demands[piece].requested_ns < picker->demands[best].requested_ns)
            best = piece;
    }
    return best;
}

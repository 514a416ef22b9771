#include "net/averaging/bandwidths.h"

#include "net/averaging/allreduce/shares.h"
#include "net/averaging/allreduce/stock_shares.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdlib.h>

// Only the ratios of bandwidths count, and hivemind's solver is most exact around this size.
#define PLAIN_BANDWIDTH 100

// The caller frees the result.
static double *bandwidths_of(const struct group *group)
{
    double *bandwidths = NEW_ARRAY(double, group->count);
    for (size_t i = 0; i < group->count; i++)
        bandwidths[i] = group->members[i].bandwidth;
    return bandwidths;
}

enum division bandwidths_divide(const struct group *group, const struct tensor_set *tensors, size_t *ends)
{
    bool meets_stock = false, meets_release = false;
    for (size_t i = 0; i < group->count; i++) {
        meets_stock |= !group->members[i].is_apiary;
        meets_release |= i != group->own && group->members[i].is_apiary && !group->members[i].info.is_known;
    }
    const struct part *parts = tensors->parts.items;
    size_t part_count = tensors->parts.count, *released_ends = NEW_ARRAY(size_t, group->count);
    double *bandwidths = bandwidths_of(group);
    enum division division = DIVISION_AGREED;
    if (!meets_stock)
        shares_divide(parts, part_count, bandwidths, group->count, false, ends);
    else if (!stock_shares_divide(parts, part_count, bandwidths, group->count, ends))
        division = DIVISION_UNCERTAIN;
    else if (meets_release && (!shares_divide(parts, part_count, bandwidths, group->count, true, released_ends) ||
                               memcmp(ends, released_ends, group->count * sizeof *ends) != 0))
        division = DIVISION_DISPUTED;
    free(bandwidths);
    free(released_ends);
    return division;
}

// These have one optimum, which is the given scores: all that have a share finish together, and the rest have no
// bandwidth. `tilt` favours the first members a little, which moves borders that fall on the middle of a part.
static void fit_bandwidths(struct group *group, const double *scores, double tilt)
{
    for (size_t i = 0; i < group->count; i++) {
        double score = scores[i] * (1 - tilt * (double)i / (double)group->count);
        group->members[i].bandwidth = score > 0 ? PLAIN_BANDWIDTH * (1 + ((double)group->count - 2) * score) : 0;
    }
}

static void write_gathered(const struct group *group, ProtobufCBinaryData *gathered, struct arena *arena)
{
    for (size_t i = 0; i < group->count; i++) {
        const struct group_member *member = &group->members[i];
        struct buffer gather = {0};
        gather_write(&gather, &(struct averager_options){.bandwidth = member->bandwidth, .mode = member->mode},
                     member->user_data);
        gathered[i] = proto_bytes(arena_copy(arena, buffer_span(&gather)));
        buffer_free(&gather);
    }
}

void bandwidths_settle(struct group *group, const struct tensor_set *tensors, ProtobufCBinaryData *gathered,
                       struct arena *arena)
{
    static const double TILTS[] = {0, 0.01};
    bool is_stated = false;
    for (size_t i = 0; i < group->count; i++)
        is_stated |= group->members[i].bandwidth > 0;
    size_t *ends = ARENA_ARRAY(arena, size_t, group->count);
    if (!is_stated || bandwidths_divide(group, tensors, ends) == DIVISION_AGREED)
        return;
    double *bandwidths = bandwidths_of(group), *scores = ARENA_ARRAY(arena, double, group->count);
    shares_score(bandwidths, group->count, scores);
    free(bandwidths);
    bool is_agreed = false;
    for (size_t i = 0; i < COUNT_OF(TILTS) && !is_agreed; i++) {
        fit_bandwidths(group, scores, TILTS[i]);
        is_agreed = bandwidths_divide(group, tensors, ends) == DIVISION_AGREED;
    }
    // Without stated bandwidths nobody runs a solver.
    for (size_t i = 0; i < group->count && !is_agreed; i++)
        group->members[i].bandwidth = scores[i] > 0 ? NAN : 0;
    write_gathered(group, gathered, arena);
}

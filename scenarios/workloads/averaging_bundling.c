#include "scenarios/workloads/averaging_bundling.h"

#define SHORT_ROUND_TRIP_S 0.002

static bool is_short(const struct path_spec *path)
{
    return path->rtt_s <= SHORT_ROUND_TRIP_S && path->loss == 0;
}

// The other codecs have a table or a scale for each part, so a bundle would be smaller than its parts.
enum bundling averaging_bundling(const struct run *run, enum codec codec)
{
    const struct topology *topology = &run->scenario->topology;
    if (!run->env->shadow_payloads || run->scenario->part_by_part || (codec != CODEC_NONE && codec != CODEC_FLOAT16))
        return BUNDLING_OFF;
    bool are_short = is_short(&topology->network.path);
    for (size_t i = 0; i < topology->links.count; i++)
        are_short &= is_short(&topology->links.items[i].path);
    return are_short ? BUNDLING_SHORT_PATHS : BUNDLING_ANY_PATHS;
}

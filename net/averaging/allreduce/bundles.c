#include "net/averaging/allreduce/bundles.h"

// What a message needs besides its tensor.
#define ENVELOPE_MAX_BYTES KIB
// A bundle is answered only once its last part is reduced. With more parts, that slows long all-reduces by over 2%.
#define BUNDLE_PARTS_MAX 8
// On a single connection, a bundle holds up the 12 parts that may be unanswered. That counts on a busy host with long
// paths.
#define IN_A_ROW_MAX 2
// A bundle in a row is answered later than its first part would be, which can add its own time to the all-reduce.
#define BUNDLES_PER_SHARE_MIN 64
// That time is not lost where the shares are even and at least so many members keep each other's links busy.
#define BUSY_MEMBERS_MIN 8

static size_t choose_in_a_row(const struct allreduce_plan *plan, bool has_short_paths)
{
    size_t least = SIZE_MAX, most = 0;
    for (size_t member = 0; member < plan->group->count; member++) {
        size_t share = plan->ends[member] - (member ? plan->ends[member - 1] : 0);
        least = MIN(least, share);
        most = MAX(most, share);
    }
    if (has_short_paths && most - least <= 1 && plan->group->count >= BUSY_MEMBERS_MIN)
        return MIN(BUNDLE_PARTS_MAX, most * 2 / 3);
    return MIN(IN_A_ROW_MAX, most / BUNDLES_PER_SHARE_MIN);
}

struct bundle_limits bundles_choose_limits(const struct averaging_context *context, const struct allreduce_plan *plan)
{
    enum bundling bundling = context->options.bundling;
    if (bundling == BUNDLING_OFF || !plan->staging || plan->staging->exchange || plan->is_leaving)
        return (struct bundle_limits){1, 1, 1};
    size_t fitting =
        MIN(BUNDLE_PARTS_MAX, (STREAM_MESSAGE_MAX_BYTES - ENVELOPE_MAX_BYTES) / context->options.part_bytes);
    size_t in_a_row = MAX(MIN(choose_in_a_row(plan, bundling == BUNDLING_SHORT_PATHS), fitting), 1);
    return (struct bundle_limits){fitting, in_a_row, bundling == BUNDLING_SHORT_PATHS ? in_a_row : 1};
}

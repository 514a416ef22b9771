#include "net/averaging/allreduce/bundles.h"

// What a message needs besides its tensor.
#define ENVELOPE_MAX_BYTES KIB
// A connection has 12 parts of the usual size unanswered, and a long path needs those in several messages.
#define IN_A_ROW_MAX 4
#define IN_A_ROW_SHORT_MAX 8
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
        return MIN(IN_A_ROW_SHORT_MAX, most * 2 / 3);
    return MIN(IN_A_ROW_MAX, most / BUNDLES_PER_SHARE_MIN);
}

struct bundle_limits bundles_choose_limits(const struct averaging_context *context, const struct allreduce_plan *plan)
{
    enum bundling bundling = context->options.bundling;
    if (bundling == BUNDLING_OFF || !plan->staging || plan->staging->exchange || plan->is_leaving)
        return (struct bundle_limits){1, 1, 1};
    size_t fitting = (STREAM_MESSAGE_MAX_BYTES - ENVELOPE_MAX_BYTES) / context->options.part_bytes;
    size_t in_a_row = MAX(MIN(choose_in_a_row(plan, bundling == BUNDLING_SHORT_PATHS), fitting), 1);
    return (struct bundle_limits){fitting, in_a_row, bundling == BUNDLING_SHORT_PATHS ? in_a_row : 1};
}

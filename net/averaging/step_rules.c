#include "net/averaging/step_rules.h"

#include "base/text.h"
#include "net/averaging/bandwidths.h"
#include "net/averaging/liveness.h"
#include "net/marks.h"

#include <inttypes.h>

// Another member's shorter timeout must not keep this peer busy with keepalives.
#define FOLLOWED_SILENCE_MIN_NS (100 * NS_PER_MS)

// On a tie, the leader's layout wins.
static const struct member_info *commonest_layout(const struct group *group)
{
    const struct member_info *best = NULL;
    size_t best_count = 0;
    for (size_t step = 0; step < group->count && 2 * best_count <= group->count; step++) {
        const struct member_info *info = &group->members[(group->leader + step) % group->count].info;
        size_t count = 0;
        for (size_t i = 0; i < group->count; i++)
            count += !group->members[i].loss && group->members[i].info.layout_hash == info->layout_hash;
        best = count > best_count ? info : best;
        best_count = MAX(count, best_count);
    }
    return best;
}

static void exclude_other_layouts(struct group *group)
{
    const struct member_info *common = commonest_layout(group);
    for (size_t i = 0; common && i < group->count; i++) {
        const struct member_info *info = &group->members[i].info;
        struct span own = text_choice_at(CODEC_NAMES, info->codec), others = text_choice_at(CODEC_NAMES, common->codec);
        if (info->layout_hash != common->layout_hash)
            group_lose(group, i,
                       "its tensors are cut into other parts: it has the compression %.*s and part_size_bytes %" PRIu64
                       ", and the group %.*s and %" PRIu64 "%s",
                       (int)own.size, own.data, info->part_bytes, (int)others.size, others.data, common->part_bytes,
                       info->codec == common->codec && info->part_bytes == common->part_bytes
                           ? ", but the codecs of single tensors differ"
                           : "");
    }
}

const struct group_member *step_best_state(const struct group_member *members, size_t count)
{
    const struct group_member *best = NULL;
    for (const struct group_member *each = members; each < members + count; each++)
        if (each->mode != MODE_CLIENT && (!best || each->info.state_priority > best->info.state_priority))
            best = each;
    return best;
}

static void exclude_other_states(struct group *group)
{
    const struct group_member *best = step_best_state(group->members, group->count);
    for (size_t i = 0; best && i < group->count; i++) {
        const struct member_info *info = &group->members[i].info;
        mark_if(info->state_digest != best->info.state_digest, MARK_OTHER_STATE);
        if (info->state_digest != best->info.state_digest && info->revision == best->info.revision)
            group_lose(group, i,
                       "its state and the group's have forked: both are of revision %" PRIu64 ", and they differ",
                       info->revision);
        else if (info->state_digest != best->info.state_digest)
            group_lose(group, i, "its state, of revision %" PRIu64 ", is not the group's, of revision %" PRIu64,
                       info->revision, best->info.revision);
    }
}

static void mark_old_states(struct group *group, uint64_t newest_revision)
{
    for (size_t i = 0; i < group->count; i++) {
        struct group_member *member = &group->members[i];
        if (!member->info.is_known || member->mode == MODE_AUX || member->loss)
            continue;
        member->rounds_behind = newest_revision - member->info.revision;
        member->is_stale = member->rounds_behind >= STALE_ROUNDS;
        mark_if(member->is_stale, MARK_STALE_MEMBER);
    }
}

struct step_rules step_rules_of(struct group *group, const struct averager_options *options, uint64_t round)
{
    bool are_known = true, guards_revision = false, is_uncompressed = true, takes_whole_mean = true;
    for (size_t i = 0; i < group->count; i++)
        are_known &= group->members[i].info.is_known;
    if (are_known) {
        exclude_other_states(group);
        exclude_other_layouts(group);
    }
    struct step_rules rules = {.is_atomic = are_known,
                               .least_revision = !are_known && options->tags_rounds ? round : 0};
    uint64_t newest_revision = rules.least_revision;
    int64_t silence_ns = options->silence_ns;
    for (size_t i = 0; i < group->count; i++) {
        const struct member_info *info = &group->members[i].info;
        if (group->members[i].loss)
            continue;
        rules.is_atomic &= info->atomic != ATOMIC_OFF;
        rules.is_strict |= info->atomic == ATOMIC_REQUIRED;
        if (group->members[i].mode != MODE_AUX)
            newest_revision = MAX(newest_revision, info->revision);
        if (info->is_known)
            silence_ns = MIN(silence_ns, MAX(info->silence_ns, FOLLOWED_SILENCE_MIN_NS));
        guards_revision |= info->guards_revision;
        is_uncompressed &= info->is_uncompressed;
        takes_whole_mean &= info->takes_whole_mean;
    }
    rules.check_period_ns = silence_ns / CHECKS_PER_TIMEOUT;
    rules.is_strict &= rules.is_atomic;
    rules.gives_same_bits = takes_whole_mean && (rules.is_strict || is_uncompressed);
    if (guards_revision)
        mark_old_states(group, newest_revision);
    return rules;
}

bool step_has_weight(const struct group *group)
{
    for (const struct group_member *member = group->members; member < group->members + group->count; member++)
        if (!member->loss && (!member->info.is_known || (member->info.weight > 0 && !member->is_stale)))
            return true;
    return false;
}

const char *step_divide_work(const struct group *group, const struct tensor_set *tensors, size_t *ends, bool *leaves)
{
    bool has_reducer = false;
    for (size_t i = 0; i < group->count; i++)
        has_reducer |= group->members[i].bandwidth != 0;
    *leaves = false;
    if (!has_reducer)
        return "no member can reduce: all are clients or have the bandwidth 0";
    enum division division = bandwidths_divide(group, tensors, ends);
    if (division == DIVISION_AGREED)
        return NULL;
    *leaves = true;
    size_t own = group->own;
    bool may_own_parts = division == DIVISION_UNCERTAIN ? group->members[own].mode != MODE_CLIENT
                                                        : ends[own] > (own ? ends[own - 1] : 0);
    for (size_t i = 0; i < group->count; i++)
        ends[i] = may_own_parts && i >= own ? tensors->parts.count : 0;
    return division == DIVISION_UNCERTAIN
               ? "this peer has left the group to its stock members: with these bandwidths, their shares depend on "
                 "their solver's rounding; state none, or other ones"
               : "this peer has left the group: with these bandwidths, a member of Apiary 0.1 cannot follow the stock "
                 "members' solver; state none, or closer ones";
}

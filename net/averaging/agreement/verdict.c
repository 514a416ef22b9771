#include "net/averaging/agreement/verdict.h"

#include "base/text.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

static bool losses_are_valid(Pb__Loss *const *losses, size_t count, size_t member_count)
{
    for (size_t i = 0; i < count; i++)
        if (losses[i]->member >= member_count)
            return false;
    return count <= member_count;
}

bool vote_is_valid(const Pb__AgreementMessage *vote, size_t member_count)
{
    return losses_are_valid(vote->complaints, vote->n_complaints, member_count) && vote->slowest <= member_count;
}

static const char *cause_of(const Pb__Loss *loss, struct arena *arena)
{
    char cause[LOSS_MAX_BYTES];
    text_sanitize(cause, sizeof cause, proto_span(loss->cause));
    return arena_print(arena, "%s", cause);
}

bool verdict_read(struct verdict *verdict, struct span bytes, size_t member_count, struct arena *arena)
{
    const Pb__Verdict *fields = proto_unpack(&pb__verdict__descriptor, bytes, arena);
    if (!fields || !losses_are_valid(fields->losses, fields->n_losses, member_count) ||
        fields->slowest > member_count || (fields->commits && fields->n_losses))
        return false;
    *verdict = (struct verdict){fields->commits, fields->lacks_quorum, ARENA_ARRAY(arena, const char *, member_count),
                                fields->slowest, proto_span(fields->network_map)};
    for (size_t i = 0; i < fields->n_losses; i++)
        verdict->losses[fields->losses[i]->member] = cause_of(fields->losses[i], arena);
    return true;
}

struct span verdict_write(const struct verdict *verdict, size_t member_count, struct arena *arena)
{
    Pb__Verdict fields = PB__VERDICT__INIT;
    fields.commits = verdict->commits;
    fields.lacks_quorum = verdict->lacks_quorum;
    fields.slowest = (uint32_t)verdict->slowest;
    fields.network_map = proto_bytes(verdict->network_map);
    fields.losses = ARENA_ARRAY(arena, Pb__Loss *, member_count);
    for (size_t i = 0; i < member_count; i++) {
        if (!verdict->losses[i])
            continue;
        Pb__Loss *loss = fields.losses[fields.n_losses++] = ARENA_ARRAY(arena, Pb__Loss, 1);
        pb__loss__init(loss);
        loss->member = (uint32_t)i;
        loss->cause = proto_bytes(span_of_text(verdict->losses[i]));
    }
    struct buffer bytes = {0};
    proto_append(&bytes, &fields.base);
    struct span packed = arena_copy(arena, buffer_span(&bytes));
    buffer_free(&bytes);
    return packed;
}

struct tally {
    size_t member;          // that most votes name as the slowest; on a tie, the last
    size_t votes, opinions; // for that one, and for anybody
};

static struct tally tally_slowest(const struct ballot *ballots, size_t count, struct arena *arena)
{
    size_t *votes = ARENA_ARRAY(arena, size_t, count + 1);
    for (size_t i = 0; i < count; i++)
        votes[ballots[i].vote ? ballots[i].vote->slowest : 0]++;
    struct tally tally = {.opinions = count - votes[0]};
    for (size_t i = 0; i < count; i++)
        if (votes[i + 1] >= tally.votes)
            tally = (struct tally){i, votes[i + 1], tally.opinions};
    return tally;
}

// Some member is last at every reducer, so one is named only if several reducers, and most of them, waited for it.
struct verdict verdict_of_commit(const struct ballot *ballots, const struct group *group, struct arena *arena)
{
    struct tally tally = tally_slowest(ballots, group->count, arena);
    size_t reducers = 0;
    for (size_t i = 0; i < group->count; i++)
        reducers += i != tally.member && group->members[i].bandwidth != 0;
    bool is_named = tally.votes > 0 && tally.votes >= MIN(reducers, 2) && 2 * tally.votes > tally.opinions;
    return (struct verdict){true, .losses = ARENA_ARRAY(arena, const char *, group->count),
                            .slowest = is_named ? tally.member + 1 : 0};
}

static size_t complaint_count(const struct ballot *ballot)
{
    return ballot->vote && !ballot->vote->is_staged ? ballot->vote->n_complaints : 0;
}

// Of the members that stay, finds the one in the most complaints. Being accused counts a little more than accusing,
// and accusing oneself most. Returns the count of members if no complaint is left.
static size_t most_troubled(const struct ballot *ballots, size_t count, const char *const *losses)
{
    size_t *scores = NEW_ARRAY(size_t, count + 1), found = count;
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; !losses[i] && j < complaint_count(&ballots[i]); j++) {
            size_t accused = ballots[i].vote->complaints[j]->member;
            scores[i] += losses[accused] ? 0 : accused == i ? 8 * count : 2;
            scores[accused] += losses[accused] ? 0 : 3;
        }
    }
    for (size_t i = 0; i < count; i++)
        found = scores[i] > scores[found] ? i : found;
    free(scores);
    return found;
}

// Returns the first complaint about that member, or NULL.
static const char *accusation_of(const struct ballot *ballots, size_t count, size_t member, struct arena *arena)
{
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < complaint_count(&ballots[i]); j++)
            if (ballots[i].vote->complaints[j]->member == member)
                return cause_of(ballots[i].vote->complaints[j], arena);
    return NULL;
}

struct verdict verdict_of_abort(const struct ballot *ballots, const struct group *group, size_t slowest,
                                struct arena *arena)
{
    size_t count = group->count;
    struct verdict verdict = {.losses = ARENA_ARRAY(arena, const char *, count)};
    bool has_loss = false, is_overdue = false;
    for (size_t i = 0; i < count; i++) {
        const char *accusation = ballots[i].absence ? accusation_of(ballots, count, i, arena) : NULL;
        verdict.losses[i] = accusation ? accusation : ballots[i].absence;
        has_loss |= ballots[i].absence != NULL;
        is_overdue |= ballots[i].vote && ballots[i].vote->is_overdue;
    }
    for (size_t member; (member = most_troubled(ballots, count, verdict.losses)) < count; has_loss = true) {
        mark_reached(MARK_LINK_BLAMED);
        verdict.losses[member] = accusation_of(ballots, count, member, arena);
        if (!verdict.losses[member])
            verdict.losses[member] =
                arena_print(arena, "it could not average with %s (%s)",
                            peer_id_to_text(&group->members[ballots[member].vote->complaints[0]->member].peer).text,
                            cause_of(ballots[member].vote->complaints[0], arena));
    }
    if (is_overdue && !has_loss) {
        verdict.slowest = slowest ? slowest : tally_slowest(ballots, count, arena).member + 1;
        verdict.losses[verdict.slowest - 1] = "it was the slowest when allreduce_timeout had passed";
    }
    return verdict;
}

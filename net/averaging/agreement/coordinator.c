// The coordinator's side of an agreement: it collects the votes, proposes a verdict, and counts who accepts it.
#include "net/averaging/agreement/internal.h"
#include "net/marks.h"
#include "net/wire/proto.h"

static bool is_present(const struct agreement *agreement, size_t member)
{
    return member == agreement->group.own || agreement->members[member].voter;
}

static bool has_accepted(const struct agreement *agreement, size_t member)
{
    return member == agreement->group.own || agreement->members[member].has_accepted;
}

static bool may_accept(const struct agreement *agreement, size_t member)
{
    return has_accepted(agreement, member) || is_present(agreement, member);
}

// Whether a member without a stream may still open one for this view.
static bool may_come(const struct agreement *agreement, size_t member)
{
    const struct member_state *state = &agreement->members[member];
    return !is_present(agreement, member) && !state->gone && state->view <= agreement->view;
}

static bool is_present_or_coming(const struct agreement *agreement, size_t member)
{
    return may_accept(agreement, member) || may_come(agreement, member);
}

static bool has_quorum_of(const struct agreement *agreement, bool (*counts)(const struct agreement *, size_t))
{
    size_t count = 0;
    for (size_t member = 0; member < agreement->group.count; member++)
        count += counts(agreement, member);
    return is_quorum(agreement, count, counts(agreement, agreement->group.leader));
}

static void broadcast(struct agreement *agreement, enum agreement_message kind, struct span verdict)
{
    Pb__AgreementMessage message = PB__AGREEMENT_MESSAGE__INIT;
    message.kind = kind;
    message.verdict = proto_bytes(verdict);
    for (size_t member = 0; member < agreement->group.count; member++)
        if (agreement->members[member].voter)
            agreement_send(agreement->world, agreement->members[member].voter->stream, &message);
}

static void propose(struct agreement *agreement, struct span verdict)
{
    agreement->has_proposed = true;
    agreement_accept(agreement, verdict);
    broadcast(agreement, MESSAGE_PROPOSE, agreement->accepted);
}

static bool is_anybody_ahead(const struct agreement *agreement)
{
    for (size_t member = 0; member < agreement->group.count; member++)
        if (!agreement->members[member].gone && agreement->members[member].view > agreement->view)
            return true;
    return false;
}

static void lack_quorum(struct agreement *agreement, struct span bytes)
{
    struct verdict verdict;
    mark_reached(MARK_NO_QUORUM);
    if (agreement->is_strict || is_anybody_ahead(agreement) ||
        !verdict_read(&verdict, bytes, agreement->group.count, &agreement->arena)) {
        agreement_next_view(agreement);
        return;
    }
    verdict.lacks_quorum = true;
    agreement_decide(agreement, verdict_write(&verdict, agreement->group.count, &agreement->arena));
}

static void count_acceptances(struct agreement *agreement)
{
    if (has_quorum_of(agreement, has_accepted))
        agreement_decide(agreement, agreement->accepted);
    else if (!has_quorum_of(agreement, is_present_or_coming))
        lack_quorum(agreement, agreement->accepted);
}

// Paxos's rule: a verdict that may have been decided already must be proposed again. It gives NULL if there is none.
static const Pb__AgreementMessage *latest_accepted(const struct agreement *agreement)
{
    const Pb__AgreementMessage *latest = NULL;
    for (size_t member = 0; member < agreement->group.count; member++) {
        const Pb__AgreementMessage *vote = agreement->ballots[member].vote;
        if (vote && vote->accepted_view > (latest ? latest->accepted_view : 0))
            latest = vote;
    }
    return latest;
}

static bool is_in_trouble(const struct agreement *agreement)
{
    for (size_t member = 0; member < agreement->group.count; member++) {
        const Pb__AgreementMessage *vote = agreement->ballots[member].vote;
        bool is_staged = vote && vote->is_staged;
        // A member that has staged the result and then gone has done its share.
        if (!is_staged &&
            ((vote && (vote->n_complaints || vote->is_overdue)) ||
             (!is_present(agreement, member) && (!may_come(agreement, member) || agreement->members[member].has_left))))
            return true;
    }
    return agreement->view > 0;
}

static bool has_answered(const struct agreement *agreement, size_t member)
{
    const Pb__AgreementMessage *vote = agreement->ballots[member].vote;
    return is_present(agreement, member) &&
           (member == agreement->group.own || agreement->view > 0 || vote->is_staged || vote->answers_roll_call);
}

static struct verdict draft_abort(struct agreement *agreement, bool counts_coming, struct arena *arena)
{
    bool is_overdue = false;
    for (size_t member = 0; member < agreement->group.count; member++) {
        const struct member_state *state = &agreement->members[member];
        is_overdue |= agreement->ballots[member].vote && agreement->ballots[member].vote->is_overdue;
        bool stays =
            is_present(agreement, member) || (counts_coming && may_come(agreement, member) && !state->has_left);
        agreement->ballots[member].absence = stays         ? NULL
                                             : state->gone ? state->gone
                                                           : "it left, or its connection broke";
    }
    size_t slowest = is_overdue ? agreement->events->find_slowest(agreement->owner, agreement->ballots) : 0;
    return verdict_of_abort(agreement->ballots, &agreement->group, slowest, arena);
}

// The roll call is over once everybody has answered whom the verdict would keep. The others may be slow or frozen.
static void end_roll_call_if_due(struct agreement *agreement)
{
    struct arena arena = {0};
    struct verdict verdict = draft_abort(agreement, true, &arena);
    bool has_quorum = has_quorum_of(agreement, is_present), is_due = true;
    for (size_t member = 0; member < agreement->group.count; member++)
        is_due &=
            has_answered(agreement, member) || (verdict.losses[member] && (has_quorum || !may_come(agreement, member)));
    const Pb__AgreementMessage *latest = latest_accepted(agreement);
    if (is_due) {
        mark_if(latest, MARK_VERDICT_RECOVERED);
        struct span bytes =
            latest ? proto_span(latest->verdict) : verdict_write(&verdict, agreement->group.count, &arena);
        if (has_quorum)
            propose(agreement, bytes);
        else
            lack_quorum(agreement, bytes);
    }
    arena_free(&arena);
}

static bool have_all_staged(const struct agreement *agreement)
{
    for (size_t member = 0; member < agreement->group.count; member++)
        if (!agreement->ballots[member].vote || !agreement->ballots[member].vote->is_staged)
            return false;
    return true;
}

static void collect(struct agreement *agreement)
{
    struct member_state *own = &agreement->members[agreement->group.own];
    arena_free(&own->vote_arena);
    agreement->ballots[agreement->group.own].vote = agreement_own_vote(agreement, &own->vote_arena);
    if (have_all_staged(agreement) && !latest_accepted(agreement)) {
        struct verdict verdict = verdict_of_commit(agreement->ballots, &agreement->group, &agreement->arena);
        agreement->events->review(agreement->owner, &verdict, agreement->ballots, &agreement->arena);
        propose(agreement, verdict_write(&verdict, agreement->group.count, &agreement->arena));
        return;
    }
    if (!agreement->has_called_roll && is_in_trouble(agreement)) {
        agreement->has_called_roll = true;
        broadcast(agreement, MESSAGE_ROLL_CALL, (struct span){0});
        agreement_query_others(agreement);
    }
    if (agreement->has_called_roll)
        end_roll_call_if_due(agreement);
}

void coordinate(struct agreement *agreement)
{
    if (!agreement->is_over && is_coordinator(agreement) && !agreement->has_proposed)
        collect(agreement);
    if (!agreement->is_over && is_coordinator(agreement) && agreement->has_proposed)
        count_acceptances(agreement);
}

// One member's way through an agreement: its views, its stream to the coordinator, its queries and its deadlines.
#include "base/hash.h"
#include "net/averaging/agreement/internal.h"
#include "net/averaging/messages.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// A coordinator waits this long, and a few round trips, for the members to confirm the verdict by closing. If its
// process ended at once, a verdict that needs retransmitting would never arrive.
#define LINGER_NS NS_PER_S

// The context of a stream to one view's coordinator.
struct coordinator_stream {
    struct agreement *agreement;
    unsigned view;
};

static int64_t silence_ns_of(const struct agreement *agreement)
{
    return agreement->service->context->options.silence_ns;
}

static struct agreement *retain(struct agreement *agreement)
{
    agreement->references++;
    return agreement;
}

static void release(struct agreement *agreement)
{
    if (--agreement->references > 0)
        return;
    for (size_t i = 0; i < agreement->group.count; i++)
        arena_free(&agreement->members[i].vote_arena);
    arena_free(&agreement->arena);
    free(agreement);
}

void agreement_send(struct world *world, handle stream, const Pb__AgreementMessage *message)
{
    struct payload *packed = proto_pack(&message->base);
    if (world_send(world, stream, packed) != SEND_FULL)
        return;
    payload_release(packed); // the other side has left megabytes unread
    world_cancel(world, stream);
}

static Pb__AgreementMessage message_about(const struct agreement *agreement, enum agreement_message kind)
{
    Pb__AgreementMessage message = PB__AGREEMENT_MESSAGE__INIT;
    message.kind = kind;
    message.group_id = proto_bytes(agreement->group_id);
    message.attempt = agreement->attempt;
    message.members_digest = agreement->members_digest;
    message.view = agreement->view;
    return message;
}

Pb__AgreementMessage *agreement_own_vote(struct agreement *agreement, struct arena *arena)
{
    struct vote vote = agreement->events->vote(agreement->owner);
    Pb__AgreementMessage *message = ARENA_ARRAY(arena, Pb__AgreementMessage, 1);
    *message = message_about(agreement, MESSAGE_VOTE);
    message->verdict = proto_bytes(agreement->accepted);
    message->accepted_view = agreement->accepted_view;
    message->is_staged = vote.is_staged;
    message->is_overdue = vote.is_overdue;
    message->slowest = (uint32_t)vote.slowest;
    message->measurement = proto_bytes(arena_copy(arena, vote.measurement));
    message->answers_roll_call = agreement->has_called_roll;
    message->complaints = ARENA_ARRAY(arena, Pb__Loss *, agreement->group.count);
    for (size_t i = 0; vote.group && !vote.is_staged && i < vote.group->count; i++) {
        if (!vote.group->members[i].loss)
            continue;
        Pb__Loss *loss = message->complaints[message->n_complaints++] = ARENA_ARRAY(arena, Pb__Loss, 1);
        pb__loss__init(loss);
        loss->member = (uint32_t)i;
        loss->cause = proto_bytes(arena_copy(arena, span_of_text(vote.group->members[i].loss)));
    }
    return message;
}

static void send_vote(struct agreement *agreement)
{
    struct arena arena = {0};
    const Pb__AgreementMessage *vote = agreement_own_vote(agreement, &arena);
    uint64_t digest = hash_combine(hash_combine(agreement->view + 1, vote->n_complaints),
                                   4U * vote->is_staged + 2U * vote->is_overdue + vote->answers_roll_call);
    if (digest != agreement->last_vote)
        agreement_send(agreement->world, agreement->stream, vote);
    agreement->last_vote = digest;
    arena_free(&arena);
}

void agreement_update(struct agreement_service *service)
{
    struct agreement *agreement = service->current;
    if (agreement->is_over)
        return;
    if (is_coordinator(agreement))
        coordinate(agreement);
    else
        send_vote(agreement);
}

void agreement_accept(struct agreement *agreement, struct span verdict)
{
    agreement->accepted = arena_copy(&agreement->arena, verdict);
    agreement->accepted_view = agreement->view + 1;
}

static void detach_voters(struct agreement *agreement)
{
    for (size_t i = 0; i < agreement->group.count; i++)
        if (agreement->members[i].voter)
            voter_detach(agreement->members[i].voter);
}

static bool has_voters(const struct agreement *agreement)
{
    for (size_t i = 0; i < agreement->group.count; i++)
        if (agreement->members[i].voter)
            return true;
    return false;
}

bool agreement_is_settled(const struct agreement_service *service)
{
    return !service->current || !has_voters(service->current);
}

void agreement_check_settled(struct agreement *agreement)
{
    if (agreement->events && agreement->is_reported && !has_voters(agreement))
        agreement->events->settled(agreement->owner);
}

static void report(void *context, enum failure failure)
{
    (void)failure;
    struct agreement *agreement = context;
    struct verdict verdict;
    bool has_verdict =
        agreement->has_verdict && verdict_read(&verdict, agreement->verdict, agreement->group.count, &agreement->arena);
    agreement->is_reported = true;
    if (agreement->events)
        agreement->events->decided(agreement->owner, has_verdict ? &verdict : NULL);
    release(agreement);
}

static void conclude(struct agreement *agreement)
{
    agreement->is_over = true;
    service_remember(agreement);
    for (size_t i = 0; i < agreement->group.count; i++)
        world_cancel(agreement->world, agreement->members[i].query);
    world_after(agreement->world, 0, report, retain(agreement));
}

void agreement_decide(struct agreement *agreement, struct span verdict)
{
    agreement->verdict = arena_copy(&agreement->arena, verdict);
    agreement->has_verdict = true;
    conclude(agreement);
    world_finish(agreement->world, agreement->stream);
    Pb__AgreementMessage message = message_about(agreement, MESSAGE_DECIDED);
    message.verdict = proto_bytes(agreement->verdict);
    for (size_t i = 0; i < agreement->group.count; i++)
        if (agreement->members[i].voter)
            agreement_send(agreement->world, agreement->members[i].voter->stream, &message);
    agreement->linger_until_ns = world_now_ns(agreement->world) + MIN(LINGER_NS, silence_ns_of(agreement)) +
                                 ROUND_TRIPS_OF_GRACE * world_typical_round_trip_ns(agreement->world);
}

static void give_up(struct agreement *agreement)
{
    conclude(agreement);
    world_cancel(agreement->world, agreement->stream);
    detach_voters(agreement);
}

// A peer that has run out of views, in a step that is not strict, goes on with what it has accepted, or else alone.
static void decide_alone(struct agreement *agreement)
{
    struct verdict verdict = {.losses = ARENA_ARRAY(&agreement->arena, const char *, agreement->group.count)};
    for (size_t i = 0; i < agreement->group.count; i++)
        verdict.losses[i] = i == agreement->group.own    ? NULL
                            : agreement->members[i].gone ? agreement->members[i].gone
                                                         : "no coordinator was left that both could reach";
    if (agreement->accepted_view)
        verdict_read(&verdict, agreement->accepted, agreement->group.count, &agreement->arena);
    verdict.lacks_quorum = true;
    agreement_decide(agreement, verdict_write(&verdict, agreement->group.count, &agreement->arena));
}

bool agreement_is_acceptable(struct agreement *agreement, struct span bytes)
{
    struct arena arena = {0};
    struct verdict verdict;
    bool is = verdict_read(&verdict, bytes, agreement->group.count, &arena) &&
              (!verdict.commits || agreement->events->vote(agreement->owner).is_staged) &&
              !(verdict.lacks_quorum && agreement->is_strict);
    arena_free(&arena);
    return is;
}

static void take_proposal(struct agreement *agreement, struct span verdict)
{
    const struct group *group = &agreement->group;
    agreement_accept(agreement, verdict);
    Pb__AgreementMessage accepted = message_about(agreement, MESSAGE_ACCEPTED);
    agreement_send(agreement->world, agreement->stream, &accepted);
    if (is_quorum(agreement, 2,
                  group->own == group->leader || agreement->coordinators[agreement->view] == group->leader))
        agreement_decide(agreement, verdict);
}

static void on_coordinator_message(void *context, struct payload *payload)
{
    const struct coordinator_stream *stream = context;
    struct agreement *agreement = stream->agreement;
    if (stream->view != agreement->view)
        return;
    world_grant(agreement->world, agreement->stream, payload->size);
    peer_watch_reset(&agreement->members[agreement->coordinators[stream->view]].watch, agreement->world);
    if (agreement->is_over || payload->size == 0)
        return;
    struct arena arena = {0};
    const Pb__AgreementMessage *message = proto_unpack_payload(&pb__agreement_message__descriptor, payload, &arena);
    uint32_t kind = message ? message->kind : 0;
    if (kind == MESSAGE_ROLL_CALL) {
        agreement->has_called_roll = true;
        send_vote(agreement);
    } else if (kind == MESSAGE_PROPOSE && agreement_is_acceptable(agreement, proto_span(message->verdict))) {
        take_proposal(agreement, proto_span(message->verdict));
    } else if (kind == MESSAGE_DECIDED && agreement_is_acceptable(agreement, proto_span(message->verdict))) {
        agreement_decide(agreement, proto_span(message->verdict));
    } else {
        world_cancel(agreement->world, agreement->stream);
    }
    arena_free(&arena);
}

static void on_coordinator_closed(void *context, struct outcome outcome)
{
    struct coordinator_stream *stream = context;
    struct agreement *agreement = stream->agreement;
    if (stream->view == agreement->view)
        agreement->stream = 0;
    if (!agreement->is_over && outcome.failure == FAILURE_STOPPED) {
        give_up(agreement);
    } else if (!agreement->is_over && stream->view == agreement->view) {
        agreement->members[agreement->coordinators[stream->view]].has_left = true;
        agreement_next_view(agreement);
    }
    free(stream);
    release(agreement);
}

static void enter_view(struct agreement *agreement)
{
    static const struct stream_events EVENTS = {.message = on_coordinator_message, .closed = on_coordinator_closed};
    agreement->has_called_roll = agreement->has_proposed = false;
    if (is_coordinator(agreement)) {
        coordinate(agreement);
        return;
    }
    struct coordinator_stream *stream = NEW(struct coordinator_stream);
    *stream = (struct coordinator_stream){retain(agreement), agreement->view};
    agreement->stream =
        world_open(agreement->world, &agreement->group.members[agreement->coordinators[stream->view]].peer,
                   agreement->service->context->vote_handler,
                   &(struct stream_reader){&EVENTS, stream, AGREEMENT_CREDIT_BYTES, NEVER_NS});
    send_vote(agreement);
    if (agreement->view > 0)
        agreement_query_others(agreement);
}

void agreement_next_view(struct agreement *agreement)
{
    bool was_watching = agreement->view > 0 || is_coordinator(agreement);
    world_cancel(agreement->world, agreement->stream);
    agreement->stream = 0;
    if (is_coordinator(agreement))
        detach_voters(agreement);
    for (size_t i = 0; i < agreement->group.count && !was_watching; i++) {
        peer_watch_reset(&agreement->members[i].watch, agreement->world);
        agreement->members[i].answered_ns = world_now_ns(agreement->world);
    }
    unsigned view = agreement->view + 1;
    while (view < agreement->view_count && agreement->members[agreement->coordinators[view]].gone)
        view++;
    if (view == agreement->view_count) {
        (agreement->is_strict ? give_up : decide_alone)(agreement);
        return;
    }
    mark_reached(MARK_COORDINATOR_REPLACED);
    agreement->view = view;
    enter_view(agreement);
}

// Follows up on what has been learnt about the other members.
static void reconsider(struct agreement *agreement)
{
    if (agreement->members[agreement->coordinators[agreement->view]].gone)
        agreement_next_view(agreement);
    else
        coordinate(agreement);
}

static void take_answer(struct member_state *member, const Pb__AgreementMessage *answer)
{
    struct agreement *agreement = member->agreement;
    if (answer && answer->kind == MESSAGE_DECIDED && agreement_is_acceptable(agreement, proto_span(answer->verdict))) {
        mark_reached(MARK_VERDICT_ASKED);
        agreement_decide(agreement, proto_span(answer->verdict));
    } else if (answer && answer->kind == MESSAGE_UNDECIDED) {
        member->view = MAX(member->view, answer->view);
        member->answered_ns = world_now_ns(agreement->world);
        peer_watch_reset(&member->watch, agreement->world);
    } else if (!answer || answer->kind != MESSAGE_UNKNOWN) {
        member->gone = "it gave a malformed answer";
    }
}

static void on_answered(void *context, struct outcome outcome, struct payload *reply)
{
    struct member_state *member = context;
    struct agreement *agreement = member->agreement;
    struct arena arena = {0};
    member->query = 0;
    if (!agreement->is_over && reply)
        take_answer(member, proto_unpack_payload(&pb__agreement_message__descriptor, reply, &arena));
    else if (!agreement->is_over && !member->voter && !member->gone)
        member->gone = arena_print(&agreement->arena, "%s", outcome.detail);
    if (!agreement->is_over && outcome.failure != FAILURE_STOPPED)
        reconsider(agreement);
    arena_free(&arena);
    release(agreement);
}

static bool has_stream_with(const struct agreement *agreement, size_t member)
{
    return agreement->members[member].voter ||
           (agreement->stream && agreement->coordinators[agreement->view] == member);
}

void agreement_query_others(struct agreement *agreement)
{
    Pb__AgreementMessage query = message_about(agreement, MESSAGE_UNKNOWN);
    for (size_t i = 0; i < agreement->group.count; i++) {
        struct member_state *member = &agreement->members[i];
        if (i == agreement->group.own || agreement->group.members[i].mode == MODE_CLIENT || member->gone ||
            member->query || has_stream_with(agreement, i))
            continue;
        retain(agreement);
        member->query =
            world_call(agreement->world, &(struct call){.to = &agreement->group.members[i].peer,
                                                        .name = agreement->service->context->verdict_handler,
                                                        .request = proto_pack(&query.base),
                                                        .timeout_ns = NEVER_NS, // its watch ends the wait
                                                        .done = on_answered,
                                                        .context = member});
    }
}

static bool is_silent(struct agreement *agreement, size_t index)
{
    struct member_state *member = &agreement->members[index];
    int64_t silence_ns = silence_ns_of(agreement), now_ns = world_now_ns(agreement->world);
    bool has_stream = has_stream_with(agreement, index);
    member->answered_ns = has_stream ? now_ns : member->answered_ns;
    return peer_watch_is_silent(&member->watch, agreement->world, &agreement->group.members[index].peer, silence_ns,
                                has_stream ? EVIDENCE_ANY_BYTES : EVIDENCE_BULK) ||
           now_ns - member->answered_ns > peer_watch_excuse_ns(&member->watch, silence_ns);
}

static void watch_members(struct agreement *agreement)
{
    // In view 0 a member watches only its coordinator, which watches everybody.
    bool watches_all = agreement->view > 0 || is_coordinator(agreement);
    for (size_t i = 0; i < agreement->group.count; i++) {
        struct member_state *member = &agreement->members[i];
        if (i == agreement->group.own || member->gone || !(watches_all || has_stream_with(agreement, i)) ||
            !is_silent(agreement, i))
            continue;
        member->gone = "it fell silent";
        world_cancel(agreement->world, member->query);
        if (member->voter)
            voter_detach(member->voter);
    }
    if (++agreement->tick_count % CHECKS_PER_KEEPALIVE == 0) {
        averaging_show_life(agreement->world, agreement->stream);
        service_send_keepalives(agreement->service);
    }
    if (watches_all)
        agreement_query_others(agreement);
    reconsider(agreement);
}

// After the verdict, the streams that carry it get a little time to close by themselves.
static void wind_down(struct agreement *agreement, bool is_stopping)
{
    if (agreement->stream && (is_stopping || is_silent(agreement, agreement->coordinators[agreement->view])))
        world_cancel(agreement->world, agreement->stream);
    if (has_voters(agreement) && (is_stopping || world_now_ns(agreement->world) >= agreement->linger_until_ns)) {
        detach_voters(agreement);
        agreement_check_settled(agreement);
    }
}

static void tick(void *context, enum failure failure)
{
    struct agreement *agreement = context;
    if (failure && !agreement->is_over)
        give_up(agreement);
    if (agreement->is_over)
        wind_down(agreement, failure != FAILURE_NONE);
    else
        watch_members(agreement);
    if (!failure && (!agreement->is_over || agreement->stream || has_voters(agreement)))
        world_after(agreement->world, agreement->service->context->check_period_ns, tick, agreement);
    else
        release(agreement);
}

void agreement_leave(struct agreement_service *service)
{
    if (service->current && !service->current->is_over)
        give_up(service->current);
}

static void let_go(struct agreement_service *service)
{
    struct agreement *agreement = service->current;
    if (!agreement)
        return;
    agreement->events = NULL;
    agreement_leave(service);
    service->current = NULL;
    release(agreement);
}

void agreement_end(struct agreement_service *service)
{
    let_go(service);
    service_route_voters(service);
}

static void copy_members(struct agreement *agreement, const struct group *group)
{
    struct arena *arena = &agreement->arena;
    agreement->group = (struct group){.members = ARENA_ARRAY(arena, struct group_member, group->count),
                                      .count = group->count,
                                      .own = group->own,
                                      .leader = group->leader};
    agreement->members = ARENA_ARRAY(arena, struct member_state, group->count);
    agreement->ballots = ARENA_ARRAY(arena, struct ballot, group->count);
    agreement->coordinators = ARENA_ARRAY(arena, size_t, group->count);
    agreement->coordinators[agreement->view_count++] = group->leader;
    for (size_t i = 0; i < group->count; i++) {
        const struct group_member *member = &group->members[i];
        agreement->group.members[i] = (struct group_member){member->peer, member->bandwidth, member->mode};
        agreement->members[i] = (struct member_state){agreement, .answered_ns = world_now_ns(agreement->world)};
        peer_watch_reset(&agreement->members[i].watch, agreement->world);
        if (i != group->leader && member->mode != MODE_CLIENT)
            agreement->coordinators[agreement->view_count++] = i;
    }
}

void agreement_start(struct agreement_service *service, const struct agreement_plan *plan,
                     const struct agreement_events *events, void *owner)
{
    let_go(service);
    struct agreement *agreement = service->current = NEW(struct agreement);
    *agreement = (struct agreement){service,        service->context->world,  events,
                                    owner,          .attempt = plan->attempt, .is_strict = plan->is_strict,
                                    .references = 1};
    agreement->group_id = arena_copy(&agreement->arena, plan->group_id);
    agreement->members_digest = group_digest(plan->members);
    copy_members(agreement, plan->members);
    world_after(agreement->world, agreement->service->context->check_period_ns, tick, retain(agreement));
    service_route_voters(service);
    enter_view(agreement);
}

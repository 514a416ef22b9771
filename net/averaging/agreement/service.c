// The handlers of an agreement: members' streams to their coordinator, and queries for a verdict.
#include "net/averaging/agreement/internal.h"
#include "net/averaging/messages.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// The first vote is sent along with the opening of its stream.
#define FIRST_VOTE_TIMEOUT_NS (60 * NS_PER_S)

void service_remember(struct agreement *agreement)
{
    struct agreement_service *service = agreement->service;
    struct past_verdict *past = &service->history[service->history_count++ % REMEMBERED_VERDICTS];
    past->group_id.size = past->verdict.size = 0;
    buffer_append(&past->group_id, agreement->group_id);
    buffer_append(&past->verdict, agreement->verdict);
    past->attempt = agreement->attempt;
    past->members_digest = agreement->members_digest;
    past->is_decided = agreement->has_verdict;
}

static const struct past_verdict *find_past(const struct agreement_service *service, const Pb__AgreementMessage *asked)
{
    for (size_t i = 0; i < MIN(service->history_count, REMEMBERED_VERDICTS); i++)
        if (service->history[i].attempt == asked->attempt &&
            span_equal(buffer_span(&service->history[i].group_id), proto_span(asked->group_id)))
            return &service->history[i];
    return NULL;
}

// Returns the running agreement if the message is for that, or for a later attempt of its step.
static struct agreement *find_current(const struct agreement_service *service, const Pb__AgreementMessage *asked)
{
    struct agreement *current = service->current;
    return current && span_equal(current->group_id, proto_span(asked->group_id)) && asked->attempt >= current->attempt
               ? current
               : NULL;
}

// Whether this peer has left that attempt without a verdict, or runs another attempt of that number.
static bool is_out_of(const struct agreement_service *service, const Pb__AgreementMessage *asked)
{
    const struct past_verdict *past = find_past(service, asked);
    const struct agreement *current = find_current(service, asked);
    if (past)
        return !past->is_decided || past->members_digest != asked->members_digest;
    return current && current->attempt == asked->attempt && current->members_digest != asked->members_digest;
}

static Pb__AgreementMessage message_of_past(const struct past_verdict *past)
{
    Pb__AgreementMessage message = PB__AGREEMENT_MESSAGE__INIT;
    message.kind = MESSAGE_DECIDED;
    message.verdict = proto_bytes(buffer_span(&past->verdict));
    return message;
}

static void handle_query(void *context, const struct request *request)
{
    struct agreement_service *service = context;
    struct arena arena = {0};
    const Pb__AgreementMessage *asked =
        proto_unpack_payload(&pb__agreement_message__descriptor, request->message, &arena);
    const struct past_verdict *past = asked ? find_past(service, asked) : NULL;
    const struct agreement *current = asked ? find_current(service, asked) : NULL;
    Pb__AgreementMessage answer = PB__AGREEMENT_MESSAGE__INIT;
    answer.kind = current ? MESSAGE_UNDECIDED : MESSAGE_UNKNOWN;
    answer.view = current && current->attempt == asked->attempt ? current->view : 0;
    if (past)
        answer = message_of_past(past);
    if (!asked || is_out_of(service, asked))
        world_refuse(service->context->world, request->id, "it has left the step");
    else
        world_reply(service->context->world, request->id, proto_pack(&answer.base));
    arena_free(&arena);
}

static struct world *world_of(const struct voter *voter)
{
    return voter->service->context->world;
}

static void unhook(struct voter *voter)
{
    if (voter->agreement)
        voter->agreement->members[voter->member].voter = NULL;
    voter->agreement = NULL;
    payload_release(voter->held_vote);
    voter->held_vote = NULL;
    list_remove(&voter->link);
}

void voter_detach(struct voter *voter)
{
    if (voter->agreement && voter->agreement->has_verdict)
        world_finish(world_of(voter), voter->stream);
    else
        world_refuse(world_of(voter), voter->stream, "it does not coordinate that step");
    unhook(voter);
}

static void take_vote(struct voter *voter, const struct payload *message)
{
    struct agreement *agreement = voter->agreement;
    struct member_state *member = &agreement->members[voter->member];
    struct arena arena = {0};
    const Pb__AgreementMessage *vote = proto_unpack_payload(&pb__agreement_message__descriptor, message, &arena);
    if (vote && vote->kind == MESSAGE_VOTE && vote_is_valid(vote, agreement->group.count) &&
        agreement_is_acceptable(agreement, proto_span(vote->verdict))) {
        arena_free(&member->vote_arena);
        member->vote_arena = arena;
        agreement->ballots[voter->member].vote = vote;
        return;
    }
    if (vote && vote->kind == MESSAGE_ACCEPTED && agreement->has_proposed) {
        member->has_accepted = true;
    } else {
        member->gone = "it sent a malformed vote";
        voter_detach(voter);
    }
    arena_free(&arena);
}

static void attach(struct voter *voter, struct agreement *agreement, size_t index, unsigned view)
{
    struct member_state *member = &agreement->members[index];
    struct payload *vote = voter->held_vote;
    voter->held_vote = NULL;
    voter->agreement = agreement;
    voter->member = index;
    member->voter = voter;
    member->view = view;
    member->gone = NULL;
    member->has_left = false;
    peer_watch_reset(&member->watch, agreement->world);
    Pb__AgreementMessage missed = PB__AGREEMENT_MESSAGE__INIT;
    missed.kind = agreement->has_proposed ? MESSAGE_PROPOSE : MESSAGE_ROLL_CALL;
    missed.verdict = proto_bytes(agreement->accepted);
    if (agreement->view == view && (agreement->has_proposed || agreement->has_called_roll))
        agreement_send(agreement->world, voter->stream, &missed);
    take_vote(voter, vote);
    payload_release(vote);
}

// Where a group leaves its own leader out, another member is the first coordinator. A vote may then reach that member
// before the leader's list does.
static bool may_precede_group(const struct agreement_service *service, const Pb__AgreementMessage *vote)
{
    return service->context->has_leader && vote->attempt == 0 && vote->view == 0;
}

static void route(struct voter *voter)
{
    struct arena arena = {0};
    const Pb__AgreementMessage *vote =
        proto_unpack_payload(&pb__agreement_message__descriptor, voter->held_vote, &arena);
    const struct past_verdict *past = vote ? find_past(voter->service, vote) : NULL;
    struct agreement *current = vote && !past ? find_current(voter->service, vote) : NULL;
    size_t member = current ? group_find(&current->group, &voter->peer) : 0;
    if (!vote || is_out_of(voter->service, vote) || (current && member == current->group.count) ||
        (!past && !current && !may_precede_group(voter->service, vote))) {
        voter_detach(voter);
    } else if (past) {
        Pb__AgreementMessage answer = message_of_past(past);
        agreement_send(world_of(voter), voter->stream, &answer);
        world_finish(world_of(voter), voter->stream);
        unhook(voter);
    } else if (current && vote->attempt == current->attempt) {
        if (vote->view >= current->view && vote->view < current->view_count &&
            current->coordinators[vote->view] == current->group.own && !current->members[member].voter)
            attach(voter, current, member, vote->view);
        else
            voter_detach(voter);
    }
    arena_free(&arena);
}

void service_route_voters(struct agreement_service *service)
{
    LIST_EACH (voter, &service->voters, struct voter, link)
        if (voter->held_vote)
            route(voter);
}

void service_send_keepalives(struct agreement_service *service)
{
    LIST_EACH (voter, &service->voters, struct voter, link)
        if (voter->held_vote || (voter->agreement && !voter->agreement->is_over))
            averaging_show_life(world_of(voter), voter->stream);
}

static void on_message(void *context, struct payload *message)
{
    struct voter *voter = context;
    struct agreement *agreement = voter->agreement;
    world_grant(world_of(voter), voter->stream, message->size);
    if (agreement)
        peer_watch_reset(&agreement->members[voter->member].watch, agreement->world);
    if (message->size == 0 || !list_is_linked(&voter->link) || (agreement && agreement->is_over))
        return;
    if (agreement) {
        take_vote(voter, message);
    } else {
        payload_release(voter->held_vote);
        voter->held_vote = payload_retain(message);
        route(voter);
    }
    if (voter->service->current)
        coordinate(voter->service->current);
}

// A member finishes its stream once it has the verdict, and resets it when it moves on or leaves.
static void on_ended(void *context)
{
    struct voter *voter = context;
    struct agreement *agreement = voter->agreement;
    world_finish(world_of(voter), voter->stream);
    if (agreement)
        agreement->members[voter->member].has_left = true;
    unhook(voter);
    if (agreement && agreement->is_over) {
        agreement_check_settled(agreement);
    } else if (agreement) {
        agreement_query_others(agreement);
        coordinate(agreement);
    }
}

static void free_if_over(struct voter *voter)
{
    if (voter->is_closed && !voter->timer)
        free(voter);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct voter *voter = context;
    on_ended(voter);
    world_cancel(world_of(voter), voter->timer);
    voter->is_closed = true;
    free_if_over(voter);
}

// Runs until the stream has been attached or turned away. The group that a held vote waits for may never come.
static void tick(void *context, enum failure failure)
{
    struct voter *voter = context;
    struct world *world = world_of(voter);
    if (!failure && voter->held_vote)
        route(voter);
    bool is_waiting = !failure && list_is_linked(&voter->link) && !voter->agreement;
    bool is_late = is_waiting && !voter->held_vote && world_now_ns(world) - voter->opened_ns >= FIRST_VOTE_TIMEOUT_NS;
    if (is_late)
        world_cancel(world, voter->stream);
    voter->timer =
        is_waiting && !is_late ? world_after(world, voter->service->context->check_period_ns, tick, voter) : 0;
    free_if_over(voter);
}

static void handle_vote(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_ended, NULL, on_closed};
    struct voter *voter = NEW(struct voter);
    *voter = (struct voter){context, .stream = request->id, .peer = *request->from};
    list_append(&voter->service->voters, &voter->link);
    voter->opened_ns = world_now_ns(world_of(voter));
    voter->timer = world_after(world_of(voter), voter->service->context->check_period_ns, tick, voter);
    world_accept(world_of(voter), request->id,
                 &(struct stream_reader){&EVENTS, voter, AGREEMENT_CREDIT_BYTES, NEVER_NS});
}

struct agreement_service *agreement_service_create(struct averaging_context *context)
{
    struct agreement_service *service = NEW(struct agreement_service);
    service->context = context;
    list_init(&service->voters);
    if (context->options.mode == MODE_CLIENT)
        return service;
    world_serve(context->world, context->vote_handler, HANDLER_STREAM, handle_vote, service);
    world_serve(context->world, context->verdict_handler, HANDLER_CALL, handle_query, service);
    return service;
}

void agreement_service_retire(struct agreement_service *service)
{
    world_serve(service->context->world, service->context->vote_handler, HANDLER_STREAM, NULL, NULL);
    world_serve(service->context->world, service->context->verdict_handler, HANDLER_CALL, NULL, NULL);
}

void agreement_service_free(struct agreement_service *service)
{
    for (size_t i = 0; i < REMEMBERED_VERDICTS; i++) {
        buffer_free(&service->history[i].group_id);
        buffer_free(&service->history[i].verdict);
    }
    free(service);
}

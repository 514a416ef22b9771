// The side of matchmaking that follows: it asks a leader, and waits for the group.
#include "net/averaging/matchmaking/search.h"
#include "net/marks.h"
#include "net/wire/proto.h"

static void check_leader(void *context, enum failure failure)
{
    struct search *search = context;
    struct world *world = world_of(search);
    int64_t timeout_ns = search->context->options.request_timeout_ns;
    if (failure || search->is_over) {
        search_release(search);
        return;
    }
    // A stock or released leader says nothing until its wait is over, and that ends before this peer's.
    if (search->state == FOLLOWING && !search->leader_sends_keepalives && world_now_ns(world) < search->wait_ends_ns)
        peer_watch_reset(&search->leader_watch, world);
    if (peer_watch_is_silent(&search->leader_watch, world, &search->leader, timeout_ns, EVIDENCE_BULK)) {
        mark_reached(MARK_LEADER_SILENT);
        world_cancel(world, search->stream);
        search_release(search);
        return;
    }
    search->leader_timer = world_after(world, timeout_ns / CHECKS_PER_TIMEOUT, check_leader, search);
}

static void begin_with(struct search *search, const Pb__MessageFromLeader *begin)
{
    struct group *group = group_read(begin, &world_of(search)->self, &search->leader);
    for (size_t i = 0; group && i < MIN(group->count, begin->n_address_hints); i++)
        if (i != group->own)
            world_learn_address(world_of(search), &group->members[i].peer, proto_span(begin->address_hints[i]));
    if (!group) {
        search_log(search, "%s began a malformed group", peer_id_to_text(&search->leader).text);
        return;
    }
    averaging_cancel_later(world_of(search), search->stream); // the leader will close it, so search_end must not
    search->stream = 0;
    search_end(search, group, begin->roster);
}

static void take_refusal(struct search *search, const Pb__MessageFromLeader *answer)
{
    bool may_lack_atomic = answer->code == CODE_BAD_SCHEMA_HASH && search->info.atomic == ATOMIC_REQUIRED;
    search_log(search, "%s was asked, but %s%s", peer_id_to_text(&search->leader).text,
               averaging_code_text(answer->code),
               may_lack_atomic ? ", or it is a stock or an older peer, which cannot be atomic" : "");
    for (size_t i = 0; i < search->candidates.count; i++)
        if (peer_id_equal(&search->candidates.items[i].peer, &search->leader))
            search->candidates.items[i].may_be_free_later =
                answer->code == CODE_NOT_A_LEADER || answer->code == CODE_GROUP_DISBANDED;
    if (answer->code == CODE_GROUP_DISBANDED)
        search_poll_afresh(search);
    roster_merge(&search->matchmaker->roster, answer->roster);
    search->matchmaker->roster.is_left_behind |= answer->roster != NULL;
    if (!peer_id_from_bytes(&search->suggested, proto_span(answer->suggested_leader)) ||
        peer_id_equal(&search->suggested, &world_of(search)->self))
        search->suggested.size = 0;
}

static void on_leader_message(void *context, struct payload *message)
{
    struct search *search = context;
    if (search->is_over)
        return;
    // A sound leader begins or disbands within its followers' timeouts, give or take the clocks' difference.
    if (world_now_ns(world_of(search)) < MAX(search->deadline_ns, search->wait_ends_ns) + to_ns(DHT_CLOCK_TOLERANCE_S))
        peer_watch_reset(&search->leader_watch, world_of(search));
    if (message->size == 0)
        return;
    struct arena arena = {0};
    const Pb__MessageFromLeader *answer = proto_unpack_payload(&pb__message_from_leader__descriptor, message, &arena);
    if (answer && answer->code == CODE_ACCEPTED && search->state == ASKING) {
        search->state = FOLLOWING;
        search->leader_sends_keepalives = answer->sends_keepalives;
        leader_disband(search, &search->leader);
        leader_answer_requests(search);
    } else if (answer && answer->code == CODE_BEGIN_ALLREDUCE && search->state == FOLLOWING) {
        begin_with(search, answer);
    } else if (answer) {
        take_refusal(search, answer);
    }
    arena_free(&arena);
}

static void on_leader_closed(void *context, struct outcome outcome)
{
    struct search *search = context;
    world_cancel(world_of(search), search->leader_timer);
    if (outcome.failure && !search->is_over)
        search_log(search, "%s was asked: %s", peer_id_to_text(&search->leader).text,
                   outcome.failure == FAILURE_CANCELLED ? "it fell silent" : outcome.detail);
    search->state = SEARCHING;
    search->context->has_leader &= search->is_over;
    if (outcome.failure == FAILURE_STOPPED && !search->is_over)
        search_end(search, NULL, NULL);
    search_proceed(search);
    search_release(search);
}

static struct payload *write_request(struct search *search)
{
    const struct averaging_context *context = search->context;
    struct arena arena = {0};
    Pb__MemberInfo info;
    member_info_write(&info, &search->info);
    Pb__JoinRequest request = PB__JOIN_REQUEST__INIT;
    request.schema_hash = proto_bytes(span_of(search->matchmaker->schema, sizeof search->matchmaker->schema));
    if (search->info.atomic == ATOMIC_REQUIRED) {
        request.true_schema_hash = request.schema_hash;
        request.schema_hash = proto_bytes(span_of_text("atomic"));
    }
    request.expiration = search->expiration_s;
    request.gather = proto_bytes(buffer_span(&search->gather));
    request.client_mode = context->options.mode == MODE_CLIENT;
    request.group_key = proto_bytes(buffer_span(&search->key));
    request.is_apiary = true;
    request.info = &info;
    request.roster = roster_write(&search->matchmaker->roster, &arena);
    request.timeout_s = to_seconds(MAX(search->deadline_ns - world_now_ns(context->world), 0));
    request.request_timeout_s = to_seconds(context->options.request_timeout_ns);
    request.only_follows = search->only_follows;
    struct payload *message = proto_pack(&request.base);
    arena_free(&arena);
    return message;
}

void follower_ask(struct search *search, struct peer_id leader)
{
    static const struct stream_events EVENTS = {.message = on_leader_message, .closed = on_leader_closed};
    struct world *world = world_of(search);
    // A leader refuses a peer whose wait ends before its own. This is late enough for any leader's clock.
    if (search->only_follows) {
        int64_t wait_ns = search_wait_ns(search) + to_ns(DHT_CLOCK_TOLERANCE_S);
        search->expiration_s = world_unix_time_s(world) + to_seconds(wait_ns);
        search->wait_ends_ns = world_now_ns(world) + wait_ns;
    }
    search->state = ASKING;
    search->context->has_leader = true;
    search->leader = leader;
    search->suggested.size = 0;
    search->stream =
        world_open(world, &leader, search->context->join_handler,
                   &(struct stream_reader){&EVENTS, search_retain(search), STREAM_MESSAGE_MAX_BYTES, NEVER_NS});
    world_send(world, search->stream, write_request(search));
    world_finish(world, search->stream);
    peer_watch_reset(&search->leader_watch, world);
    search->leader_timer = world_after(world, search->context->options.request_timeout_ns / CHECKS_PER_TIMEOUT,
                                       check_leader, search_retain(search));
}

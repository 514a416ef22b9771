// The side of matchmaking that leads: it answers JoinRequests, and forms the group.
#include "net/averaging/matchmaking/search.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdlib.h>

#define GROUP_ID_BYTES 20
#define GATHER_MAX_BYTES (64 * KIB)

// Another peer's request to follow this one.
struct join_request {
    struct matchmaker *matchmaker;
    struct list link; // in the search, until the last answer has been sent
    handle stream;
    struct peer_id peer;
    const Pb__JoinRequest *fields;
    struct arena arena;
    bool follows;
};

static void send_message(struct join_request *join_request, const Pb__MessageFromLeader *message, bool is_last)
{
    struct world *world = join_request->matchmaker->context->world;
    world_send(world, join_request->stream, proto_pack(&message->base));
    if (!is_last)
        return;
    world_finish(world, join_request->stream);
    list_remove(&join_request->link);
}

static void send_code(struct join_request *join_request, enum averaging_code code, const struct peer_id *suggested)
{
    Pb__MessageFromLeader message = PB__MESSAGE_FROM_LEADER__INIT;
    message.code = code;
    if (suggested)
        message.suggested_leader = proto_bytes(peer_id_span(suggested));
    send_message(join_request, &message, code != CODE_ACCEPTED);
}

static enum averaging_code check_request(const struct join_request *join_request)
{
    const struct matchmaker *matchmaker = join_request->matchmaker;
    struct search *search = matchmaker->search;
    const Pb__JoinRequest *request = join_request->fields;
    if (!search)
        return CODE_NOT_LOOKING_FOR_GROUP;
    if (!request || request->schema_hash.len == 0 || !isfinite(request->expiration) ||
        request->gather.len > GATHER_MAX_BYTES)
        return CODE_PROTOCOL_VIOLATION;
    if (!span_equal(proto_span(request->schema_hash), span_of(matchmaker->schema, sizeof matchmaker->schema))) {
        search_log(search, "%s asked to join, but its tensors have other shapes",
                   peer_id_to_text(&join_request->peer).text);
        return CODE_BAD_SCHEMA_HASH;
    }
    if (!span_equal(proto_span(request->group_key), buffer_span(&search->key)))
        return CODE_BAD_GROUP_KEY;
    if (search->only_follows)
        return CODE_NOT_DECLARED;
    if (request->expiration != 0 && search->expiration_s > request->expiration)
        return CODE_BAD_EXPIRATION_TIME;
    if (search->state == FOLLOWING)
        return CODE_NOT_A_LEADER;
    LIST_EACH (other, &search->join_requests, struct join_request, link)
        if (other->follows && peer_id_equal(&other->peer, &join_request->peer))
            return CODE_DUPLICATE_PEER_ID;
    return CODE_ACCEPTED;
}

// A group forms as soon as it is full, so GROUP_IS_FULL is never the answer.
static void answer(struct join_request *join_request)
{
    struct search *search = join_request->matchmaker->search;
    enum averaging_code code = check_request(join_request);
    send_code(join_request, code, code == CODE_NOT_A_LEADER ? &search->leader : NULL);
    join_request->follows = code == CODE_ACCEPTED;
    if (join_request->follows &&
        ++search->followers + 1 == join_request->matchmaker->context->options.target_group_size)
        leader_form_group(search);
}

void leader_answer_requests(struct search *search)
{
    for (bool answered = true; answered && !search->is_over;) {
        answered = false;
        LIST_EACH (join_request, &search->join_requests, struct join_request, link) {
            if (!join_request->follows) {
                answer(join_request);
                answered = true;
                break; // the answer may have changed the list
            }
        }
    }
}

void leader_disband(struct search *search, const struct peer_id *suggested)
{
    LIST_EACH (join_request, &search->join_requests, struct join_request, link)
        if (join_request->follows || search->is_over)
            send_code(join_request, join_request->follows ? CODE_GROUP_DISBANDED : CODE_NOT_LOOKING_FOR_GROUP,
                      suggested);
    mark_if(search->followers && !search->is_over, MARK_DISBANDED);
    search->followers = 0;
}

// Shuffles as it goes: the new member takes a random place, and whoever had that place moves to the end.
static void add_member(Pb__MessageFromLeader *begin, struct random *random, const struct peer_id *peer,
                       ProtobufCBinaryData gather, bool is_apiary)
{
    size_t last = begin->n_gathered, place = random_below(random, last + 1);
    begin->n_gathered = begin->n_ordered_peer_ids = begin->n_are_apiary = last + 1;
    begin->ordered_peer_ids[last] = begin->ordered_peer_ids[place];
    begin->gathered[last] = begin->gathered[place];
    begin->are_apiary[last] = begin->are_apiary[place];
    begin->ordered_peer_ids[place] = proto_bytes(peer_id_span(peer));
    begin->gathered[place] = gather;
    begin->are_apiary[place] = is_apiary;
}

void leader_form_group(struct search *search)
{
    struct averaging_context *context = search->context;
    struct arena arena = {0};
    uint8_t id[GROUP_ID_BYTES];
    random_bytes(&context->random, id, sizeof id);
    Pb__MessageFromLeader begin = PB__MESSAGE_FROM_LEADER__INIT;
    begin.code = CODE_BEGIN_ALLREDUCE;
    begin.group_id = proto_bytes(span_of(id, sizeof id));
    begin.ordered_peer_ids = ARENA_ARRAY(&arena, ProtobufCBinaryData, search->followers + 1);
    begin.gathered = ARENA_ARRAY(&arena, ProtobufCBinaryData, search->followers + 1);
    begin.are_apiary = ARENA_ARRAY(&arena, protobuf_c_boolean, search->followers + 1);
    add_member(&begin, &context->random, &context->world->self, proto_bytes(buffer_span(&search->gather)), true);
    LIST_EACH (join_request, &search->join_requests, struct join_request, link)
        if (join_request->follows)
            add_member(&begin, &context->random, &join_request->peer, join_request->fields->gather,
                       join_request->fields->is_apiary);
    begin.address_hints = ARENA_ARRAY(&arena, ProtobufCBinaryData, begin.n_address_hints = begin.n_gathered);
    struct group *group = group_read(&begin, &context->world->self);
    for (size_t i = 0; group && i < group->count; i++)
        begin.address_hints[i] =
            proto_bytes(arena_copy(&arena, world_address_hint(context->world, &group->members[i].peer)));
    LIST_EACH (join_request, &search->join_requests, struct join_request, link)
        if (join_request->follows && group)
            send_message(join_request, &begin, true);
    if (group && context->options.tags_rounds)
        key_manager_publish_round(search->matchmaker->keys);
    if (!group)
        search_log(search, "a follower's data were malformed");
    arena_free(&arena);
    search_end(search, group);
}

static void on_request(void *context, struct payload *message)
{
    struct join_request *join_request = context;
    if (!join_request->fields)
        join_request->fields = proto_unpack_payload(&pb__join_request__descriptor, message, &join_request->arena);
}

// While this peer is ASKING, it cannot know whether it will lead, so the answer waits.
static void on_request_ended(void *context)
{
    struct join_request *join_request = context;
    struct search *search = join_request->matchmaker->search;
    if (search)
        list_append(&search->join_requests, &join_request->link);
    if (!search || search->state != ASKING)
        answer(join_request);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct join_request *join_request = context;
    mark_if(list_is_linked(&join_request->link) && join_request->follows, MARK_FOLLOWER_GONE);
    if (list_is_linked(&join_request->link) && join_request->follows)
        join_request->matchmaker->search->followers--;
    list_remove(&join_request->link);
    arena_free(&join_request->arena);
    free(join_request);
}

void leader_handle_join(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_request, on_request_ended, NULL, on_closed};
    struct matchmaker *matchmaker = context;
    struct join_request *join_request = NEW(struct join_request);
    *join_request = (struct join_request){matchmaker, .stream = request->id, .peer = *request->from};
    world_accept(
        matchmaker->context->world, request->id,
        &(struct stream_reader){&EVENTS, join_request, 2 * GATHER_MAX_BYTES, matchmaker->context->options.silence_ns});
}

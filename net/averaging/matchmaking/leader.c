// The side of matchmaking that leads: it answers JoinRequests, and decides when and with whom the group forms.
#include "net/averaging/bandwidths.h"
#include "net/averaging/matchmaking/search.h"
#include "net/averaging/planning/planning.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdlib.h>

#define GROUP_ID_BYTES 20
#define GATHER_MAX_BYTES (64 * KIB)
// Where no timeout bounds a wait, it is extended for each follower at most, and this often for peers on their way.
#define UNLIMITED_NS (INT64_MAX / 4)
#define SPARE_EXTENSIONS 4
#define KEEPALIVE_MIN_NS NS_PER_MS

// Another peer's request to follow this one.
struct join_request {
    struct matchmaker *matchmaker;
    struct list link; // in the search, until the last answer has been sent
    handle stream;
    struct peer_id peer;
    const Pb__JoinRequest *fields;
    struct member_info info;
    int64_t deadline_ns; // of that peer's search, if its info is known
    struct arena arena;
    bool follows;
};

static void set_present(struct search *search, const struct join_request *request, bool is_present)
{
    struct roster_entry *entry = roster_add(&search->matchmaker->roster, &request->peer);
    if (entry)
        *entry = (struct roster_entry){request->peer, .is_client = request->fields->client_mode,
                                       .is_unprobed = !request->info.is_known, .is_present = is_present,
                                       .is_probing = entry->is_probing};
}

static void send_message(struct join_request *request, const Pb__MessageFromLeader *message, bool is_last)
{
    struct world *world = request->matchmaker->context->world;
    struct payload *packed = proto_pack(&message->base);
    if (world_send(world, request->stream, packed) == SEND_FULL)
        payload_release(packed);
    if (!is_last)
        return;
    world_finish(world, request->stream);
    list_remove(&request->link);
}

static void send_code(struct join_request *request, enum averaging_code code, const struct peer_id *suggested)
{
    Pb__MessageFromLeader message = PB__MESSAGE_FROM_LEADER__INIT;
    message.code = code;
    message.sends_keepalives = code == CODE_ACCEPTED && request->info.is_known;
    if (suggested)
        message.suggested_leader = proto_bytes(peer_id_span(suggested));
    send_message(request, &message, code != CODE_ACCEPTED);
}

bool leader_has_follower(const struct search *search, const struct peer_id *peer)
{
    LIST_EACH (request, &search->join_requests, struct join_request, link)
        if (request->follows && peer_id_equal(&request->peer, peer))
            return true;
    return false;
}

size_t min_group_size_of(const struct search *search)
{
    size_t least = averager_least_members(&search->context->options), helpers = search->info.has_no_values;
    size_t target = search->context->options.target_group_size;
    LIST_EACH (request, &search->join_requests, struct join_request, link)
        helpers += request->follows && request->info.has_no_values;
    return MAX(MIN(least + helpers, target ? target : SIZE_MAX), least);
}

static bool insists_on_atomic(const struct member_info *info)
{
    return info->is_known && info->atomic == ATOMIC_REQUIRED;
}

static bool cannot_be_atomic(const struct member_info *info)
{
    return !info->is_known || info->atomic == ATOMIC_OFF;
}

// Whoever comes first decides whether the group must be atomic, or cannot be.
static bool conflicts_on_atomic(const struct search *search, const struct member_info *info)
{
    bool (*conflicts)(const struct member_info *) = insists_on_atomic(info) ? cannot_be_atomic : insists_on_atomic;
    if (!insists_on_atomic(info) && !cannot_be_atomic(info))
        return false;
    LIST_EACH (request, &search->join_requests, struct join_request, link)
        if (request->follows && conflicts(&request->info))
            return true;
    return conflicts(&search->info);
}

// Such a peer will never be in this peer's group, so nobody should wait for it.
static enum averaging_code turn_down(struct search *search, const struct join_request *request, const char *reason,
                                     enum averaging_code code)
{
    struct roster_entry *entry = roster_add(&search->matchmaker->roster, &request->peer);
    if (entry && !entry->is_present)
        entry->state = ROSTER_DEAD;
    search_log(search, "%s asked to join, but %s", peer_id_to_text(&request->peer).text, reason);
    return code;
}

static enum averaging_code check_request(const struct join_request *request)
{
    const struct matchmaker *matchmaker = request->matchmaker;
    struct search *search = matchmaker->search;
    const Pb__JoinRequest *fields = request->fields;
    if (!search)
        return CODE_NOT_LOOKING_FOR_GROUP;
    if (!fields || fields->schema_hash.len == 0 || !isfinite(fields->expiration) ||
        fields->gather.len > GATHER_MAX_BYTES || !gather_is_valid(proto_span(fields->gather)))
        return CODE_PROTOCOL_VIOLATION;
    struct span schema = proto_span(fields->true_schema_hash.len ? fields->true_schema_hash : fields->schema_hash);
    if (!span_equal(schema, span_of(matchmaker->schema, sizeof matchmaker->schema)))
        return turn_down(search, request, "its tensors have other shapes", CODE_BAD_SCHEMA_HASH);
    if (!span_equal(proto_span(fields->group_key), buffer_span(&search->key)))
        return CODE_BAD_GROUP_KEY;
    if (search->only_follows)
        return CODE_NOT_DECLARED;
    // Two peers that ask each other would both hold the other's request. So while it asks, a tie goes by the ids.
    bool is_leader_first = search->state == ASKING ? search_precedes(search->expiration_s, &world_of(search)->self,
                                                                     fields->expiration, &request->peer)
                                                   : search->expiration_s <= fields->expiration;
    if (fields->expiration != 0 && !fields->only_follows && !is_leader_first)
        return CODE_BAD_EXPIRATION_TIME;
    if (search->state == FOLLOWING)
        return CODE_NOT_A_LEADER;
    if (conflicts_on_atomic(search, &request->info))
        return turn_down(search, request,
                         insists_on_atomic(&request->info)
                             ? "it insists on atomic steps, and this group cannot be atomic"
                             : "it cannot be atomic, which this group must be",
                         request->info.is_known ? CODE_ATOMIC_CONFLICT : CODE_PROTOCOL_VIOLATION);
    return leader_has_follower(search, &request->peer) ? CODE_DUPLICATE_PEER_ID : CODE_ACCEPTED;
}

static void answer(struct join_request *request)
{
    struct search *search = request->matchmaker->search;
    enum averaging_code code = check_request(request);
    if (code == CODE_ACCEPTED && search->state == ASKING)
        return; // it cannot know yet whether it will lead
    send_code(request, code, code == CODE_NOT_A_LEADER ? &search->leader : NULL);
    if (code != CODE_ACCEPTED)
        return;
    request->follows = true;
    search->followers++;
    search->last_arrival_ns = world_now_ns(world_of(search));
    set_present(search, request, true);
    roster_merge(&search->matchmaker->roster, request->fields->roster);
    leader_decide(search);
}

void leader_answer_requests(struct search *search)
{
    for (bool answered = true; answered && !search->is_over && search->state != ASKING;) {
        answered = false;
        LIST_EACH (request, &search->join_requests, struct join_request, link) {
            if (!request->follows) {
                answer(request);
                answered = true;
                break; // the answer may have changed the list
            }
        }
    }
}

// `roster` may be NULL.
static void dismiss(struct join_request *request, const struct peer_id *suggested, Pb__Roster *roster)
{
    Pb__MessageFromLeader message = PB__MESSAGE_FROM_LEADER__INIT;
    message.code = request->follows ? CODE_GROUP_DISBANDED : CODE_NOT_LOOKING_FOR_GROUP;
    message.roster = request->info.is_known ? roster : NULL;
    if (suggested)
        message.suggested_leader = proto_bytes(peer_id_span(suggested));
    send_message(request, &message, true);
}

void leader_disband(struct search *search, const struct peer_id *suggested)
{
    LIST_EACH (request, &search->join_requests, struct join_request, link) {
        if (request->follows)
            set_present(search, request, false);
        if (request->follows || search->is_over)
            dismiss(request, suggested, NULL);
    }
    mark_if(search->followers && !search->is_over, MARK_DISBANDED);
    search->followers = 0;
    search->has_probed_when_full = false;
}

// Shuffles as it goes: the new member takes a random place, and whoever had that place moves to the end.
static void add_member(Pb__MessageFromLeader *begin, struct search *search, const struct join_request *request,
                       struct arena *arena)
{
    size_t last = begin->n_gathered, place = random_below(&search->context->random, last + 1);
    begin->n_gathered = begin->n_ordered_peer_ids = begin->n_are_apiary = begin->n_infos = last + 1;
    begin->ordered_peer_ids[last] = begin->ordered_peer_ids[place];
    begin->gathered[last] = begin->gathered[place];
    begin->are_apiary[last] = begin->are_apiary[place];
    begin->infos[last] = begin->infos[place];
    begin->ordered_peer_ids[place] = proto_bytes(peer_id_span(request ? &request->peer : &world_of(search)->self));
    begin->gathered[place] = request ? request->fields->gather : proto_bytes(buffer_span(&search->gather));
    begin->are_apiary[place] = !request || request->fields->is_apiary;
    begin->infos[place] = ARENA_ARRAY(arena, Pb__MemberInfo, 1);
    member_info_write(begin->infos[place], request ? &request->info : &search->info);
}

// Keeps the first followers. The rest stay in the list as requests that have yet to be dismissed.
static void leave_behind(struct search *search, size_t kept, struct list *left)
{
    size_t count = 0;
    LIST_EACH (request, &search->join_requests, struct join_request, link) {
        if (request->follows && count++ >= kept) {
            set_present(search, request, false);
            list_move_to_end(left, &request->link);
        }
    }
    mark_if(count > kept, MARK_GROUP_SPLIT);
    search->followers = kept;
}

// The peers that are left under this key learn who has gone and who remains, so that they need not wait for more.
static void dismiss_left_behind(struct search *search, struct list *left, struct arena *arena)
{
    struct roster *roster = &search->matchmaker->roster;
    for (size_t i = 0; i < roster->entries.count; i++)
        if (roster->entries.items[i].is_present)
            roster->entries.items[i] = (struct roster_entry){roster->entries.items[i].peer, ROSTER_GROUPED,
                                                             roster->entries.items[i].is_client};
    Pb__Roster *passed_on = roster_coming_count(roster) ? roster_write(roster, arena) : NULL;
    if (passed_on && search->context->options.tags_rounds)
        presence_pass_on(&search->matchmaker->presence, passed_on);
    LIST_EACH (request, left, struct join_request, link)
        dismiss(request, NULL, passed_on);
}

// After a whole wait, an expected peer that has given no sign of life is taken for dead.
static void give_up_on_unanswered(struct roster *roster)
{
    for (struct roster_entry *entry = roster->entries.items; entry < roster->entries.items + roster->entries.count;
         entry++)
        if (!entry->is_present && entry->state == ROSTER_COMING && !entry->has_answered)
            roster_note_dead(roster, entry);
}

static void form_group(struct search *search, size_t size)
{
    struct averaging_context *context = search->context;
    struct matchmaker *matchmaker = search->matchmaker;
    struct arena arena = {0};
    struct list left;
    list_init(&left);
    if (search->is_overdue && search->poll_count > PLAIN_POLLS)
        give_up_on_unanswered(&matchmaker->roster);
    leave_behind(search, size - 1, &left);
    uint8_t id[GROUP_ID_BYTES];
    // An averager that is created anew draws the same numbers again, and members remember verdicts by this id.
    write_big_endian(id, sizeof(int64_t), (uint64_t)world_now_ns(context->world));
    random_bytes(&context->random, id + sizeof(int64_t), sizeof id - sizeof(int64_t));
    Pb__MessageFromLeader begin = PB__MESSAGE_FROM_LEADER__INIT;
    begin.code = CODE_BEGIN_ALLREDUCE;
    begin.group_id = proto_bytes(span_of(id, sizeof id));
    begin.ordered_peer_ids = ARENA_ARRAY(&arena, ProtobufCBinaryData, size);
    begin.gathered = ARENA_ARRAY(&arena, ProtobufCBinaryData, size);
    begin.are_apiary = ARENA_ARRAY(&arena, protobuf_c_boolean, size);
    begin.infos = ARENA_ARRAY(&arena, Pb__MemberInfo *, size);
    begin.roster = roster_write(&matchmaker->roster, &arena);
    add_member(&begin, search, NULL, &arena);
    LIST_EACH (request, &search->join_requests, struct join_request, link)
        if (request->follows)
            add_member(&begin, search, request, &arena);
    begin.address_hints = ARENA_ARRAY(&arena, ProtobufCBinaryData, begin.n_address_hints = size);
    struct group *group = group_read(&begin, &context->world->self, &context->world->self);
    if (group) {
        bandwidths_settle(group, context->exchanged, begin.gathered, &arena);
        struct buffer map = {0};
        planning_open(&map, context, group);
        group->network_map = arena_copy(&group->arena, buffer_span(&map));
        begin.network_map = proto_bytes(group->network_map);
        buffer_free(&map);
    }
    for (size_t i = 0; group && i < group->count; i++)
        begin.address_hints[i] =
            proto_bytes(arena_copy(&arena, world_address_hint(context->world, &group->members[i].peer)));
    LIST_EACH (request, &search->join_requests, struct join_request, link)
        if (request->follows && group)
            send_message(request, &begin, true);
    if (group && context->options.tags_rounds)
        key_manager_publish_round(matchmaker->keys, matchmaker->keys->round);
    if (group && context->options.tags_rounds && list_is_empty(&left) && size != context->options.target_group_size)
        presence_close_key(&matchmaker->presence);
    if (!group)
        search_log(search, "a follower's data were malformed");
    dismiss_left_behind(search, &left, &arena);
    search_end(search, group, begin.roster);
    arena_free(&arena);
}

// The latest time until which all followers can wait, or 0 if one of them is a stock or a released peer.
static int64_t followers_deadline_ns(const struct search *search)
{
    int64_t deadline_ns = NEVER_NS;
    LIST_EACH (request, &search->join_requests, struct join_request, link)
        if (request->follows)
            deadline_ns = MIN(deadline_ns, request->info.is_known ? request->deadline_ns : 0);
    return deadline_ns;
}

// How many more peers are known to be on their way, where leaving too few of them would cost them their round.
static size_t expected_count(struct search *search)
{
    const struct roster *roster = &search->matchmaker->roster;
    if (!search->context->options.tags_rounds || !search->context->options.target_group_size ||
        !roster_is_kept(roster) || roster->has_overflowed || followers_deadline_ns(search) == 0)
        return 0;
    size_t sources = roster_missing_source_count(roster);
    // A roster of newcomers alone has no sources to miss.
    bool has_sources = false;
    for (size_t source = 0; source < ROSTER_MAX; source++)
        has_sources |= roster->sources[source];
    // A declared peer that is on no list may well be the one from a missing source.
    return MAX(search_coming_count(search), roster_coming_count(roster) + (has_sources ? sources : 0));
}

// The wait is over. A peer that was far ahead must not start the group just as the others arrive, and so goes on
// waiting as long as the latest of them would have, if all timeouts allow.
static void end_wait(struct search *search)
{
    size_t present = search->followers + 1, least = min_group_size_of(search);
    size_t target = search->context->options.target_group_size, expected = expected_count(search);
    int64_t now_ns = world_now_ns(world_of(search)), wanted_ns = search->last_arrival_ns + search_wait_ns(search);
    int64_t allowed_ns = MIN(search->deadline_ns, followers_deadline_ns(search));
    bool is_cut_short = target && wanted_ns > now_ns;
    if (allowed_ns - now_ns > UNLIMITED_NS && search->extensions >= target + SPARE_EXTENSIONS)
        is_cut_short = false;
    if (search_awaits_peer(search)) {
        is_cut_short = true;
        wanted_ns = now_ns + search_wait_ns(search);
    }
    if (is_cut_short && allowed_ns > now_ns) {
        mark_reached(MARK_WAIT_EXTENDED);
        search->extensions++;
        search_begin_wait(search, MIN(wanted_ns, allowed_ns) - now_ns);
        return;
    }
    // Where this peer's own timeout ends the wait, it leaves the last to come enough followers for a group.
    bool makes_way = is_cut_short && expected > 0 && expected < least && followers_deadline_ns(search) >= wanted_ns;
    size_t size = makes_way ? present - MIN(present, least - expected) : present;
    if (size >= least)
        form_group(search, MIN(size, target ? target : size));
}

// Where a key's peers do not divide into full groups, some group must be the short one. So before a full group forms,
// the others are asked whether they have found one meanwhile. True while answers are outstanding.
static bool is_counting(struct search *search, size_t remaining)
{
    const struct roster *roster = &search->matchmaker->roster;
    size_t target = search->context->options.target_group_size;
    if (remaining <= target || remaining % target == 0)
        return false;
    if (!search->has_probed_when_full)
        presence_probe_absent(&search->matchmaker->presence);
    search->has_probed_when_full = true;
    bool is = false;
    for (size_t i = 0; i < roster->entries.count; i++)
        is |= roster->entries.items[i].is_probing && !roster->entries.items[i].is_present;
    return is;
}

// Whether a group that is not full need not wait for peers that nobody knows of.
static bool expects_no_strangers(const struct search *search)
{
    const struct roster *roster = &search->matchmaker->roster;
    size_t holders = !search->info.has_no_values && search->info.weight > 0;
    LIST_EACH (request, &search->join_requests, struct join_request, link)
        holders += request->follows && (!request->info.is_known || request->info.weight > 0);
    if (roster_is_complete(roster) || !roster_is_kept(roster) || roster->has_overflowed)
        return roster_is_complete(roster);
    if (search->enough_members && holders >= search->enough_members)
        return true;
    return search->context->options.keeps_one_group && roster->sources[0];
}

void leader_decide(struct search *search)
{
    size_t present = search->followers + 1, least = min_group_size_of(search);
    size_t target = search->context->options.target_group_size;
    if (!search->followers && (least > 1 || search->only_follows || search->is_cancelled || !search->has_read_presence))
        return;
    bool is_full = target && present >= target;
    size_t expected = is_full ? expected_count(search) : 0, left = is_full ? present - target + expected : 0;
    bool strands = left > 0 && left < least && present + expected >= 2 * least;
    if (is_full && !search->is_overdue && is_counting(search, present + expected))
        return;
    if (is_full && (!strands || expected == 0)) {
        form_group(search, strands ? present - least : target);
    } else if (search->is_overdue) {
        end_wait(search);
    } else if (!is_full && present >= least && search->has_read_presence && expects_no_strangers(search) &&
               search_coming_count(search) == 0) {
        mark_reached(MARK_EARLY_GROUP);
        form_group(search, present);
    }
}

static void send_keepalives(void *context, enum failure failure);

static void schedule_keepalives(struct search *search)
{
    int64_t pause_ns = NEVER_NS;
    LIST_EACH (request, &search->join_requests, struct join_request, link)
        if (request->info.is_known)
            pause_ns = MIN(pause_ns, to_ns(fmax(request->fields->request_timeout_s, 0)) / CHECKS_PER_TIMEOUT *
                                         CHECKS_PER_KEEPALIVE);
    pause_ns = MIN(pause_ns, search->context->options.request_timeout_ns);
    search->keepalive_timer =
        list_is_empty(&search->join_requests)
            ? 0
            : world_after(world_of(search), MAX(pause_ns, KEEPALIVE_MIN_NS), send_keepalives, search_retain(search));
}

static void send_keepalives(void *context, enum failure failure)
{
    struct search *search = context;
    if (!failure && !search->is_over) {
        LIST_EACH (request, &search->join_requests, struct join_request, link)
            if (request->info.is_known)
                averaging_show_life(world_of(search), request->stream);
        schedule_keepalives(search);
    }
    search_release(search);
}

static void on_request(void *context, struct payload *message)
{
    struct join_request *request = context;
    if (request->fields)
        return;
    request->fields = proto_unpack_payload(&pb__join_request__descriptor, message, &request->arena);
    if (!request->fields)
        return;
    request->info = member_info_read(request->fields->info);
    request->deadline_ns = world_now_ns(request->matchmaker->context->world) +
                           MIN(to_ns(fmax(request->fields->timeout_s, 0)), INT64_MAX / 2);
}

static void on_request_ended(void *context)
{
    struct join_request *request = context;
    struct search *search = request->matchmaker->search;
    if (search)
        list_append(&search->join_requests, &request->link);
    if (search && !search->keepalive_timer)
        schedule_keepalives(search);
    answer(request);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct join_request *request = context;
    if (list_is_linked(&request->link) && request->follows) {
        mark_reached(MARK_FOLLOWER_GONE);
        request->matchmaker->search->followers--;
        set_present(request->matchmaker->search, request, false);
    }
    list_remove(&request->link);
    arena_free(&request->arena);
    free(request);
}

void leader_handle_join(void *context, const struct request *opened)
{
    static const struct stream_events EVENTS = {on_request, on_request_ended, NULL, on_closed};
    struct matchmaker *matchmaker = context;
    struct join_request *request = NEW(struct join_request);
    *request = (struct join_request){matchmaker, .stream = opened->id, .peer = *opened->from};
    world_accept(
        matchmaker->context->world, opened->id,
        &(struct stream_reader){&EVENTS, request, 2 * GATHER_MAX_BYTES, matchmaker->context->options.silence_ns});
}

// The side of matchmaking that searches: it declares this peer, polls for others, and asks those who would lead it.
#include "net/averaging/matchmaking/search.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define FIRST_POLL_PAUSE_NS (20 * NS_PER_MS)
#define POLLS_PER_WAIT_MIN 8
#define LOG_ENTRIES_MAX 6
#define MSGPACK_TRUE "\xc3"
#define MSGPACK_FALSE "\xc2"

static struct world *world_of(const struct search *search)
{
    return search->context->world;
}

static struct search *retain(struct search *search)
{
    search->references++;
    return search;
}

static void release(struct search *search)
{
    if (--search->references > 0)
        return;
    buffer_free(&search->key);
    buffer_free(&search->gather);
    buffer_free(&search->log);
    free(search->candidates.items);
    free(search);
}

void search_log(struct search *search, const char *format, ...)
{
    char line[640];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (!strstr(buffer_text(&search->log), line) && search->log_entries++ < LOG_ENTRIES_MAX)
        buffer_print(&search->log, "; %s", line);
}

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    (void)count;
    struct search *search = context;
    if (verdicts[0] != DHT_STORED)
        search_log(search, "its own declaration was not stored: %s", dht_verdict_text(verdicts[0]));
    release(search);
}

static void declare(struct search *search, const char *value, double expiration_s)
{
    if (search->only_follows)
        return;
    struct buffer subkey = {0};
    pack_own_subkey(search->context, &subkey);
    struct dht_record record = {dht_id_of_text(buffer_text(&search->key)), buffer_span(&subkey), span_of_text(value),
                                expiration_s};
    dht_store(search->context->dht, &record, 1, on_stored, retain(search));
    buffer_free(&subkey);
}

static void withdraw(struct search *search)
{
    declare(search, MSGPACK_FALSE, nextafter(search->expiration_s, INFINITY));
}

void search_end(struct search *search, struct group *group)
{
    const handle pending[] = {search->stream, search->leader_timer, search->expiration_timer, search->poll_timer};
    search->is_over = true;
    search->matchmaker->search = NULL;
    leader_disband(search, NULL);
    for (size_t i = 0; i < COUNT_OF(pending); i++)
        world_cancel(world_of(search), pending[i]);
    withdraw(search);
    struct buffer failure = {0};
    buffer_print(&failure, "no group formed under the key %s, where %zu other peer%s declared%s",
                 buffer_text(&search->key), search->declared_peers, search->declared_peers == 1 ? " was" : "s were",
                 buffer_text(&search->log));
    search->found(search->owner, group, buffer_text(&failure));
    buffer_free(&failure);
}

static bool precedes(double expiration_s, const struct peer_id *peer, double other_expiration_s,
                     const struct peer_id *other)
{
    return expiration_s != other_expiration_s ? expiration_s < other_expiration_s
                                              : memcmp(peer->bytes, other->bytes, sizeof peer->bytes) < 0;
}

static void proceed(struct search *search);

static void on_leader_timeout(void *context, enum failure failure)
{
    struct search *search = context;
    mark_if(!failure, MARK_LEADER_SILENT);
    if (!failure)
        world_cancel(world_of(search), search->stream);
    release(search);
}

static void wait_for_leader(struct search *search, int64_t delay_ns)
{
    world_cancel(world_of(search), search->leader_timer);
    search->leader_timer = world_after(world_of(search), delay_ns + search->context->options.request_timeout_ns,
                                       on_leader_timeout, retain(search));
}

static void begin_with(struct search *search, const Pb__MessageFromLeader *begin)
{
    struct group *group = group_read(begin, &world_of(search)->self);
    for (size_t i = 0; group && i < MIN(group->count, begin->n_address_hints); i++)
        if (i != group->own)
            world_learn_address(world_of(search), &group->members[i].peer, proto_span(begin->address_hints[i]));
    search->stream = group ? 0 : search->stream; // the leader will close it, so search_end must not
    if (group)
        search_end(search, group);
    else
        search_log(search, "%s began a malformed group", peer_id_to_text(&search->leader).text);
}

static void on_leader_message(void *context, struct payload *message)
{
    struct search *search = context;
    struct arena arena = {0};
    const Pb__MessageFromLeader *answer =
        search->is_over ? NULL : proto_unpack_payload(&pb__message_from_leader__descriptor, message, &arena);
    if (answer && answer->code == CODE_ACCEPTED && search->state == ASKING) {
        search->state = FOLLOWING;
        wait_for_leader(search, to_ns(MAX(search->expiration_s - world_unix_time_s(world_of(search)), 0)));
        leader_disband(search, &search->leader);
        leader_answer_requests(search);
    } else if (answer && answer->code == CODE_BEGIN_ALLREDUCE && search->state == FOLLOWING) {
        begin_with(search, answer);
    } else if (answer) {
        search_log(search, "%s was asked, but %s", peer_id_to_text(&search->leader).text,
                   averaging_code_text(answer->code));
        if (!peer_id_from_bytes(&search->suggested, proto_span(answer->suggested_leader)) ||
            peer_id_equal(&search->suggested, &world_of(search)->self))
            search->suggested.size = 0;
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
    if (outcome.failure == FAILURE_STOPPED && !search->is_over)
        search_end(search, NULL);
    proceed(search);
    release(search);
}

static void ask(struct search *search, struct peer_id leader)
{
    static const struct stream_events EVENTS = {.message = on_leader_message, .closed = on_leader_closed};
    const struct averaging_context *context = search->context;
    Pb__JoinRequest request = PB__JOIN_REQUEST__INIT;
    request.schema_hash = proto_bytes(span_of(search->matchmaker->schema, sizeof search->matchmaker->schema));
    // A leader refuses a peer whose wait ends before its own. This is late enough for any leader's clock.
    if (search->only_follows)
        search->expiration_s =
            world_unix_time_s(context->world) + to_seconds(context->options.matchmaking_ns) + DHT_CLOCK_TOLERANCE_S;
    request.expiration = search->expiration_s;
    request.gather = proto_bytes(buffer_span(&search->gather));
    request.client_mode = context->options.mode == MODE_CLIENT;
    request.group_key = proto_bytes(buffer_span(&search->key));
    request.is_apiary = true;
    search->state = ASKING;
    search->leader = leader;
    search->suggested.size = 0;
    search->stream = world_open(context->world, &leader, context->join_handler,
                                &(struct stream_reader){&EVENTS, retain(search), STREAM_MESSAGE_MAX_BYTES, INT64_MAX});
    world_send(context->world, search->stream, proto_pack(&request.base));
    world_finish(context->world, search->stream);
    wait_for_leader(search, 0);
}

static struct candidate_leader *best_candidate(const struct search *search)
{
    struct candidate_leader *best = NULL;
    double now_s = world_unix_time_s(world_of(search));
    for (size_t i = 0; i < search->candidates.count; i++) {
        struct candidate_leader *each = &search->candidates.items[i];
        if (!each->asked && each->expiration_s > now_s &&
            (!best || precedes(each->expiration_s, &each->peer, best->expiration_s, &best->peer)))
            best = each;
    }
    return best && (search->only_follows ||
                    precedes(best->expiration_s, &best->peer, search->expiration_s, &world_of(search)->self))
               ? best
               : NULL;
}

static void take_declaration(struct search *search, struct dht_record record)
{
    struct candidate_leader seen = {.expiration_s = record.expiration_s,
                                    .asked = !span_equal(record.value, span_of_text(MSGPACK_TRUE))};
    if (!read_peer_subkey(record.subkey, &seen.peer) || peer_id_equal(&seen.peer, &world_of(search)->self))
        return;
    for (size_t i = 0; i < search->candidates.count; i++) {
        struct candidate_leader *known = &search->candidates.items[i];
        if (peer_id_equal(&known->peer, &seen.peer)) {
            *known = seen.expiration_s > known->expiration_s ? seen : *known;
            return;
        }
    }
    *ARRAY_APPEND(search->candidates) = seen;
    search->declared_peers = search->candidates.count;
}

static timer_fn on_poll_due;
static void begin_wait(struct search *search);

static void enter_current_key(struct search *search)
{
    search->key.size = search->candidates.count = 0;
    search->poll_pause_ns = FIRST_POLL_PAUSE_NS;
    key_manager_write_key(search->matchmaker->keys, &search->key);
    begin_wait(search);
}

static void check_round(struct search *search, const struct dht_value *published)
{
    search->matchmaker->keys->may_be_behind = false;
    if (search->state != SEARCHING || search->followers || !key_manager_catch_up(search->matchmaker->keys, published))
        return;
    mark_reached(MARK_ROUND_CAUGHT_UP);
    withdraw(search);
    enter_current_key(search);
}

static void on_polled(void *context, const struct dht_value *values, size_t count)
{
    struct search *search = context;
    for (size_t i = 0; i < values->entries.count; i++)
        take_declaration(search, dht_value_at(values, i));
    if (count > 1 && !search->is_over)
        check_round(search, &values[1]);
    if (!search->is_over)
        search->poll_timer = world_after(world_of(search), search->poll_pause_ns, on_poll_due, retain(search));
    search->poll_pause_ns = MIN(2 * search->poll_pause_ns,
                                MAX(search->context->options.matchmaking_ns / POLLS_PER_WAIT_MIN, FIRST_POLL_PAUSE_NS));
    proceed(search);
    release(search);
}

static void on_poll_due(void *context, enum failure failure)
{
    struct search *search = context;
    struct dht_id keys[] = {dht_id_of_text(buffer_text(&search->key)),
                            key_manager_rounds_key(search->matchmaker->keys)};
    search->is_polling = !failure && !search->is_over && search->state != FOLLOWING;
    if (search->is_polling)
        dht_get(search->context->dht, keys, 1 + search->matchmaker->keys->may_be_behind, true, on_polled,
                retain(search));
    release(search);
}

static void on_expiration(void *context, enum failure failure)
{
    struct search *search = context;
    search->is_overdue |= failure != FAILURE_CANCELLED;
    if ((failure == FAILURE_STOPPED || search->is_cancelled) && !search->is_over)
        search_end(search, NULL);
    proceed(search);
    release(search);
}

void matchmaker_cancel(struct matchmaker *matchmaker)
{
    struct search *search = matchmaker->search;
    if (!search)
        return;
    search->is_cancelled = true;
    world_after(world_of(search), 0, on_expiration, retain(search));
}

static void begin_wait(struct search *search)
{
    struct world *world = world_of(search);
    int64_t wait_ns = MIN(search->context->options.matchmaking_ns, search->deadline_ns - world_now_ns(world));
    search->expiration_s = world_unix_time_s(world) + to_seconds(wait_ns);
    search->is_overdue = false;
    world_cancel(world, search->expiration_timer);
    search->expiration_timer = world_after(world, wait_ns, on_expiration, retain(search));
    declare(search, MSGPACK_TRUE, search->expiration_s);
}

// Takes the next action of the state SEARCHING. It is called after every event that may allow one.
static void proceed(struct search *search)
{
    if (search->is_over || search->state != SEARCHING)
        return;
    leader_answer_requests(search);
    if (search->is_over)
        return;
    if (search->is_overdue && search->followers + 1 >= MAX(search->context->options.min_group_size, 2)) {
        leader_form_group(search);
        return;
    }
    search->matchmaker->keys->may_be_behind |= search->is_overdue && search->context->options.tags_rounds;
    if (search->is_overdue && search->followers)
        search_log(search, "only %zu joined this peer", search->followers);
    if (search->is_overdue && world_now_ns(world_of(search)) >= search->deadline_ns) {
        search_end(search, NULL);
        return;
    }
    if (search->is_overdue) {
        leader_disband(search, NULL);
        begin_wait(search);
    }
    if (!search->is_polling) {
        search->is_polling = true;
        search->poll_timer = world_after(world_of(search), 0, on_poll_due, retain(search));
    }
    struct candidate_leader *best = best_candidate(search);
    if (search->suggested.size) {
        mark_reached(MARK_LEADER_SUGGESTED);
        ask(search, search->suggested);
    } else if (best) {
        best->asked = true;
        ask(search, best->peer);
    }
}

void matchmaker_search(struct matchmaker *matchmaker, struct span gather, const struct step_request *request,
                       group_found_fn *found, void *owner)
{
    struct averaging_context *context = matchmaker->context;
    struct search *search = matchmaker->search = NEW(struct search);
    *search = (struct search){matchmaker,
                              context,
                              .deadline_ns = world_now_ns(context->world) + MIN(request->timeout_ns, INT64_MAX / 2),
                              .only_follows = request->only_follows || context->options.mode == MODE_CLIENT,
                              .found = found,
                              .owner = owner};
    list_init(&search->join_requests);
    buffer_append(&search->gather, gather);
    enter_current_key(search);
    proceed(search);
}

struct matchmaker *matchmaker_create(struct averaging_context *context, struct key_manager *keys)
{
    struct matchmaker *matchmaker = NEW(struct matchmaker);
    *matchmaker = (struct matchmaker){context, keys};
    schema_hash(matchmaker->schema, context->tensors.tensors, context->tensors.tensor_count,
                context->options.requires_grad);
    if (context->options.mode != MODE_CLIENT)
        world_serve(context->world, context->join_handler, HANDLER_STREAM, leader_handle_join, matchmaker);
    return matchmaker;
}

void matchmaker_retire(struct matchmaker *matchmaker)
{
    world_serve(matchmaker->context->world, matchmaker->context->join_handler, HANDLER_STREAM, NULL, NULL);
}

void matchmaker_free(struct matchmaker *matchmaker)
{
    free(matchmaker);
}

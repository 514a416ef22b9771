// A search for a group: it declares this peer, polls for others, and chooses whom to ask.
#include "net/averaging/matchmaking/search.h"
#include "net/marks.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define FIRST_POLL_PAUSE_NS (20 * NS_PER_MS)
#define POLLS_PER_WAIT_MIN 8
// A longer poll has waited in queues, which polls may themselves have filled. The next comes later by the excess.
#define SLOW_POLL_NS (5 * NS_PER_S)
// Storing a declaration, finding it and asking its peer take about this many round trips, with their dials.
#define WAIT_ROUND_TRIPS_MIN 12
#define LOG_ENTRIES_MAX 6
#define MSGPACK_TRUE "\xc3"
#define MSGPACK_FALSE "\xc2"

// The keys of a poll, of which it may ask only the first few.
enum {
    POLL_DECLARATIONS,
    POLL_PRESENCE,
    POLL_ROUNDS = POLL_PRESENCE + PRESENCE_KEYS,
    POLL_SOURCES, // for a few of the roster's missing sources, their declarations and their waiting key
    POLL_KEYS_MAX = POLL_SOURCES + 2 * 4
};

struct search *search_retain(struct search *search)
{
    search->references++;
    return search;
}

void search_release(struct search *search)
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
    search_release(search);
}

static void declare(struct search *search, const char *value, double expiration_s)
{
    if (search->only_follows)
        return;
    struct buffer subkey = {0};
    pack_own_subkey(search->context, &subkey);
    struct dht_record record = {dht_id_of_text(buffer_text(&search->key)), buffer_span(&subkey), span_of_text(value),
                                expiration_s};
    dht_store(search->context->dht, &record, 1, on_stored, search_retain(search));
    buffer_free(&subkey);
}

static void withdraw(struct search *search)
{
    declare(search, MSGPACK_FALSE, nextafter(search->expiration_s, INFINITY));
}

static double clock_offset_s(struct world *world)
{
    return world_unix_time_s(world) - to_seconds(world_now_ns(world));
}

// Declarations expire by the calendar clock, so a peer whose clock has jumped may neither see others nor be seen. It is
// 0 unless the jump is too large for the DHT.
static double clock_jump_s(const struct matchmaker *matchmaker)
{
    double jump_s = clock_offset_s(matchmaker->context->world) - matchmaker->clock_offset_s;
    return fabs(jump_s) > DHT_CLOCK_TOLERANCE_S ? jump_s : 0;
}

static void describe_failure(struct search *search, struct buffer *text)
{
    double jump_s = clock_jump_s(search->matchmaker);
    buffer_print(text, "no group formed under the key %s, where %zu other peer%s declared", buffer_text(&search->key),
                 search->declared_peers, search->declared_peers == 1 ? " was" : "s were");
    if (jump_s != 0)
        buffer_print(text,
                     "; this peer's calendar clock has jumped %s by %s, and matchmaking needs clocks within %.0f s of "
                     "each other",
                     jump_s > 0 ? "forward" : "back", unit_format(UNIT_SECONDS, fabs(jump_s)).text,
                     DHT_CLOCK_TOLERANCE_S);
    search->matchmaker->has_named_jump = jump_s != 0;
    buffer_print(text, "%s", buffer_text(&search->log));
}

void search_end(struct search *search, struct group *group, const Pb__Roster *roster)
{
    struct matchmaker *matchmaker = search->matchmaker;
    const handle pending[] = {search->stream, search->leader_timer, search->expiration_timer, search->poll_timer,
                              search->keepalive_timer};
    search->is_over = true;
    search->context->has_leader = false;
    matchmaker->search = NULL;
    leader_disband(search, NULL);
    for (size_t i = 0; i < COUNT_OF(pending); i++)
        world_cancel(world_of(search), pending[i]);
    withdraw(search);
    presence_end_search(&matchmaker->presence, group != NULL);
    struct buffer failure = {0};
    if (group) {
        matchmaker->clock_offset_s = clock_offset_s(world_of(search));
        matchmaker->has_named_jump = false;
        roster_advance(&matchmaker->roster, group, roster);
    } else {
        describe_failure(search, &failure);
    }
    search->found(search->owner, group, buffer_text(&failure));
    buffer_free(&failure);
}

bool search_precedes(double expiration_s, const struct peer_id *peer, double other_expiration_s,
                     const struct peer_id *other)
{
    return expiration_s != other_expiration_s ? expiration_s < other_expiration_s
                                              : memcmp(peer->bytes, other->bytes, sizeof peer->bytes) < 0;
}

static struct candidate_leader *best_candidate(const struct search *search)
{
    struct candidate_leader *best = NULL;
    double now_s = world_unix_time_s(world_of(search));
    for (size_t i = 0; i < search->candidates.count; i++) {
        struct candidate_leader *each = &search->candidates.items[i];
        if (!each->asked && each->expiration_s > now_s && !leader_has_follower(search, &each->peer) &&
            (!best || search_precedes(each->expiration_s, &each->peer, best->expiration_s, &best->peer)))
            best = each;
    }
    return best && (search->only_follows ||
                    search_precedes(best->expiration_s, &best->peer, search->expiration_s, &world_of(search)->self))
               ? best
               : NULL;
}

size_t search_coming_count(struct search *search)
{
    struct roster *roster = &search->matchmaker->roster;
    size_t count = roster_coming_count(roster);
    double now_s = world_unix_time_s(world_of(search));
    for (size_t i = 0; i < search->candidates.count; i++) {
        const struct candidate_leader *each = &search->candidates.items[i];
        count += !each->asked && each->expiration_s > now_s && !roster_find(roster, &each->peer) &&
                 !leader_has_follower(search, &each->peer);
    }
    return count;
}

bool search_awaits_peer(const struct search *search)
{
    const struct roster *roster = &search->matchmaker->roster;
    bool awaits = false;
    for (const struct roster_entry *each = roster->entries.items; each < roster->entries.items + roster->entries.count;
         each++)
        awaits |= !each->is_present && each->state == ROSTER_COMING && (each->has_answered || !each->is_client);
    return awaits && search->context->options.keeps_one_group;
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
            if (seen.expiration_s > known->expiration_s ||
                (seen.expiration_s == known->expiration_s && known->may_be_free_later))
                *known = seen;
            return;
        }
    }
    *ARRAY_APPEND(search->candidates) = seen;
    search->declared_peers = search->candidates.count;
}

static void on_expiration(void *context, enum failure failure)
{
    struct search *search = context;
    search->is_overdue |= failure != FAILURE_CANCELLED;
    if ((failure == FAILURE_STOPPED || search->is_cancelled) && !search->is_over)
        search_end(search, NULL, NULL);
    search_proceed(search);
    search_release(search);
}

int64_t search_wait_ns(const struct search *search)
{
    return MAX(search->context->options.matchmaking_ns,
               WAIT_ROUND_TRIPS_MIN * world_typical_round_trip_ns(world_of(search)));
}

void search_begin_wait(struct search *search, int64_t wait_ns)
{
    struct world *world = world_of(search);
    wait_ns = MIN(wait_ns, search->deadline_ns - world_now_ns(world));
    search->wait_ends_ns = world_now_ns(world) + wait_ns;
    search->expiration_s = world_unix_time_s(world) + to_seconds(wait_ns);
    search->is_overdue = false;
    world_cancel(world, search->expiration_timer);
    search->expiration_timer = world_after(world, wait_ns, on_expiration, search_retain(search));
    declare(search, MSGPACK_TRUE, search->expiration_s);
}

static void enter_current_key(struct search *search)
{
    struct matchmaker *matchmaker = search->matchmaker;
    search->key.size = search->candidates.count = search->poll_count = 0;
    search->has_read_presence = search->has_waited_in_vain = search->is_key_closed = false;
    search->passed_ns = search->last_arrival_ns = 0;
    search->poll_pause_ns = FIRST_POLL_PAUSE_NS;
    key_manager_write_key(matchmaker->keys, matchmaker->keys->round, matchmaker->keys->bits, &search->key);
    presence_begin_search(&matchmaker->presence);
    search_begin_wait(search, MAX(search_wait_ns(search), search->least_wait_ns));
}

// Whether others have formed a group under this key.
static bool has_had_group(const struct search *search)
{
    const struct roster *roster = &search->matchmaker->roster;
    bool has = search->is_key_closed;
    for (size_t i = 0; i < roster->entries.count; i++)
        has |= roster->entries.items[i].state == ROSTER_GROUPED;
    return has;
}

// Whether no group can form under this key any more, given the round that the swarm's next groups will have. That other
// keys have had their groups is no reason by itself: this peer's own partners may be later than those.
static bool is_round_over(struct search *search, uint64_t swarm_round)
{
    const struct roster *roster = &search->matchmaker->roster;
    uint64_t round = search->matchmaker->keys->round;
    if (swarm_round <= round)
        return false;
    // Under a key without bits, one group may be a little ahead of another. Newcomers to an old swarm, though, must not
    // start a swarm of their own behind it.
    if (roster->is_newcomer && !roster->keys->bits[0] &&
        swarm_round > round + (search_coming_count(search) ? ROUNDS_APART_MAX : 1))
        return true;
    int64_t now_ns = world_now_ns(world_of(search));
    search->passed_ns = search->passed_ns ? search->passed_ns : now_ns;
    bool has_outwaited = now_ns - MAX(search->passed_ns, search->last_arrival_ns) >= search_wait_ns(search) ||
                         (search->has_waited_in_vain && swarm_round > round + 1 && !search->last_arrival_ns);
    return has_outwaited || (search_coming_count(search) == 0 && (has_had_group(search) || roster_is_complete(roster) ||
                                                                  (search->has_waited_in_vain && roster->is_newcomer)));
}

static void catch_up_if_behind(struct search *search, uint64_t swarm_round)
{
    struct matchmaker *matchmaker = search->matchmaker;
    if (search->state != SEARCHING || search->followers + 1 >= min_group_size_of(search) ||
        !is_round_over(search, swarm_round))
        return;
    mark_reached(MARK_ROUND_CAUGHT_UP);
    leader_disband(search, NULL);
    withdraw(search);
    // The next keys wait for this one's peers, or to hear that it has none for them. And its bits may be out of use.
    if (roster_is_kept(&matchmaker->roster) && !has_had_group(search)) {
        roster_advance_alone(&matchmaker->roster);
        matchmaker->keys->round++;
    }
    if (matchmaker->keys->round == swarm_round)
        presence_list_self(&matchmaker->presence);
    matchmaker_set_round(matchmaker, swarm_round);
    enter_current_key(search);
}

static bool shows_search(const struct dht_value *declarations)
{
    for (size_t i = 0; i < declarations->entries.count; i++)
        if (span_equal(dht_value_at(declarations, i).value, span_of_text(MSGPACK_TRUE)))
            return true;
    return false;
}

static timer_fn on_poll_due;

static void on_polled(void *context, const struct dht_value *values, size_t count)
{
    struct search *search = context;
    if (search->is_over) {
        search_release(search);
        return;
    }
    search->poll_count++;
    for (size_t i = 0; i < values[POLL_DECLARATIONS].entries.count; i++)
        take_declaration(search, dht_value_at(&values[POLL_DECLARATIONS], i));
    if (count > POLL_PRESENCE) {
        search->is_key_closed |= presence_read(&search->matchmaker->presence, &values[POLL_PRESENCE]);
        search->has_read_presence = true;
    }
    for (size_t key = POLL_SOURCES; key < count; key += 2)
        if (shows_search(&values[key]) || presence_shows_round(&values[key + 1], search->matchmaker->keys->round - 1))
            search->last_arrival_ns = world_now_ns(world_of(search));
    if (count > POLL_ROUNDS)
        catch_up_if_behind(search, key_manager_swarm_round(&values[POLL_ROUNDS]));
    int64_t excess_ns = world_now_ns(world_of(search)) - search->poll_began_ns - SLOW_POLL_NS;
    search->poll_timer =
        world_after(world_of(search), MAX(search->poll_pause_ns, excess_ns), on_poll_due, search_retain(search));
    search->poll_pause_ns = MIN(2 * search->poll_pause_ns,
                                MAX(search->context->options.matchmaking_ns / POLLS_PER_WAIT_MIN, FIRST_POLL_PAUSE_NS));
    search_proceed(search);
    if (!search->is_over && search->state != FOLLOWING && (search->poll_count > 1 || search->has_read_presence))
        presence_probe_absent(&search->matchmaker->presence);
    search_release(search);
}

static size_t poll_key_count(const struct search *search)
{
    const struct roster *roster = &search->matchmaker->roster;
    if (!search->context->options.tags_rounds)
        return roster->has_lost || search->enough_members || search->context->options.keeps_one_group ? POLL_ROUNDS
                                                                                                      : POLL_PRESENCE;
    if (!roster->is_newcomer && !roster->expects_gap && !roster->has_lost && search->poll_count < PLAIN_POLLS)
        return POLL_PRESENCE;
    // All peers would read the one rounds key, so only those do that have a reason to think that they are late.
    bool may_be_late = search->has_waited_in_vain || has_had_group(search) || roster_is_complete(roster) ||
                       (roster->is_newcomer && !roster->keys->bits[0]);
    bool has_waited_long = search->wait_ends_ns - world_now_ns(world_of(search)) < search_wait_ns(search) / 2;
    return has_waited_long || search->has_waited_in_vain ? POLL_KEYS_MAX : may_be_late ? POLL_SOURCES : POLL_ROUNDS;
}

// A source that is still searching will send its peers here after a wait of its own, and would just miss this one's.
// Returns how many keys it has added.
static size_t add_source_keys(const struct search *search, struct dht_id *keys, size_t most)
{
    const struct matchmaker *matchmaker = search->matchmaker;
    char bits[GROUP_BITS_MAX + 1];
    size_t count = 0;
    for (unsigned source = 0; count < most && matchmaker->keys->round > 0 && matchmaker->keys->bits[0] &&
                              roster_is_kept(&matchmaker->roster) &&
                              roster_next_missing_source(&matchmaker->roster, &source, bits);) {
        struct buffer key = {0};
        key_manager_write_key(matchmaker->keys, matchmaker->keys->round - 1, bits, &key);
        keys[count++] = dht_id_of_text(buffer_text(&key));
        keys[count++] = presence_waiting_key(&matchmaker->presence, bits);
        buffer_free(&key);
    }
    return count;
}

static void proceed_later(void *context, enum failure failure)
{
    if (!failure)
        search_proceed(context);
    search_release(context);
}

static void on_poll_due(void *context, enum failure failure)
{
    struct search *search = context;
    search->is_polling = !failure && !search->is_over && search->state != FOLLOWING;
    if (search->is_polling) {
        struct dht_id keys[POLL_KEYS_MAX] = {dht_id_of_text(buffer_text(&search->key))};
        size_t count = poll_key_count(search);
        if (count > POLL_PRESENCE)
            presence_keys(&search->matchmaker->presence, &keys[POLL_PRESENCE]);
        if (count > POLL_ROUNDS)
            keys[POLL_ROUNDS] = key_manager_rounds_key(search->matchmaker->keys);
        if (count > POLL_SOURCES)
            count = POLL_SOURCES + add_source_keys(search, &keys[POLL_SOURCES], count - POLL_SOURCES);
        search->poll_began_ns = world_now_ns(world_of(search));
        dht_get(search->context->dht, keys, count, true, on_polled, search_retain(search));
    }
    search_release(search);
}

void search_poll_afresh(struct search *search)
{
    search->poll_pause_ns = FIRST_POLL_PAUSE_NS;
    if (!world_is_pending(world_of(search), search->poll_timer))
        return;
    // The cancelled timer's callback ends the polling, and search_proceed begins it anew.
    world_cancel(world_of(search), search->poll_timer);
    world_after(world_of(search), 0, proceed_later, search_retain(search));
}

void matchmaker_cancel(struct matchmaker *matchmaker)
{
    struct search *search = matchmaker->search;
    if (!search || search->is_cancelled)
        return;
    search->is_cancelled = true;
    world_after(world_of(search), 0, on_expiration, search_retain(search));
}

// False if the search has ended.
static bool wait_again(struct search *search)
{
    struct matchmaker *matchmaker = search->matchmaker;
    if (search->followers)
        search_log(search, "only %zu joined this peer", search->followers);
    // Without a timeout, a search would never get to name a jump of the clock.
    if (world_now_ns(world_of(search)) >= search->deadline_ns ||
        (search->gives_up_alone && search->has_read_presence && !search_awaits_peer(search)) ||
        (search->has_waited_in_vain && clock_jump_s(matchmaker) != 0 && !matchmaker->has_named_jump)) {
        search_end(search, NULL, NULL);
        return false;
    }
    // Leaders that start early must know of a peer that they cannot see among the declarations.
    if (!search->has_waited_in_vain && search->only_follows)
        presence_list_self(&matchmaker->presence);
    // The last leader's record may be lost or expired, and the missing peers stuck in that round.
    const struct key_manager *keys = matchmaker->keys;
    if (search->context->options.tags_rounds && keys->round > 0 && !keys->has_sat_out)
        key_manager_publish_round(keys, keys->round - 1);
    search->has_waited_in_vain = true;
    leader_disband(search, NULL);
    search_begin_wait(search, search_wait_ns(search));
    return true;
}

void search_proceed(struct search *search)
{
    if (search->is_over || search->state != SEARCHING)
        return;
    if (search->matchmaker->keys->newest_revision > search->matchmaker->keys->revision) {
        mark_reached(MARK_TOLD_BEHIND);
        search_log(search, "others have a later revision");
        matchmaker_cancel(search->matchmaker);
        return;
    }
    leader_answer_requests(search);
    if (!search->is_over)
        leader_decide(search);
    if (search->is_over || (search->is_overdue && !wait_again(search)))
        return;
    if (!search->is_polling) {
        search->is_polling = true;
        search->poll_timer = world_after(world_of(search), 0, on_poll_due, search_retain(search));
    }
    struct candidate_leader *best = best_candidate(search);
    if (search->suggested.size) {
        mark_reached(MARK_LEADER_SUGGESTED);
        follower_ask(search, search->suggested);
    } else if (best) {
        best->asked = true;
        follower_ask(search, best->peer);
    }
}

void matchmaker_search(struct matchmaker *matchmaker, struct span gather, struct member_info info,
                       const struct step_request *request, group_found_fn *found, void *owner)
{
    struct averaging_context *context = matchmaker->context;
    struct search *search = matchmaker->search = NEW(struct search);
    *search = (struct search){matchmaker,
                              context,
                              info,
                              .deadline_ns = world_now_ns(context->world) + MIN(request->timeout_ns, INT64_MAX / 2),
                              .enough_members = request->enough_members,
                              .least_wait_ns = request->least_wait_ns,
                              .gives_up_alone = request->gives_up_alone,
                              .only_follows = request->only_follows || context->options.mode == MODE_CLIENT,
                              .found = found,
                              .owner = owner};
    list_init(&search->join_requests);
    buffer_append(&search->gather, gather);
    enter_current_key(search);
    search_proceed(search);
}

void matchmaker_end_round(struct matchmaker *matchmaker, const struct group *group)
{
    matchmaker->keys->round++;
    matchmaker->keys->has_sat_out = false;
    roster_drop_lost(&matchmaker->roster, group);
    presence_end_round(&matchmaker->presence);
}

void matchmaker_set_round(struct matchmaker *matchmaker, uint64_t round)
{
    bool is_tagged = matchmaker->context->options.tags_rounds, has_moved = round != matchmaker->keys->round;
    matchmaker->keys->round = matchmaker->roster.round = round;
    if (!is_tagged || !has_moved)
        return;
    roster_reset(&matchmaker->roster);
    presence_list_self(&matchmaker->presence);
}

void matchmaker_set_bits(struct matchmaker *matchmaker, const char *bits)
{
    snprintf(matchmaker->keys->bits, sizeof matchmaker->keys->bits, "%s", bits);
    roster_reset(&matchmaker->roster);
    if (matchmaker->context->options.tags_rounds)
        presence_list_self(&matchmaker->presence);
}

static void on_roster_changed(void *owner, bool is_on_its_way)
{
    struct search *search = ((struct matchmaker *)owner)->search;
    if (search && is_on_its_way)
        search->last_arrival_ns = world_now_ns(world_of(search));
    if (search)
        search_proceed(search);
}

struct matchmaker *matchmaker_create(struct averaging_context *context, struct key_manager *keys)
{
    struct matchmaker *matchmaker = NEW(struct matchmaker);
    *matchmaker = (struct matchmaker){context, keys, .clock_offset_s = clock_offset_s(context->world)};
    schema_hash(matchmaker->schema, context->tensors.tensors, context->tensors.tensor_count,
                context->options.requires_grad);
    roster_init(&matchmaker->roster, keys);
    presence_init(&matchmaker->presence, &matchmaker->roster, on_roster_changed, matchmaker);
    if (context->options.mode != MODE_CLIENT)
        world_serve(context->world, context->join_handler, HANDLER_STREAM, leader_handle_join, matchmaker);
    return matchmaker;
}

void matchmaker_retire(struct matchmaker *matchmaker)
{
    world_serve(matchmaker->context->world, matchmaker->context->join_handler, HANDLER_STREAM, NULL, NULL);
    presence_retire(&matchmaker->presence);
}

void matchmaker_free(struct matchmaker *matchmaker)
{
    roster_free(&matchmaker->roster);
    free(matchmaker);
}

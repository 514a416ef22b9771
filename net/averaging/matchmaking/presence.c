#include "net/averaging/matchmaking/presence.h"

#include "net/averaging/liveness.h"
#include "net/wire/pack.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdlib.h>

#define WAITING_LIFETIME_S 30.0
#define WAITING_FIELDS 3
#define RENEWALS_PER_LIFETIME 2
// A vacancy is read by peers that search at about the same time, and a closed key by one that is late for it.
#define VACANCY_LIFETIME_S 60.0
#define CLOSED_LIFETIME_S 600.0
// A probe's answers besides those of enum roster_state. They are sent on the wire: do not renumber.
#define ANSWER_ON_ITS_WAY 100
#define ANSWER_AHEAD 101
#define MSGPACK_TRUE "\xc3"
#define MSGPACK_CLOSED                                                                                                 \
    "\xa6"                                                                                                             \
    "closed"

struct probe {
    struct presence *presence;
    struct peer_id peer;
    unsigned generation;
};

static const struct key_manager *keys_of(const struct presence *presence)
{
    return presence->roster->keys;
}

struct dht_id presence_waiting_key(const struct presence *presence, const char *bits)
{
    struct buffer name = {0};
    buffer_print(&name, "0b%s.waiting", bits);
    struct dht_id key = averaging_key(presence->context, buffer_text(&name));
    buffer_free(&name);
    return key;
}

static struct dht_id gaps_key(const struct presence *presence, const char *bits)
{
    struct buffer name = {0};
    key_manager_write_key(keys_of(presence), presence->roster->round, bits, &name);
    buffer_print(&name, ".gaps");
    struct dht_id key = dht_id_of_text(buffer_text(&name));
    buffer_free(&name);
    return key;
}

// Stores this peer's waiting record, or nil once it is no longer listed.
static void store_waiting(void *context, enum failure failure)
{
    struct presence *presence = context;
    struct world *world = presence->context->world;
    if (failure)
        return;
    struct buffer subkey = {0}, value = {0};
    msgpack_packer packer = pack_into(&value);
    if (presence->is_listed) {
        msgpack_pack_array(&packer, WAITING_FIELDS);
        msgpack_pack_uint64(&packer, presence->roster->round);
        msgpack_pack_uint8(&packer, presence->is_listed_as_searching = presence->is_searching);
        msgpack_pack_uint8(&packer, presence->context->options.mode == MODE_CLIENT);
    } else {
        msgpack_pack_nil(&packer);
    }
    pack_own_subkey(presence->context, &subkey);
    // Only a later expiration replaces a record.
    presence->listed_until_s =
        fmax(world_unix_time_s(world) + WAITING_LIFETIME_S, nextafter(presence->listed_until_s, INFINITY));
    averaging_store(presence->context,
                    (struct dht_record){presence_waiting_key(presence, presence->listed_bits), buffer_span(&subkey),
                                        buffer_span(&value), presence->listed_until_s});
    world_cancel(world, presence->renewal_timer);
    if (presence->is_listed)
        presence->renewal_timer =
            world_after(world, to_ns(WAITING_LIFETIME_S / RENEWALS_PER_LIFETIME), store_waiting, presence);
    buffer_free(&subkey);
    buffer_free(&value);
}

static void unlist_self(struct presence *presence);

void presence_list_self(struct presence *presence)
{
    if (!roster_is_kept(presence->roster))
        return;
    if (presence->is_listed && strcmp(presence->listed_bits, keys_of(presence)->bits) != 0)
        unlist_self(presence);
    presence->is_listed = true;
    memcpy(presence->listed_bits, keys_of(presence)->bits, sizeof presence->listed_bits);
    store_waiting(presence, FAILURE_NONE);
}

static void unlist_self(struct presence *presence)
{
    if (!presence->is_listed)
        return;
    presence->is_listed = false;
    store_waiting(presence, FAILURE_NONE);
}

static void store_gap(const struct presence *presence, const char *bits, struct span subkey, double lifetime_s)
{
    averaging_store(presence->context, (struct dht_record){gaps_key(presence, bits), subkey, span_of_text(MSGPACK_TRUE),
                                                           world_unix_time_s(presence->context->world) + lifetime_s});
}

void presence_close_key(const struct presence *presence)
{
    store_gap(presence, keys_of(presence)->bits, span_of_text(MSGPACK_CLOSED), CLOSED_LIFETIME_S);
}

void presence_pass_on(const struct presence *presence, const Pb__Roster *roster)
{
    struct buffer subkey = {0}, packed = {0}, value = {0};
    pack_own_subkey(presence->context, &subkey);
    proto_append(&packed, &roster->base);
    pack_binary(&value, buffer_span(&packed));
    averaging_store(presence->context,
                    (struct dht_record){gaps_key(presence, keys_of(presence)->bits), buffer_span(&subkey),
                                        buffer_span(&value),
                                        world_unix_time_s(presence->context->world) + CLOSED_LIFETIME_S});
    buffer_free(&subkey);
    buffer_free(&packed);
    buffer_free(&value);
}

// It is done as the next search begins, and not as the step ends, since hours of training may lie between the two.
static void report_vacancies(struct presence *presence)
{
    struct buffer source = {0};
    msgpack_packer packer = pack_into(&source);
    msgpack_pack_uint32(&packer, roster_previous_source(presence->roster));
    char bits[GROUP_BITS_MAX + 1];
    bool is_vacant;
    for (unsigned draw = 0; roster_next_key(presence->roster, draw, bits, &is_vacant); draw++)
        if (is_vacant)
            store_gap(presence, bits, buffer_span(&source),
                      VACANCY_LIFETIME_S + 2 * to_seconds(presence->context->options.matchmaking_ns));
    presence->roster->reports_vacancies = false;
    buffer_free(&source);
}

static void on_idle(void *context, enum failure failure)
{
    struct presence *presence = context;
    if (!failure && !presence->is_listed)
        presence_list_self(presence);
}

static void renew_round(void *context, enum failure failure)
{
    struct presence *presence = context;
    if (failure)
        return;
    if (keys_of(presence)->round > 0 && !keys_of(presence)->has_sat_out)
        key_manager_publish_round(keys_of(presence), keys_of(presence)->round - 1);
    presence->round_timer =
        world_after(presence->context->world, to_ns(ROUND_RECORD_LIFETIME_S / 2), renew_round, presence);
}

void presence_end_round(struct presence *presence)
{
    const struct averaging_context *context = presence->context;
    // A round may last longer than its leader's record of it, and longer than that leader.
    world_cancel(context->world, presence->round_timer);
    // That record dates from before the all-reduce, which may have outlasted it.
    int64_t due_ns = presence->searched_ns + to_ns(ROUND_RECORD_LIFETIME_S / 2) - world_now_ns(context->world);
    if (context->options.tags_rounds)
        presence->round_timer = world_after(context->world, MAX(due_ns, 0), renew_round, presence);
    if (context->options.tags_rounds && keys_of(presence)->bits[0])
        presence->idle_timer = world_after(context->world, context->options.matchmaking_ns / 4, on_idle, presence);
}

void presence_begin_search(struct presence *presence)
{
    world_cancel(presence->context->world, presence->idle_timer);
    presence->is_searching = true;
    presence->generation++;
    roster_begin_search(presence->roster);
    if (presence->roster->reports_vacancies)
        report_vacancies(presence);
}

void presence_end_search(struct presence *presence, bool has_group)
{
    presence->is_searching = false;
    presence->searched_ns = world_now_ns(presence->context->world);
    presence->generation++;
    if (presence->context->options.keeps_one_group)
        return; // it stays listed, so that two halves of a swarm find each other again
    if (has_group || !presence->context->options.tags_rounds)
        unlist_self(presence);
    else if (presence->is_listed && presence->is_listed_as_searching)
        store_waiting(presence, FAILURE_NONE);
}

void presence_keys(const struct presence *presence, struct dht_id keys[PRESENCE_KEYS])
{
    keys[0] = presence_waiting_key(presence, keys_of(presence)->bits);
    keys[1] = gaps_key(presence, keys_of(presence)->bits);
}

static bool read_waiting(struct span bytes, double fields[WAITING_FIELDS])
{
    msgpack_unpacked value;
    if (!unpack_value(&value, bytes))
        return false;
    bool is_valid = value.data.type == MSGPACK_OBJECT_ARRAY && value.data.via.array.size == WAITING_FIELDS;
    for (size_t i = 0; is_valid && i < WAITING_FIELDS; i++)
        is_valid = unpack_number(&value.data.via.array.ptr[i], &fields[i]);
    msgpack_unpacked_destroy(&value);
    return is_valid;
}

// Under a key without bits, a peer of an earlier round counts while it searches, since it is about to catch up.
static void take_waiting(struct presence *presence, struct dht_record record)
{
    struct peer_id peer;
    double fields[WAITING_FIELDS], round = (double)presence->roster->round;
    if (!read_peer_subkey(record.subkey, &peer) || !read_waiting(record.value, fields))
        return;
    bool is_searching = fields[1] != 0 && !keys_of(presence)->bits[0];
    bool is_expected = presence->context->options.tags_rounds
                           ? fields[0] == round || (fields[0] < round && is_searching)
                           : is_searching || presence->context->options.keeps_one_group;
    struct roster_entry *entry = is_expected ? roster_add(presence->roster, &peer) : NULL;
    if (entry)
        entry->is_client = fields[2] != 0;
}

bool presence_shows_round(const struct dht_value *waiting, uint64_t round)
{
    double fields[WAITING_FIELDS];
    for (size_t i = 0; i < waiting->entries.count; i++)
        if (read_waiting(dht_value_at(waiting, i).value, fields) && fields[0] == (double)round)
            return true;
    return false;
}

static void take_passed_on(struct presence *presence, struct span bytes)
{
    struct arena arena = {0};
    msgpack_unpacked value;
    if (!unpack_value(&value, bytes))
        return;
    const Pb__Roster *roster = value.data.type == MSGPACK_OBJECT_BIN
                                   ? proto_unpack(&pb__roster__descriptor, unpack_span(&value.data), &arena)
                                   : NULL;
    roster_merge(presence->roster, roster);
    presence->roster->is_left_behind |= roster != NULL;
    msgpack_unpacked_destroy(&value);
    arena_free(&arena);
}

bool presence_read(struct presence *presence, const struct dht_value values[PRESENCE_KEYS])
{
    bool is_closed = false;
    for (size_t i = 0; i < values[0].entries.count; i++)
        take_waiting(presence, dht_value_at(&values[0], i));
    for (size_t i = 0; i < values[1].entries.count; i++) {
        struct span subkey = dht_value_at(&values[1], i).subkey;
        msgpack_unpacked source;
        take_passed_on(presence, dht_value_at(&values[1], i).value);
        is_closed |= span_equal(subkey, span_of_text(MSGPACK_CLOSED));
        if (!unpack_value(&source, subkey))
            continue;
        if (source.data.type == MSGPACK_OBJECT_POSITIVE_INTEGER && source.data.via.u64 < ROSTER_MAX)
            presence->roster->sources[source.data.via.u64] = true;
        msgpack_unpacked_destroy(&source);
    }
    return is_closed;
}

static uint8_t own_state_at(const struct presence *presence, uint64_t round, struct span bits)
{
    const struct roster *roster = presence->roster;
    bool has_same_bits = span_equal(bits, span_of_text(keys_of(presence)->bits));
    if (!presence->context->options.tags_rounds)
        return has_same_bits ? ROSTER_COMING : ROSTER_ABSENT;
    if (roster->round == round + 1 && roster->previous.count && span_equal(bits, span_of_text(roster->previous_bits)))
        return ROSTER_GROUPED;
    // It has missed a round already and may never step. If it does, it lists itself, and catches up.
    if (roster->round < round && roster->is_newcomer && !presence->is_searching && !bits.size)
        return ROSTER_ABSENT;
    if (roster->round < round && round - roster->round <= ROUNDS_APART_MAX)
        return presence->is_searching ? ANSWER_ON_ITS_WAY : ROSTER_COMING;
    if (roster->round < round && presence->is_searching && has_same_bits)
        return ROSTER_COMING; // it is about to catch up
    if (roster->round != round || !has_same_bits)
        return ROSTER_ABSENT;
    // In a grid, a group that forms without this peer leaves it, or a peer of a later round, without partners.
    return bits.size && !presence->is_searching ? ANSWER_ON_ITS_WAY : ROSTER_COMING;
}

// A peer that is in a group may be about to reach the other's revision.
static uint8_t own_state_in_one_group(const struct presence *presence, const Pb__RosterProbe *probe)
{
    struct key_manager *keys = presence->roster->keys;
    if (probe->revision < keys->revision)
        return presence->context->options.mode == MODE_CLIENT ? ROSTER_COMING : ANSWER_AHEAD;
    keys->awaited_revision = probe->revision + 1;
    if (!probe->is_client)
        keys->newest_revision = MAX(keys->newest_revision, probe->revision);
    return probe->revision == keys->revision || keys->has_group || keys->asks_to_wait ? ROSTER_COMING : ROSTER_ABSENT;
}

static void handle_probe(void *context, const struct request *request)
{
    struct presence *presence = context;
    struct arena arena = {0};
    const Pb__RosterProbe *probe = proto_unpack_payload(&pb__roster_probe__descriptor, request->message, &arena);
    uint8_t state = !probe ? ROSTER_ABSENT
                    : presence->context->options.keeps_one_group
                        ? own_state_in_one_group(presence, probe)
                        : own_state_at(presence, probe->round, proto_span(probe->bits));
    world_reply(presence->context->world, request->id, payload_copy_of(span_of(&state, 1)));
    arena_free(&arena);
}

static void take_answer(struct roster *roster, struct roster_entry *entry, enum failure failure, uint8_t state)
{
    // A client can be reached only over a connection of its own making, so its silence proves nothing.
    if (entry->is_client && (failure == FAILURE_UNREACHABLE || failure == FAILURE_TIMEOUT))
        return;
    entry->has_answered = true;
    if (entry->is_unprobed && failure == FAILURE_UNSUPPORTED)
        entry->state = ROSTER_COMING;
    else if (state < ROSTER_DEAD)
        entry->state = (enum roster_state)state;
    else
        roster_note_dead(roster, entry);
}

static void on_probed(void *context, struct outcome outcome, struct payload *reply)
{
    struct probe *probe = context;
    struct presence *presence = probe->presence;
    struct roster_entry *entry =
        probe->generation == presence->generation ? roster_find(presence->roster, &probe->peer) : NULL;
    free(probe);
    if (!entry || outcome.failure == FAILURE_STOPPED)
        return;
    entry->is_probing = false;
    if (entry->is_present)
        return;
    uint8_t state = ROSTER_DEAD;
    if (reply && reply->size == 1)
        payload_read(reply, 0, &state, 1);
    struct key_manager *keys = presence->roster->keys;
    if (state == ANSWER_AHEAD && presence->context->options.keeps_one_group)
        keys->newest_revision = MAX(keys->newest_revision, keys->revision + 1);
    take_answer(presence->roster, entry, outcome.failure,
                state == ANSWER_ON_ITS_WAY || state == ANSWER_AHEAD ? ROSTER_COMING : state);
    presence->changed(presence->owner, state == ANSWER_ON_ITS_WAY);
}

void presence_probe_absent(struct presence *presence)
{
    struct roster *roster = presence->roster;
    struct world *world = presence->context->world;
    Pb__RosterProbe request = PB__ROSTER_PROBE__INIT;
    request.round = roster->round;
    if (presence->context->options.keeps_one_group) {
        request.revision = keys_of(presence)->revision;
        request.is_client = presence->context->options.mode == MODE_CLIENT;
    }
    request.bits = proto_bytes(span_of_text(keys_of(presence)->bits));
    for (size_t i = 0; !roster->has_overflowed && i < roster->entries.count; i++) {
        struct roster_entry *entry = &roster->entries.items[i];
        if (entry->is_present || entry->is_probing || entry->state == ROSTER_DEAD || entry->state == ROSTER_GROUPED)
            continue;
        struct probe *probe = NEW(struct probe);
        *probe = (struct probe){presence, entry->peer, presence->generation};
        entry->is_probing = true;
        int64_t grace_ns = ROUND_TRIPS_OF_GRACE * world_link_stats(world, &entry->peer).round_trip_ns;
        world_call(world, &(struct call){.to = &probe->peer,
                                         .name = presence->context->probe_handler,
                                         .request = proto_pack(&request.base),
                                         .timeout_ns = presence->context->options.request_timeout_ns + grace_ns,
                                         .done = on_probed,
                                         .context = probe});
    }
}

void presence_init(struct presence *presence, struct roster *roster, void (*changed)(void *owner, bool is_on_its_way),
                   void *owner)
{
    const struct averaging_context *context = roster->keys->context;
    *presence = (struct presence){roster, context, .changed = changed, .owner = owner};
    world_serve(context->world, context->probe_handler, HANDLER_CALL, handle_probe, presence);
    if (context->options.tags_rounds || context->options.keeps_one_group)
        presence_list_self(presence);
}

void presence_retire(struct presence *presence)
{
    world_serve(presence->context->world, presence->context->probe_handler, HANDLER_CALL, NULL, NULL);
    world_cancel(presence->context->world, presence->idle_timer);
    world_cancel(presence->context->world, presence->round_timer);
    unlist_self(presence);
}

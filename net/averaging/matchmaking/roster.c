#include "net/averaging/matchmaking/roster.h"

#include "net/wire/proto.h"

#include <stdlib.h>

// These values are sent on the wire: do not renumber.
enum {
    FLAG_CLIENT = 1,
    FLAG_UNPROBED = 2,
    FLAG_GROUPED = 4
};

static const struct averager_options *options_of(const struct roster *roster)
{
    return &roster->keys->context->options;
}

static const struct peer_id *self_of(const struct roster *roster)
{
    return &roster->keys->context->world->self;
}

// How many bits each round shifts into a key.
static size_t digit_bits(const struct roster *roster)
{
    size_t bits = 0;
    while ((size_t)1 << bits < options_of(roster)->target_group_size)
        bits++;
    return MIN(bits, strlen(roster->keys->bits));
}

// How many next keys a key has.
static unsigned draw_count(const struct roster *roster)
{
    return (unsigned)MAX(MIN(options_of(roster)->target_group_size, (size_t)1 << digit_bits(roster)), 1);
}

// The sources of a key differ in the bits that are shifted out.
static unsigned source_of(const struct roster *roster, const char *bits)
{
    unsigned source = 0;
    for (size_t i = 0; i < digit_bits(roster); i++)
        source = 2 * source + (bits[i] == '1');
    return source;
}

static void shift_in(const struct roster *roster, char *bits, unsigned draw)
{
    size_t length = strlen(bits), digits = digit_bits(roster);
    memmove(bits, bits + digits, length - digits);
    for (size_t i = 0; i < digits; i++)
        bits[length - 1 - i] = (char)('0' + (draw >> i & 1));
}

bool roster_is_kept(const struct roster *roster)
{
    const struct averager_options *options = options_of(roster);
    return options->target_group_size <= ROSTER_MAX && (!options->acts_as_stock || options->keeps_one_group) &&
           (!roster->keys->bits[0] || (options->tags_rounds && options->target_group_size));
}

struct roster_entry *roster_find(struct roster *roster, const struct peer_id *peer)
{
    for (size_t i = 0; i < roster->entries.count; i++)
        if (peer_id_equal(&roster->entries.items[i].peer, peer))
            return &roster->entries.items[i];
    return NULL;
}

struct roster_entry *roster_add(struct roster *roster, const struct peer_id *peer)
{
    struct roster_entry *entry = roster_find(roster, peer);
    if (entry || !roster_is_kept(roster))
        return entry;
    roster->has_overflowed |= roster->entries.count == ROSTER_MAX;
    if (roster->has_overflowed)
        return NULL;
    entry = ARRAY_APPEND(roster->entries);
    *entry = (struct roster_entry){*peer};
    return entry;
}

static void clear(struct roster *roster, uint64_t round)
{
    roster->round = round;
    roster->entries.count = 0;
    memset(roster->sources, 0, sizeof roster->sources);
    roster->has_lost = roster->has_overflowed = roster->is_left_behind = roster->reports_vacancies = false;
    struct roster_entry *self = roster_add(roster, self_of(roster));
    if (self)
        *self =
            (struct roster_entry){self->peer, .is_client = options_of(roster)->mode == MODE_CLIENT, .is_present = true};
}

void roster_reset(struct roster *roster)
{
    clear(roster, roster->keys->round);
    roster->previous.count = 0;
    roster->is_newcomer = true;
}

void roster_init(struct roster *roster, struct key_manager *keys)
{
    *roster = (struct roster){keys};
    roster_reset(roster);
}

void roster_free(struct roster *roster)
{
    free(roster->entries.items);
    free(roster->previous.items);
}

void roster_begin_search(struct roster *roster)
{
    for (struct roster_entry *entry = roster->entries.items; entry < roster->entries.items + roster->entries.count;
         entry++) {
        entry->state = entry->state == ROSTER_ABSENT ? ROSTER_COMING : entry->state;
        entry->is_present = peer_id_equal(&entry->peer, self_of(roster));
        entry->is_probing = entry->has_answered = false;
    }
}

void roster_note_dead(struct roster *roster, struct roster_entry *entry)
{
    entry->state = ROSTER_DEAD;
    roster->has_lost = true;
}

static bool is_well_formed(const Pb__Roster *message)
{
    return message && message->n_peers == message->n_flags && message->n_peers <= ROSTER_MAX &&
           message->n_sources <= ROSTER_MAX;
}

static bool read_entry(const Pb__Roster *message, size_t index, struct roster_entry *entry)
{
    uint32_t flags = message->flags[index];
    *entry = (struct roster_entry){.state = flags & FLAG_GROUPED ? ROSTER_GROUPED : ROSTER_COMING,
                                   .is_client = flags & FLAG_CLIENT,
                                   .is_unprobed = flags & FLAG_UNPROBED};
    return peer_id_from_bytes(&entry->peer, proto_span(message->peers[index]));
}

void roster_merge(struct roster *roster, const Pb__Roster *other)
{
    if (!is_well_formed(other))
        return;
    for (size_t i = 0; i < other->n_peers; i++) {
        struct roster_entry given, *entry;
        if (!read_entry(other, i, &given))
            continue;
        bool is_new = !roster_find(roster, &given.peer);
        if ((entry = roster_add(roster, &given.peer)) && is_new)
            *entry = given;
        else if (entry && given.state == ROSTER_GROUPED && !entry->is_present)
            entry->state = ROSTER_GROUPED;
    }
    for (size_t i = 0; i < other->n_sources; i++)
        roster->sources[other->sources[i] % ROSTER_MAX] = true;
    roster->has_lost |= other->has_lost;
}

// The order in which the leader lists them, or 0 for one that it leaves out.
static int class_of(const struct roster_entry *entry)
{
    return entry->is_present ? 2 : entry->state == ROSTER_GROUPED ? 1 : entry->state == ROSTER_COMING ? 3 : 0;
}

// Peer ids are distinct, so there are no ties.
static int by_class_and_id(const void *a, const void *b)
{
    const struct roster_entry *first = *(const struct roster_entry *const *)a;
    const struct roster_entry *second = *(const struct roster_entry *const *)b;
    return class_of(first) != class_of(second)
               ? class_of(first) - class_of(second)
               : memcmp(first->peer.bytes, second->peer.bytes, sizeof first->peer.bytes);
}

Pb__Roster *roster_write(const struct roster *roster, struct arena *arena)
{
    if (!roster_is_kept(roster) || roster->has_overflowed)
        return NULL;
    Pb__Roster *message = ARENA_ARRAY(arena, Pb__Roster, 1);
    pb__roster__init(message);
    const struct roster_entry **sorted = ARENA_ARRAY(arena, const struct roster_entry *, roster->entries.count);
    for (size_t i = 0; i < roster->entries.count; i++)
        if (class_of(&roster->entries.items[i]))
            sorted[message->n_peers++] = &roster->entries.items[i];
    qsort(sorted, message->n_peers, sizeof(const struct roster_entry *), by_class_and_id);
    message->peers = ARENA_ARRAY(arena, ProtobufCBinaryData, message->n_peers);
    message->flags = ARENA_ARRAY(arena, uint32_t, message->n_flags = message->n_peers);
    for (size_t i = 0; i < message->n_peers; i++) {
        message->peers[i] = proto_bytes(arena_copy(arena, peer_id_span(&sorted[i]->peer)));
        message->flags[i] = (sorted[i]->is_client ? FLAG_CLIENT : 0) | (sorted[i]->is_unprobed ? FLAG_UNPROBED : 0) |
                            (class_of(sorted[i]) == 1 ? FLAG_GROUPED : 0);
    }
    message->sources = ARENA_ARRAY(arena, uint32_t, ROSTER_MAX);
    for (uint32_t source = 0; source < ROSTER_MAX; source++)
        if (roster->sources[source])
            message->sources[message->n_sources++] = source;
    message->has_lost = roster->has_lost;
    return message;
}

size_t roster_coming_count(const struct roster *roster)
{
    size_t count = 0;
    for (size_t i = 0; i < roster->entries.count; i++)
        count += class_of(&roster->entries.items[i]) == 3;
    return count;
}

// Where the group size is no power of two, the draws leave some keys empty, but the initial bits may have used them.
static unsigned source_count(const struct roster *roster)
{
    size_t digits = digit_bits(roster);
    return digits && roster->round <= divide_up(strlen(roster->keys->bits), digits) ? 1U << digits : draw_count(roster);
}

size_t roster_missing_source_count(const struct roster *roster)
{
    size_t count = 0;
    for (unsigned source = 0; source < source_count(roster); source++)
        count += !roster->sources[source];
    return count;
}

bool roster_is_complete(const struct roster *roster)
{
    const struct averager_options *options = options_of(roster);
    if (!roster_is_kept(roster) || roster->has_overflowed)
        return false;
    if (!options->tags_rounds || !options->target_group_size)
        return roster->has_lost;
    return roster->is_left_behind || roster_missing_source_count(roster) == 0;
}

// The same order of draws for all keys of a round keeps the sizes even, and another in each round mixes the peers.
static void assign_draws(struct roster *roster)
{
    unsigned count = draw_count(roster), order[ROSTER_MAX] = {0}, source = source_of(roster, roster->previous_bits);
    struct random random = random_stream(roster->round, "order of draws", 0);
    for (unsigned i = 0; i < count; i++) {
        unsigned place = (unsigned)random_below(&random, i + 1);
        order[i] = order[place];
        order[place] = i;
    }
    for (size_t i = 0; i < roster->previous.count; i++)
        roster->previous.items[i].next_draw = (source + order[i % count]) % count;
}

// Returns this peer's entry in the previous roster, or NULL if the leader's is of no use.
static const struct roster_entry *keep_as_previous(struct roster *roster, const struct group *group,
                                                   const Pb__Roster *formed)
{
    size_t own = SIZE_MAX;
    bool is_usable = roster_is_kept(roster) && is_well_formed(formed);
    roster->previous.count = 0;
    memcpy(roster->previous_bits, roster->keys->bits, sizeof roster->previous_bits);
    // Older members draw their next key at random.
    for (size_t i = 0; i < group->count && roster->keys->bits[0]; i++)
        is_usable &= group->members[i].info.is_known;
    for (size_t i = 0; is_usable && i < formed->n_peers; i++) {
        struct roster_entry *entry = ARRAY_APPEND(roster->previous);
        is_usable = read_entry(formed, i, entry);
        own = is_usable && peer_id_equal(&entry->peer, self_of(roster)) ? i : own;
    }
    roster->previous.count *= is_usable && own != SIZE_MAX;
    if (roster->previous.count == 0)
        return NULL;
    assign_draws(roster);
    return &roster->previous.items[own];
}

void roster_advance(struct roster *roster, const struct group *group, const Pb__Roster *formed)
{
    size_t target = options_of(roster)->target_group_size;
    const struct roster_entry *self = keep_as_previous(roster, group, formed);
    clear(roster, roster->round + 1);
    roster->is_newcomer = !self;
    roster->expects_gap = group->count < target;
    if (!self) {
        key_manager_advance_bits(roster->keys, group);
        return;
    }
    shift_in(roster, roster->keys->bits, self->next_draw);
    roster->sources[roster_previous_source(roster)] = true;
    roster->has_lost = formed->has_lost && roster->previous.count < target;
    for (const struct roster_entry *each = roster->previous.items;
         each < roster->previous.items + roster->previous.count; each++) {
        struct roster_entry *entry =
            each != self && each->next_draw == self->next_draw ? roster_add(roster, &each->peer) : NULL;
        if (entry)
            *entry = (struct roster_entry){each->peer, .is_client = each->is_client, .is_unprobed = each->is_unprobed};
    }
}

void roster_advance_alone(struct roster *roster)
{
    struct arena arena = {0};
    struct group_member self = {*self_of(roster), .info.is_known = true};
    const struct group group = {.members = &self, .count = 1};
    clear(roster, roster->round);
    roster_advance(roster, &group, roster_write(roster, &arena));
    roster_drop_lost(roster, &group);
    arena_free(&arena);
}

void roster_drop_lost(struct roster *roster, const struct group *group)
{
    size_t first_survivor = group->count;
    for (size_t i = group->count; i-- > 0;) {
        first_survivor = group->members[i].loss ? first_survivor : i;
        if (!group->members[i].loss || i == group->own)
            continue;
        roster->expects_gap = true;
        struct roster_entry *entry = roster_find(roster, &group->members[i].peer);
        if (entry)
            roster_note_dead(roster, entry);
        for (size_t j = 0; j < roster->previous.count; j++)
            if (peer_id_equal(&roster->previous.items[j].peer, &group->members[i].peer))
                roster->previous.items[j].state = ROSTER_DEAD;
    }
    roster->reports_vacancies = first_survivor == group->own && roster->previous.count > 0;
}

bool roster_next_missing_source(const struct roster *roster, unsigned *source, char bits[GROUP_BITS_MAX + 1])
{
    size_t length = strlen(roster->keys->bits), digits = digit_bits(roster);
    while (*source < source_count(roster) && roster->sources[*source])
        ++*source;
    if (*source >= source_count(roster))
        return false;
    for (size_t i = 0; i < digits; i++)
        bits[i] = (char)('0' + (*source >> (digits - 1 - i) & 1));
    memcpy(bits + digits, roster->keys->bits, length - digits);
    bits[length] = '\0';
    ++*source;
    return true;
}

unsigned roster_previous_source(const struct roster *roster)
{
    return source_of(roster, roster->previous_bits);
}

bool roster_next_key(const struct roster *roster, unsigned draw, char bits[GROUP_BITS_MAX + 1], bool *is_vacant)
{
    *is_vacant = true;
    for (size_t i = 0; i < roster->previous.count; i++)
        *is_vacant &= roster->previous.items[i].next_draw != draw || roster->previous.items[i].state == ROSTER_DEAD;
    memcpy(bits, roster->previous_bits, GROUP_BITS_MAX + 1);
    shift_in(roster, bits, draw);
    return draw < draw_count(roster);
}

// Who is expected under a group key. With it, a leader need not wait for peers that are dead or will never come, and
// does not fill its group in a way that leaves one peer without any. It is Apiary's own, and only advice: whatever it
// gets wrong costs a wait of matchmaking_ns, or a peer's place in one round.
//
// A leader sends its roster with BEGIN_ALLREDUCE. Each member works out from it who will share its next key, and brings
// that list to its next leader. With tagged rounds, the place in the roster also decides the next key, by a Latin
// square: every key passes its peers on to the next keys in turn, so keys keep their sizes, and nobody ends up alone.
// The keys that feed one key are its sources. A roster is complete once it has the list of every source.
//
// A roster is kept where peers can be told in advance: with tagged rounds, or under a key without bits. In the second
// case it counts as complete only after a loss, since otherwise a short group waits for newcomers, as hivemind's does.
// presence.h has what a roster learns from the DHT and from probes.
#pragma once

#include "net/averaging/matchmaking/key_manager.h"

// A key with more peers than this has no roster.
#define ROSTER_MAX 256

// Peers that are further apart in their rounds no longer expect each other.
#define ROUNDS_APART_MAX 4

// These values are sent on the wire: do not renumber.
enum roster_state {
    ROSTER_COMING,
    ROSTER_GROUPED, // it has found another group under this key
    ROSTER_ABSENT,  // it is alive, and heads for another key
    ROSTER_DEAD,
};

struct roster_entry {
    struct peer_id peer;
    enum roster_state state;
    bool is_client;
    bool is_unprobed; // a stock or released peer, which answers no probes
    bool is_present;  // it is this peer or one of its followers
    bool is_probing, has_answered;
    unsigned next_draw; // in the roster of the round before
};

struct roster {
    struct key_manager *keys;
    uint64_t round; // that it is for
    ARRAY(struct roster_entry) entries;
    bool sources[ROSTER_MAX]; // those whose lists it has
    bool has_lost, has_overflowed;
    bool is_left_behind; // by a leader that has split this key, and has passed on all that it knew
    bool is_newcomer;    // this peer had no group in the round before, or one that passed no roster on
    bool expects_gap;    // the last group was short or lost a member, so the next may be short too

    // The roster under which this peer last found a group.
    ARRAY(struct roster_entry) previous;
    char previous_bits[GROUP_BITS_MAX + 1];
    bool reports_vacancies; // this peer has yet to tell the next keys that get nobody from there
};

void roster_init(struct roster *roster, struct key_manager *keys);
void roster_free(struct roster *roster);
bool roster_is_kept(const struct roster *roster);
// Forgets everybody, for a round that this peer has jumped to.
void roster_reset(struct roster *roster);
// Forgets what the last search has learnt, except who is dead.
void roster_begin_search(struct roster *roster);

struct roster_entry *roster_find(struct roster *roster, const struct peer_id *peer);
// Returns its entry, which is valid until the next is added; or NULL if the roster is not kept, or is full.
struct roster_entry *roster_add(struct roster *roster, const struct peer_id *peer);
void roster_note_dead(struct roster *roster, struct roster_entry *entry);
// Takes in another peer's roster for the same key. `other` may be NULL.
void roster_merge(struct roster *roster, const Pb__Roster *other);
// The message lives in the arena, and refers to the entries. It lists those that have found a group, then the present,
// and then those still coming. NULL if the roster is not kept.
Pb__Roster *roster_write(const struct roster *roster, struct arena *arena);

// The expected peers that are not present.
size_t roster_coming_count(const struct roster *roster);
// In the first rounds this includes keys that only the initial bits can have filled.
size_t roster_missing_source_count(const struct roster *roster);
bool roster_is_complete(const struct roster *roster);

// Moves this peer's bits on to its next key, and makes this the roster of that. `formed` is the leader's, or NULL.
void roster_advance(struct roster *roster, const struct group *group, const Pb__Roster *formed);
// The same for a peer that nobody has come to: it passes through its key as a group of one.
void roster_advance_alone(struct roster *roster);
// Takes the members that the step has lost off the roster.
void roster_drop_lost(struct roster *roster, const struct group *group);

// Gives the bits of the next source from `*source` on whose list is missing, and moves past it. False if there is none.
bool roster_next_missing_source(const struct roster *roster, unsigned *source, char bits[GROUP_BITS_MAX + 1]);
// The number of this peer's previous key among the sources of the next keys.
unsigned roster_previous_source(const struct roster *roster);
// Gives the bits of one next key of this peer's previous key, and whether it gets nobody from there. False past the
// last.
bool roster_next_key(const struct roster *roster, unsigned draw, char bits[GROUP_BITS_MAX + 1], bool *is_vacant);

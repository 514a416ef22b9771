// How a roster (roster.h) learns of peers that no member brought along, and of those that will not come. A swarm whose
// groups are full needs none of this after its first round.
//
// DHT key                subkey    value                       written by
// PREFIX.0bBITS.waiting  a peer    [round, searching, client]  a new peer, or an idle one of a grid, until it has a
// group KEY.gaps               a source  true                        the first survivor of a key that sends KEY nobody
// KEY.gaps               "closed"  true                        a leader that formed a group without all that might come
// KEY.gaps               a leader  a Roster                    a leader that left expected peers for another group
//
// A peer that keeps one group stays under the waiting key for as long as it lives.
//
// A leader also probes each expected peer that has not asked to join, after every poll. A peer that refuses the
// connection, or does not answer within request_timeout_ns, is dead.
#pragma once

#include "net/averaging/matchmaking/roster.h"

// The DHT keys that presence_read takes.
#define PRESENCE_KEYS 2

struct presence {
    struct roster *roster;
    const struct averaging_context *context;
    bool is_searching;
    bool is_listed, is_listed_as_searching; // under the waiting key
    char listed_bits[GROUP_BITS_MAX + 1];
    double listed_until_s;
    int64_t searched_ns; // when its last search ended
    handle renewal_timer, idle_timer, round_timer;
    unsigned generation; // of the roster's searches; answers to older probes are ignored
    void (*changed)(void *owner, bool is_on_its_way);
    void *owner;
};

// It answers probes from now on. `changed` comes after each probe's answer, and tells whether that peer is worth
// more waiting: it searches in an earlier round, or belongs to this key of a grid and still computes.
void presence_init(struct presence *presence, struct roster *roster, void (*changed)(void *owner, bool is_on_its_way),
                   void *owner);
void presence_retire(struct presence *presence);

void presence_begin_search(struct presence *presence);
void presence_end_search(struct presence *presence, bool has_group);
// Lists this peer as waiting for its current round, until it has a group.
void presence_list_self(struct presence *presence);
// Tells peers that come to the current key later that its round is over.
void presence_close_key(const struct presence *presence);
void presence_pass_on(const struct presence *presence, const Pb__Roster *roster);

void presence_keys(const struct presence *presence, struct dht_id keys[PRESENCE_KEYS]);
// Adds what the DHT has under those keys to the roster. True if the current key is closed.
bool presence_read(struct presence *presence, const struct dht_value values[PRESENCE_KEYS]);
void presence_probe_absent(struct presence *presence);
// A peer of a grid that does not search again soon lists itself, so that its next group knows whom it waits for.
void presence_end_round(struct presence *presence);
struct dht_id presence_waiting_key(const struct presence *presence, const char *bits);
// Whether a waiting key lists a peer for that round.
bool presence_shows_round(const struct dht_value *waiting, uint64_t round);

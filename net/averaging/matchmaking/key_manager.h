// The DHT key under which a peer looks for its next group: hivemind's GroupKeyManager. It is PREFIX.0bBITS, or with
// tagged rounds PREFIX.roundN.0bBITS.
//
// Where rounds are tagged, a peer that has fallen behind would search under keys that all others have left. So leaders
// publish each round under PREFIX.rounds, and a peer that has waited in vain reads there how far the swarm is.
#pragma once

#include "net/averaging/context.h"
#include "net/averaging/group.h"

#define ROUND_RECORD_LIFETIME_S 600.0

struct key_manager {
    const struct averaging_context *context;
    char bits[GROUP_BITS_MAX + 1];
    uint64_t round;
    // How many rounds its state has been through. A failed step and a jump to a later round leave it behind the round.
    uint64_t revision;
    bool has_sat_out; // the round before, so it does not know whether that has had a group
    bool has_group;   // a step has found one, and has not ended

    // Where it keeps one group.
    uint64_t newest_revision;  // that a peer which can be dialed has told it of
    uint64_t awaited_revision; // 1 + that of the last peer that has probed it
    bool asks_to_wait;
};

void key_manager_init(struct key_manager *keys, const struct averaging_context *context);
// Appends the key for those bits in that round.
void key_manager_write_key(const struct key_manager *keys, uint64_t round, const char *bits, struct buffer *key);
// Moves this peer to the bits that its place in the group gives it: update_key_on_group_assembled.
void key_manager_advance_bits(struct key_manager *keys, const struct group *group);

struct dht_id key_manager_rounds_key(const struct key_manager *keys);
// Tells peers that are behind that a group has formed in that round.
void key_manager_publish_round(const struct key_manager *keys, uint64_t round);
// Takes the records of the rounds key, and gives the round after the latest in which a group has formed, or 0.
uint64_t key_manager_swarm_round(const struct dht_value *published);

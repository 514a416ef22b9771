// What every member of a new group works out alone from the same list, so that all come to the same: whether the step
// is atomic, who cannot take part, whose state is too old to count, and who reduces what.
#pragma once

#include "net/averaging/context.h"
#include "net/averaging/group.h"

// A state that is this many rounds behind the newest member's gets the weight 0. One round is what a peer misses by
// sitting out or by being left over, and what it has learnt meanwhile is still worth having.
#define STALE_ROUNDS 2

struct step_rules {
    bool is_atomic;
    bool is_strict; // a member insists on it: no result without a quorum, and the same bits under every codec
    bool gives_same_bits;
    uint64_t least_revision; // what the states of members that state none count as
    int64_t check_period_ns; // see struct averaging_context
};

// It also marks the members that are behind, and as lost those whose state is not the best one's, or whose parts are
// cut differently from most members'.
// `round` is this peer's, which stands for the revision of members that state none if rounds are tagged.
struct step_rules step_rules_of(struct group *group, const struct averager_options *options, uint64_t round);
// The member whose state an exchange builds on. It is never a client, since others could not download that. NULL if all
// are clients.
const struct group_member *step_best_state(const struct group_member *members, size_t count);
// False if it is known that the members that are not lost all have the weight 0.
bool step_has_weight(const struct group *group);
// Shares out the parts. Returns NULL, or the reason why the members cannot agree on that.
// With `leaves`, the others go on, and `ends` is for an all-reduce that this peer leaves (allreduce_plan).
const char *step_divide_work(const struct group *group, const struct tensor_set *tensors, size_t *ends, bool *leaves);

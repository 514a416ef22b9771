// Every member works out the shares alone, from the bandwidths that the leader announces. This file says whether all of
// a group come to the same shares, and lets a leader see to it that they do.
#pragma once

#include "compute/tensor_set.h"
#include "net/averaging/group.h"

enum division {
    DIVISION_AGREED,
    DIVISION_UNCERTAIN, // a stock member's shares cannot be predicted
    DIVISION_DISPUTED,  // they can, but a member of Apiary 0.1 comes to others, or to none
};

// Member i reduces the parts from ends[i - 1] up to ends[i]. At least one bandwidth must not be 0.
enum division bandwidths_divide(const struct group *group, const struct tensor_set *tensors, size_t *ends);
// For a leader, before it announces the group. Unless the division is agreed, this replaces the bandwidths with the
// nearest for which it is, in the group and in its `gathered` list. The new entries live in the arena.
void bandwidths_settle(struct group *group, const struct tensor_set *tensors, ProtobufCBinaryData *gathered,
                       struct arena *arena);

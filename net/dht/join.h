// The part of dht_join that a node which has joined can repeat. join.c describes the states.
#pragma once

#include "net/dht/node.h"

// Goes through looking and filling again. `guide` is asked for the nodes that fill the gaps.
void join_look_again(struct dht *dht, const struct peer_id *guide, dht_joined_fn *done, void *context);

// Chooses which piece to ask a source for: the rarest among a few that nobody has been asked for, so that joiners
// take different pieces from a donor and have something to give each other.
#pragma once

#include "net/averaging/state/snapshot.h"

#define NO_PIECE UINT32_MAX

struct piece_list {
    ARRAY(uint32_t) indices;
};

struct picker {
    const struct snapshot *snapshot;
    struct random *random;
    struct piece_list missing; // what a source with all pieces offers
    struct piece_demand {
        unsigned holders;     // among the sources that have only some pieces
        unsigned requests;    // that are unanswered, or whose answer is being checked
        int64_t requested_ns; // the latest
    } * demands;
};

void picker_init(struct picker *picker, const struct snapshot *snapshot, struct random *random);
void picker_free(struct picker *picker);
// Both take the pieces that have come off the list, and give NO_PIECE if none of the rest will do.
uint32_t picker_pick_new(struct picker *picker, struct piece_list *offered);
// The piece whose latest request is the oldest.
uint32_t picker_pick_awaited(struct picker *picker, struct piece_list *offered);

// Finds out who offers which state. It reads the donors' records, and asks them in falling order of what those say.
//
// The survey is `ready` once a donor has answered, nobody whose record says more or hides its revision is still to
// answer, and the others have had as long again as that took. Their answers go on coming until survey_end.
//
// The records are lost if all their replicas restart together. So if no donor has a state, it also asks the peers of
// its routing table.
#pragma once

#include "net/averaging/context.h"

struct offer {
    struct peer_id peer;
    double published; // the value of its record
    bool is_stock;    // a stock or a released peer, of which nothing else is known
    uint64_t revision;
    double priority;
    bool has_state, is_downloading;
};

struct survey_events {
    // Whether to ask that donor at all.
    bool (*is_wanted)(void *owner, const struct peer_id *peer);
    // It gives false if the offer is of no use, so that the survey must not become ready on its account.
    bool (*offered)(void *owner, const struct offer *offer);
    // The last two are optional.
    void (*failed)(void *owner, const struct peer_id *peer, struct outcome outcome);
    // It comes once, also if there are no donors. `is_blank` if neither a record nor an answer has told of a state.
    void (*ready)(void *owner, bool is_blank);
};

// Donors whose records tell of a revision below `least_revision` are not asked.
struct survey *survey_start(struct averaging_context *context, uint64_t least_revision,
                            const struct survey_events *events, void *owner);
// No event follows.
void survey_end(struct survey *survey);
// Above 0 if the first of two Apiary donors has the better state, and 0 if a download may use either.
int offer_compare(const struct offer *a, const struct offer *b);

// Measures the rate of bulk data between this machine and some partners. This machine opens the streams and reads its
// own sockets' counters, whichever way the filler goes, so one clock is enough and the partners need not dial it.
#pragma once

#include "cli/real/survey/messages.h"

struct flow_order {
    struct peer_id partners[SURVEY_PARTNERS_MAX];
    unsigned connections[SURVEY_PARTNERS_MAX]; // with each; from 1 to SURVEY_CONNECTIONS_MAX
    size_t partner_count;
    bool pulls;                    // the partners send, and this machine receives
    double duration_s, most_bytes; // it ends at whichever comes first
    double round_trip_s;           // to the farthest partner
};

struct flow_result {
    const char *error;        // NULL after a success
    double bits_per_s, bytes; // of all partners together
};

// The owner sets these fields, and releases `filler` after the peer has stopped.
struct flows {
    struct world *world;
    const struct peer_id *members; // only these are served
    size_t member_count;
    int64_t idle_timeout_ns;
    struct payload *filler;
};

typedef void flow_done_fn(void *context, struct flow_result result);

// It also makes the filler.
void flows_serve(struct flows *flows);
// `done` runs once the filler has drained from the network, so that it cannot disturb the next measurement.
void flows_measure(struct flows *flows, const struct flow_order *order, flow_done_fn *done, void *context);

// A relay of circuit relay v2: it holds reservations for hidden peers, and joins circuits to them, within its limits.
//
//   request  answer                                                                  deadline
//   -------  ----------------------------------------------------------------------  -------------------------
//   RESERVE  STATUS, with the expiry and the limits of a circuit                     the reservation lasts 1 h
//   CONNECT  STATUS, once the target has taken a stop CONNECT; then splice.h copies  30 s
//
// It never dials a target, and takes no request that has itself come through a relay. A refusal names its limit in a
// field that stock peers ignore.
#pragma once

#include "net/nat/messages.h"

struct relay_limits {
    size_t reservations, circuits, circuits_per_peer;
    struct circuit_limit circuit;
    double bytes_per_s; // of all circuits together, or 0 for no limit
};

struct relay_service_status {
    size_t reservations, circuits;
    uint64_t bytes; // that it has passed on
    uint64_t refusals;
    int64_t refused_ns;                  // the time of the last
    char last_refusal[REASON_MAX_BYTES]; // the peer and the limit
};

struct relay_service;

struct relay_limits relay_default_limits(void);
struct relay_service *relay_service_create(struct world *world, const struct relay_limits *limits);
// Call it after the peer has stopped. The service may be NULL.
void relay_service_free(struct relay_service *service);
struct relay_service_status relay_service_status(struct relay_service *service);

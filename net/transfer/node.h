// The internal state that offers.c and fetch.c share. Other code uses transfer.h.
#pragma once

#include "base/table.h"
#include "net/transfer/flow.h"
#include "net/transfer/transfer.h"

#define REFERENCE_ELEMENTS_FIELD 1
// The first message of a fetch is the offer's number, big-endian.
#define OFFER_NUMBER_BYTES 8

struct transfer_node {
    struct world *world;
    int64_t timeout_ns;
    struct random random;
    struct table offers;
    struct list serial_fetches; // fetches over serial transports; only the first is running
};

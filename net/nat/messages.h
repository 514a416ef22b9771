// Reads and writes the messages of circuit relay v2, AutoNAT v1 and DCUtR (libp2p/specs: relay/circuit-v2.md,
// autonat/autonat-v1.md and relay/DCUtR.md). A reader returns false for a malformed message.
#pragma once

#include "net/world.h"

#define HOP_PROTOCOL "/libp2p/circuit/relay/0.2.0/hop"
#define STOP_PROTOCOL "/libp2p/circuit/relay/0.2.0/stop"
#define AUTONAT_PROTOCOL "/libp2p/autonat/1.0.0"
#define DCUTR_PROTOCOL "/libp2p/dcutr"
#define PING_PROTOCOL "/ipfs/ping/1.0.0"

#define NAT_MESSAGE_MAX_BYTES (4 * KIB)
#define REASON_MAX_BYTES 128

// An address list (world.h) that needs no freeing. Addresses that do not fit are left out.
struct addresses {
    size_t size;
    uint8_t bytes[512];
};

struct addresses addresses_of(struct span list);

static inline struct span addresses_span(const struct addresses *addresses)
{
    return span_of(addresses->bytes, addresses->size);
}

// The values of this enum and the next two are sent on the wire: do not renumber.
enum relay_message_type {
    RELAY_RESERVE,
    RELAY_CONNECT,
    RELAY_STATUS,
};

enum relay_status {
    RELAY_OK = 100,
    RELAY_RESERVATION_REFUSED = 200,
    RELAY_RESOURCE_LIMIT,
    RELAY_PERMISSION_DENIED,
    RELAY_CONNECTION_FAILED,
    RELAY_NO_RESERVATION,
    RELAY_MALFORMED = 400,
    RELAY_UNEXPECTED,
};

enum autonat_status {
    AUTONAT_OK = 0,
    AUTONAT_DIAL_FAILED = 100,
    AUTONAT_REFUSED,
    AUTONAT_BAD_REQUEST = 200,
};

// After how much a relay ends a circuit. 0 is no limit.
struct circuit_limit {
    uint32_t duration_s;
    uint64_t bytes; // each way
};

// A message of the hop protocol, to or from a relay, or of the stop protocol, between a relay and the target.
struct relay_message {
    enum relay_message_type type;
    uint32_t status;
    struct peer_id peer; // in a CONNECT: the circuit's other end
    struct circuit_limit limit;
    uint64_t expiry_unix_s;        // of a reservation, or 0
    struct addresses addresses;    // the relay's, with a reservation
    char reason[REASON_MAX_BYTES]; // of a refusal. A reader makes it printable, and has one for each status
};

struct payload *hop_write(const struct relay_message *message);
bool hop_read(struct relay_message *message, const struct payload *bytes);
struct payload *stop_write(const struct relay_message *message);
bool stop_read(struct relay_message *message, const struct payload *bytes);

struct autonat_message {
    bool is_response;
    uint32_t status;
    struct peer_id peer;        // in a request: the asker
    struct addresses addresses; // those to try, or the one that has worked
};

struct payload *autonat_write(const struct autonat_message *message);
bool autonat_read(struct autonat_message *message, const struct payload *bytes);

// A CONNECT, with the addresses at which its sender is seen, or a SYNC.
struct punch_message {
    bool is_sync;
    struct addresses addresses;
};

struct payload *punch_write(const struct punch_message *message);
bool punch_read(struct punch_message *message, const struct payload *bytes);

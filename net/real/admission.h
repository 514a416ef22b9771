// Admission control and resource limits: which peers a real peer accepts, and how much memory it holds for them.
// docs/limits.md states the limits.
#pragma once

#include "net/real/addresses/peer_list.h"

struct connection;
struct real_peer;

#define QUEUED_LIMIT_DEFAULT_BYTES (2 * GIB)
// A lower limit would not hold one stream's window.
#define QUEUED_LIMIT_MIN_BYTES (32 * MIB)
// The bookkeeping of each stream, and of each queued message, counts this much against the limit.
#define STREAM_OVERHEAD_BYTES (2 * KIB)
#define MESSAGE_OVERHEAD_BYTES 128

// Why a connection or stream was refused. These values are sent on the wire, as the code of yamux's GO_AWAY and in the
// length field of its RST: do not renumber. Stock peers see only that the connection or stream has ended.
enum refusal {
    REFUSAL_NONE = 0,
    REFUSAL_NOT_LISTED = 100,
    REFUSAL_CONNECTIONS,
    REFUSAL_STREAMS,
    REFUSAL_QUEUED_BYTES,
    REFUSAL_BAD_FRAME,
    REFUSAL_STALLED,
    REFUSAL_CIRCUIT_LIMIT,
    REFUSAL_END
};

struct admission {
    struct peer_list allowed; // empty allows every peer
    size_t queued_limit_bytes;
    size_t queued_bound_bytes; // an upper bound: the last exact count, plus all that has come since
    uint64_t refusals;
    enum refusal last_refusal;
    struct peer_id last_refused;
    int64_t refused_ns;
};

// Returns static text that explains the code to the refused side, or NULL for a code that is not Apiary's.
const char *refusal_text(uint32_t code);

bool admission_allows(const struct admission *admission, const struct peer_id *other);
// Decides whether to accept an inbound connection whose handshake has proven the id `other`.
enum refusal admission_check_inbound(struct real_peer *peer, const struct peer_id *other);
void admission_record_refusal(struct admission *admission, enum refusal refusal, const struct peer_id *other);
// Writes which peer was last refused, and why. The text is empty if none was.
void admission_describe(const struct admission *admission, char *text, size_t capacity);

// Accounts for up to `bytes` of newly queued data. If the limit is exceeded, the connections that hold the most are
// refused. The caller must not hold any connection's lock.
void admission_add_queued(struct real_peer *peer, size_t bytes);
// Closes one connection to make room for an inbound one. It picks one that is idle, or whose streams have all waited a
// while for the other side. The descriptor is free by the end of the loop's turn. Returns false if all are busy.
bool admission_evict_one(struct real_peer *peer);

// Whom a real peer talks to, and how much it holds for them. docs/limits.md states the limits.
#pragma once

#include "net/real/addresses/peer_list.h"

struct connection;
struct real_peer;

#define QUEUED_LIMIT_DEFAULT_BYTES (2 * GIB)
// Less would not hold one stream's window.
#define QUEUED_LIMIT_MIN_BYTES (32 * MIB)
// What the bookkeeping of a stream, and of a message that waits in one, counts for.
#define STREAM_OVERHEAD_BYTES (2 * KIB)
#define MESSAGE_OVERHEAD_BYTES 128

// The numbers travel, as the code of yamux's GO_AWAY and in the length of its RST. Stock peers see only the end.
enum refusal {
    REFUSAL_NONE = 0,
    REFUSAL_NOT_LISTED = 100,
    REFUSAL_CONNECTIONS,
    REFUSAL_STREAMS,
    REFUSAL_QUEUED_BYTES,
    REFUSAL_BAD_FRAME,
    REFUSAL_STALLED,
    REFUSAL_END
};

struct admission {
    struct peer_list allowed; // empty for everybody
    size_t queued_limit_bytes;
    size_t queued_bound_bytes; // what was queued at the last count, and all that has come since
    uint64_t refusals;
    enum refusal last_refusal;
    struct peer_id last_refused;
};

// For the side that is refused. Static text, or NULL for a code that is none of ours.
const char *refusal_text(uint32_t code);

bool admission_allows(const struct admission *admission, const struct peer_id *other);
// Of a connection that has come in, and proven that id.
enum refusal admission_judge(struct real_peer *peer, const struct peer_id *other);
void admission_note_refusal(struct admission *admission, enum refusal refusal, const struct peer_id *other);
// Whom it last refused, and why; empty if nobody.
void admission_describe(const struct admission *admission, char *text, size_t capacity);

// That much more may be queued. If it is too much, the connections that hold the most are refused. The caller holds
// no connection's lock.
void admission_add_queued(struct real_peer *peer, size_t bytes);
// Gives up a connection for one that wants to come in: one that is idle, or whose streams have all waited a while for
// the other side. Its descriptor is free by the end of the turn. False if all are at work.
bool admission_evict_one(struct real_peer *peer);

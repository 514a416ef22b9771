// Coverage marks for rare branches of the protocols. `sim explore` reports which of them its runs have reached.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MARKS(X)                                                                                                       \
    X(HAND_OFF, "dht: records go to a newcomer")                                                                       \
    X(SPARE_REPLICA, "dht: another node stands in for a silent replica")                                               \
    X(SHARED_GET, "dht: one get answers another")                                                                      \
    X(CACHE_REFRESH, "dht: a cached record is fetched before it expires")                                              \
    X(STORAGE_FULL, "dht: a full storage refuses a record")                                                            \
    X(FULL_BUCKET, "dht: a full bucket pings its oldest node")                                                         \
    X(LOST_NODE_BACK, "dht: upkeep finds a lost node again")                                                           \
    X(INITIAL_PEER_BACK, "dht: a redialed initial peer has restarted")                                                 \
    X(ISLAND_MERGED, "dht: a young node merges into the old swarm")                                                    \
    X(JOIN_RETRIED, "dht: no initial peer answers at first")                                                           \
    X(BECAME_CLIENT, "dht: a peer that cannot be dialed becomes a client")                                             \
    X(CALLER_GONE, "experts: a request is dropped, since its caller has gone")                                         \
    X(EXPERT_TAKEN, "experts: a batch waits for its expert")                                                           \
    X(SMALL_BATCH, "experts: a small batch goes after its wait")                                                       \
    X(OVERLOADED, "experts: an overloaded server refuses a call")                                                      \
    X(STREAM_WAITS, "experts: a stream waits for memory")                                                              \
    X(SEARCH_LATE, "experts: a beam search meets its deadline")                                                        \
    X(ROWS_SHORT, "experts: a pass has too few answers")                                                               \
    X(DISBANDED, "averaging: a leader disbands its followers")                                                         \
    X(FOLLOWER_GONE, "averaging: a follower leaves before its group forms")                                            \
    X(LEADER_SILENT, "averaging: a leader falls silent")                                                               \
    X(LEADER_SUGGESTED, "averaging: an applicant is sent on to another leader")                                        \
    X(ROUND_CAUGHT_UP, "averaging: a peer follows the swarm to a later round")                                         \
    X(EARLY_PARTS, "averaging: parts come before their group is known")                                                \
    X(WRONG_GROUP, "averaging: a reducer turns a sender away")                                                         \
    X(DELIVERY_VOIDED, "averaging: a lost sender's part is taken back")                                                \
    X(REDUCER_LOST, "averaging: a reducer is lost after some answers")                                                 \
    X(MORE_CONNECTIONS, "averaging: a link doubles its connections")                                                   \
    X(CONNECTION_GIVEN_UP, "averaging: a further connection fails, and its parts go over the first")                   \
    X(ALLREDUCE_OVERDUE, "averaging: an all-reduce passes its timeout")                                                \
    X(STEP_RETRIED, "averaging: survivors try again")                                                                  \
    X(COORDINATOR_REPLACED, "averaging: members turn to another coordinator")                                          \
    X(VERDICT_RECOVERED, "averaging: a coordinator proposes what an earlier one had")                                  \
    X(VERDICT_ASKED, "averaging: a member learns the verdict from one that has it")                                    \
    X(NO_QUORUM, "averaging: too few members are left for a verdict")                                                  \
    X(LINK_BLAMED, "averaging: a verdict excludes one of two members that cannot reach each other")                    \
    X(PIECE_RELAYED, "averaging: a member reduces a piece for its site, and sends it on")                              \
    X(SURVEY_RESTARTED, "averaging: a member is lost while the network is measured")                                   \
    X(BOTTLENECK_FOUND, "averaging: a late all-reduce shows what has slowed down")                                     \
    X(EARLY_GROUP, "averaging: a short group forms at once, since nobody else is coming")                              \
    X(WAIT_EXTENDED, "averaging: a leader waits longer, since followers are still arriving")                           \
    X(GROUP_SPLIT, "averaging: a leader leaves followers behind for a peer that would be alone")                       \
    X(STALE_MEMBER, "averaging: a member with an old state gets the weight 0")                                         \
    X(NEXT_DONOR, "averaging: a download turns to another donor")                                                      \
    X(UNLISTED_DONOR, "averaging: a donor is found though its record is lost")                                         \
    X(SNAPSHOT_WAITS, "averaging: a joiner waits until a donor has room for another snapshot")                         \
    X(FELLOW_SERVES, "averaging: a joiner gives a piece to another before it has all")                                 \
    X(PIECE_REUSED, "averaging: a joiner already holds a piece")                                                       \
    X(PIECE_DUPLICATED, "averaging: an overdue piece is asked of a second source")                                     \
    X(CATCH_UP_PASS, "averaging: a download goes on to a newer revision")                                              \
    X(CANNOT_KEEP_UP, "averaging: a joiner's link cannot keep up with the swarm")                                      \
    X(OTHER_STATE, "training: a member is left out, since its state is not the group's")                               \
    X(TOLD_BEHIND, "training: a search ends, since a peer has a later revision")                                       \
    X(SYNC_REPEATED, "training: a sync looks for a group once more")                                                   \
    X(JOINER_HURRIED, "training: a joiner syncs early, since the others wait for it")                                  \
    X(JOINED_HIDDEN, "nat: a peer joins through its relays")                                                           \
    X(RELAY_LOST, "nat: a hidden peer loses a relay")                                                                  \
    X(NO_RESERVATION, "nat: a relay has no way to the peer that is asked for")                                         \
    X(PUNCH_FAILED, "nat: two peers stay on their relay")                                                              \
    X(PUNCHES_CROSSED, "nat: two peers begin to punch at once")                                                        \
    X(FETCH_TOO_LATE, "transfer: a fetch comes after the release")                                                     \
    X(FETCH_BROKEN, "transfer: a fetch ends while its tensor is on the way")                                           \
    X(POOL_WAITS, "transfer: a claim waits for room in its pool")

#define MARK_CONSTANT(name, text) MARK_##name,
enum mark {
    MARKS(MARK_CONSTANT) MARK_COUNT
};

extern const char *const MARK_TEXTS[MARK_COUNT];
// NULL except in `sim explore`, which has one thread. The counts never influence a run.
extern uint32_t *mark_counts;

static inline void mark_if(bool is_reached, enum mark mark)
{
    if (mark_counts)
        mark_counts[mark] += is_reached;
}

static inline void mark_reached(enum mark mark)
{
    mark_if(true, mark);
}

// The members of one averaging group, as its leader has announced them: hivemind's GroupInfo.
#pragma once

#include "net/averaging/averager.h"
#include "net/wire/hivemind.pb-c.h"

// The longest cause of a loss, with its terminator.
#define LOSS_MAX_BYTES 320
// Rounds and revisions from other peers are ignored above this.
#define ROUND_MAX ((uint64_t)1 << 53)
#define ATTEMPT_NUMBER_BYTES 4

struct group {
    struct span id;
    struct group_member *members;
    size_t count;
    size_t own;              // this peer's index in `members`
    size_t leader;           // the index of the member that formed it, or else of the first that can be dialed
    struct span network_map; // as the leader has packed it (planning/map.h), or empty
    uint64_t map_digest;     // of the map from which an attempt is planned, or 0
    struct arena arena;
};

// Writes what a member tells its group through the leader: the msgpack list [bandwidth, mode, user data].
void gather_write(struct buffer *gather, const struct averager_options *options, struct span user_data);
bool gather_is_valid(struct span gather);
void member_info_write(Pb__MemberInfo *fields, const struct member_info *info);
// Gives all zeros for NULL, and for fields that are out of range.
struct member_info member_info_read(const Pb__MemberInfo *fields);
// Reads BEGIN_ALLREDUCE. NULL unless its lists are well formed and name this peer exactly once.
struct group *group_read(const Pb__MessageFromLeader *begin, const struct peer_id *self, const struct peer_id *leader);
// A new group of the members that have not been lost, among which this peer must be. Its id is the group's, followed
// after the first attempt by that attempt's number and its group_digest. It refers to the group's memory.
// With a map, the members are sorted by their ids, so that each step gets the same plan and keeps its connections.
struct group *group_of_survivors(const struct group *group, unsigned attempt, uint64_t map_digest);
// Of the members' ids, in order, and of the map. Survivors without a quorum may run an attempt of the same number with
// other members, or another plan.
uint64_t group_digest(const struct group *group);
size_t group_survivor_count(const struct group *group);
// Marks a member as lost, unless it is already.
PRINTF_LIKE(3) void group_lose(struct group *group, size_t member, const char *format, ...);
// Returns the count of members if that peer is none.
size_t group_find(const struct group *group, const struct peer_id *peer);
void group_free(struct group *group);

// The members of one averaging group, as its leader has announced them: hivemind's GroupInfo.
#pragma once

#include "net/averaging/averager.h"
#include "net/wire/hivemind.pb-c.h"

struct group {
    struct span id;
    struct group_member *members;
    size_t count;
    size_t own; // this peer's index in `members`
    struct arena arena;
};

// Writes what a member tells its group through the leader: the msgpack list [bandwidth, mode, user data].
void gather_write(struct buffer *gather, const struct averager_options *options, struct span user_data);
// Reads BEGIN_ALLREDUCE. NULL unless its lists are well formed and name this peer exactly once.
struct group *group_read(const Pb__MessageFromLeader *begin, const struct peer_id *self);
void group_free(struct group *group);

// What the members of an attempt agree on, and how a coordinator derives it from their votes.
#pragma once

#include "net/averaging/group.h"
#include "net/wire/agreement.pb-c.h"

struct verdict {
    bool commits;
    bool lacks_quorum;       // members that could not be reached may have another
    const char **losses;     // by member: why the next attempt goes without it, or NULL
    size_t slowest;          // 1 + a member that held the group up, or 0
    struct span network_map; // packed (planning/map.h), or empty
};

// What a coordinator knows of one member.
struct ballot {
    const Pb__AgreementMessage *vote; // the latest, or NULL
    const char *absence;              // why it can take no further part, or NULL
};

// Whether a message's complaints and its slowest member fit a group of that size.
bool vote_is_valid(const Pb__AgreementMessage *vote, size_t member_count);
// False if the bytes are malformed. The losses live in the arena.
bool verdict_read(struct verdict *verdict, struct span bytes, size_t member_count, struct arena *arena);
struct span verdict_write(const struct verdict *verdict, size_t member_count, struct arena *arena);

struct verdict verdict_of_commit(const struct ballot *ballots, const struct group *group, struct arena *arena);
// Excludes the absent, and then members until no complaint is left between two that stay. If that is nobody and a
// member is overdue, it excludes the slowest: the one that the votes name, unless `slowest` is 1 + another.
struct verdict verdict_of_abort(const struct ballot *ballots, const struct group *group, size_t slowest,
                                struct arena *arena);

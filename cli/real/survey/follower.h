// Connects a member to the leader on another machine, and stops the peer when the survey ends or the leader is lost.
#pragma once

#include "cli/real/survey/member.h"

struct follower {
    struct member *member;
    struct peer_id leader;
    handle stream;
};

// The peer must have joined, and its first initial peer is the leader.
void follower_start(struct follower *follower, struct member *member);

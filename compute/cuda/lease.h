// Tells the owner of memory when no other process uses it any more, even if one of them dies. A lease is a pipe: each
// holder has a reading end open, and so the kernel counts them. The owner revokes it by writing a byte that nobody
// reads.
#pragma once

#include "base/error.h"

#include <stdint.h>

// How another process of the same user finds it.
struct lease_address {
    uint64_t inode;
    int32_t process, descriptor;
};

struct lease {
    struct lease_address address;
    int reading_end, writing_end;
};

bool lease_create(struct lease *lease, struct error *error);
// Nobody can take it from now on. Poll reports an error on `writing_end` once no holder is left; then close that.
void lease_revoke(struct lease *lease);

// A descriptor, which holds the lease until it is given up, or -1. Poll finds it ready once the lease is revoked or its
// owner is gone. The address may come from a stranger.
int lease_take(const struct lease_address *address, struct error *error);
void lease_give_up(int descriptor);

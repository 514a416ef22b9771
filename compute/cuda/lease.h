// A lease tells the owner of shared GPU memory when no other process uses it any more, even if one of them dies. It is
// a pipe: each holder has a reading end open, and so the kernel counts them. The owner revokes it by writing a byte
// that nobody reads.
#pragma once

#include "base/error.h"

#include <stdint.h>

// Lets another process of the same user open the lease's pipe through /proc.
struct lease_address {
    uint64_t inode;
    int32_t process, descriptor;
};

struct lease {
    struct lease_address address;
    int reading_end, writing_end;
};

bool lease_create(struct lease *lease, struct error *error);
// Nobody can take the lease afterwards. Poll reports an error on `writing_end` once no holder is left, and the caller
// then closes that descriptor.
void lease_revoke(struct lease *lease);

// Returns a descriptor that holds the lease until lease_give_up, or -1. Poll finds it ready once the lease is revoked
// or its owner is gone. The address may be untrusted input.
int lease_take(const struct lease_address *address, struct error *error);
void lease_give_up(int descriptor);

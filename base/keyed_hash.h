// The hash for tables whose keys remote peers choose: libsodium's SipHash-2-4, under a secret key of this process.
// A peer that lacks the key cannot find keys that collide.
//
// The key is new in each process, so no result may depend on a hash or on the order of such a table.
#pragma once

#include "base/span.h"

uint64_t keyed_hash(struct span bytes);

#define KEYED_HASH_OF(object) keyed_hash(span_of(&(object), sizeof(object)))

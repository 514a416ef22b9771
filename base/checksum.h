// 128-bit checksums of bulk data, from xxHash (XXH3). They tell data apart, and are no defence against a forger.
#pragma once

#include "base/payload.h"

#define CHECKSUM_BYTES 16

struct checksum {
    uint8_t bytes[CHECKSUM_BYTES];
};

// It does not depend on how the payload is cut into slices. A shadow's is that of its size and its probes.
struct checksum checksum_of(const struct payload *payload);

// One of 64 bits, which continues from `seed`.
uint64_t checksum_quick(uint64_t seed, struct span bytes);

static inline bool checksum_equal(const struct checksum *a, const struct checksum *b)
{
    return memcmp(a->bytes, b->bytes, CHECKSUM_BYTES) == 0;
}

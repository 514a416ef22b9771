// Fast hash functions for hash tables and fingerprints. They are not cryptographic.
#pragma once

#include "base/span.h"

// The finalizer of SplitMix64 (Steele, Lea and Flood, 2014): a bijection.
static inline uint64_t hash_word(uint64_t word)
{
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
}

static inline uint64_t hash_combine(uint64_t state, uint64_t word)
{
    return hash_word(state + 0x9e3779b97f4a7c15 + word * 0xd1342543de82ef95);
}

// A table whose keys remote peers choose needs keyed_hash.h instead.
uint64_t hash_bytes(uint64_t seed, struct span bytes);

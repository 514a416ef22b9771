// Seeded random numbers (SplitMix64), the same on every compiler and processor. Never use them for keys.
//
// Draw into a variable first: compilers evaluate f(random_next(r), random_next(r)) in different orders.
#pragma once

#include "base/hash.h"

struct random {
    uint64_t state;
};

// Streams with another purpose or index are independent, so adding a draw in one place changes no numbers elsewhere.
struct random random_stream(uint64_t seed, const char *purpose, uint64_t index);

static inline uint64_t random_next(struct random *random)
{
    return hash_word(random->state += 0x9e3779b97f4a7c15);
}

// Uniform in [0, bound).
uint64_t random_below(struct random *random, uint64_t bound);
// Uniform in [0, 1).
double random_fraction(struct random *random);
double random_exponential(struct random *random, double mean);
void random_bytes(struct random *random, uint8_t *bytes, size_t size);
// Uniform in [-bound, bound).
void random_floats(struct random *random, float *values, size_t count, float bound);

// What the fuzz targets share. One program holds them all, and $APIARY_FUZZ_TARGET chooses; see tests/checks/fuzz.sh.
#pragma once

#include "base/buffer.h"
#include "base/rope.h"

struct fuzz_target {
    const char *name;
    void (*run)(struct span input);
    // Calls fuzz_add_seed with valid inputs. Our own writers make them, so they follow the formats as those change.
    void (*write_seeds)(void);
};

extern const struct fuzz_target FUZZ_MULTISTREAM, FUZZ_NOISE, FUZZ_YAMUX, FUZZ_FRAMING, FUZZ_MESSAGES, FUZZ_CODECS,
    FUZZ_ADDRESSES, FUZZ_SAFETENSORS, FUZZ_UNITS, FUZZ_CSV, FUZZ_SCENARIO, FUZZ_PLANNING, FUZZ_NAT_MESSAGES, FUZZ_NAT;

// Most targets take their first byte as a mode.
void fuzz_add_seed(uint8_t mode, struct span rest);
// Empties the rope.
void fuzz_add_seed_of_rope(uint8_t mode, struct rope *rest);

_Noreturn void fuzz_fail(const char *file, int line, const char *condition);
#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))

// Returns 0 at the end of the input.
uint8_t fuzz_take_byte(struct span *input);
// Takes up to `size` bytes off the front.
struct span fuzz_take_piece(struct span *input, size_t size);
// Returns a C string in memory of exactly its size, so that the sanitizer sees a read past its end. The caller frees
// it.
char *fuzz_text(struct span input);
// Copies the bytes into a payload with slices of that size, each in a block of its own.
struct payload *fuzz_payload(struct span bytes, size_t slice_bytes);

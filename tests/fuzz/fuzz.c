// libFuzzer's entry points, and the targets' helpers.
#include "tests/fuzz/fuzz.h"

#include "base/files.h"

#include <ares.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

static const struct fuzz_target *const TARGETS[] = {
    &FUZZ_MULTISTREAM, &FUZZ_NOISE, &FUZZ_YAMUX, &FUZZ_FRAMING,  &FUZZ_MESSAGES, &FUZZ_CODECS,       &FUZZ_ADDRESSES,
    &FUZZ_SAFETENSORS, &FUZZ_UNITS, &FUZZ_CSV,   &FUZZ_SCENARIO, &FUZZ_PLANNING, &FUZZ_NAT_MESSAGES, &FUZZ_NAT,
};

static const struct fuzz_target *target;

_Noreturn void fuzz_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: it must hold that %s\n", file, line, condition);
    abort();
}

void fuzz_add_seed(uint8_t mode, struct span rest)
{
    static unsigned count;
    struct buffer path = {0};
    struct error error;
    buffer_print(&path, "%s/seed-%u", getenv("APIARY_FUZZ_SEEDS"), count++);
    REQUIRE(file_replace(buffer_text(&path), (struct span[]){span_of(&mode, 1), rest}, 2, &error));
    buffer_free(&path);
}

void fuzz_add_seed_of_rope(uint8_t mode, struct rope *rest)
{
    struct buffer bytes = {0};
    rope_drop(rest, rope_peek(rest, buffer_extend(&bytes, rest->size), rest->size));
    fuzz_add_seed(mode, buffer_span(&bytes));
    buffer_free(&bytes);
}

struct span fuzz_take_piece(struct span *input, size_t size)
{
    struct span piece = {0};
    span_take(input, MIN(size, input->size), &piece);
    return piece;
}

uint8_t fuzz_take_byte(struct span *input)
{
    struct span piece = fuzz_take_piece(input, 1);
    return piece.size ? piece.data[0] : 0;
}

char *fuzz_text(struct span input)
{
    return input.size ? strndup((const char *)input.data, input.size) : duplicate_text("");
}

struct payload *fuzz_payload(struct span bytes, size_t slice_bytes)
{
    struct payload *payload = payload_with_slices(divide_up(bytes.size, slice_bytes), bytes.size);
    for (uint32_t i = 0; i < payload->slice_count; i++) {
        struct span piece = fuzz_take_piece(&bytes, slice_bytes);
        payload->slices[i] = (struct slice){block_allocate(piece.size), 0, piece.size};
        memcpy(payload->slices[i].block->data, piece.data, piece.size);
    }
    return payload;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
// A fuzzed message can name any address, so this program is linked without a way to reach one.
int __wrap_connect(void);
int __wrap_getaddrinfo(void);
int __wrap_ares_init_options(void);

int __wrap_connect(void)
{
    errno = ENETUNREACH;
    return -1;
}

int __wrap_getaddrinfo(void)
{
    return EAI_NONAME;
}

int __wrap_ares_init_options(void)
{
    return ARES_ENOTFOUND;
}
// NOLINTEND(bugprone-reserved-identifier)

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Without a target, this lists the targets. With $APIARY_FUZZ_SEEDS, it writes the target's seeds into that folder.
int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    (void)count;
    (void)arguments;
    const char *name = getenv("APIARY_FUZZ_TARGET");
    for (size_t i = 0; i < COUNT_OF(TARGETS); i++)
        if (name && strcmp(name, TARGETS[i]->name) == 0)
            target = TARGETS[i];
    for (size_t i = 0; !target && i < COUNT_OF(TARGETS); i++)
        puts(TARGETS[i]->name);
    if (target && getenv("APIARY_FUZZ_SEEDS"))
        target->write_seeds();
    else if (target)
        return 0;
    exit(name && !target ? 2 : 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    target->run(span_of(data, size));
    return 0;
}

// A span: a pointer to bytes that somebody else owns, and their length.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct span {
    const uint8_t *data;
    size_t size;
};

static inline struct span span_of(const void *data, size_t size)
{
    return (struct span){(const uint8_t *)data, size};
}

static inline struct span span_of_text(const char *text)
{
    return span_of(text, strlen(text));
}

static inline bool span_equal(struct span a, struct span b)
{
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

static inline struct span span_from(struct span span, size_t offset)
{
    return offset ? span_of(span.data + offset, span.size - offset) : span;
}

// Splits `size` bytes off the front. Returns false, and takes nothing, if there are fewer.
static inline bool span_take(struct span *span, size_t size, struct span *front)
{
    if (size > span->size)
        return false;
    *front = span_of(span->data, size);
    *span = span_from(*span, size);
    return true;
}

static inline uint64_t read_big_endian(const uint8_t *bytes, size_t size)
{
    uint64_t value = 0;
    for (size_t i = 0; i < size; i++)
        value = value << 8 | bytes[i];
    return value;
}

static inline void write_big_endian(uint8_t *bytes, size_t size, uint64_t value)
{
    for (size_t i = size; i-- > 0; value >>= 8)
        bytes[i] = (uint8_t)value;
}

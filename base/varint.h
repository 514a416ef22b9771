// Varints: unsigned LEB128, as protobuf and libp2p use it.
#pragma once

#include "base/buffer.h"

#define VARINT_MAX_BYTES 10

// The result of parsing the bytes that have arrived so far.
enum parsed {
    PARSED_WHOLE,
    PARSED_PARTLY,
    PARSED_INVALID,
};

static inline size_t varint_write(uint8_t *bytes, uint64_t value)
{
    size_t size = 0;
    for (; value >= 0x80; value >>= 7)
        bytes[size++] = (uint8_t)(value | 0x80);
    bytes[size++] = (uint8_t)value;
    return size;
}

// Advances `*bytes` past a whole varint.
static inline enum parsed varint_take(struct span *bytes, uint64_t *value)
{
    *value = 0;
    for (size_t i = 0; i < VARINT_MAX_BYTES; i++) {
        if (i == bytes->size)
            return PARSED_PARTLY;
        *value |= (uint64_t)(bytes->data[i] & 0x7f) << (7 * i);
        if (bytes->data[i] < 0x80) {
            *bytes = span_from(*bytes, i + 1);
            return PARSED_WHOLE;
        }
    }
    return PARSED_INVALID;
}

// Takes a length and that many bytes.
static inline bool varint_take_delimited(struct span *bytes, struct span *value)
{
    uint64_t size;
    return varint_take(bytes, &size) == PARSED_WHOLE && span_take(bytes, size, value);
}

static inline void varint_append(struct buffer *buffer, uint64_t value)
{
    uint8_t bytes[VARINT_MAX_BYTES];
    buffer_append(buffer, span_of(bytes, varint_write(bytes, value)));
}

static inline void varint_append_delimited(struct buffer *buffer, struct span value)
{
    varint_append(buffer, value.size);
    buffer_append(buffer, value);
}

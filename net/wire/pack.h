// msgpack as hivemind writes it, on top of msgpack-c: shortest forms, 64-bit floats, and extension types for Python's
// own types.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"

#include <msgpack.h>

enum pack_extension {
    PACK_TUPLE = 0x40,
    PACK_DICTIONARY = 0x50,
    PACK_DESCRIPTOR = 0x51,
};

// Returns a packer that appends to the buffer, for the msgpack_pack_* functions.
msgpack_packer pack_into(struct buffer *buffer);
void pack_text(struct buffer *buffer, struct span text);
void pack_binary(struct buffer *buffer, struct span bytes);
// Wraps the one value between `start` and the buffer's end in an extension of that type.
void pack_wrap(struct buffer *buffer, size_t start, enum pack_extension type);

// Parses exactly one value. Its strings point into `bytes`. After success, and only then, free the rest with
// msgpack_unpacked_destroy.
bool unpack_value(msgpack_unpacked *value, struct span bytes);
// Like unpack_value, for the payload of an extension of that type, which must be an array.
bool unpack_array_in(msgpack_unpacked *array, const msgpack_object *extension, enum pack_extension type);
// Accepts any msgpack integer or float.
bool unpack_number(const msgpack_object *object, double *number);

static inline struct span unpack_span(const msgpack_object *text_or_binary)
{
    return text_or_binary->type == MSGPACK_OBJECT_STR
               ? span_of(text_or_binary->via.str.ptr, text_or_binary->via.str.size)
               : span_of(text_or_binary->via.bin.ptr, text_or_binary->via.bin.size);
}

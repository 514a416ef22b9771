// Zero-copy access to protobuf fields that hold bulk data. protobuf-c would copy them, so they are cut out of a message
// before it parses the rest, and appended to what it packs.
#pragma once

#include "base/buffer.h"
#include "base/rope.h"

// Finds the length-delimited fields with this number, and puts them in `values` as parts of the message, which the
// caller releases. All other fields are appended to `rest`, if that is given. Returns how many were found. Returns -1,
// with nothing to release, if the message is malformed, has more than `capacity` of them, or has over 64 KiB for
// `rest`.
int fields_cut(const struct payload *message, uint32_t number, struct payload **values, int capacity,
               struct buffer *rest);

// Returns the size of a length-delimited field, with its header.
size_t field_size(uint32_t number, size_t value_bytes);
// The caller appends the value's bytes next.
void field_append_header(struct rope *message, uint32_t number, size_t value_bytes);
void field_append(struct rope *message, uint32_t number, struct span value);

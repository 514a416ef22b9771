// A growable buffer of bytes or text. Zero-initialize it for an empty buffer.
#pragma once

#include "base/error.h"
#include "base/span.h"

struct buffer {
    uint8_t *data;
    size_t size, capacity;
};

// Appends `size` uninitialized bytes, and returns a pointer to the first of them.
uint8_t *buffer_extend(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, struct span bytes);
void buffer_append_byte(struct buffer *buffer, uint8_t byte);
PRINTF_LIKE(2) void buffer_print(struct buffer *buffer, const char *format, ...);
void buffer_drop_front(struct buffer *buffer, size_t size);
// Returns the contents as a C string, valid until the next change.
char *buffer_text(struct buffer *buffer);
void buffer_free(struct buffer *buffer);

bool buffer_read_file(struct buffer *buffer, const char *path, size_t limit_bytes, struct error *error);

static inline struct span buffer_span(const struct buffer *buffer)
{
    return span_of(buffer->data, buffer->size);
}

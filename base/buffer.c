#include "base/buffer.h"

#include "base/memory.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

uint8_t *buffer_extend(struct buffer *buffer, size_t size)
{
    // One byte is kept spare for buffer_text's terminator.
    buffer->data = reserve(buffer->data, &buffer->capacity, MAX(buffer->size + size + 1, 64), 1);
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

void buffer_append(struct buffer *buffer, struct span bytes)
{
    if (bytes.size)
        memcpy(buffer_extend(buffer, bytes.size), bytes.data, bytes.size);
}

void buffer_append_byte(struct buffer *buffer, uint8_t byte)
{
    *buffer_extend(buffer, 1) = byte;
}

void buffer_print(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (length <= 0)
        return;
    va_start(arguments, format);
    vsnprintf((char *)buffer_extend(buffer, (size_t)length), (size_t)length + 1, format, arguments);
    va_end(arguments);
}

void buffer_drop_front(struct buffer *buffer, size_t size)
{
    buffer->size -= size;
    if (buffer->size)
        memmove(buffer->data, buffer->data + size, buffer->size);
}

char *buffer_text(struct buffer *buffer)
{
    *buffer_extend(buffer, 0) = '\0';
    return (char *)buffer->data;
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

bool buffer_read_file(struct buffer *buffer, const char *path, size_t limit_bytes, struct error *error)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return FAIL(error, "cannot open %s: %s", path, strerror(errno));
    uint8_t piece[16 * KIB];
    while (buffer->size <= limit_bytes && !feof(file) && !ferror(file))
        buffer_append(buffer, span_of(piece, fread(piece, 1, sizeof piece, file)));
    int cause = ferror(file) ? errno : 0;
    fclose(file);
    if (cause)
        return FAIL(error, "cannot read %s: %s", path, strerror(cause));
    if (buffer->size > limit_bytes)
        return FAIL(error, "%s is larger than %zu bytes", path, limit_bytes);
    return true;
}

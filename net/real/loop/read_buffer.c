#include "net/real/loop/read_buffer.h"

struct slice read_buffer_room(struct read_buffer *buffer, size_t least_bytes)
{
    if (buffer->block && block_is_exclusive(buffer->block))
        buffer->used_bytes = 0;
    if (!buffer->block || READ_BLOCK_BYTES - buffer->used_bytes < least_bytes) {
        block_release(buffer->block);
        buffer->block = block_allocate_in(buffer->pool, READ_BLOCK_BYTES);
        buffer->used_bytes = 0;
    }
    return (struct slice){buffer->block, buffer->used_bytes, READ_BLOCK_BYTES - buffer->used_bytes};
}

struct slice read_buffer_commit(struct read_buffer *buffer, size_t size)
{
    buffer->used_bytes += size;
    return (struct slice){buffer->block, buffer->used_bytes - size, size};
}

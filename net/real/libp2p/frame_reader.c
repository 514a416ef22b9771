#include "net/real/libp2p/frame_reader.h"

#include "net/real/libp2p/multistream.h"

#include <stdlib.h>

#define LIBP2P_MESSAGE_MAX_BYTES (64 * KIB)

// Mirrors the channel, which gives each message its part of the destination until one does not fit.
static void advance_destination(struct frame_reader *reader, size_t size)
{
    if (size < reader->destination.size) {
        reader->destination.offset += size;
        reader->destination.size -= size;
    } else {
        block_release(reader->destination.block);
        reader->destination = (struct slice){0};
    }
}

void frame_reader_set_destination(struct frame_reader *reader, struct slice destination)
{
    if (reader->kind != FRAMING_MARKED || !destination.block)
        return;
    reader->destination = (struct slice){block_retain(destination.block), destination.offset, destination.size};
    for (size_t i = 0; i < reader->frames.count; i++)
        if (reader->frames.items[i].kind == FRAME_MESSAGE)
            advance_destination(reader, reader->frames.items[i].payload->size);
}

struct slice frame_reader_destination(const struct frame_reader *reader)
{
    return (struct slice){reader->destination.block, reader->destination.offset + reader->filled_bytes,
                          reader->arriving_bytes - reader->filled_bytes};
}

// Copies the bytes that could not be read directly: they came before the destination was known, or were encrypted.
static enum parsed read_into_destination(struct frame_reader *reader, struct rope *input, struct frame *frame)
{
    struct slice rest = frame_reader_destination(reader);
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it is called only while a message is arriving there
    size_t copied_bytes = rope_peek(input, rest.block->data + rest.offset, rest.size);
    rope_drop(input, copied_bytes);
    reader->filled_bytes += copied_bytes;
    if (copied_bytes < rest.size)
        return PARSED_PARTLY;
    *frame = (struct frame){FRAME_MESSAGE, payload_of_slice((struct slice){rest.block, reader->destination.offset,
                                                                           reader->arriving_bytes})};
    reader->arriving_bytes = reader->filled_bytes = 0;
    return PARSED_WHOLE;
}

static enum parsed read_frame(struct frame_reader *reader, struct rope *input, struct frame *frame)
{
    if (reader->destination.block && !reader->arriving_bytes && !reader->has_ended)
        reader->arriving_bytes = framing_begin_marked(input, reader->destination.size);
    if (reader->arriving_bytes)
        return read_into_destination(reader, input, frame);
    if (input->size == 0)
        return PARSED_PARTLY;
    if (reader->has_ended)
        return PARSED_INVALID;
    if (reader->kind == FRAMING_CALL)
        return reader->is_callee ? framing_read_request(input, reader->call_id, frame)
                                 : framing_read_response(input, reader->call_id, frame);
    if (reader->kind == FRAMING_MARKED)
        return framing_read_marked(input, reader->is_callee, frame);
    frame->kind = FRAME_MESSAGE;
    if (reader->kind == FRAMING_BYTES) {
        frame->payload = rope_take(input, MIN(input->size, LIBP2P_MESSAGE_MAX_BYTES));
        return PARSED_WHOLE;
    }
    enum parsed parsed = delimited_read(input, LIBP2P_MESSAGE_MAX_BYTES, &frame->payload);
    if (parsed == PARSED_WHOLE && reader->kind == FRAMING_OPENING)
        reader->kind = FRAMING_BYTES;
    return parsed;
}

void frame_reader_read(struct frame_reader *reader, struct rope *input, size_t direct_bytes)
{
    struct frame frame;
    enum parsed parsed = PARSED_INVALID;
    reader->filled_bytes += direct_bytes;
    while (!reader->is_malformed && (parsed = read_frame(reader, input, &frame)) == PARSED_WHOLE) {
        *ARRAY_APPEND(reader->frames) = frame;
        reader->has_ended = reader->kind == FRAMING_CALL || frame.kind == FRAME_END;
        if (frame.kind == FRAME_MESSAGE)
            advance_destination(reader, frame.payload->size);
    }
    reader->is_malformed = parsed == PARSED_INVALID;
}

void frame_reader_free(struct frame_reader *reader)
{
    for (size_t i = 0; i < reader->frames.count; i++)
        payload_release(reader->frames.items[i].payload);
    free(reader->frames.items);
    block_release(reader->destination.block);
}

#include "net/real/libp2p/frame_reader.h"

#include "net/real/libp2p/multistream.h"

#include <stdlib.h>

#define LIBP2P_MESSAGE_MAX_BYTES (64 * KIB)

// Keeps in step with the channel, which gives each message its part of the place until one does not fit.
static void pass_message(struct frame_reader *reader, size_t size)
{
    if (size < reader->place.size) {
        reader->place.offset += size;
        reader->place.size -= size;
    } else {
        block_release(reader->place.block);
        reader->place = (struct slice){0};
    }
}

void frame_reader_set_place(struct frame_reader *reader, struct slice place)
{
    if (reader->kind != FRAMING_MARKED || !place.block)
        return;
    reader->place = (struct slice){block_retain(place.block), place.offset, place.size};
    for (size_t i = 0; i < reader->frames.count; i++)
        if (reader->frames.items[i].kind == FRAME_MESSAGE)
            pass_message(reader, reader->frames.items[i].payload->size);
}

struct slice frame_reader_place(const struct frame_reader *reader)
{
    return (struct slice){reader->place.block, reader->place.offset + reader->placed_bytes,
                          reader->placing_bytes - reader->placed_bytes};
}

// What was read before its place was known, or had to be decrypted, is copied.
static enum parsed read_into_place(struct frame_reader *reader, struct rope *input, struct frame *frame)
{
    struct slice rest = frame_reader_place(reader);
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it is called only while bytes are being placed
    size_t copied_bytes = rope_peek(input, rest.block->data + rest.offset, rest.size);
    rope_drop(input, copied_bytes);
    reader->placed_bytes += copied_bytes;
    if (copied_bytes < rest.size)
        return PARSED_PARTLY;
    *frame = (struct frame){FRAME_MESSAGE,
                            payload_of_slice((struct slice){rest.block, reader->place.offset, reader->placing_bytes})};
    reader->placing_bytes = reader->placed_bytes = 0;
    return PARSED_WHOLE;
}

static enum parsed read_frame(struct frame_reader *reader, struct rope *input, struct frame *frame)
{
    if (reader->place.block && !reader->placing_bytes && !reader->has_ended)
        reader->placing_bytes = framing_begin_marked(input, reader->place.size);
    if (reader->placing_bytes)
        return read_into_place(reader, input, frame);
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
    return delimited_read(input, LIBP2P_MESSAGE_MAX_BYTES, &frame->payload);
}

void frame_reader_read(struct frame_reader *reader, struct rope *input, size_t placed_bytes)
{
    struct frame frame;
    enum parsed parsed = PARSED_INVALID;
    reader->placed_bytes += placed_bytes;
    while (!reader->is_malformed && (parsed = read_frame(reader, input, &frame)) == PARSED_WHOLE) {
        *ARRAY_APPEND(reader->frames) = frame;
        reader->has_ended = reader->kind == FRAMING_CALL || frame.kind == FRAME_END;
        if (frame.kind == FRAME_MESSAGE)
            pass_message(reader, frame.payload->size);
    }
    reader->is_malformed = parsed == PARSED_INVALID;
}

void frame_reader_free(struct frame_reader *reader)
{
    for (size_t i = 0; i < reader->frames.count; i++)
        payload_release(reader->frames.items[i].payload);
    free(reader->frames.items);
    block_release(reader->place.block);
}

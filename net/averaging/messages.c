#include "net/averaging/messages.h"

#include "net/wire/fields.h"
#include "net/wire/proto.h"

#include <stdlib.h>

#define ABANDONED_NS (60 * NS_PER_S)
#define FIELD_TENSOR 4

const char *averaging_code_text(uint32_t code)
{
    static const char *const TEXTS[] = {
        [CODE_NOT_DECLARED] = "it had not declared itself yet",
        [CODE_NOT_A_LEADER] = "it follows another leader",
        [CODE_BAD_EXPIRATION_TIME] = "it would wait longer than this peer",
        [CODE_BAD_SCHEMA_HASH] = "its tensors have other shapes",
        [CODE_BAD_GROUP_ID] = "it is not in this group",
        [CODE_DUPLICATE_PEER_ID] =
            "it has a follower with this peer's id already; do two peers share an identity_path?",
        [CODE_GROUP_IS_FULL] = "its group is full",
        [CODE_NOT_LOOKING_FOR_GROUP] = "it is not looking for a group",
        [CODE_PROTOCOL_VIOLATION] = "it took the request for malformed",
        [CODE_INTERNAL_ERROR] = "it had an error of its own",
        [CODE_CANCELLED] = "it has given up",
        [CODE_GROUP_DISBANDED] = "it has disbanded its group",
        [CODE_BAD_GROUP_KEY] = "it is under another key by now",
    };
    if (code == CODE_ATOMIC_CONFLICT)
        return "one of the two insists on atomic steps, and the other or its group cannot be atomic";
    return code < COUNT_OF(TEXTS) && TEXTS[code] ? TEXTS[code] : "it answered out of turn";
}

void averaging_show_life(struct world *world, handle stream)
{
    struct payload *empty = payload_copy_of((struct span){0});
    if (world_send(world, stream, empty) == SEND_FULL)
        payload_release(empty);
}

struct abandoned_stream {
    struct world *world;
    handle stream;
};

static void cancel_abandoned(void *context, enum failure failure)
{
    (void)failure;
    struct abandoned_stream *abandoned = context;
    world_cancel(abandoned->world, abandoned->stream);
    free(abandoned);
}

void averaging_cancel_later(struct world *world, handle stream)
{
    struct abandoned_stream *abandoned = NEW(struct abandoned_stream);
    *abandoned = (struct abandoned_stream){world, stream};
    world_after(world, ABANDONED_NS, cancel_abandoned, abandoned);
}

// Fields go in the order of their numbers, as stock peers write them.
struct payload *averaging_write_data(const Pb__AveragingData *fields, const struct tensor *tensor)
{
    Pb__AveragingData before = PB__AVERAGING_DATA__INIT, after = *fields;
    before.code = fields->code;
    before.group_id = fields->group_id;
    after.code = 0;
    after.group_id.len = 0;
    struct rope message = {0};
    struct buffer bytes = {0};
    proto_append(&bytes, &before.base);
    size_t front = bytes.size;
    proto_append(&bytes, &after.base);
    rope_append_copy(&message, span_of(bytes.data, front));
    if (tensor)
        tensor_write(&message, FIELD_TENSOR, tensor);
    rope_append_copy(&message, span_from(buffer_span(&bytes), front));
    buffer_free(&bytes);
    return rope_take(&message, message.size);
}

const Pb__AveragingData *averaging_read_data(const struct payload *message, struct tensor *tensor, struct arena *arena)
{
    struct payload *part = NULL;
    struct buffer rest = {0};
    struct tensor_reader reader = {.limit_bytes = STREAM_MESSAGE_MAX_BYTES};
    struct error ignored;
    bool valid = fields_cut(message, FIELD_TENSOR, &part, 1, &rest) >= 0 &&
                 (!part || (tensor_reader_add(&reader, part, &ignored) && tensor_reader_finish(&reader, &ignored)));
    const Pb__AveragingData *fields =
        valid ? proto_unpack(&pb__averaging_data__descriptor, buffer_span(&rest), arena) : NULL;
    *tensor = fields && part ? reader.list.items[--reader.list.count] : (struct tensor){0};
    tensor_reader_clear(&reader);
    payload_release(part);
    buffer_free(&rest);
    return fields;
}

#include "net/moe/messages.h"

#include "base/text.h"
#include "net/wire/fields.h"
#include "net/wire/hivemind.pb-c.h"
#include "net/wire/pack.h"
#include "net/wire/proto.h"

#include <stdio.h>

#define FIELD_UID 1
#define FIELD_TENSORS 2

static struct rope begin_message(const char *uid)
{
    struct rope message = {0};
    if (uid)
        field_append(&message, FIELD_UID, span_of_text(uid));
    return message;
}

struct payload *moe_write(const char *uid, const struct tensor_list *tensors)
{
    struct rope message = begin_message(uid);
    for (size_t i = 0; i < tensors->count; i++)
        tensor_write(&message, FIELD_TENSORS, &tensors->items[i]);
    return rope_take(&message, message.size);
}

bool moe_read(const struct payload *message, char uid[EXPERT_UID_MAX_BYTES], struct tensor_reader *reader,
              struct error *error)
{
    struct payload *tensors[TENSOR_LIST_MAX];
    struct buffer rest = {0};
    struct arena arena = {0};
    int count = fields_cut(message, FIELD_TENSORS, tensors, TENSOR_LIST_MAX, &rest);
    const Pb__ExpertRequest *fields =
        count >= 0 ? proto_unpack(&pb__expert_request__descriptor, buffer_span(&rest), &arena) : NULL;
    bool valid = fields || FAIL(error, "the message is malformed, or has more than %d tensors", TENSOR_LIST_MAX);
    if (valid && uid)
        text_sanitize(uid, EXPERT_UID_MAX_BYTES, proto_span(fields->uid));
    for (int i = 0; i < count; i++) {
        valid = valid && tensor_reader_add(reader, tensors[i], error);
        payload_release(tensors[i]);
    }
    arena_free(&arena);
    buffer_free(&rest);
    return valid;
}

static void pack_word(struct buffer *info, const char *word)
{
    pack_text(info, span_of_text(word));
}

// Packs hivemind's BatchTensorDescriptor for the tensor, with the batch size left open.
static void pack_descriptor(struct buffer *info, const struct tensor *tensor, bool requires_grad)
{
    msgpack_packer packer = pack_into(info);
    size_t start = info->size;
    msgpack_pack_map(&packer, 8);
    pack_word(info, "size");
    size_t size_start = info->size;
    msgpack_pack_array(&packer, tensor->rank);
    msgpack_pack_nil(&packer);
    for (unsigned axis = 1; axis < tensor->rank; axis++)
        msgpack_pack_uint32(&packer, tensor->shape[axis]);
    pack_wrap(info, size_start, PACK_TUPLE);
    pack_word(info, "dtype");
    char type[32];
    snprintf(type, sizeof type, "torch.%s", dtype_name(tensor->dtype));
    pack_word(info, type);
    pack_word(info, "layout");
    pack_word(info, "torch.strided");
    pack_word(info, "requires_grad");
    (requires_grad ? msgpack_pack_true : msgpack_pack_false)(&packer);
    pack_word(info, "pin_memory");
    msgpack_pack_false(&packer);
    pack_word(info, "compression");
    msgpack_pack_uint8(&packer, (uint8_t)tensor->codec);
    pack_word(info, "device_type");
    pack_word(info, "cpu");
    pack_word(info, "device_index");
    msgpack_pack_nil(&packer);
    pack_wrap(info, start, PACK_DESCRIPTOR);
}

static void pack_descriptors(struct buffer *info, const struct tensor_list *tensors, bool require_grad)
{
    msgpack_packer packer = pack_into(info);
    size_t start = info->size;
    msgpack_pack_array(&packer, tensors->count);
    for (size_t i = 0; i < tensors->count; i++)
        pack_descriptor(info, &tensors->items[i], require_grad && tensors->items[i].dtype <= DTYPE_FLOAT64);
    pack_wrap(info, start, PACK_TUPLE);
}

static struct payload *wrap_info(struct span info)
{
    Pb__ExpertInfo message = PB__EXPERT_INFO__INIT;
    message.serialized_info = proto_bytes(info);
    return proto_pack(&message.base);
}

static struct payload *write_info(const struct tensor_list *inputs, const struct tensor_list *outputs, bool has_weights)
{
    struct buffer info = {0};
    msgpack_packer packer = pack_into(&info);
    msgpack_pack_map(&packer, 3);

    pack_word(&info, "forward_schema");
    size_t schema_start = info.size;
    msgpack_pack_array(&packer, 2);
    pack_descriptors(&info, inputs, false);
    msgpack_pack_map(&packer, 0);
    pack_wrap(&info, schema_start, PACK_TUPLE);

    pack_word(&info, "outputs_schema");
    if (outputs->count == 1)
        pack_descriptor(&info, outputs->items, has_weights && outputs->items->dtype <= DTYPE_FLOAT64);
    else
        pack_descriptors(&info, outputs, has_weights);

    pack_word(&info, "keyword_names");
    pack_descriptors(&info, &(struct tensor_list){0}, false);

    struct payload *packed = wrap_info(buffer_span(&info));
    buffer_free(&info);
    return packed;
}

struct payload *moe_write_info(const struct expert_spec *spec)
{
    struct tensor_list inputs = expert_schema(spec, 1), outputs = {{inputs.items[0]}, 1};
    inputs.items[0].codec = spec->input_codec;
    return write_info(&inputs, &outputs, expert_parameter_bytes(spec) > 0);
}

struct payload *moe_write_hosted_info(const struct expert_signature *signature)
{
    return signature->info.size ? wrap_info(signature->info)
                                : write_info(&signature->inputs, &signature->outputs, true);
}

void moe_sender_pump(struct moe_sender *sender, struct world *world, handle stream)
{
    while (sender->next_tensor < sender->tensors->count) {
        const struct tensor *tensor = &sender->tensors->items[sender->next_tensor];
        struct rope chunk = begin_message(sender->uid);
        size_t end = tensor_write_chunk(&chunk, FIELD_TENSORS, tensor, sender->next_offset, MOE_CHUNK_BYTES);
        struct payload *message = rope_take(&chunk, chunk.size);
        enum send_result result = world_send(world, stream, message);
        if (result == SEND_FULL)
            payload_release(message);
        if (result != SEND_QUEUED)
            return;
        sender->next_tensor += end == tensor->data->size;
        sender->next_offset = end == tensor->data->size ? 0 : end;
    }
    world_finish(world, stream);
}

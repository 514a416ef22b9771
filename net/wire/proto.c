#include "net/wire/proto.h"

// A field of two bytes can take some fifty when unpacked. The largest legitimate message, a store of 4 MiB, needs half
// of this limit.
#define UNPACKED_MAX_BYTES (64 * MIB)

struct budget {
    struct arena *arena;
    size_t left_bytes;
};

static void *allocate_in_arena(void *context, size_t size)
{
    struct budget *budget = context;
    if (size > budget->left_bytes)
        return NULL;
    budget->left_bytes -= size;
    return arena_allocate(budget->arena, size);
}

static void leave_to_arena(void *context, void *memory)
{
    (void)context;
    (void)memory;
}

void *proto_unpack(const ProtobufCMessageDescriptor *type, struct span bytes, struct arena *arena)
{
    ProtobufCAllocator allocator = {allocate_in_arena, leave_to_arena, &(struct budget){arena, UNPACKED_MAX_BYTES}};
    return protobuf_c_message_unpack(type, &allocator, bytes.size, bytes.data);
}

void *proto_unpack_payload(const ProtobufCMessageDescriptor *type, const struct payload *payload, struct arena *arena)
{
    return proto_unpack(type, payload_flatten(payload, arena), arena);
}

struct payload *proto_pack(const ProtobufCMessage *message)
{
    uint8_t *bytes;
    struct payload *payload = payload_allocate(protobuf_c_message_get_packed_size(message), &bytes);
    protobuf_c_message_pack(message, bytes);
    return payload;
}

void proto_append(struct buffer *buffer, const ProtobufCMessage *message)
{
    protobuf_c_message_pack(message, buffer_extend(buffer, protobuf_c_message_get_packed_size(message)));
}

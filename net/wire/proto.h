// Packs and unpacks protobuf messages with protobuf-c, using arenas, spans and payloads.
#pragma once

#include "base/buffer.h"
#include "base/payload.h"

#include <protobuf-c/protobuf-c.h>

// The message lives in the arena. Returns NULL if the bytes are malformed, or would unpack to more than 64 MiB.
void *proto_unpack(const ProtobufCMessageDescriptor *type, struct span bytes, struct arena *arena);
void *proto_unpack_payload(const ProtobufCMessageDescriptor *type, const struct payload *payload, struct arena *arena);
struct payload *proto_pack(const ProtobufCMessage *message);
void proto_append(struct buffer *buffer, const ProtobufCMessage *message);

// Packing only reads the bytes, though protobuf-c's type is not const.
static inline ProtobufCBinaryData proto_bytes(struct span bytes)
{
    return (ProtobufCBinaryData){bytes.size, (uint8_t *)bytes.data};
}

static inline struct span proto_span(ProtobufCBinaryData bytes)
{
    return span_of(bytes.data, bytes.len);
}

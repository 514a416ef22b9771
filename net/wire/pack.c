#include "net/wire/pack.h"

static int append(void *buffer, const char *bytes, size_t size)
{
    buffer_append(buffer, span_of(bytes, size));
    return 0;
}

msgpack_packer pack_into(struct buffer *buffer)
{
    return (msgpack_packer){buffer, append};
}

void pack_text(struct buffer *buffer, struct span text)
{
    msgpack_packer packer = pack_into(buffer);
    msgpack_pack_str_with_body(&packer, text.data, text.size);
}

void pack_binary(struct buffer *buffer, struct span bytes)
{
    msgpack_packer packer = pack_into(buffer);
    msgpack_pack_bin_with_body(&packer, bytes.data, bytes.size);
}

void pack_wrap(struct buffer *buffer, size_t start, enum pack_extension type)
{
    size_t size = buffer->size - start;
    void *payload = duplicate(buffer->data + start, size);
    msgpack_packer packer = pack_into(buffer);
    buffer->size = start;
    msgpack_pack_ext_with_body(&packer, payload, size, (int8_t)type);
    free(payload);
}

// The layout of what follows each first byte from 0xc0 to 0xdf.
struct layout {
    uint8_t length_bytes, fixed_bytes, items_per_length;
};

static const struct layout LAYOUTS[32] = {
    [0x04] = {1, 0, 0},  [0x05] = {2, 0, 0}, [0x06] = {4, 0, 0}, [0x07] = {1, 1, 0}, [0x08] = {2, 1, 0},
    [0x09] = {4, 1, 0},  [0x0a] = {0, 4, 0}, [0x0b] = {0, 8, 0}, [0x0c] = {0, 1, 0}, [0x0d] = {0, 2, 0},
    [0x0e] = {0, 4, 0},  [0x0f] = {0, 8, 0}, [0x10] = {0, 1, 0}, [0x11] = {0, 2, 0}, [0x12] = {0, 4, 0},
    [0x13] = {0, 8, 0},  [0x14] = {0, 2, 0}, [0x15] = {0, 3, 0}, [0x16] = {0, 5, 0}, [0x17] = {0, 9, 0},
    [0x18] = {0, 17, 0}, [0x19] = {1, 0, 0}, [0x1a] = {2, 0, 0}, [0x1b] = {4, 0, 0}, [0x1c] = {2, 0, 1},
    [0x1d] = {4, 0, 1},  [0x1e] = {2, 0, 2}, [0x1f] = {4, 0, 2},
};

// msgpack-c allocates whatever count an array claims, so first see that the bytes really hold one whole value.
static bool is_one_value(struct span bytes)
{
    struct span taken;
    for (uint64_t items = 1; items > 0; items--) {
        if (!span_take(&bytes, 1, &taken))
            return false;
        uint8_t first = taken.data[0];
        uint64_t skipped = first >> 5 == 5 ? first & 0x1f : 0;
        if (first >> 5 == 4)
            items += (uint64_t)(first & 0x0f) * (first & 0x10 ? 1 : 2);
        if (first >> 5 == 6) {
            struct layout layout = LAYOUTS[first & 0x1f];
            if (!span_take(&bytes, layout.length_bytes, &taken))
                return false;
            uint64_t length = read_big_endian(taken.data, taken.size);
            items += length * layout.items_per_length;
            skipped = layout.fixed_bytes + (layout.items_per_length ? 0 : length);
        }
        if (!span_take(&bytes, skipped, &taken))
            return false;
    }
    return bytes.size == 0;
}

bool unpack_value(msgpack_unpacked *value, struct span bytes)
{
    size_t offset = 0;
    msgpack_unpacked_init(value);
    return is_one_value(bytes) &&
           msgpack_unpack_next(value, (const char *)bytes.data, bytes.size, &offset) == MSGPACK_UNPACK_SUCCESS;
}

bool unpack_array_in(msgpack_unpacked *array, const msgpack_object *extension, enum pack_extension type)
{
    if (extension->type != MSGPACK_OBJECT_EXT || extension->via.ext.type != (int8_t)type ||
        !unpack_value(array, span_of(extension->via.ext.ptr, extension->via.ext.size)))
        return false;
    if (array->data.type == MSGPACK_OBJECT_ARRAY)
        return true;
    msgpack_unpacked_destroy(array);
    return false;
}

bool unpack_number(const msgpack_object *object, double *number)
{
    if (object->type == MSGPACK_OBJECT_FLOAT64 || object->type == MSGPACK_OBJECT_FLOAT32)
        *number = object->via.f64;
    else if (object->type == MSGPACK_OBJECT_POSITIVE_INTEGER)
        *number = (double)object->via.u64;
    else if (object->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
        *number = (double)object->via.i64;
    else
        return false;
    return true;
}

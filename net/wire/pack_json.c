#include "net/wire/pack_json.h"

#include "base/json.h"
#include "base/memory.h"
#include "net/wire/pack.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

// msgpack-c cannot read back a value that is nested deeper.
#define DEPTH_MAX 31

static bool pack_hex(struct buffer *buffer, const char *digits, struct error *error)
{
    size_t length = digits ? strlen(digits) : 1;
    if (length % 2 || strspn(digits, "0123456789abcdefABCDEF") != length)
        return FAIL(error, "$hex takes a text of hexadecimal digits, two for each byte");
    struct buffer bytes = {0};
    for (; *digits; digits += 2)
        buffer_append_byte(&bytes, (uint8_t)strtoul((char[]){digits[0], digits[1], '\0'}, NULL, 16));
    pack_binary(buffer, buffer_span(&bytes));
    buffer_free(&bytes);
    return true;
}

static bool pack_nested(struct buffer *buffer, const json_t *value, int depth, struct error *error);

static bool pack_object(struct buffer *buffer, const json_t *object, int depth, struct error *error)
{
    msgpack_packer packer = pack_into(buffer);
    size_t start = buffer->size, size = json_object_size(object);
    if (size == 1 && json_object_get(object, "$hex"))
        return pack_hex(buffer, json_text_at(object, "$hex"), error);
    if (size == 1 && json_is_array(json_object_get(object, "$tuple"))) {
        bool packed = pack_nested(buffer, json_object_get(object, "$tuple"), depth, error);
        pack_wrap(buffer, start, PACK_TUPLE);
        return packed;
    }
    const char *key;
    json_t *member;
    msgpack_pack_map(&packer, size);
    json_object_foreach ((json_t *)object, key, member) {
        pack_text(buffer, span_of_text(key));
        if (!pack_nested(buffer, member, depth + 1, error))
            return false;
    }
    return true;
}

static bool pack_nested(struct buffer *buffer, const json_t *value, int depth, struct error *error)
{
    msgpack_packer packer = pack_into(buffer);
    if (depth > DEPTH_MAX)
        return FAIL(error, "the value is nested more than %d deep", DEPTH_MAX);
    switch (json_typeof(value)) {
    case JSON_OBJECT:
        return pack_object(buffer, value, depth, error);
    case JSON_ARRAY:
        msgpack_pack_array(&packer, json_array_size(value));
        for (size_t i = 0; i < json_array_size(value); i++)
            if (!pack_nested(buffer, json_array_get(value, i), depth + 1, error))
                return false;
        return true;
    case JSON_STRING:
        pack_text(buffer, span_of(json_string_value(value), json_string_length(value)));
        return true;
    case JSON_INTEGER:
        return msgpack_pack_int64(&packer, json_integer_value(value)) == 0;
    case JSON_REAL:
        return msgpack_pack_double(&packer, json_real_value(value)) == 0;
    default:
        return (json_is_null(value)   ? msgpack_pack_nil
                : json_is_true(value) ? msgpack_pack_true
                                      : msgpack_pack_false)(&packer) == 0;
    }
}

bool pack_from_json(struct buffer *buffer, const json_t *value, struct error *error)
{
    return pack_nested(buffer, value, 0, error);
}

static json_t *hex_of(struct span bytes)
{
    struct buffer digits = {0};
    for (size_t i = 0; i < bytes.size; i++)
        buffer_print(&digits, "%02x", bytes.data[i]);
    json_t *value = json_pack("{s:s}", "$hex", buffer_text(&digits));
    buffer_free(&digits);
    return value;
}

static json_t *text_of(const msgpack_object *object)
{
    struct span bytes = unpack_span(object);
    for (size_t i = 0; i < bytes.size && object->type == MSGPACK_OBJECT_BIN; i++)
        if (!isprint(bytes.data[i]))
            return hex_of(bytes);
    json_t *text = json_stringn(bytes.size ? (const char *)bytes.data : "", bytes.size);
    return text ? text : hex_of(bytes);
}

static json_t *object_to_json(const msgpack_object *object, int depth);

static json_t *map_to_json(const msgpack_object_map *map, int depth)
{
    json_t *result = json_object();
    for (uint32_t i = 0; i < map->size; i++) {
        json_t *key = object_to_json(&map->ptr[i].key, depth + 1);
        struct buffer name = {0};
        json_append(&name, key);
        json_object_set_new(result, json_is_string(key) ? json_string_value(key) : buffer_text(&name),
                            object_to_json(&map->ptr[i].val, depth + 1));
        buffer_free(&name);
        json_decref(key);
    }
    return result;
}

// Each nested tuple is parsed separately, so msgpack-c's own depth limit does not bound them.
static json_t *extension_to_json(const msgpack_object *object, int depth)
{
    msgpack_unpacked tuple;
    if (depth > DEPTH_MAX || !unpack_array_in(&tuple, object, PACK_TUPLE))
        return json_pack("{s:i, s:o}", "$extension", object->via.ext.type, "data",
                         hex_of(span_of(object->via.ext.ptr, object->via.ext.size)));
    json_t *array = object_to_json(&tuple.data, depth + 1);
    msgpack_unpacked_destroy(&tuple);
    return array;
}

static json_t *object_to_json(const msgpack_object *object, int depth)
{
    json_t *array;
    switch (object->type) {
    case MSGPACK_OBJECT_NIL:
        return json_null();
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(object->via.boolean);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return object->via.u64 > INT64_MAX ? json_real((double)object->via.u64) : json_integer(object->via.i64);
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return json_integer(object->via.i64);
    case MSGPACK_OBJECT_STR:
    case MSGPACK_OBJECT_BIN:
        return text_of(object);
    case MSGPACK_OBJECT_ARRAY:
        array = json_array();
        for (uint32_t i = 0; i < object->via.array.size; i++)
            json_array_append_new(array, object_to_json(&object->via.array.ptr[i], depth + 1));
        return array;
    case MSGPACK_OBJECT_MAP:
        return map_to_json(&object->via.map, depth);
    case MSGPACK_OBJECT_EXT:
        return extension_to_json(object, depth);
    default:
        return isfinite(object->via.f64) ? json_real(object->via.f64)
                                         : json_string(isnan(object->via.f64) ? "NaN"
                                                       : object->via.f64 > 0  ? "Infinity"
                                                                              : "-Infinity");
    }
}

json_t *unpack_to_json(struct span bytes)
{
    msgpack_unpacked value;
    if (!unpack_value(&value, bytes))
        return hex_of(bytes);
    json_t *result = object_to_json(&value.data, 0);
    msgpack_unpacked_destroy(&value);
    return result;
}

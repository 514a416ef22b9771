#include "tests/support/vectors.h"

#include "net/wire/pack.h"

#include <math.h>
#include <stdlib.h>

struct arena test_arena;

json_t *vectors_load(const char *name)
{
    static json_t *loaded;
    loaded = loaded ? loaded : json_object();
    json_error_t error;
    if (!json_object_get(loaded, name))
        json_object_set_new(loaded, name,
                            json_load_file(arena_print(&test_arena, SOURCE_DIR "/tests/vectors/%s.json", name),
                                           JSON_ALLOW_NUL, &error));
    cr_assert(json_object_get(loaded, name), "%s: %s", name, error.text);
    return json_object_get(loaded, name);
}

json_t *vectors_named(const json_t *list, const char *name)
{
    size_t i = 0;
    while (strcmp(text_at(json_array_get(list, i), "name"), name) != 0)
        i++;
    return json_array_get(list, i);
}

json_t *at(const json_t *value, const char *path)
{
    char *rest = arena_print(&test_arena, "%s", path);
    for (const char *key; *path && (key = strsep(&rest, "."));)
        value = json_is_array(value) ? json_array_get(value, strtoul(key, NULL, 10)) : json_object_get(value, key);
    if (!value)
        cr_assert_fail("there is no %s", path);
    return (json_t *)value;
}

const char *text_at(const json_t *value, const char *path)
{
    if (!json_is_string(at(value, path)))
        cr_assert_fail("%s is no text", path);
    return json_string_value(at(value, path));
}

double number_at(const json_t *value, const char *path)
{
    if (!json_is_number(at(value, path)))
        cr_assert_fail("%s is no number", path);
    return json_number_value(at(value, path));
}

struct span hex_at(const json_t *value, const char *path)
{
    const char *digits = text_at(value, path);
    size_t size = strlen(digits) / 2;
    uint8_t *bytes = arena_zeroed(&test_arena, size + 1);
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)strtoul((char[]){digits[2 * i], digits[2 * i + 1], '\0'}, NULL, 16);
    return span_of(bytes, size);
}

struct tensor tensor_at(const json_t *value, const char *path)
{
    value = at(value, path);
    struct tensor tensor = {.rank = (unsigned)json_array_size(at(value, "shape")),
                            .data = payload_copy_of(hex_at(value, "hex"))};
    cr_assert(dtype_parse(&tensor.dtype, span_of_text(text_at(value, "dtype"))));
    for (unsigned i = 0; i < tensor.rank; i++)
        tensor.shape[i] = (uint32_t)json_integer_value(json_array_get(at(value, "shape"), i));
    return tensor;
}

static void pack(struct buffer *buffer, const json_t *value)
{
    msgpack_packer packer = pack_into(buffer);
    size_t start = buffer->size, i;
    const char *tag = json_is_object(value) ? json_object_iter_key(json_object_iter((json_t *)value)) : "";
    json_t *inner = json_object_get(value, tag), *item;
    if (json_is_array(value)) {
        msgpack_pack_array(&packer, json_array_size(value));
        json_array_foreach (value, i, item)
            pack(buffer, item);
    } else if (json_is_string(value)) {
        pack_text(buffer, span_of(json_string_value(value), json_string_length(value)));
    } else if (json_is_integer(value)) {
        msgpack_pack_int64(&packer, json_integer_value(value));
    } else if (!inner) {
        (json_is_null(value)   ? msgpack_pack_nil
         : json_is_true(value) ? msgpack_pack_true
                               : msgpack_pack_false)(&packer);
    } else if (strcmp(tag, "bin") == 0) {
        pack_binary(buffer, hex_at(value, tag));
    } else if (strcmp(tag, "f64") == 0) {
        msgpack_pack_double(&packer, strtod(json_string_value(inner), NULL));
    } else if (strcmp(tag, "map") == 0) {
        msgpack_pack_map(&packer, json_array_size(inner));
        json_array_foreach (inner, i, item) {
            pack(buffer, at(item, "0"));
            pack(buffer, at(item, "1"));
        }
    } else {
        pack(buffer, inner);
        pack_wrap(buffer, start,
                  strcmp(tag, "tuple") == 0        ? PACK_TUPLE
                  : strcmp(tag, "dictionary") == 0 ? PACK_DICTIONARY
                                                   : PACK_DESCRIPTOR);
    }
}

struct span packed(const json_t *value)
{
    struct buffer buffer = {0};
    pack(&buffer, value);
    struct span bytes = arena_copy(&test_arena, buffer_span(&buffer));
    buffer_free(&buffer);
    return bytes;
}

void expect_bytes(struct span got, struct span expected, const char *what)
{
    size_t same = 0;
    while (same < MIN(got.size, expected.size) && got.data[same] == expected.data[same])
        same++;
    cr_expect(span_equal(got, expected), "%s: %zu bytes for %zu, the same up to %zu", what, got.size, expected.size,
              same);
}

void expect_payload(struct payload *got, struct span expected, const char *what)
{
    expect_bytes(payload_flatten(got, &test_arena), expected, what);
    payload_release(got);
}

const float *floats_of(const struct tensor *tensor)
{
    struct error error;
    struct payload *decoded = tensor_decode(tensor, &error);
    if (!decoded)
        cr_assert_fail("%s", error.message);
    float *values = arena_zeroed(&test_arena, decoded->size + sizeof *values);
    payload_read(decoded, 0, values, decoded->size);
    payload_release(decoded);
    return values;
}

const float *floats_at(const json_t *value, const char *path)
{
    return (const float *)(const void *)hex_at(at(value, path), "hex").data;
}

double largest_difference(const struct tensor *a, const struct tensor *b)
{
    cr_assert(tensors_have_same_shape(a, b), "%s for %s", tensor_describe(a).text, tensor_describe(b).text);
    const float *x = floats_of(a), *y = floats_of(b);
    double largest = 0;
    for (size_t i = 0; i < tensor_count(a); i++)
        largest = isnan(x[i] - y[i]) ? INFINITY : MAX(largest, fabsf(x[i] - y[i]));
    return largest;
}

void expect_tensor(const struct tensor *got, const json_t *value, const char *path, double tolerance)
{
    struct tensor expected = tensor_at(value, path);
    double difference = largest_difference(got, &expected);
    cr_expect_leq(difference, tolerance, "%s is off by %g", path, difference);
    payload_release(expected.data);
}

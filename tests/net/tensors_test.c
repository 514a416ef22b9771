// Tests tensor messages of every type and width, beside hivemind's bytes in tests/vectors/dtypes.json.
#include "base/random.h"
#include "compute/half.h"
#include "net/wire/fields.h"
#include "net/wire/tensors.h"
#include "tests/support/shell.h"
#include "tests/support/vectors.h"

static struct error error;

static bool add(struct tensor_reader *reader, struct span bytes)
{
    struct payload *message = payload_copy_of(bytes);
    bool added = tensor_reader_add(reader, message, &error);
    payload_release(message);
    return added;
}

// Returns the Tensor message of the chunk at `offset`, and moves that on.
static struct span next_chunk(const struct tensor *tensor, size_t *offset, size_t chunk_bytes)
{
    struct rope rope = {0};
    *offset = tensor_write_chunk(&rope, 1, tensor, *offset, chunk_bytes);
    struct payload *message = rope_take(&rope, rope.size), *chunk;
    cr_assert_eq(fields_cut(message, 1, &chunk, 1, NULL), 1);
    struct span bytes = arena_copy(&test_arena, payload_flatten(chunk, &test_arena));
    payload_release(chunk);
    payload_release(message);
    return bytes;
}

static bool send_in_chunks(struct tensor_reader *reader, const struct tensor *tensor, size_t chunk_bytes)
{
    size_t offset = 0;
    do {
        if (!add(reader, next_chunk(tensor, &offset, chunk_bytes)))
            return false;
    } while (offset < tensor->data->size);
    return tensor_reader_finish(reader, &error);
}

static struct tensor zeros(enum dtype dtype, uint32_t count, bool is_wide)
{
    struct tensor tensor = {dtype, 1, {count}, .is_wide = is_wide};
    size_t size = tensor_bytes(&tensor);
    tensor.data = payload_copy_of(span_of(arena_zeroed(&test_arena, size + 1), size));
    return tensor;
}

static void expect_plain(struct tensor *got, const json_t *item)
{
    const char *name = text_at(item, "name");
    struct tensor expected = tensor_at(item, "plain");
    bool is_rounded = got->codec == CODEC_MEANSTD_16BIT; // hivemind scales in the tensor's type, and we in float32
    cr_assert(got->data && got->data->size == tensor_bytes(got), "%s", name);
    if (got->is_wide)
        cr_expect_eq(largest_difference(got, &expected), 0, "%s", name);
    cr_assert(tensor_to_plain(got, &error), "%s: %s", name, error.message);
    cr_assert(got->dtype == expected.dtype && tensors_have_same_shape(got, &expected) && !got->codec && !got->is_wide,
              "%s", name);
    if (is_rounded)
        cr_expect_leq(largest_difference(got, &expected), got->dtype == DTYPE_FLOAT16 ? 0x1p-4 : 1e-5, "%s", name);
    else
        expect_payload(payload_retain(got->data), hex_at(item, "plain.hex"), name);
    payload_release(expected.data);
}

Test(tensors, hiveminds_messages_are_read_and_written_back_byte_for_byte)
{
    size_t i, j;
    json_t *item, *chunk;
    json_array_foreach (at(vectors_load("dtypes"), "cases"), i, item) {
        const char *name = text_at(item, "name");
        struct tensor_reader reader = {.limit_bytes = 2 * KIB};
        json_array_foreach (at(item, "chunks"), j, chunk) {
            cr_assert(!reader.list.items[0].data, "%s is complete too early", name);
            cr_assert(add(&reader, hex_at(chunk, "")), "%s: %s", name, error.message);
        }
        if (json_object_get(item, "whole"))
            cr_assert(add(&reader, hex_at(item, "whole")), "%s: %s", name, error.message);
        cr_assert(tensor_reader_finish(&reader, &error), "%s: %s", name, error.message);
        size_t offset = 0;
        json_array_foreach (at(item, "chunks"), j, chunk)
            expect_bytes(next_chunk(reader.list.items, &offset, (size_t)number_at(item, "chunk_bytes")),
                         hex_at(chunk, ""), name);
        for (j = 0; j < reader.list.count; j++)
            expect_plain(&reader.list.items[j], item);
        tensor_reader_clear(&reader);
    }
}

Test(tensors, the_width_of_bfloat16_is_found_for_any_chunk_size_and_counts_against_the_limit)
{
    for (uint32_t count = 1; count < 10; count++)
        for (size_t width = 2; width <= 4; width += 2)
            for (size_t chunk_bytes = 1; chunk_bytes < 40; chunk_bytes++) {
                struct tensor sent = zeros(DTYPE_BFLOAT16, count, width == 4);
                struct tensor_reader exact = {.limit_bytes = count * width}, small = {.limit_bytes = count * width - 1};
                cr_assert(send_in_chunks(&exact, &sent, chunk_bytes), "%s", error.message);
                cr_assert(exact.list.items[0].is_wide == sent.is_wide);
                cr_assert(!send_in_chunks(&small, &sent, chunk_bytes) && strstr(error.message, "over the limit"));
                tensor_reader_clear(&exact);
                tensor_reader_clear(&small);
                payload_release(sent.data);
            }
}

Test(tensors, other_widths_are_refused)
{
    for (uint32_t size = 0; size < 20; size++)
        for (size_t chunk_bytes = 1; chunk_bytes < 20; chunk_bytes++)
            for (enum dtype dtype = DTYPE_FLOAT16; dtype <= DTYPE_BFLOAT16; dtype++) {
                struct tensor sent = {dtype, 1, {3}, zeros(DTYPE_UINT8, size, false).data};
                struct tensor_reader reader = {.limit_bytes = KIB};
                cr_assert_eq(send_in_chunks(&reader, &sent, chunk_bytes),
                             size == 6 || (size == 12 && dtype == DTYPE_BFLOAT16));
                tensor_reader_clear(&reader);
                payload_release(sent.data);
            }
}

Test(tensors, opaque_types_travel_but_are_neither_converted_nor_compressed)
{
    cr_assert_str_eq(dtype_name(DTYPE_FLOAT8_E4M3FN), "float8_e4m3fn");
    cr_assert_str_eq(dtype_name(DTYPE_FLOAT8_E5M2), "float8_e5m2");
    for (enum dtype dtype = DTYPE_INT16; dtype < DTYPE_COUNT; dtype++) {
        struct tensor sent = zeros(dtype, 3, false);
        struct tensor_reader reader = {.limit_bytes = KIB};
        cr_assert(send_in_chunks(&reader, &sent, 5) && reader.list.items[0].dtype == dtype);
        cr_assert_null(tensor_decode(reader.list.items, &error));
        expect_contains(error.message, "cannot be converted to float32");
        sent.codec = CODEC_FLOAT16;
        cr_assert(!send_in_chunks(&reader, &sent, 5));
        expect_contains(error.message, "cannot be compressed");
        tensor_reader_clear(&reader);
        payload_release(sent.data);
    }
}

Test(tensors, floats_become_any_floating_type_under_any_codec)
{
    static float values[5000];
    random_floats(&(struct random){1}, values, COUNT_OF(values), 1);
    struct tensor original = tensor_matrix(50, 100, payload_copy_of(span_of(values, sizeof values)));
    for (enum dtype dtype = 0; dtype <= DTYPE_FLOAT64; dtype++)
        for (enum codec codec = 0; codec < CODEC_COUNT; codec++) {
            struct tensor tensor = tensor_matrix(50, 100, payload_retain(original.data));
            bool is_unreadable = dtype == DTYPE_BFLOAT16 && (codec == CODEC_FLOAT16 || codec == CODEC_MEANSTD_16BIT);
            cr_assert(tensor_encode_as(&tensor, dtype, codec) && tensor.codec == (is_unreadable ? CODEC_NONE : codec));
            cr_assert(tensor_to_plain(&tensor, &error) && tensor.dtype == dtype);
            cr_assert_eq(tensor.data->size, COUNT_OF(values) * dtype_bytes(dtype));
            cr_expect_lt(largest_difference(&tensor, &original), 0.03);
            payload_release(tensor.data);
        }
    payload_release(original.data);
}

Test(tensors, a_malformed_tensor_stays_as_it_is)
{
    struct tensor tensor = {DTYPE_BFLOAT16, 1, {1}, zeros(DTYPE_UINT8, 1033, false).data, CODEC_UNIFORM_8BIT};
    cr_assert(!tensor_to_plain(&tensor, &error) && tensor.data->size == tensor_bytes(&tensor));
    expect_contains(error.message, "malformed");
    payload_release(tensor.data);
}

Test(tensors, bfloat16_rounds_to_even_and_keeps_nans)
{
    static const uint32_t BITS[] = {0x3f808000, 0x3f818000, 0x7f7fffff, 0xff800000, 0x7f800001, 0xffffffff, 0x7f810000};
    static const uint16_t EXPECTED[] = {0x3f80, 0x3f82, 0x7f80, 0xff80, 0x7fc0, 0xffff, 0x7f81};
    float values[COUNT_OF(BITS)];
    uint8_t got[sizeof EXPECTED];
    memcpy(values, BITS, sizeof values);
    bfloats_from_floats(got, values, COUNT_OF(values));
    expect_bytes(span_of(got, sizeof got), span_of(EXPECTED, sizeof EXPECTED), "bfloat16");
}

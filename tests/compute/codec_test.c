// The compression codecs against hivemind's recorded bytes, float16 conversion, and damaged safetensors files.
#include "base/random.h"
#include "base/text.h"
#include "compute/half.h"
#include "compute/safetensors.h"
#include "tests/support/shell.h"

#include <math.h>

static struct tensor input_named(const char *name)
{
    if (strcmp(name, "two_blocks") != 0)
        return tensor_at(at(vectors_load("compression"), "inputs"), name);
    float values[4100] = {[4096] = 100, -25, 0.5F, 0};
    for (int i = 0; i < 4096; i++)
        values[i] = (float)(37 * i % 101 - 50) / 16;
    return (struct tensor){DTYPE_FLOAT32, 1, {4100}, payload_copy_of(span_of(values, sizeof values))};
}

static double root_mean_square_error(const float *got, const float *expected, size_t count)
{
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += pow(got[i] - expected[i], 2) / (double)count;
    return sqrt(squares);
}

Test(codec, decodes_hiveminds_bytes_exactly_and_encodes_as_well)
{
    size_t i, checked = 0;
    json_t *item;
    json_array_foreach (at(vectors_load("compression"), "cases"), i, item) {
        if (strcmp(text_at(item, "dtype"), "float32") != 0)
            continue;
        const char *name = arena_print(&test_arena, "%s of %s", text_at(item, "codec"), text_at(item, "input"));
        struct tensor ours = input_named(text_at(item, "input")), theirs = ours;
        const float *input = floats_of(&ours);
        size_t count = tensor_count(&ours);
        theirs.codec = (enum codec)text_choice_index(CODEC_NAMES, text_at(item, "codec"));
        theirs.data = payload_copy_of(hex_at(item, "buffer"));
        cr_assert_eq(tensor_bytes(&theirs), theirs.data->size, "%s", name);
        const float *decoded = floats_of(&theirs), *expected = json_object_get(json_object_get(item, "decoded"), "hex")
                                                                   ? floats_at(item, "decoded")
                                                                   : NULL;
        for (size_t j = 0; expected && j < count; j++)
            cr_assert(decoded[j] == expected[j] || (isnan(decoded[j]) && isnan(expected[j])), "%s, value %zu", name, j);
        cr_assert(tensor_encode(&ours, theirs.codec));
        if (strcmp(text_at(item, "input"), "nonfinite") == 0)
            cr_expect(floats_of(&ours)[0] == decoded[0] && floats_of(&ours)[1] == decoded[1] &&
                          isnan(floats_of(&ours)[2]),
                      "%s", name);
        else if (theirs.codec == CODEC_NONE || theirs.codec == CODEC_FLOAT16)
            expect_payload(payload_retain(ours.data), hex_at(item, "buffer"), name);
        else
            cr_expect_leq(root_mean_square_error(floats_of(&ours), input, count),
                          1.05 * root_mean_square_error(decoded, input, count) + 1e-7, "%s", name);
        payload_release(ours.data);
        payload_release(theirs.data);
        checked++;
    }
    cr_assert_geq(checked, 18);
}

Test(codec, keeps_large_tensors_zeros_and_empty_ones)
{
    static const double ERRORS[CODEC_COUNT] = {0, 2e-4, 2e-4, 5e-3, 5e-3, 8e-3};
    static const size_t ROWS[] = {0, 1, 301};
    for (enum codec codec = 0; codec < CODEC_COUNT; codec++) {
        for (size_t i = 0; i < COUNT_OF(ROWS); i++) {
            uint8_t *bytes;
            size_t count = ROWS[i] * 1027;
            struct tensor tensor = tensor_matrix(ROWS[i], 1027, payload_allocate(count * sizeof(float), &bytes));
            random_floats(&(struct random){i}, (float *)(void *)bytes, count, i == 1 ? 0 : 1);
            const float *input = floats_of(&tensor);
            cr_assert(tensor_encode(&tensor, codec) && tensor.data->size == tensor_bytes(&tensor));
            cr_expect_leq(root_mean_square_error(floats_of(&tensor), input, count), i == 2 ? ERRORS[codec] : 0,
                          "codec %d, %zu rows", codec, ROWS[i]);
            payload_release(tensor.data);
        }
    }
}

// A single value takes the scalar path, and eight take the processor's vector instructions, where it has them.
Test(codec, both_ways_to_halves_give_the_same_bits)
{
    struct random random = {1};
    for (uint32_t round = 0; round < 300000; round++) {
        uint16_t halves[8] = {(uint16_t)round}, alone;
        float values[8], value;
        halves_to_floats(values, (uint8_t *)halves, 8);
        halves_to_floats(&value, (uint8_t *)halves, 1);
        bool same = span_equal(span_of(values, sizeof value), span_of(&value, sizeof value));
        uint32_t bits = (uint32_t)random_next(&random) & (round % 2 ? ~0U : ~0xfffU); // half of them are ties
        memcpy(values, &bits, sizeof bits);
        halves_from_floats((uint8_t *)halves, values, 8);
        halves_from_floats((uint8_t *)&alone, values, 1);
        if (!same || halves[0] != alone)
            cr_assert_fail("half %04x or float %08x", round & 0xffff, bits);
    }
}

static const char *fault_in(const char *header, size_t data_bytes)
{
    struct buffer bytes = {0};
    struct tensor_file file;
    struct error error = {""};
    buffer_append(&bytes, span_of(&(uint64_t){strlen(header)}, sizeof(uint64_t)));
    buffer_print(&bytes, "%s%*s", header, (int)data_bytes, "");
    struct payload *contents = payload_copy_of(buffer_span(&bytes));
    tensor_file_parse(&file, contents, &error);
    tensor_file_free(&file);
    payload_release(contents);
    buffer_free(&bytes);
    return arena_print(&test_arena, "%s", error.message);
}

Test(safetensors, a_damaged_file_says_what_is_wrong)
{
#define ENTRY(type, shape, offsets)                                                                                    \
    "{\"w\": {\"dtype\": \"" type "\", \"shape\": " shape ", \"data_offsets\": " offsets "}}"
    cr_assert_str_eq(fault_in(ENTRY("BF16", "[2, 2]", "[0, 8]"), 8), "");
    expect_contains(fault_in(ENTRY("BF16", "[2, 2]", "[0, 8]"), 7), "cut short");
    expect_contains(fault_in(ENTRY("F32", "[2, 2]", "[0, 8]"), 8), "do not fit float32 [2, 2]");
    expect_contains(fault_in(ENTRY("F32", "[4000000000, 4000000000, 4000000000]", "[0, 0]"), 8), "do not fit");
    expect_contains(fault_in(ENTRY("F32", "[-1]", "[0, 8]"), 8), "shape");
    expect_contains(fault_in(ENTRY("F8_E4M3", "[9]", "[0, 8]"), 8), "do not fit");
    expect_contains(fault_in(ENTRY("F4", "[16]", "[0, 8]"), 7), "cut short");
    expect_contains(fault_in("{\"w\": ", 0), "damaged");
    expect_contains(fault_in("", 0), "not a safetensors file");
}

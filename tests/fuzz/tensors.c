// Fuzzes tensors from the wire, with their codecs, and from safetensors files.
#include "compute/parts.h"
#include "compute/safetensors.h"
#include "net/moe/messages.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>
#include <stdlib.h>

enum mode {
    FROM_MESSAGE, // the input is an ExpertRequest
    FROM_BYTES,   // the input is the data of a tensor
    FROM_VALUES,  // the input is float32 values, which go through a codec and back
    MODES
};

static void decode(const struct tensor *tensor)
{
    struct error error;
    REQUIRE(tensor->data->size == tensor_bytes(tensor) && tensor_describe(tensor).text[0]);
    struct payload *decoded = tensor_decode(tensor, &error);
    REQUIRE(!decoded || decoded->size == tensor_count(tensor) * sizeof(float));
    payload_release(decoded);
    struct tensor plain = *tensor;
    payload_retain(plain.data);
    REQUIRE(!tensor_to_plain(&plain, &error) || plain.data->size == tensor_count(tensor) * dtype_bytes(tensor->dtype));
    REQUIRE(plain.data->size == tensor_bytes(&plain));
    payload_release(plain.data);
}

static void read_message(struct span input, size_t slice_bytes)
{
    struct payload *message = fuzz_payload(input, slice_bytes);
    struct tensor_reader reader = {.limit_bytes = 64 * MIB};
    struct error error;
    char uid[EXPERT_UID_MAX_BYTES];
    if (moe_read(message, uid, &reader, &error) && tensor_reader_finish(&reader, &error))
        for (size_t i = 0; i < reader.list.count; i++)
            decode(&reader.list.items[i]);
    tensor_reader_clear(&reader);
    payload_release(message);
}

static void decode_bytes(struct span input, enum codec codec)
{
    uint32_t rows = fuzz_take_byte(&input) % 8, columns = fuzz_take_byte(&input);
    struct tensor tensor = {DTYPE_FLOAT32, 2, {rows, columns}, .codec = codec};
    uint8_t *bytes;
    tensor.data = payload_allocate(tensor_bytes(&tensor), &bytes);
    for (size_t i = 0; i < tensor.data->size; i++)
        bytes[i] = i < input.size ? input.data[i] : 0;
    decode(&tensor);
    payload_release(tensor.data);
}

static void encode_values(struct span input, enum codec codec)
{
    size_t columns = fuzz_take_byte(&input) + 1U, rows = input.size / sizeof(float) / columns;
    struct tensor tensor = tensor_matrix(rows, columns, NULL);
    tensor.data = payload_copy_of(fuzz_take_piece(&input, tensor_bytes(&tensor)));
    struct error error;
    REQUIRE(tensor_encode(&tensor, codec));
    struct payload *decoded = tensor_decode(&tensor, &error);
    REQUIRE(decoded && decoded->size == rows * columns * sizeof(float));
    payload_release(decoded);
    payload_release(tensor.data);
}

static void run_codecs(struct span input)
{
    uint8_t first = fuzz_take_byte(&input), variant = first / MODES;
    if (first % MODES == FROM_MESSAGE)
        read_message(input, 7 * variant + 3U);
    else
        (first % MODES == FROM_BYTES ? decode_bytes : encode_values)(input, (enum codec)(variant % CODEC_COUNT));
}

static void write_codec_seeds(void)
{
    static const float VALUES[] = {1, -2.5F, 0, 1e-30F, 7e4F, INFINITY};
    for (int codec = 0; codec < CODEC_COUNT; codec++) {
        struct tensor_list list = {{tensor_matrix(2, 2, payload_copy_of(span_of(VALUES, 4 * sizeof(float))))}, 1};
        REQUIRE(tensor_encode(list.items, (enum codec)codec));
        list.items[0].dtype = codec % 2 ? DTYPE_FLOAT32 : DTYPE_BFLOAT16;
        list.items[0].is_wide = codec == CODEC_NONE;
        struct payload *message = moe_write("e.0", &list);
        struct rope seed = {0};
        rope_append_payload(&seed, message);
        fuzz_add_seed_of_rope(FROM_MESSAGE + 10 * MODES, &seed);
        rope_append_copy(&seed, span_of("\2\2", 2));
        rope_append_payload(&seed, list.items[0].data);
        fuzz_add_seed_of_rope((uint8_t)(FROM_BYTES + codec * MODES), &seed);
        rope_append_copy(&seed, span_of("\2", 1));
        rope_append_copy(&seed, span_of(VALUES, sizeof VALUES));
        fuzz_add_seed_of_rope((uint8_t)(FROM_VALUES + codec * MODES), &seed);
        payload_release(message);
        tensor_list_clear(&list);
    }
}

const struct fuzz_target FUZZ_CODECS = {"codecs", run_codecs, write_codec_seeds};

enum {
    WHOLE_FILE,
    HEADER_ONLY, // the length and some data are added, so that the header can grow and shrink
};

static void run_safetensors(struct span input)
{
    struct buffer bytes = {0};
    bool is_header = fuzz_take_byte(&input) % 2 == HEADER_ONLY;
    buffer_append(&bytes, span_of(&(uint64_t){input.size}, is_header ? sizeof(uint64_t) : 0));
    buffer_append(&bytes, input);
    buffer_append(&bytes, span_of((uint8_t[64]){1, 2, 3}, is_header ? 64 : 0));
    struct payload *contents = payload_copy_of(buffer_span(&bytes));
    struct tensor_file file;
    struct error error = {""};
    bool parsed = tensor_file_parse(&file, contents, &error);
    REQUIRE(parsed || error.message[0]);
    for (size_t i = 0; parsed && i < file.tensors.count; i++)
        decode(tensor_file_find(&file, file.tensors.items[i].name));
    tensor_file_free(&file);
    payload_release(contents);
    buffer_free(&bytes);
}

static void write_safetensors_seeds(void)
{
    fuzz_add_seed(HEADER_ONLY, span_of_text("{\"__metadata__\":{\"a\":\"b\"},"
                                            "\"w\":{\"dtype\":\"F32\",\"shape\":[2,2],\"data_offsets\":[0,16]},"
                                            "\"b\":{\"dtype\":\"BF16\",\"shape\":[],\"data_offsets\":[16,18]},"
                                            "\"m\":{\"dtype\":\"I64\",\"shape\":[0,9],\"data_offsets\":[18,18]}}"));
    struct buffer file = {0};
    struct error error;
    REQUIRE(buffer_read_file(&file, SOURCE_DIR "/tests/compute/checkpoint_format_1.safetensors", MIB, &error));
    fuzz_add_seed(WHOLE_FILE, buffer_span(&file));
    buffer_free(&file);
}

const struct fuzz_target FUZZ_SAFETENSORS = {"safetensors", run_safetensors, write_safetensors_seeds};

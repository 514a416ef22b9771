// Tensor compression: hivemind's six codecs (its CompressionType) for float32 values. Each gives the same bytes on
// every machine.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The values of `enum codec` are sent on the wire: do not renumber. The names are in the same order.
#define CODEC_NAMES "none|meanstd_16bit|float16|quantile_8bit|uniform_8bit|blockwise_8bit"
enum codec {
    CODEC_NONE,
    CODEC_MEANSTD_16BIT,
    CODEC_FLOAT16,
    CODEC_QUANTILE_8BIT,
    CODEC_UNIFORM_8BIT,
    CODEC_BLOCKWISE_8BIT,
    CODEC_COUNT,
};

// `row_length` is the size of the last axis, which divides `count`. The bytes need no alignment.
size_t codec_bytes(enum codec codec, size_t count, size_t row_length);
void codec_encode(enum codec codec, uint8_t *bytes, const float *values, size_t count, size_t row_length);
// Returns false if a header inside the bytes is wrong.
bool codec_decode(enum codec codec, float *values, const uint8_t *bytes, size_t count, size_t row_length);

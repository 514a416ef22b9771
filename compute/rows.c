#include "compute/rows.h"

void rows_encode(struct tensor *matrix, size_t full_width, enum codec codec)
{
    if (!full_width) {
        tensor_encode(matrix, codec);
        return;
    }
    struct payload *values = matrix->data;
    const float *probes = (const float *)(const void *)slice_span(values->slices).data;
    matrix->shape[1] = (uint32_t)full_width;
    matrix->codec = codec;
    matrix->data =
        payload_of_block(block_shadow_of_rows(tensor_bytes(matrix), probes, matrix->shape[0]), tensor_bytes(matrix));
    payload_release(values);
}

struct payload *rows_decode(const struct tensor *matrix, size_t full_width)
{
    struct error ignored;
    if (!full_width)
        return tensor_decode(matrix, &ignored);
    const float *probes = payload_probes(matrix->data);
    size_t rows = matrix->shape[0];
    return probes && matrix->data->slices[0].block->probe_rows == rows
               ? payload_copy_of(span_of(probes, rows * SHADOW_PROBES * sizeof *probes))
               : NULL;
}

// SparseLoCo's messages (arXiv 2508.15706): the largest values of each chunk of a tensor, with two bits each.
//
// A message covers a run of chunks. It has the tensor's four levels as float32, and then 14 bits for each entry, packed
// from the lowest bit on: 12 of its index, and above them 2 of its level. It is padded to a multiple of four bytes.
#pragma once

#include "compute/operations.h"
#include "compute/tensor.h"

#define SPARSE_LEVELS 4

// All chunks of a tensor: tiles of 64 x 64 for a matrix, and else runs of CHUNK_VALUES.
struct chunks sparse_chunks_of(const struct tensor *tensor, unsigned k);
size_t sparse_message_bytes(const struct chunks *chunks);

// The arrays are laid out as for struct top_k. Finds the levels for all of a tensor's chunks, and gives each entry's.
void sparse_quantize(const struct chunks *chunks, const float *kept, float levels[SPARSE_LEVELS], uint8_t *codes);
void sparse_write(uint8_t *message, const struct chunks *chunks, const float levels[SPARSE_LEVELS],
                  const uint16_t *indices, const uint8_t *codes);
// Any bytes of the right size can be read.
void sparse_read(const uint8_t *message, const struct chunks *chunks, uint16_t *indices, float *values);

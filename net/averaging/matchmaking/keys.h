// The group bits and the schema hash, which decide who meets whom. Both must equal hivemind's, bit for bit.
#pragma once

#include "base/digest.h"
#include "compute/tensor.h"

#define GROUP_BITS_MAX 64

bool group_bits_check(const char *bits, struct error *error);
// Moshpit's regrouping: each member draws another number from the group's id and shifts it into its bits, a text of
// '0' and '1', so that the members meet other peers next time. A `target_size` of 0 means no limit.
void group_bits_advance(char *bits, struct span group_id, size_t member, size_t member_count, size_t target_size);
// hivemind's compute_schema_hash, for float32 tensors of these shapes.
void schema_hash(uint8_t hash[SHA1_BYTES], const struct tensor *tensors, size_t count, bool requires_grad);

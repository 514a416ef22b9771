// Reads the test vectors in tests/vectors, and compares results with them. Returned values live until the test ends.
#pragma once

#include "base/json.h"
#include "compute/tensor.h"

#include <criterion/criterion.h>

json_t *vectors_load(const char *name);
// Returns the item of the list that has this "name".
json_t *vectors_named(const json_t *list, const char *name);
// Looks up a path such as "fields.peer.node_id" or "inputs.0", which must exist.
json_t *at(const json_t *value, const char *path);
const char *text_at(const json_t *value, const char *path);
double number_at(const json_t *value, const char *path);
struct span hex_at(const json_t *value, const char *path);
// The caller releases the tensor's data.
struct tensor tensor_at(const json_t *value, const char *path);
const float *floats_at(const json_t *value, const char *path);
// Returns the tensor's decoded values.
const float *floats_of(const struct tensor *tensor);
double largest_difference(const struct tensor *a, const struct tensor *b);
void expect_tensor(const struct tensor *got, const json_t *value, const char *path, double tolerance);
// Converts a value in the vectors' notation to msgpack.
struct span packed(const json_t *value);

void expect_bytes(struct span got, struct span expected, const char *what);
// Releases `got`.
void expect_payload(struct payload *got, struct span expected, const char *what);
// Allocate here whatever should live until the test ends.
extern struct arena test_arena;

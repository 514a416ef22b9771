// The safetensors file format: a length, a JSON header, and the tensors' bytes.
#pragma once

#include "base/buffer.h"
#include "base/memory.h"
#include "compute/tensor.h"

#include <jansson.h>

struct named_tensor {
    char *name;
    struct tensor tensor;
    // The header's entry, if `struct tensor` cannot describe its type or shape. `tensor` then has its bytes, as uint8.
    json_t *foreign;
};

// Owns its names, data and metadata. Zero-initialize it for an empty file.
struct tensor_file {
    ARRAY(struct named_tensor) tensors; // sorted by name, if they were read from a file
    json_t *metadata;                   // an object of strings, or NULL
};

// Copies the name, and takes over the reference to the tensor's data.
void tensor_file_add(struct tensor_file *file, const char *name, struct tensor tensor);
// Returns NULL if there is no tensor of that name.
const struct tensor *tensor_file_find(const struct tensor_file *file, const char *name);
// Adds a tensor of another file, with its own references to the data.
void tensor_file_share(struct tensor_file *file, const struct named_tensor *other);
void tensor_file_sort(struct tensor_file *file);
void tensor_file_free(struct tensor_file *file);

// Sets the tensor's rank and shape from a list of lengths.
bool tensor_read_json_shape(struct tensor *tensor, const json_t *shape, struct error *error);
// The tensors share the bytes of `contents`. Call tensor_file_free after a failure too.
bool tensor_file_parse(struct tensor_file *file, const struct payload *contents, struct error *error);
bool tensor_file_read(struct tensor_file *file, const char *path, struct error *error);
// The tensors get no data, and the file may end after its header.
bool tensor_file_read_header(struct tensor_file *file, const char *path, struct error *error);
// The write is atomic: even if it is interrupted, a reader finds either the whole old file or the whole new one.
bool tensor_file_write(const struct tensor_file *file, const char *path, struct error *error);

// Reads and writes a safetensors model for `real average`, with its floating-point tensors as float32 for the averager.
#pragma once

#include "api/apiary.h"
#include "base/digest.h"
#include "compute/model_folder.h"

struct averaged_values {
    struct payload *floats;
    bool is_mask; // they stand in for a mask of infinities, which is written back as it was read
};

// Zero-initialize it before model_file_read.
struct model_file {
    struct tensor_file file;
    struct model_folder folder;   // empty if a single file was read
    ARRAY(apiary_tensor) tensors; // the tensors to average, as float32, ordered by name
    ARRAY(struct averaged_values) values;
    uint8_t names_digest[SHA1_BYTES];
    struct arena arena;
};

// Whether a tensor of the file is among those to average.
bool model_file_averages(const struct tensor *tensor);
// Whether the result is a folder like the one that was read. A name that ends in .safetensors asks for a single file.
bool model_file_writes_folder(const char *read_path, const char *written_path);
// Call model_file_free after a failure too.
bool model_file_read(struct model_file *model, const char *path, struct error *error);
// These two give only shapes, from a safetensors file's header or from a JSON list such as [[768, 3072], [3072]].
bool model_file_read_header(struct model_file *model, const char *path, struct error *error);
bool model_file_read_shapes(struct model_file *model, const char *path, struct error *error);
// Writes the current values, converted back to their original types. The other tensors and the metadata are unchanged.
bool model_file_write(struct model_file *model, const char *path, struct error *error);
void model_file_free(struct model_file *model);

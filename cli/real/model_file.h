// A safetensors file, with its floating-point tensors laid out for an averager.
#pragma once

#include "api/apiary.h"
#include "base/digest.h"
#include "compute/safetensors.h"

// All zeros is an empty one.
struct model_file {
    struct tensor_file file;
    ARRAY(apiary_tensor) tensors; // by name, as float32
    ARRAY(struct payload *) values;
    uint8_t names_digest[SHA1_BYTES];
    struct arena arena;
};

// Call model_file_free after a failure too.
bool model_file_read(struct model_file *model, const char *path, struct error *error);
// The values as they are now, in the types that they came in; the other tensors and the metadata as they were.
bool model_file_write(struct model_file *model, const char *path, struct error *error);
void model_file_free(struct model_file *model);

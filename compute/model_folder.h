// A model as it is published: a folder with one safetensors file, or with shards and their index,
// model.safetensors.index.json, beside files such as config.json.
#pragma once

#include "base/arena.h"
#include "compute/safetensors.h"

struct model_shard {
    const char *name;
    json_t *metadata;
    json_t *tensors; // an object whose keys are the names of its tensors
};

// Where the tensors came from. Zero-initialize it.
struct model_folder {
    const char *path, *index_name; // the second is NULL without an index
    ARRAY(struct model_shard) shards;
    struct arena arena;
};

// Whether the path is that of a folder or of an index.
bool is_model_folder(const char *path);
// Reads all shards into one file, sorted by name, so that the split makes no difference. Free both after a failure too.
bool model_folder_read(struct model_folder *folder, struct tensor_file *file, const char *path, bool with_data,
                       struct error *error);
// Writes a new folder, whole or not at all, with the same shards and copies of the other files. It leaves out
// subfolders and other files of weights, which would be stale, and appends their names to `left_out`.
bool model_folder_write(const struct model_folder *folder, const struct tensor_file *file, const char *path,
                        struct buffer *left_out, struct error *error);
void model_folder_free(struct model_folder *folder);

#include "compute/model_folder.h"

#include "base/files.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define INDEX_SUFFIX ".safetensors.index.json"
#define INDEX_MAX_BYTES (100 * MIB)
#define WEIGHTS_PATTERN "*.@(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|onnx|onnx_data|tflite|index.json)"

static bool is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool is_model_folder(const char *path)
{
    return is_folder(path) || fnmatch("*" INDEX_SUFFIX, path, 0) == 0;
}

// Returns the sorted names that match, without hidden ones. The list ends with NULL.
static const char **names_in(struct arena *arena, const char *path, const char *pattern)
{
    struct dirent **entries = NULL;
    int total = scandir(path, &entries, NULL, alphasort);
    const char **names = ARENA_ARRAY(arena, const char *, (size_t)MAX(total, 0) + 1), **next = names;
    for (int i = 0; i < total; i++) {
        if (fnmatch(pattern, entries[i]->d_name, FNM_PERIOD) == 0)
            *next++ = arena_print(arena, "%s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

static struct model_shard *find_shard(const struct model_folder *folder, const char *name)
{
    for (size_t i = 0; i < folder->shards.count; i++)
        if (strcmp(folder->shards.items[i].name, name) == 0)
            return &folder->shards.items[i];
    return NULL;
}

static bool read_shard(struct model_folder *folder, struct tensor_file *file, const char *name, bool with_data,
                       struct error *error)
{
    struct tensor_file own;
    const char *path = arena_print(&folder->arena, "%s/%s", folder->path, name);
    bool read = (with_data ? tensor_file_read : tensor_file_read_header)(&own, path, error);
    struct model_shard shard = {arena_print(&folder->arena, "%s", name), json_incref(own.metadata), json_object()};
    for (size_t i = 0; read && i < own.tensors.count; i++) {
        json_object_set_new(shard.tensors, own.tensors.items[i].name, json_true());
        tensor_file_share(file, &own.tensors.items[i]);
    }
    *ARRAY_APPEND(folder->shards) = shard;
    file->metadata = file->metadata ? file->metadata : json_incref(own.metadata);
    tensor_file_free(&own);
    return read;
}

static bool read_mapped(struct model_folder *folder, struct tensor_file *file, json_t *map, bool with_data,
                        struct error *error)
{
    const char *tensor;
    json_t *value;
    json_object_foreach (map, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || strchr(name, '/'))
            return FAIL(error, "the shard of %.100s must be a file beside the index", tensor);
        if (!find_shard(folder, name) && !read_shard(folder, file, name, with_data, error))
            return false;
        if (!json_object_get(find_shard(folder, name)->tensors, tensor))
            return FAIL(error, "it puts %.100s into %s, which has no such tensor", tensor, name);
    }
    return json_object_size(map) > 0 || FAIL(error, "it has no weight_map");
}

static bool read_index(struct model_folder *folder, struct tensor_file *file, bool with_data, struct error *error)
{
    const char *path = arena_print(&folder->arena, "%s/%s", folder->path, folder->index_name);
    struct buffer text = {0};
    json_error_t problem;
    json_t *index = NULL;
    bool read = buffer_read_file(&text, path, INDEX_MAX_BYTES, error);
    if (read) {
        text_decode_file(&text);
        index = json_loads(buffer_text(&text), 0, &problem);
        read = index ? read_mapped(folder, file, json_object_get(index, "weight_map"), with_data, error)
                     : FAIL(error, "line %d is not JSON: %s", problem.line, problem.text);
        read = read || FAIL_WITHIN(error, "%s", path);
    }
    json_decref(index);
    buffer_free(&text);
    return read;
}

// Takes the usual name, or else the only one of its kind. Gives NULL if there is none.
static bool choose(struct model_folder *folder, const char *suffix, const char **name, struct error *error)
{
    const char **usual = names_in(&folder->arena, folder->path, arena_print(&folder->arena, "model%s", suffix));
    const char **names =
        *usual ? usual : names_in(&folder->arena, folder->path, arena_print(&folder->arena, "*%s", suffix));
    *name = names[0];
    return !names[0] || !names[1] ||
           FAIL(error, "%s has both %s and %s; name the file or the index to use", folder->path, names[0], names[1]);
}

static bool read_folder(struct model_folder *folder, struct tensor_file *file, bool with_data, struct error *error)
{
    const char *name;
    if (!folder->index_name && !choose(folder, INDEX_SUFFIX, &folder->index_name, error))
        return false;
    if (folder->index_name)
        return read_index(folder, file, with_data, error);
    if (!choose(folder, ".safetensors", &name, error))
        return false;
    if (name && fnmatch("*-[0-9]*-of-[0-9]*", name, 0) == 0)
        return FAIL(error, "%s has the shard %s, but no model" INDEX_SUFFIX, folder->path, name);
    return name ? read_shard(folder, file, name, with_data, error)
                : FAIL(error, "%s has neither model.safetensors nor model" INDEX_SUFFIX, folder->path);
}

bool model_folder_read(struct model_folder *folder, struct tensor_file *file, const char *path, bool with_data,
                       struct error *error)
{
    *file = (struct tensor_file){0};
    char *copy = arena_print(&folder->arena, "%s", path);
    folder->index_name = is_folder(path) ? NULL : basename(arena_print(&folder->arena, "%s", path));
    folder->path = folder->index_name ? dirname(copy) : copy;
    if (!read_folder(folder, file, with_data, error))
        return false;
    tensor_file_sort(file);
    for (size_t i = 1; i < file->tensors.count; i++)
        if (strcmp(file->tensors.items[i - 1].name, file->tensors.items[i].name) == 0)
            return FAIL(error, "%s: two shards have the tensor %.100s", path, file->tensors.items[i].name);
    return true;
}

static bool write_shard(const struct model_shard *shard, const struct tensor_file *file, const char *path,
                        struct error *error)
{
    struct tensor_file own = {.metadata = json_incref(shard->metadata)};
    for (size_t i = 0; i < file->tensors.count; i++)
        if (json_object_get(shard->tensors, file->tensors.items[i].name))
            tensor_file_share(&own, &file->tensors.items[i]);
    bool written = tensor_file_write(&own, path, error);
    tensor_file_free(&own);
    return written;
}

static bool copy_file(const char *from, const char *to, struct error *error)
{
    struct payload *contents = file_read_whole(from, error);
    struct span bytes = contents && contents->size ? slice_span(contents->slices) : (struct span){0};
    bool copied = contents && file_replace(to, &bytes, 1, error);
    payload_release(contents);
    return copied;
}

static bool fill(const struct model_folder *folder, const struct tensor_file *file, const char *path,
                 struct buffer *left_out, struct arena *arena, struct error *error)
{
    for (size_t i = 0; i < folder->shards.count; i++)
        if (!write_shard(&folder->shards.items[i], file,
                         arena_print(arena, "%s/%s", path, folder->shards.items[i].name), error))
            return false;
    for (const char **name = names_in(arena, folder->path, "*"); *name; name++) {
        const char *from = arena_print(arena, "%s/%s", folder->path, *name);
        bool is_index = folder->index_name && strcmp(*name, folder->index_name) == 0;
        struct stat status;
        if (find_shard(folder, *name) || strcmp(*name, strrchr(path, '/') + 1) == 0)
            continue;
        if (stat(from, &status) != 0 || !S_ISREG(status.st_mode) ||
            (!is_index && fnmatch(WEIGHTS_PATTERN, *name, FNM_EXTMATCH) == 0))
            buffer_print(left_out, "%s%s", left_out->size ? ", " : "", *name);
        else if (!copy_file(from, arena_print(arena, "%s/%s", path, *name), error))
            return false;
    }
    return true;
}

bool model_folder_write(const struct model_folder *folder, const struct tensor_file *file, const char *path,
                        struct buffer *left_out, struct error *error)
{
    struct arena arena = {0};
    const char *partial = arena_print(&arena, "%s/%s.partial-%d", dirname(arena_print(&arena, "%s", path)),
                                      basename(arena_print(&arena, "%s", path)), (int)getpid());
    bool is_full = folder_create(partial, error) && fill(folder, file, partial, left_out, &arena, error);
    if (!is_full) {
        for (const char **name = names_in(&arena, partial, "*"); *name; name++)
            unlink(arena_print(&arena, "%s/%s", partial, *name));
        rmdir(partial);
    }
    bool written = is_full && (rename(partial, path) == 0 ||
                               FAIL(error, "cannot write %s: %s; the result is in %s", path, strerror(errno), partial));
    arena_free(&arena);
    return written;
}

void model_folder_free(struct model_folder *folder)
{
    for (size_t i = 0; i < folder->shards.count; i++) {
        json_decref(folder->shards.items[i].metadata);
        json_decref(folder->shards.items[i].tensors);
    }
    free(folder->shards.items);
    arena_free(&folder->arena);
}

#include "compute/device_choice.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/text.h"
#include "compute/cuda/module.h"

#include <ctype.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

static const char NUMBERED[] = "cuda:";

static bool is_numbered(const char *text)
{
    return strncasecmp(text, NUMBERED, strlen(NUMBERED)) == 0;
}

// Parses "cuda:0,1" or "cuda:0,cuda:1".
static bool parse_numbers(struct device_choice *choice, const char *text, struct error *error)
{
    char *end;
    for (const char *next = text;; next = end + 1) {
        next += strspn(next, " ");
        next += is_numbered(next) ? strlen(NUMBERED) : 0;
        long index = strtol(next, &end, 10);
        if (!isdigit((unsigned char)*next) || (*end && *end != ',') || index > INT_MAX)
            return FAIL(error, "\"%s\" names no GPU: write its number, as in cuda:0, or several, as in cuda:0,1", text);
        for (size_t i = 0; i < choice->index_count; i++)
            if (choice->indices[i] == index)
                return FAIL(error, "\"%s\" names GPU %ld twice", text, index);
        if (choice->index_count == CHOSEN_GPUS_MAX)
            return FAIL(error, "one process takes %d GPUs at most", CHOSEN_GPUS_MAX);
        choice->indices[choice->index_count++] = (int)index;
        if (!*end)
            return true;
    }
}

bool device_choice_parse(struct device_choice *choice, const char *text, struct error *error)
{
    int kind = CHOOSE_CUDA;
    if (!is_numbered(text) && !text_choose("auto|cpu|cuda", text, &kind, error))
        return false;
    *choice = (struct device_choice){kind};
    return !is_numbered(text) || parse_numbers(choice, text, error);
}

bool device_choice_set_precision(struct device_choice *choice, const char *text, struct error *error)
{
    int precision = PRECISION_FP32;
    if (text && !text_choose(PRECISION_NAMES, text, &precision, error))
        return FAIL_WITHIN(error, "--precision");
    choice->precision = precision;
    return choice->kind != CHOOSE_CPU || precision == PRECISION_FP32 ||
           FAIL(error, "--precision %s is for a GPU; the CPU computes in fp32", text);
}

static bool exists_beside(struct buffer *path, const char *file, const char *folder)
{
    const char *name = strrchr(file, '/');
    path->size = 0;
    buffer_print(path, "%.*s/%s/" CUDA_MODULE_FILE, name ? (int)(name - file) : 0, file, folder);
    return name && access(buffer_text(path), F_OK) == 0;
}

// The module lies in lib/apiary, in the build folder and when installed. This code is in a program in bin, or in a
// library that lies in lib or in a folder within it. In the wheel, the module lies beside the library and above bin.
// The library comes first, since the program may be /usr/bin/python3, and /usr may hold another Apiary.
static bool find_module(struct buffer *path)
{
    char program[PATH_MAX] = {0};
    Dl_info library;
    return (dladdr(NUMBERED, &library) && library.dli_fname[0] == '/' &&
            (exists_beside(path, library.dli_fname, "apiary") || exists_beside(path, library.dli_fname, "../apiary") ||
             exists_beside(path, library.dli_fname, "."))) ||
           (readlink("/proc/self/exe", program, sizeof program - 1) > 0 &&
            (exists_beside(path, program, "../lib/apiary") || exists_beside(path, program, "..")));
}

// The module is never unloaded, since CUDA's own exit handlers live in it.
static cuda_open_fn *load_module(void **module, struct error *error)
{
    const char *named = getenv(CUDA_MODULE_VARIABLE);
    bool is_named = named && *named;
    struct buffer path = {0};
    cuda_open_fn *entry = NULL;
    // Look for the driver first: without one, the module would only say that the driver is too old.
    if (!is_named && !dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL))
        error_set(error, "no NVIDIA driver is installed (libcuda.so.1 was not found)");
    else if (!is_named && !find_module(&path))
        error_set(error, "this build has no CUDA module, since the CUDA toolkit was not found when it was made");
    else if (!(*module = dlopen(is_named ? named : buffer_text(&path), RTLD_NOW | RTLD_LOCAL)))
        error_set(error, "the CUDA module cannot be loaded: %s", dlerror());
    else if (!(*(void **)&entry = dlsym(*module, CUDA_MODULE_ENTRY)))
        error_set(error, "the CUDA module is damaged: %s", dlerror());
    buffer_free(&path);
    return entry;
}

struct device *device_open_gpus(struct device_choice choice, struct error *error)
{
    void *module = NULL;
    cuda_open_fn *open_gpu = load_module(&module, error);
    struct device *first = NULL, **link = &first;
    for (size_t i = 0; i < MAX(choice.index_count, 1); i++, link = &(*link)->next) {
        int index = choice.index_count ? choice.indices[i] : 0;
        if (!open_gpu || !(*link = open_gpu(DEVICE_INTERFACE_VERSION, index, choice.precision, error))) {
            if (choice.kind == CHOOSE_CUDA)
                error_prefix(error, "no usable GPU for cuda:%d", index);
            device_close(first);
            return NULL;
        }
        (*link)->module = module;
    }
    return first;
}

// The rate of an ffn's two matrix products and nothing else, in one library: bench_matmul LIBRARY ROWS HIDDEN SECONDS.
// The libraries are opened by name, since their symbols clash.
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/units.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

typedef int dnnl_sgemm_fn(char, char, int64_t, int64_t, int64_t, float, const float *, int64_t, const float *, int64_t,
                          float, float *, int64_t);
typedef void blas_sgemm_fn(const char *, const char *, const int *, const int *, const int *, const float *,
                           const float *, const int *, const float *, const int *, const float *, float *, const int *);

struct library {
    dnnl_sgemm_fn *dnnl;
    blas_sgemm_fn *blas;
};

// output = input weight^T, row-major. BLAS is column-major, and so computes its transpose.
static void multiply(struct library library, float *output, const float *input, const float *weight, int rows,
                     int inputs, int outputs)
{
    if (library.dnnl)
        library.dnnl('N', 'T', rows, outputs, inputs, 1, input, inputs, weight, inputs, 0, output, outputs);
    else
        library.blas("T", "N", &outputs, &rows, &inputs, &(float){1}, weight, &inputs, input, &inputs, &(float){0},
                     output, &outputs);
}

static float *random_matrix(size_t count)
{
    float *values = allocate_large(count * sizeof *values);
    if (!values)
        out_of_memory(count * sizeof *values);
    random_floats(&(struct random){count}, values, count, 0.1F);
    return values;
}

int main(int count, char **arguments)
{
    void *module = count == 5 ? dlopen(arguments[1], RTLD_NOW) : NULL;
    if (!module) {
        log_error("%s", count == 5 ? dlerror() : "usage: bench_matmul LIBRARY ROWS HIDDEN SECONDS");
        return EXIT_BAD_INPUT;
    }
    struct library library = {(dnnl_sgemm_fn *)dlsym(module, "dnnl_sgemm"), (blas_sgemm_fn *)dlsym(module, "sgemm_")};
    int rows = (int)strtol(arguments[2], NULL, 10), hidden = (int)strtol(arguments[3], NULL, 10);
    size_t row_floats = (size_t)rows * (size_t)hidden, weight_floats = 4 * (size_t)hidden * (size_t)hidden;
    float *input = random_matrix(row_floats), *inner = random_matrix(4 * row_floats),
          *output = random_matrix(row_floats);
    float *first = random_matrix(weight_floats), *second = random_matrix(weight_floats);
    int64_t started_ns = 0, duration_ns = to_ns(strtod(arguments[4], NULL)), passes = -1; // the first only warms up
    do {
        multiply(library, inner, input, first, rows, hidden, 4 * hidden);
        multiply(library, output, inner, second, rows, 4 * hidden, hidden);
        if (++passes == 0)
            started_ns = machine_monotonic_ns();
    } while (machine_monotonic_ns() - started_ns < duration_ns);
    printf("{\"samples_per_s\": %g}\n", (double)passes * rows / to_seconds(machine_monotonic_ns() - started_ns));
    return EXIT_DONE;
}

#include "compute/cuda/blas.h"

#include <pthread.h>
#include <stdlib.h>

#define CUDA_13 13000

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct blas_library functions;

static bool accept_blas(void *library, struct error *error)
{
    bool is_bound = true;
    BLAS_FUNCTIONS(LIBRARY_BIND)
    return is_bound;
}

static bool find(struct error *error)
{
    // A module that was built with CUDA 11 also accepts that toolkit's cuBLAS.
    static const char *const FILES[] = {"libcublas.so.13", "libcublas.so.12",
                                        CUDART_VERSION < 12000 ? "libcublas.so.11" : NULL, NULL};
    if (LIBRARY_IS_EMULATED(BLAS_VARIABLE)) {
        functions.path = "the emulation";
        return accept_blas(NULL, error);
    }
    // cuBLAS 13 would load with an older driver, and then fail to start.
    int driver_version = 0;
    cudaDriverGetVersion(&driver_version);
    struct library_search search = {"cuBLAS", BLAS_VARIABLE, FILES + (driver_version < CUDA_13), accept_blas};
    return library_find(&search, &functions.path, error);
}

const struct blas_library *blas_load(struct error *error)
{
    pthread_mutex_lock(&lock);
    bool is_loaded = functions.path || find(error);
    pthread_mutex_unlock(&lock);
    return is_loaded ? &functions : NULL;
}

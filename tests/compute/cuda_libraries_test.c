// Finding cuBLAS and NCCL at run time. The libraries here are made by the tests, and have one function.
#include "compute/cuda/libraries.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#define VARIABLE "APIARY_TEST_LIBRARY"
#define PACKAGES "lib/python3.11/site-packages/nvidia"

static struct error error;

TestSuite(cuda_libraries, .init = shell_enter, .fini = shell_leave);

static const char *here(const char *path)
{
    char folder[4096];
    return arena_print(&test_arena, "%s/%s", getcwd(folder, sizeof folder), path);
}

static void make_library(const char *folder, int version, const char *function)
{
    shell_output("mkdir -p %1$s && echo 'void %3$s(void) {}' | cc -x c - -shared -fPIC -Wl,-soname,libsample.so.%2$d "
                 "-o %1$s/libsample.so.%2$d",
                 folder, version, function);
}

static bool accept_sample(void *library, struct error *cause)
{
    void (*function)(void);
    return library_bind(library, "sample", &function, cause);
}

// Returns the path or the error. The library is unloaded again.
static const char *find(void)
{
    static const char *const FILES[] = {"libsample.so.13", "libsample.so.12", NULL};
    const char *path;
    if (!library_find(&(struct library_search){"Sample", VARIABLE, FILES, accept_sample}, &path, &error))
        return error.message;
    path = arena_print(&test_arena, "%s", path);
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    dlclose(library);
    dlclose(library);
    return path;
}

Test(cuda_libraries, are_found_in_toolkits_and_among_the_packages_of_python)
{
    static const char *const PLACES[][3] = {
        {"CUDA_HOME", "toolkit", "toolkit/lib64"},
        {"CONDA_PREFIX", "conda", "conda/lib"},
        {"VIRTUAL_ENV", "venv", "venv/" PACKAGES "/cublas/lib"},
        {"APIARY_PYTHON", "named/bin/python", "named/" PACKAGES "/cu13/lib"},
        {"PYTHONPATH", "target", "target/nvidia/cublas/lib"},
        {"PYTHONPATH", "run[1]", "run[1]/nvidia/cublas/lib"},
        {"HOME", "home", "home/.local/" PACKAGES "/cublas/lib"},
    };
    shell_output("mkdir -p named/bin usr/bin");
    for (size_t i = 0; i < COUNT_OF(PLACES); i++) {
        make_library(PLACES[i][2], 12, "sample");
        setenv(PLACES[i][0], here(PLACES[i][1]), 1);
        expect_contains(find(), arena_print(&test_arena, "%s/libsample.so.12", strchr(PLACES[i][2], '/')));
        unsetenv(PLACES[i][0]);
    }
    make_library("usr/lib/python3/dist-packages/nvidia/cublas/lib", 12, "sample");
    setenv("PATH", arena_print(&test_arena, "%s:usr/bin", getenv("PATH")), 1);
    expect_contains(find(), "there is no libsample.so.13 or libsample.so.12");
    setenv("PATH", arena_print(&test_arena, "%s::%s", getenv("PATH"), here("usr/bin")), 1);
    expect_contains(find(), "dist-packages/nvidia/cublas/lib/libsample.so.12");
}

Test(cuda_libraries, the_newer_is_preferred_unless_the_process_has_the_other)
{
    make_library("toolkit/lib", 12, "sample");
    make_library("venv/" PACKAGES "/cu13/lib", 13, "sample");
    make_library("elsewhere", 12, "sample");
    setenv("CUDA_HOME", here("toolkit"), 1);
    setenv("VIRTUAL_ENV", here("venv"), 1);
    expect_contains(find(), "cu13/lib/libsample.so.13");
    cr_assert(dlopen(here("elsewhere/libsample.so.12"), RTLD_NOW | RTLD_LOCAL));
    expect_contains(find(), "elsewhere/libsample.so.12");
}

Test(cuda_libraries, one_that_is_of_no_use_is_passed_over_or_named_with_the_reason)
{
    make_library("toolkit/lib", 13, "other");
    setenv("CUDA_HOME", here("toolkit"), 1);
    expect_contains(find(), "libsample.so.13: it has no function sample");
    make_library("toolkit/lib", 12, "sample");
    cr_expect_str_eq(find(), here("toolkit/lib/libsample.so.12"));
    setenv(VARIABLE, here("missing.so"), 1);
    expect_contains(find(), VARIABLE " names no usable Sample");
}

Test(cuda_libraries, a_gpu_without_cublas_is_refused_with_the_reason)
{
    emulated_gpu_install();
    make_library(".", 12, "cublasCreate_v2");
    expect_refusal(2, "APIARY_CUBLAS=./libsample.so.12 real --preset ffn_forward --device cuda",
                   "APIARY_CUBLAS names no usable cuBLAS: ./libsample.so.12: it has no function cublasDestroy_v2");
}

#define NCCL_RUN "real --preset transfer --sizes 4B --num_transfers 1 --tests latency_test --transports nccl"

Test(cuda_libraries, an_old_nccl_is_refused_with_its_version)
{
    emulated_gpu_install();
    expect_refusal(2, "APIARY_EMULATION='gpus=2 nccl_version=22501' " NCCL_RUN,
                   "this is NCCL 2.25.1, and Apiary needs 2.26");
    expect_refusal(2, "APIARY_EMULATION='gpus=2 nccl_version=2708' " NCCL_RUN, "this is NCCL 2.7.8");
}

Test(cuda_libraries, the_log_of_nccl_is_added_to_standard_error_and_truncates_nothing)
{
    emulated_gpu_install();
    setenv(EMULATION_VARIABLE, "gpus=2", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    static const char *const SETTINGS[] = {"", "NCCL_DEBUG_FILE=/dev/stderr"};
    for (size_t i = 0; i < COUNT_OF(SETTINGS); i++) {
        write_file("log", "an earlier line\n");
        cr_expect_null(strstr(shell_output("%s " NCCL_RUN " 2>>log", SETTINGS[i]), "NCCL INFO"));
        expect_contains(shell_output("cat log"), "an earlier line\n");
        expect_contains(shell_output("cat log"), "NCCL INFO");
    }
    expect_contains(shell_output("NCCL_DEBUG_FILE=own " NCCL_RUN " >/dev/null && cat own"), "NCCL INFO");
}

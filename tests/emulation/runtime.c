// The emulated CUDA runtime: the settings, the failures that they inject, and the calls about devices and errors.
#include "tests/emulation/runtime.h"

#include "base/memory.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

__attribute__((visibility("default"))) struct emulation apiary_emulation = {
    .gpus = 1, .memory_bytes = 16 * GIB, .nccl_version = 22602};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// By default a loaded module's thread-local variables are allocated with malloc. If such a block starts 16 bytes into a
// page, GCC 12's LeakSanitizer takes the bytes before it for an old glibc's header, and crashes on the address in them.
#define STATIC_TLS _Thread_local __attribute__((tls_model("initial-exec")))
static STATIC_TLS int current;
static STATIC_TLS cudaError_t last_error;

void rule_broken(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("emulated GPU: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

// Only these threads may wait for the whole GPU. Any other may be running an event loop.
void check_thread_may_block(const char *call)
{
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    if (strcmp(name, "apiary-cleanup") != 0 && strcmp(name, "apiary-pin") != 0 && strcmp(name, "apiary-device") != 0)
        rule_broken("%s may wait for the whole GPU, and was called on the thread \"%s\"", call, name);
}

static void apply_setting(const char *name, const char *value)
{
    struct emulation *settings = &apiary_emulation;
    double number = strtod(value, NULL);
    if (strcmp(name, "gpus") == 0)
        settings->gpus = (int)number;
    else if (strcmp(name, "memory_bytes") == 0)
        settings->memory_bytes = (size_t)number;
    else if (strcmp(name, "fail_at") == 0)
        settings->fail_at = (uint64_t)number;
    else if (strcmp(name, "lose_at") == 0)
        settings->lose_at = (uint64_t)number;
    else if (strcmp(name, "nccl_version") == 0)
        settings->nccl_version = (int)number;
    else if (strcmp(name, "prints_bytes") == 0)
        settings->prints_bytes = number != 0;
    else if (strcmp(name, "streams") == 0 && (strcmp(value, "eager") == 0 || strcmp(value, "late") == 0))
        settings->streams_are_eager = strcmp(value, "eager") == 0;
    else if (strcmp(name, "order") == 0 && strcmp(value, "forward") == 0)
        settings->order = ORDER_FORWARD;
    else if (strcmp(name, "order") == 0 && strcmp(value, "reversed") == 0)
        settings->order = ORDER_REVERSED;
    else if (strcmp(name, "order") == 0 && strcmp(value, "shuffled") == 0)
        settings->order = ORDER_SHUFFLED;
    else
        rule_broken(EMULATION_VARIABLE " has the unknown setting %s=%s", name, value);
}

__attribute__((constructor)) static void read_settings(void)
{
    const char *rest = getenv(EMULATION_VARIABLE);
    char name[32], value[32];
    for (int length; rest && sscanf(rest, " %31[^=]=%31s%n", name, value, &length) == 2; rest += length)
        apply_setting(name, value);
}

cudaError_t call_begin(void)
{
    struct emulation *state = &apiary_emulation;
    pthread_mutex_lock(&lock);
    state->calls++;
    return state->gpus == 0                                   ? cudaErrorNoDevice
           : state->lose_at && state->calls >= state->lose_at ? cudaErrorLaunchFailure
           : state->calls == state->fail_at                   ? cudaErrorUnknown
                                                              : cudaSuccess;
}

cudaError_t call_end(cudaError_t status)
{
    pthread_mutex_unlock(&lock);
    last_error = status ? status : last_error;
    return status;
}

int current_gpu(void)
{
    return current;
}

const char *cudaGetErrorString(cudaError_t status)
{
    static const char *const TEXTS[] = {
        [cudaSuccess] = "no error",
        [cudaErrorInvalidValue] = "invalid argument",
        [cudaErrorMemoryAllocation] = "out of memory",
        [cudaErrorInvalidConfiguration] = "invalid configuration argument",
        [cudaErrorInsufficientDriver] = "the driver is too old",
        [cudaErrorNoDevice] = "no CUDA-capable device is detected",
        [cudaErrorInvalidDevice] = "invalid device ordinal",
        [cudaErrorInvalidResourceHandle] = "invalid resource handle",
        [cudaErrorNotReady] = "device not ready",
        [cudaErrorLaunchFailure] = "unspecified launch failure",
        [cudaErrorUnknown] = "unknown error",
    };
    return TEXTS[status];
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t status = last_error;
    last_error = cudaSuccess;
    return status;
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    cudaError_t status = call_begin();
    if (!status)
        *count = apiary_emulation.gpus;
    return call_end(status);
}

static cudaError_t begin_with_index(int index)
{
    cudaError_t status = call_begin();
    return status ? status : index < 0 || index >= apiary_emulation.gpus ? cudaErrorInvalidDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index)
{
    cudaError_t status = begin_with_index(index);
    if (!status)
        *properties = (struct cudaDeviceProp){"emulated", apiary_emulation.memory_bytes, 9, 0};
    return call_end(status);
}

cudaError_t cudaSetDevice(int index)
{
    cudaError_t status = begin_with_index(index);
    current = status ? current : index;
    return call_end(status);
}

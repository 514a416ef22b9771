// Emulated NCCL: non-blocking communicators of two ranks, over a Unix socket. They advance only while they are asked
// for their state. As with NCCL at its worst, a peer that has died is not noticed: the wait for it never ends.
#include "base/memory.h"
#include "tests/emulation/runtime.h"

#include <nccl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define NAME_BYTES 40
// Unprotecting the GPU's memory is slow, so a transfer that has begun waits out pauses of up to this long.
#define PAUSE_TIMEOUT_MS 5

struct ncclComm {
    struct sockaddr_un address;
    int rank, gpu;
    int listener, socket;
    bool is_connected, sends;
    uint8_t *next;
    size_t left_bytes;
};

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclUnhandledCudaError ? "unhandled cuda error" : "unhandled system error";
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = apiary_emulation.nccl_version;
    return ncclSuccess;
}

// Logs as NCCL does: to standard output, or to a file that is truncated first.
static void log_line(const char *text)
{
    static FILE *file;
    const char *path = getenv("NCCL_DEBUG_FILE");
    if (!getenv("NCCL_DEBUG"))
        return;
    if (!file && !(path && (file = fopen(path, "w"))))
        file = stdout;
    fprintf(file, "NCCL INFO %s\n", text);
    fflush(file);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    static unsigned count;
    *id = (ncclUniqueId){{0}};
    snprintf(id->internal, NAME_BYTES, "emulated NCCL %d %u", (int)getpid(), count++);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    if (ranks != 2 || rank < 0 || rank >= ranks || config->blocking)
        rule_broken("the emulated NCCL has two ranks, and a call that blocks could hang");
    if (call_end(call_begin()))
        return ncclUnhandledCudaError;
    log_line("a communicator starts");
    struct ncclComm *made = *communicator = NEW(struct ncclComm);
    *made = (struct ncclComm){{AF_UNIX}, rank, current_gpu(), -1, -1};
    memcpy(made->address.sun_path + 1, id.internal, NAME_BYTES); // in the abstract namespace
    *(rank ? &made->socket : &made->listener) = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (rank == 0 && (bind(made->listener, (struct sockaddr *)&made->address, sizeof made->address) != 0 ||
                      listen(made->listener, 1) != 0))
        return ncclSystemError;
    return ncclInProgress;
}

static void advance(struct ncclComm *communicator)
{
    if (!communicator->is_connected && communicator->rank == 0)
        communicator->is_connected =
            (communicator->socket = accept4(communicator->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;
    else if (!communicator->is_connected)
        communicator->is_connected =
            connect(communicator->socket, (struct sockaddr *)&communicator->address, sizeof communicator->address) == 0;
    struct pollfd ready = {communicator->socket, communicator->sends ? POLLOUT : POLLIN};
    if (communicator->left_bytes == 0 || poll(&ready, 1, 0) != 1)
        return;
    memory_open(communicator->gpu);
    for (ssize_t step = 1; step > 0 && communicator->left_bytes > 0 && poll(&ready, 1, PAUSE_TIMEOUT_MS) == 1;) {
        step = communicator->sends ? send(ready.fd, communicator->next, communicator->left_bytes, MSG_NOSIGNAL)
                                   : recv(ready.fd, communicator->next, communicator->left_bytes, 0);
        communicator->next += MAX(step, 0);
        communicator->left_bytes -= (size_t)MAX(step, 0);
    }
    memory_close(communicator->gpu);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *result)
{
    cudaError_t status = call_begin();
    advance(communicator);
    *result = status                                                    ? ncclUnhandledCudaError
              : communicator->is_connected && !communicator->left_bytes ? ncclSuccess
                                                                        : ncclInProgress;
    call_end(cudaSuccess);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator)
{
    check_thread_may_block("ncclCommAbort");
    if (communicator->listener >= 0)
        close(communicator->listener);
    if (communicator->socket >= 0)
        close(communicator->socket);
    free(communicator);
    return ncclSuccess;
}

static ncclResult_t begin(ncclComm_t communicator, bool sends, const void *bytes, size_t count, int peer,
                          cudaStream_t stream)
{
    if (call_begin()) {
        call_end(cudaSuccess);
        return ncclUnhandledCudaError;
    }
    if (!communicator->is_connected || communicator->left_bytes || peer != 1 - communicator->rank)
        rule_broken("a communicator was used while it was in progress, or with the wrong peer");
    if (current_gpu() != communicator->gpu || !memory_is_on(communicator->gpu, bytes, count))
        rule_broken("NCCL was given memory that is not on its GPU");
    stream_drain(stream);
    communicator->sends = sends;
    communicator->next = (uint8_t *)bytes;
    communicator->left_bytes = count;
    call_end(cudaSuccess);
    return ncclInProgress;
}

ncclResult_t ncclSend(const void *bytes, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream)
{
    (void)type;
    return begin(communicator, true, bytes, count, peer, stream);
}

ncclResult_t ncclRecv(void *bytes, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream)
{
    (void)type;
    return begin(communicator, false, bytes, count, peer, stream);
}

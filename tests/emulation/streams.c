// Emulated CUDA streams and events. Queued work runs only when the host waits, and only as far as it waits.
#include "base/list.h"
#include "base/memory.h"
#include "tests/emulation/runtime.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct work {
    struct list link;
    void (*run)(void *argument);
    max_align_t argument[];
};

struct CUstream_st {
    struct list link, queue;
    int gpu;
    uint64_t queued, done;
    size_t references; // its owner's, and those of events
};

struct CUevent_st {
    int gpu;
    cudaStream_t stream; // NULL until it is recorded
    uint64_t position;
};

static struct list streams = {&streams, &streams};

static void run_until(cudaStream_t stream, uint64_t position)
{
    if (stream->done >= position)
        return;
    memory_open(stream->gpu);
    for (; stream->done < position; stream->done++) {
        struct work *work = LIST_POP(&stream->queue, struct work, link);
        work->run(work->argument);
        free(work);
    }
    memory_close(stream->gpu);
}

void stream_drain(cudaStream_t stream)
{
    run_until(stream, stream->queued);
}

void streams_drain_all(int gpu, const char *call)
{
    check_thread_may_block(call);
    apiary_emulation.device_waits++;
    LIST_EACH (stream, &streams, struct CUstream_st, link)
        if (stream->gpu == gpu)
            stream_drain(stream);
}

static void check_stream(cudaStream_t stream)
{
    if (!stream)
        rule_broken("the default stream was used");
}

cudaError_t stream_enqueue(cudaStream_t stream, void (*run)(void *argument), const void *argument, size_t size)
{
    check_stream(stream);
    if (stream->gpu != current_gpu())
        return cudaErrorInvalidResourceHandle;
    struct work *work = allocate_zeroed(1, sizeof *work + size);
    work->run = run;
    memcpy(work->argument, argument, size);
    list_append(&stream->queue, &work->link);
    stream->queued++;
    if (apiary_emulation.streams_are_eager)
        stream_drain(stream);
    return cudaSuccess;
}

static void release_stream(cudaStream_t stream)
{
    if (!stream || --stream->references)
        return;
    list_remove(&stream->link);
    free(stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    cudaError_t status = call_begin();
    if (flags != cudaStreamNonBlocking)
        rule_broken("a stream was made that would wait for the default stream");
    if (status)
        return call_end(status);
    *stream = NEW(struct CUstream_st);
    **stream = (struct CUstream_st){.gpu = current_gpu(), .references = 1};
    list_init(&(*stream)->queue);
    list_append(&streams, &(*stream)->link);
    apiary_emulation.live_objects++;
    return call_end(cudaSuccess);
}

// Like every call that destroys something, this does so even if it is made to fail, so a leak is always the caller's.
cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    cudaError_t status = call_begin();
    stream_drain(stream);
    release_stream(stream);
    apiary_emulation.live_objects--;
    return call_end(status);
}

static cudaError_t begin_wait(void)
{
    cudaError_t status = call_begin();
    apiary_emulation.waits++;
    apiary_emulation.main_thread_waits += gettid() == getpid();
    return status;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    cudaError_t status = begin_wait();
    check_stream(stream);
    if (!status)
        stream_drain(stream);
    return call_end(status);
}

// The work is done by the second time that the host asks.
cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    cudaError_t status = call_begin();
    check_stream(stream);
    if (!status && stream->done < stream->queued) {
        stream_drain(stream);
        status = cudaErrorNotReady;
    }
    return call_end(status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    (void)flags;
    cudaError_t status = call_begin();
    if (status)
        return call_end(status);
    *event = NEW(struct CUevent_st);
    (*event)->gpu = current_gpu();
    apiary_emulation.live_objects++;
    return call_end(cudaSuccess);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    cudaError_t status = call_begin();
    release_stream(event->stream);
    free(event);
    apiary_emulation.live_objects--;
    return call_end(status);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    cudaError_t status = call_begin();
    check_stream(stream);
    if (status || event->gpu != stream->gpu)
        return call_end(status ? status : cudaErrorInvalidResourceHandle);
    stream->references++;
    release_stream(event->stream);
    event->stream = stream;
    event->position = stream->queued;
    return call_end(cudaSuccess);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    cudaError_t status = begin_wait();
    if (!status && event->stream)
        run_until(event->stream, event->position);
    return call_end(status);
}

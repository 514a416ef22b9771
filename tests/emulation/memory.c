// Emulated device and pinned memory. An allocation ends within 256 bytes of a page that faults. AddressSanitizer
// watches those bytes, and without it they are compared at the release.
#include "base/memory.h"
#include "base/list.h"
#include "tests/emulation/runtime.h"

#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ALIGNMENT_BYTES 256
#define PINNED (-1)
// Four of these bytes make a NaN, so that a read of unwritten memory shows in the results.
#define UNSET_BYTE 0xff
#define UNSET_BYTES_MAX (1 * MIB)

struct region {
    struct list link;
    int gpu; // or PINNED
    uint8_t *pages, *start;
    size_t page_bytes, bytes;
    int descriptor; // once it is shared with other processes; else -1
    bool is_imported;
    bool is_registered; // pinned memory that stays the caller's
};

struct shared_handle {
    pid_t process;
    int descriptor;
    size_t bytes;
};

static struct list regions = {&regions, &regions};

static size_t guard_bytes(void)
{
    return (size_t)getpagesize();
}

static void protect(const struct region *region, bool is_open)
{
    if (mprotect(region->pages, region->page_bytes, is_open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
        rule_broken("mprotect failed");
}

static void protect_all(int gpu, bool is_open)
{
    LIST_EACH (region, &regions, struct region, link)
        if (region->gpu == gpu)
            protect(region, is_open);
}

void memory_open(int gpu)
{
    protect_all(gpu, true);
}

void memory_close(int gpu)
{
    protect_all(gpu, false);
}

static struct region *region_at(const void *address)
{
    LIST_EACH (region, &regions, struct region, link)
        if ((uintptr_t)address - (uintptr_t)region->start < region->bytes)
            return region;
    return NULL;
}

bool memory_is_on(int gpu, const void *start, size_t bytes)
{
    const struct region *region = region_at(start);
    return region && region->gpu == gpu && bytes <= (size_t)(region->start + region->bytes - (const uint8_t *)start);
}

static size_t margin_bytes(const struct region *region)
{
    return round_up(region->bytes, ALIGNMENT_BYTES) - region->bytes;
}

static void poison_margins(const struct region *region)
{
    ASAN_POISON_MEMORY_REGION(region->pages, (size_t)(region->start - region->pages));
    ASAN_POISON_MEMORY_REGION(region->start + region->bytes, margin_bytes(region));
}

// Reserves inaccessible pages between two guard pages.
static struct region *reserve_region(int gpu, size_t bytes)
{
    size_t page_bytes = round_up(bytes, guard_bytes());
    uint8_t *all =
        mmap(NULL, page_bytes + 2 * guard_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (all == MAP_FAILED)
        return NULL;
    struct region *region = NEW(struct region);
    *region = (struct region){
        .gpu = gpu, .pages = all + guard_bytes(), .page_bytes = page_bytes, .bytes = bytes, .descriptor = -1};
    region->start = region->pages + page_bytes - round_up(bytes, ALIGNMENT_BYTES);
    list_append(&regions, &region->link);
    apiary_emulation.live_objects++;
    return region;
}

static bool has_room(int gpu, size_t bytes)
{
    size_t used = 0;
    LIST_EACH (region, &regions, struct region, link)
        used += region->gpu == gpu && !region->is_imported ? region->bytes : 0;
    return bytes <= apiary_emulation.memory_bytes && (gpu == PINNED || used + bytes <= apiary_emulation.memory_bytes);
}

static cudaError_t allocate_region(int gpu, void **memory, size_t bytes)
{
    cudaError_t status = call_begin();
    struct region *region = !status && bytes && has_room(gpu, bytes) ? reserve_region(gpu, bytes) : NULL;
    if (!region)
        return call_end(status ? status : bytes ? cudaErrorMemoryAllocation : cudaErrorInvalidValue);
    protect(region, true);
    memset(region->start, UNSET_BYTE, gpu == PINNED ? 0 : MIN(bytes, UNSET_BYTES_MAX));
    memset(region->start + bytes, UNSET_BYTE, margin_bytes(region));
    poison_margins(region);
    protect(region, gpu == PINNED);
    apiary_emulation.allocations++;
    *memory = region->start;
    return call_end(cudaSuccess);
}

// An importer has a read lock on the file, which also goes when its process ends.
static void check_not_imported(const struct region *region)
{
    struct flock lock = {.l_type = F_WRLCK};
    if (region->descriptor >= 0 && fcntl(region->descriptor, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK)
        rule_broken("memory was freed while process %d had it open", (int)lock.l_pid);
}

static cudaError_t release_region(void *memory, bool is_pinned, bool is_imported)
{
    cudaError_t status = call_begin();
    struct region *region = region_at(memory);
    if (!memory)
        return call_end(status);
    if (!region || region->start != memory || (region->gpu == PINNED) != is_pinned ||
        region->is_imported != is_imported || region->is_registered)
        rule_broken("%p was released, and is no allocation of that kind", memory);
    if (!is_imported)
        check_not_imported(region);
    streams_drain_all(is_pinned ? current_gpu() : region->gpu, is_pinned     ? "cudaFreeHost"
                                                               : is_imported ? "cudaIpcCloseMemHandle"
                                                                             : "cudaFree");
    protect(region, true);
    ASAN_UNPOISON_MEMORY_REGION(region->pages, (size_t)(region->start - region->pages));
    ASAN_UNPOISON_MEMORY_REGION(region->start + region->bytes, margin_bytes(region));
    for (size_t i = 0; i < margin_bytes(region); i++)
        if (region->start[region->bytes + i] != UNSET_BYTE)
            rule_broken("something wrote past the end of an allocation of %zu bytes", region->bytes);
    munmap(region->pages - guard_bytes(), region->page_bytes + 2 * guard_bytes());
    if (region->descriptor >= 0)
        close(region->descriptor);
    list_remove(&region->link);
    free(region);
    apiary_emulation.live_objects--;
    return call_end(status);
}

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    return allocate_region(current_gpu(), memory, bytes);
}

cudaError_t cudaFree(void *memory)
{
    return release_region(memory, false, false);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes)
{
    return allocate_region(PINNED, memory, bytes);
}

cudaError_t cudaFreeHost(void *memory)
{
    return release_region(memory, true, false);
}

cudaError_t cudaHostRegister(void *memory, size_t bytes, unsigned flags)
{
    cudaError_t status = call_begin();
    check_thread_may_block("cudaHostRegister");
    if (flags != cudaHostRegisterPortable || region_at(memory))
        rule_broken("memory was registered twice, or for one GPU only");
    if (status)
        return call_end(status);
    struct region *region = NEW(struct region);
    *region = (struct region){.gpu = PINNED, .start = memory, .bytes = bytes, .descriptor = -1, .is_registered = true};
    list_append(&regions, &region->link);
    apiary_emulation.live_objects++;
    return call_end(cudaSuccess);
}

cudaError_t cudaHostUnregister(void *memory)
{
    cudaError_t status = call_begin();
    struct region *region = region_at(memory);
    if (!region || region->start != memory || !region->is_registered)
        rule_broken("%p was unregistered, and had not been registered", memory);
    streams_drain_all(current_gpu(), "cudaHostUnregister");
    list_remove(&region->link);
    free(region);
    apiary_emulation.live_objects--;
    return call_end(status);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address)
{
    cudaError_t status = call_begin();
    const struct region *region = region_at(address);
    *attributes = (struct cudaPointerAttributes){cudaMemoryTypeUnregistered};
    if (region && region->gpu == PINNED)
        attributes->type = cudaMemoryTypeHost;
    else if (region)
        *attributes = (struct cudaPointerAttributes){cudaMemoryTypeDevice, region->gpu};
    return call_end(status);
}

struct copy {
    void *destination;
    const void *source;
    size_t bytes;
};

static void run_copy(void *argument)
{
    const struct copy *copy = argument;
    memcpy(copy->destination, copy->source, copy->bytes);
}

static bool is_on_host(const void *start, size_t bytes)
{
    return !region_at(start) || memory_is_on(PINNED, start, bytes);
}

static void count_bytes(const struct region *host, size_t bytes)
{
    struct emulation *state = &apiary_emulation;
    if (!host || host->gpu != PINNED)
        return;
    *(host->is_registered ? &state->direct_bytes : &state->staged_bytes) += bytes;
    if (state->prints_bytes)
        fprintf(stderr, "staged and direct bytes: %lu %lu\n", state->staged_bytes, state->direct_bytes);
}

cudaError_t cudaMemcpyAsync(void *destination, const void *source, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    cudaError_t status = call_begin();
    if (status || bytes == 0)
        return call_end(status);
    bool to_host = is_on_host(destination, bytes), from_host = is_on_host(source, bytes);
    enum cudaMemcpyKind actual = to_host     ? cudaMemcpyDeviceToHost
                                 : from_host ? cudaMemcpyHostToDevice
                                             : cudaMemcpyDeviceToDevice;
    if ((to_host && from_host) || (kind != actual && kind != cudaMemcpyDefault) ||
        !(to_host || memory_is_on(current_gpu(), destination, bytes)) ||
        !(from_host || memory_is_on(current_gpu(), source, bytes)))
        return call_end(cudaErrorInvalidValue);
    status = stream_enqueue(stream, run_copy, &(struct copy){destination, source, bytes}, sizeof(struct copy));
    apiary_emulation.transfers += to_host || from_host;
    count_bytes(region_at(to_host ? destination : source), bytes);
    if (!status && (!region_at(destination) || !region_at(source))) {
        apiary_emulation.pageable_copies++;
        stream_drain(stream);
    }
    return call_end(status);
}

static bool map_shared(const struct region *region)
{
    return mmap(region->pages, region->page_bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, region->descriptor, 0) !=
           MAP_FAILED;
}

// Moves the contents into a file that others can map.
static bool share(struct region *region)
{
    region->descriptor = memfd_create("emulated GPU", MFD_CLOEXEC);
    protect(region, true);
    ASAN_UNPOISON_MEMORY_REGION(region->pages, region->page_bytes);
    size_t done = 0;
    for (ssize_t step; done < region->page_bytes &&
                       (step = write(region->descriptor, region->pages + done, region->page_bytes - done)) > 0;)
        done += (size_t)step;
    bool is_shared = done == region->page_bytes && map_shared(region);
    poison_margins(region);
    return is_shared;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *memory)
{
    cudaError_t status = call_begin();
    struct region *region = region_at(memory);
    if (status || !region || region->start != memory || region->gpu == PINNED || region->is_imported)
        return call_end(status ? status : cudaErrorInvalidValue);
    if (region->descriptor < 0 && !share(region))
        rule_broken("the host cannot share %zu bytes", region->bytes);
    *handle = (cudaIpcMemHandle_t){{0}};
    memcpy(handle, &(struct shared_handle){getpid(), region->descriptor, region->bytes}, sizeof(struct shared_handle));
    return call_end(cudaSuccess);
}

// As on a GPU, a process cannot open its own handle.
cudaError_t cudaIpcOpenMemHandle(void **memory, cudaIpcMemHandle_t handle, unsigned flags)
{
    cudaError_t status = call_begin();
    struct shared_handle shared;
    memcpy(&shared, &handle, sizeof shared);
    if (status || flags != cudaIpcMemLazyEnablePeerAccess || shared.process == getpid())
        return call_end(status ? status : cudaErrorInvalidValue);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)shared.process, shared.descriptor);
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0)
        return call_end(cudaErrorInvalidResourceHandle);
    struct region *region = reserve_region(current_gpu(), shared.bytes);
    if (region)
        region->descriptor = descriptor;
    if (!region || !map_shared(region) || fcntl(descriptor, F_SETLK, &(struct flock){.l_type = F_RDLCK}) != 0)
        rule_broken("the host cannot map %zu shared bytes", shared.bytes);
    region->is_imported = true;
    poison_margins(region);
    *memory = region->start;
    return call_end(cudaSuccess);
}

cudaError_t cudaIpcCloseMemHandle(void *memory)
{
    return release_region(memory, false, true);
}

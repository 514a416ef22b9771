// The shared-memory tensor transports, shm and shm_handover. A sender's region is a memfd, which has no name in any
// file system and so cannot outlive the processes that use it. A receiver opens it through /proc, as any process of the
// same user may.
#include "net/real/transports/transports.h"
#include "net/transfer/region.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

// The seals fix the length, so that a receiver's mapping cannot fault.
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
#define PATH_MAX_BYTES 64

// This struct is also sent as the sender's handshake. The key is part of the memfd's name. It proves that a descriptor
// is the intended segment, and not some other local file that a malicious peer wants the receiver to read.
struct segment {
    uint64_t key[2];
    int32_t process, descriptor;
};

static void name_segment(char name[PATH_MAX_BYTES], const struct segment *segment, const char *before,
                         const char *after)
{
    snprintf(name, PATH_MAX_BYTES, "%sapiary-%016" PRIx64 "%016" PRIx64 "%s", before, segment->key[0], segment->key[1],
             after);
}

// After a failure, the descriptor is -1 and errno is set.
static struct segment create_segment(size_t size)
{
    struct segment segment = {.process = getpid(), .descriptor = -1};
    if (getrandom(segment.key, sizeof segment.key, 0) != sizeof segment.key)
        return segment;
    char name[PATH_MAX_BYTES];
    name_segment(name, &segment, "", "");
    int descriptor = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor >= 0 && fallocate(descriptor, 0, 0, (off_t)size) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, SEALS) == 0) {
        segment.descriptor = descriptor;
    } else if (descriptor >= 0) {
        int cause = errno;
        close(descriptor);
        errno = cause;
    }
    return segment;
}

// Returns a descriptor, or -1. O_PATH does not really open the file, so its name is checked before opening can have any
// effect.
static int open_segment(const struct segment *segment, size_t size, struct error *error)
{
    char path[PATH_MAX_BYTES], expected[PATH_MAX_BYTES], found[PATH_MAX_BYTES] = {0};
    snprintf(path, sizeof path, "/proc/%d/fd/%d", segment->process, segment->descriptor);
    int place = open(path, O_PATH | O_CLOEXEC), descriptor = -1;
    const char *cause = place < 0 ? strerror(errno) : "something else is there";
    snprintf(path, sizeof path, "/proc/self/fd/%d", place);
    name_segment(expected, segment, "/memfd:", " (deleted)");
    if (place >= 0 && readlink(path, found, sizeof found - 1) > 0 && strcmp(found, expected) == 0 &&
        (descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0)
        cause = strerror(errno);
    if (place >= 0)
        close(place);
    struct stat status;
    int seals = descriptor >= 0 ? fcntl(descriptor, F_GET_SEALS) : -1;
    if (seals >= 0 && (seals & SEALS) == SEALS && fstat(descriptor, &status) == 0 && (size_t)status.st_size == size)
        return descriptor;
    if (descriptor >= 0)
        close(descriptor);
    error_set(error, "cannot open the sender's shared memory (%s); it must be a process of this user on this machine",
              cause);
    return -1;
}

static bool provide(struct tensor_transport *transport, struct region *region, struct error *error)
{
    (void)transport;
    struct segment segment = create_segment(region->size);
    void *data = MAP_FAILED;
    if (segment.descriptor >= 0) {
        region->transport_state = duplicate(&segment, sizeof segment);
        data = mmap(NULL, region->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, segment.descriptor, 0);
    }
    if (data == MAP_FAILED)
        return FAIL(error, "cannot make %s of shared memory: %s", unit_format(UNIT_BYTES, (double)region->size).text,
                    strerror(errno));
    region_adopt(region, block_of_mapping(data, region->size));
    return true;
}

static void reclaim(struct tensor_transport *transport, struct region *region)
{
    (void)transport;
    struct segment *segment = region->transport_state;
    close(segment->descriptor);
    free(segment);
}

static bool answer(struct transfer_side *transfer_side, struct span invitation, struct transport_handshake *handshake,
                   struct error *error)
{
    (void)invitation;
    (void)error;
    return transport_handshake_append(handshake, transfer_side->region->transport_state, sizeof(struct segment));
}

static int open_answered(const struct transfer_side *transfer_side, struct span answered, struct error *error)
{
    struct segment segment;
    if (answered.size != sizeof segment) {
        error_set(error, "the sender's answer is malformed");
        return -1;
    }
    memcpy(&segment, answered.data, sizeof segment);
    return open_segment(&segment, transfer_side->region->size, error);
}

static bool attach(struct transfer_side *transfer_side, struct span answered, struct error *error)
{
    int descriptor = open_answered(transfer_side, answered, error);
    if (descriptor >= 0)
        transfer_side->state = duplicate(&descriptor, sizeof descriptor);
    return descriptor >= 0;
}

// It uses pread and not mmap, since setting up page tables for a single copy would cost more than the copy.
static bool receive(struct transfer_side *transfer_side, size_t offset, size_t size, struct device_queue *queue,
                    struct error *error)
{
    (void)queue;
    for (size_t end = offset + size; offset < end;) {
        ssize_t step = pread(*(int *)transfer_side->state, transfer_side->region->block->data + offset, end - offset,
                             (off_t)offset);
        if (step <= 0)
            return FAIL(error, "cannot read the sender's shared memory: %s",
                        step ? strerror(errno) : "it is too short");
        offset += (size_t)step;
    }
    return true;
}

static void detach(struct transfer_side *transfer_side)
{
    close(*(int *)transfer_side->state);
    free(transfer_side->state);
}

static bool map(struct transfer_side *transfer_side, struct span answered, struct error *error)
{
    int descriptor = open_answered(transfer_side, answered, error);
    if (descriptor < 0)
        return false;
    struct region *region = transfer_side->region;
    void *data = mmap(NULL, region->size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED)
        error_set(error, "cannot map the sender's shared memory: %s", strerror(errno));
    else
        region_adopt(region, block_of_mapping(data, region->size));
    close(descriptor);
    return data != MAP_FAILED;
}

static void close_transport(struct tensor_transport *transport)
{
    free(transport);
}

static bool try_out(struct error *error)
{
    struct segment segment = create_segment(1);
    if (segment.descriptor < 0)
        return FAIL(error, "cannot make shared memory: %s", strerror(errno));
    int descriptor = open_segment(&segment, 1, error);
    close(segment.descriptor);
    if (descriptor >= 0)
        close(descriptor);
    return descriptor >= 0;
}

struct tensor_transport *shm_transport_open(bool hands_over, struct error *error)
{
    static const struct tensor_transport_ops COPYING = {
        close_transport, provide, reclaim, .answer = answer, .attach = attach, .receive = receive, .detach = detach};
    static const struct tensor_transport_ops MAPPING = {close_transport, provide, reclaim, .answer = answer,
                                                        .attach = map};
    if (!try_out(error))
        return NULL;
    struct tensor_transport *transport = NEW(struct tensor_transport);
    *transport = (struct tensor_transport){hands_over ? &MAPPING : &COPYING, hands_over ? "shm_handover" : "shm",
                                           .takes_host = true};
    return transport;
}

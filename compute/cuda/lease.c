#include "compute/cuda/lease.h"

#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// The reading ends that are open in this process. A child of fork closes them: it cannot use CUDA, and would count as
// a holder for as long as it lives.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ARRAY(int) reading_ends;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

static void close_in_child(void)
{
    while (reading_ends.count)
        close(reading_ends.items[--reading_ends.count]);
    drop_lock();
}

static void watch_forks(void)
{
    pthread_atfork(take_lock, drop_lock, close_in_child);
}

// Holds off any fork until end_opening, so that no child inherits a descriptor that is not yet listed.
static void begin_opening(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    take_lock();
}

static int end_opening(int reading_end)
{
    int cause = errno;
    if (reading_end >= 0)
        *ARRAY_APPEND(reading_ends) = reading_end;
    drop_lock();
    errno = cause;
    return reading_end;
}

void lease_give_up(int descriptor)
{
    take_lock();
    for (size_t i = 0; i < reading_ends.count; i++) {
        if (reading_ends.items[i] == descriptor) {
            reading_ends.items[i] = reading_ends.items[--reading_ends.count];
            close(descriptor);
        }
    }
    drop_lock();
}

bool lease_create(struct lease *lease, struct error *error)
{
    int ends[2];
    struct stat status = {0};
    begin_opening();
    if (end_opening(pipe2(ends, O_CLOEXEC | O_NONBLOCK) == 0 ? ends[0] : -1) < 0)
        return FAIL(error, "cannot create a pipe: %s", strerror(errno));
    fstat(ends[1], &status);
    *lease = (struct lease){{status.st_ino, getpid(), ends[1]}, ends[0], ends[1]};
    return true;
}

// The byte is written before the owner's reading end closes. A process that opens the pipe is therefore either counted
// as a holder, or sees the byte.
void lease_revoke(struct lease *lease)
{
    while (write(lease->writing_end, "", 1) < 0 && errno == EINTR)
        continue;
    lease_give_up(lease->reading_end);
}

// O_PATH names a file without opening it, so that nothing but a pipe is ever opened.
static int open_pipe(const struct lease_address *address)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", address->process, address->descriptor);
    int named = open(path, O_PATH | O_CLOEXEC);
    if (named < 0)
        return -1;
    bool is_meant = fstat(named, &status) == 0 && S_ISFIFO(status.st_mode) && status.st_ino == address->inode;
    snprintf(path, sizeof path, "/proc/self/fd/%d", named);
    int descriptor = is_meant ? open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    int cause = is_meant ? errno : ENOENT;
    close(named);
    errno = cause;
    return descriptor;
}

int lease_take(const struct lease_address *address, struct error *error)
{
    begin_opening();
    int descriptor = end_opening(open_pipe(address));
    if (descriptor < 0) {
        error_set(error, "it has been released, or its process is not one of this user on this machine (%s)",
                  strerror(errno));
        return -1;
    }
    if (poll(&(struct pollfd){descriptor, POLLIN}, 1, 0) == 0)
        return descriptor;
    lease_give_up(descriptor);
    error_set(error, "it has been released");
    return -1;
}

#include "compute/cuda/lease.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool lease_create(struct lease *lease, struct error *error)
{
    int ends[2];
    struct stat status = {0};
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
        return FAIL(error, "cannot create a pipe: %s", strerror(errno));
    fstat(ends[1], &status);
    *lease = (struct lease){{status.st_ino, getpid(), ends[1]}, ends[0], ends[1]};
    return true;
}

// The byte comes first. So a process that opens the pipe is either counted as a holder, or sees the byte.
void lease_revoke(struct lease *lease)
{
    while (write(lease->writing_end, "", 1) < 0 && errno == EINTR)
        continue;
    close(lease->reading_end);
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
    int descriptor = open_pipe(address);
    if (descriptor < 0) {
        error_set(error, "it has been released, or its process is not one of this user on this machine (%s)",
                  strerror(errno));
        return -1;
    }
    if (poll(&(struct pollfd){descriptor, POLLIN}, 1, 0) == 0)
        return descriptor;
    close(descriptor);
    error_set(error, "it has been released");
    return -1;
}

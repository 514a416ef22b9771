#include "net/real/loop/zero_copy.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/uio.h>
#include <unistd.h>

// This is the largest pipe that Linux gives an ordinary user.
#define PIPE_BYTES (1 * MIB)
// Below this size, the extra system calls cost more than the copy.
#define ZERO_COPY_MIN_BYTES (256 * KIB)

bool zero_copy_wants(const struct zero_copy *zero_copy, const struct slice *slice)
{
    return slice->block->allows_zero_copy && slice->size >= ZERO_COPY_MIN_BYTES && !zero_copy->has_failed;
}

static bool open_pipe(struct zero_copy *zero_copy)
{
    zero_copy->is_open = pipe2(zero_copy->pipe_ends, O_CLOEXEC | O_NONBLOCK) == 0;
    return zero_copy->is_open && fcntl(zero_copy->pipe_ends[0], F_SETPIPE_SZ, (int)PIPE_BYTES) >= 0;
}

bool zero_copy_take(struct zero_copy *zero_copy, const struct slice *front)
{
    if (zero_copy->piped_bytes || !zero_copy_wants(zero_copy, front))
        return zero_copy->piped_bytes > 0;
    struct iovec bytes = {front->block->data + front->offset, front->size};
    ssize_t size = zero_copy->is_open || open_pipe(zero_copy) ? vmsplice(zero_copy->pipe_ends[1], &bytes, 1, 0) : -1;
    if (size <= 0) {
        zero_copy_close(zero_copy);
        zero_copy->has_failed = true;
        return false;
    }
    zero_copy->piped_bytes = (size_t)size;
    return true;
}

// splice has no MSG_NOSIGNAL, and the program that links this library might not ignore SIGPIPE.
static ssize_t splice_without_signal(int pipe_end, int socket, size_t size)
{
    sigset_t broken_pipe, before;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    ssize_t sent = splice(pipe_end, NULL, socket, NULL, size, SPLICE_F_NONBLOCK);
    int cause = errno;
    if (sent < (ssize_t)size) // SIGPIPE can also come after a partial send
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = cause;
    return sent;
}

ssize_t zero_copy_send(struct zero_copy *zero_copy, int socket, size_t *offered_bytes)
{
    *offered_bytes = zero_copy->piped_bytes;
    ssize_t sent = splice_without_signal(zero_copy->pipe_ends[0], socket, zero_copy->piped_bytes);
    zero_copy->piped_bytes -= (size_t)MAX(sent, 0);
    return sent;
}

void zero_copy_close(struct zero_copy *zero_copy)
{
    if (zero_copy->is_open) {
        close(zero_copy->pipe_ends[0]);
        close(zero_copy->pipe_ends[1]);
    }
    *zero_copy = (struct zero_copy){0};
}

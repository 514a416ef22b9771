#include "net/real/loop/zero_copy.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/uio.h>
#include <unistd.h>

// The most that Linux gives an ordinary user.
#define PIPE_BYTES (1 * MIB)
// Below this, the further system calls cost more than the copy.
#define LENT_MIN_BYTES (256 * KIB)

bool lender_wants(const struct lender *lender, const struct slice *slice)
{
    return slice->block->may_lend && slice->size >= LENT_MIN_BYTES && !lender->has_failed;
}

static bool open_pipe(struct lender *lender)
{
    lender->is_open = pipe2(lender->pipe_ends, O_CLOEXEC | O_NONBLOCK) == 0;
    return lender->is_open && fcntl(lender->pipe_ends[0], F_SETPIPE_SZ, (int)PIPE_BYTES) >= 0;
}

bool lender_take(struct lender *lender, const struct slice *front)
{
    if (lender->piped_bytes || !lender_wants(lender, front))
        return lender->piped_bytes > 0;
    struct iovec bytes = {front->block->data + front->offset, front->size};
    ssize_t size = lender->is_open || open_pipe(lender) ? vmsplice(lender->pipe_ends[1], &bytes, 1, 0) : -1;
    if (size <= 0) {
        lender_close(lender);
        lender->has_failed = true;
        return false;
    }
    lender->piped_bytes = (size_t)size;
    return true;
}

// splice has no MSG_NOSIGNAL, and the program that this is part of may not ignore SIGPIPE.
static ssize_t splice_without_signal(int pipe_end, int socket, size_t size)
{
    sigset_t broken_pipe, before;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    ssize_t sent = splice(pipe_end, NULL, socket, NULL, size, SPLICE_F_NONBLOCK);
    int cause = errno;
    if (sent < (ssize_t)size) // it may also have come after a part was sent
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = cause;
    return sent;
}

ssize_t lender_send(struct lender *lender, int socket, size_t *offered_bytes)
{
    *offered_bytes = lender->piped_bytes;
    ssize_t sent = splice_without_signal(lender->pipe_ends[0], socket, lender->piped_bytes);
    lender->piped_bytes -= (size_t)MAX(sent, 0);
    return sent;
}

void lender_close(struct lender *lender)
{
    if (lender->is_open) {
        close(lender->pipe_ends[0]);
        close(lender->pipe_ends[1]);
    }
    *lender = (struct lender){0};
}

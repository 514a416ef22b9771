#include "net/real/loop/sockets.h"

#include "base/memory.h"

#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

// A fork takes the lock too, so that it never falls between a system call and the change to the list.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ARRAY(bool) is_open; // by descriptor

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
    for (; is_open.count; is_open.count--)
        if (is_open.items[is_open.count - 1])
            close((int)is_open.count - 1);
    drop_lock();
}

static void watch_forks(void)
{
    pthread_atfork(take_lock, drop_lock, close_in_child);
}

static void begin_opening(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    take_lock();
}

static void note_open(int descriptor)
{
    while (is_open.count <= (size_t)descriptor)
        *ARRAY_APPEND(is_open) = false;
    is_open.items[descriptor] = true;
}

static int end_opening(int descriptor)
{
    if (descriptor >= 0)
        note_open(descriptor);
    drop_lock();
    return descriptor;
}

int socket_open(int family)
{
    begin_opening();
    return end_opening(socket(family, SOCK_STREAM | SOCKET_FLAGS, 0));
}

int socket_accept(int listener, struct sockaddr *from, socklen_t *size)
{
    begin_opening();
    return end_opening(accept4(listener, from, size, SOCKET_FLAGS));
}

bool socket_open_pair(int ends[2])
{
    begin_opening();
    bool opened = socketpair(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0, ends) == 0;
    for (int i = 0; opened && i < 2; i++)
        note_open(ends[i]);
    drop_lock();
    return opened;
}

void socket_close(int descriptor)
{
    int cause = errno;
    take_lock();
    if ((size_t)descriptor < is_open.count)
        is_open.items[descriptor] = false;
    close(descriptor);
    drop_lock();
    errno = cause;
}

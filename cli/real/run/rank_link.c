#include "cli/real/run/rank_link.h"

#include "base/files.h"
#include "base/json.h"
#include "base/memory.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MESSAGE_MAX_BYTES GIB

bool rank_link_fork(struct rank_link *rank_link, struct error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return FAIL(error, "cannot make a socket: %s", strerror(errno));
    pid_t parent = getpid(), child = fork();
    if (child < 0) {
        error_set(error, "cannot start a process: %s", strerror(errno));
        close(ends[0]);
        close(ends[1]);
        return false;
    }
    if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
        _exit(1);
    close(ends[child != 0]);
    *rank_link = (struct rank_link){.child = child, .socket = ends[child == 0]};
    return true;
}

static void on_readable(evutil_socket_t socket, short what, void *context)
{
    (void)what;
    struct rank_link *rank_link = context;
    size_t searched = rank_link->received.size;
    ssize_t count = read_some(socket, &rank_link->received);
    if (count < 0 && errno == EAGAIN)
        return;
    bool is_valid = count > 0 && rank_link->received.size < MESSAGE_MAX_BYTES;
    size_t taken = 0;
    for (const uint8_t *end;
         is_valid && (end = memchr(rank_link->received.data + searched, '\n', rank_link->received.size - searched));
         taken = searched) {
        searched = (size_t)(end - rank_link->received.data) + 1;
        json_t *message = json_loadb((const char *)rank_link->received.data + taken, searched - taken, 0, NULL);
        if ((is_valid = message != NULL))
            rank_link->on_message(rank_link, message);
        json_decref(message);
    }
    if (is_valid) {
        buffer_drop_front(&rank_link->received, taken);
        return;
    }
    event_del(rank_link->readable);
    rank_link->on_message(rank_link, NULL);
}

// Unsent bytes are dropped after an error. If the other process has gone, the next read reports it.
static void send_unsent(evutil_socket_t socket, short what, void *context)
{
    (void)what;
    struct rank_link *rank_link = context;
    ssize_t count = send(socket, rank_link->unsent.data, rank_link->unsent.size, MSG_DONTWAIT | MSG_NOSIGNAL);
    buffer_drop_front(&rank_link->unsent, count >= 0 ? (size_t)count : errno == EAGAIN ? 0 : rank_link->unsent.size);
    if (rank_link->unsent.size && rank_link->writable)
        event_add(rank_link->writable, NULL);
}

void rank_link_listen(struct rank_link *rank_link, struct event_base *events,
                      void (*on_message)(struct rank_link *rank_link, const json_t *message))
{
    rank_link->on_message = on_message;
    rank_link->readable = event_new(events, rank_link->socket, EV_READ | EV_PERSIST, on_readable, rank_link);
    rank_link->writable = event_new(events, rank_link->socket, EV_WRITE, send_unsent, rank_link);
    event_add(rank_link->readable, NULL);
    if (rank_link->unsent.size)
        event_add(rank_link->writable, NULL);
}

void rank_link_send(struct rank_link *rank_link, const json_t *message)
{
    bool is_waiting = rank_link->unsent.size > 0;
    json_append(&rank_link->unsent, message);
    buffer_append_byte(&rank_link->unsent, '\n');
    if (!is_waiting)
        send_unsent(rank_link->socket, 0, rank_link);
}

void rank_link_close(struct rank_link *rank_link)
{
    if (rank_link->child) {
        kill(rank_link->child, SIGKILL);
        waitpid(rank_link->child, NULL, 0);
    }
    if (rank_link->readable) {
        event_free(rank_link->readable);
        event_free(rank_link->writable);
    }
    close(rank_link->socket);
    buffer_free(&rank_link->received);
    buffer_free(&rank_link->unsent);
}

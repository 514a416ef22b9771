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

#define NOTE_MAX_BYTES GIB

bool partner_fork(struct partner *partner, struct error *error)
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
    *partner = (struct partner){.child = child, .socket = ends[child == 0]};
    return true;
}

static void on_readable(evutil_socket_t socket, short what, void *context)
{
    (void)what;
    struct partner *partner = context;
    size_t searched = partner->received.size;
    ssize_t count = read_some(socket, &partner->received);
    if (count < 0 && errno == EAGAIN)
        return;
    bool is_sound = count > 0 && partner->received.size < NOTE_MAX_BYTES;
    size_t taken = 0;
    for (const uint8_t *end;
         is_sound && (end = memchr(partner->received.data + searched, '\n', partner->received.size - searched));
         taken = searched) {
        searched = (size_t)(end - partner->received.data) + 1;
        json_t *note = json_loadb((const char *)partner->received.data + taken, searched - taken, 0, NULL);
        if ((is_sound = note != NULL))
            partner->hear(partner, note);
        json_decref(note);
    }
    if (is_sound) {
        buffer_drop_front(&partner->received, taken);
        return;
    }
    event_del(partner->readable);
    partner->hear(partner, NULL);
}

// If the other has gone, the next read says so.
static void send_unsent(evutil_socket_t socket, short what, void *context)
{
    (void)what;
    struct partner *partner = context;
    ssize_t count = send(socket, partner->unsent.data, partner->unsent.size, MSG_DONTWAIT | MSG_NOSIGNAL);
    buffer_drop_front(&partner->unsent, count >= 0 ? (size_t)count : errno == EAGAIN ? 0 : partner->unsent.size);
    if (partner->unsent.size && partner->writable)
        event_add(partner->writable, NULL);
}

void partner_listen(struct partner *partner, struct event_base *events,
                    void (*hear)(struct partner *partner, const json_t *note))
{
    partner->hear = hear;
    partner->readable = event_new(events, partner->socket, EV_READ | EV_PERSIST, on_readable, partner);
    partner->writable = event_new(events, partner->socket, EV_WRITE, send_unsent, partner);
    event_add(partner->readable, NULL);
    if (partner->unsent.size)
        event_add(partner->writable, NULL);
}

void partner_send(struct partner *partner, const json_t *note)
{
    bool is_waiting = partner->unsent.size > 0;
    json_append(&partner->unsent, note);
    buffer_append_byte(&partner->unsent, '\n');
    if (!is_waiting)
        send_unsent(partner->socket, 0, partner);
}

void partner_close(struct partner *partner)
{
    if (partner->child) {
        kill(partner->child, SIGKILL);
        waitpid(partner->child, NULL, 0);
    }
    if (partner->readable) {
        event_free(partner->readable);
        event_free(partner->writable);
    }
    close(partner->socket);
    buffer_free(&partner->received);
    buffer_free(&partner->unsent);
}

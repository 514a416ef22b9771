// The control connection to another process (rank) of a run: a socket that carries one line of JSON for each message.
#pragma once

#include "base/buffer.h"

#include <event2/event.h>
#include <jansson.h>
#include <sys/types.h>

struct rank_link {
    pid_t child; // the other process, if this one forked it; else 0
    int socket;
    struct event *readable, *writable;
    struct buffer received, unsent;
    // Called for each message, and with NULL once the other process has gone. Only that last call may close the link.
    void (*on_message)(struct rank_link *rank_link, const json_t *message);
};

// Forks, and returns in both processes with a link to the other. Call it before any thread is started. The child is
// killed when its parent dies.
bool rank_link_fork(struct rank_link *rank_link, struct error *error);
void rank_link_listen(struct rank_link *rank_link, struct event_base *events,
                      void (*on_message)(struct rank_link *rank_link, const json_t *message));
// Never blocks. What the socket cannot take now is buffered, and sent from the event loop after rank_link_listen.
void rank_link_send(struct rank_link *rank_link, const json_t *message);
// In the parent process, this also kills the child and waits for it.
void rank_link_close(struct rank_link *rank_link);

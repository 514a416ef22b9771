// Another process of a run: a socket that carries a line of JSON for each note.
#pragma once

#include "base/buffer.h"

#include <event2/event.h>
#include <jansson.h>
#include <sys/types.h>

struct rank_link {
    pid_t child; // 0 unless this process has forked it
    int socket;
    struct event *readable, *writable;
    struct buffer received, unsent;
    // With NULL once the other process has gone; only then may it close the rank_link.
    void (*hear)(struct rank_link *rank_link, const json_t *note);
};

// Returns in both processes. No thread may have been started. The child dies with its parent.
bool rank_link_fork(struct rank_link *rank_link, struct error *error);
void rank_link_listen(struct rank_link *rank_link, struct event_base *events,
                      void (*hear)(struct rank_link *rank_link, const json_t *note));
// Never blocks: what the socket does not take now follows once it is listened to.
void rank_link_send(struct rank_link *rank_link, const json_t *note);
// In the parent, it ends the child and waits for it.
void rank_link_close(struct rank_link *rank_link);

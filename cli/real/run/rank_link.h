// Another process of a run: a socket that carries a line of JSON for each note.
#pragma once

#include "base/buffer.h"

#include <event2/event.h>
#include <jansson.h>
#include <sys/types.h>

struct partner {
    pid_t child; // 0 unless this process has forked it
    int socket;
    struct event *readable, *writable;
    struct buffer received, unsent;
    // With NULL once the other process has gone; only then may it close the partner.
    void (*hear)(struct partner *partner, const json_t *note);
};

// Returns in both processes. No thread may have been started. The child dies with its parent.
bool partner_fork(struct partner *partner, struct error *error);
void partner_listen(struct partner *partner, struct event_base *events,
                    void (*hear)(struct partner *partner, const json_t *note));
// Never blocks: what the socket does not take now follows once it is listened to.
void partner_send(struct partner *partner, const json_t *note);
// In the parent, it ends the child and waits for it.
void partner_close(struct partner *partner);

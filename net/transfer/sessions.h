// The connections that a tensor transport keeps between transfers: one session for each peer and direction, in a
// bounded least-recently-used list. Use it on the peer's thread only. The functions are inline because the CUDA module
// uses them too.
#pragma once

#include "base/list.h"
#include "net/transfer/transport.h"

#define SESSIONS_MAX 16

// A transport embeds this in its own session struct.
struct session {
    struct sessions *sessions;
    struct list link;
    struct peer_id remote;
    bool sends;
    unsigned references;
    atomic_bool is_broken; // a job may set it; the next transfer then gets a new session
};

struct sessions {
    struct list all; // the least recently used session comes first
    size_t count;
    void (*destroy)(struct session *session);
};

static inline void session_unlist(struct session *session)
{
    session->sessions->count -= list_is_linked(&session->link);
    list_remove(&session->link);
}

// Removes the session from the list. It is destroyed once no transfer uses it.
static inline void session_forget(struct session *session)
{
    session_unlist(session);
    if (session->references == 0)
        session->sessions->destroy(session);
}

static inline void session_release(struct session *session)
{
    session->references--;
    if (atomic_load(&session->is_broken) || !list_is_linked(&session->link))
        session_forget(session);
}

static inline struct session *session_retain(struct session *session)
{
    session->references++;
    return session;
}

// Returns NULL if there is no such session, or if it is broken.
static inline struct session *sessions_find(struct sessions *sessions, const struct peer_id *remote, bool sends)
{
    LIST_EACH (session, &sessions->all, struct session, link) {
        if (peer_id_equal(&session->remote, remote) && session->sends == sends && !atomic_load(&session->is_broken)) {
            list_move_to_end(&sessions->all, &session->link);
            return session;
        }
    }
    return NULL;
}

// Replaces any session with that peer in that direction. Otherwise a full list evicts its least recently used session.
static inline void sessions_add(struct sessions *sessions, struct session *session, const struct peer_id *remote,
                                bool sends)
{
    struct session *old = sessions_find(sessions, remote, sends);
    if (old || sessions->count == SESSIONS_MAX)
        session_forget(old ? old : LIST_FIRST(&sessions->all, struct session, link));
    *session = (struct session){.sessions = sessions, .remote = *remote, .sends = sends};
    list_append(&sessions->all, &session->link);
    sessions->count++;
}

static inline void sessions_init(struct sessions *sessions, void (*destroy)(struct session *session))
{
    *sessions = (struct sessions){.destroy = destroy};
    list_init(&sessions->all);
}

// No transfer may be in progress.
static inline void sessions_clear(struct sessions *sessions)
{
    LIST_EACH (session, &sessions->all, struct session, link)
        session_forget(session);
}

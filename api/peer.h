// The library's peer: it runs an event loop on its own thread, and the caller's threads pass commands to that thread.
#pragma once

#include "api/gpu.h"
#include "api/swarm_peer.h"
#include "api/task.h"

struct caller_validator {
    struct dht_validator validator;
    apiary_validator given;
};

// Something that lives as long as its peer, since the peer's operations may refer to it.
struct attachment {
    void (*dismiss)(struct attachment *attachment); // optional; on the peer's thread, when that begins to stop
    void (*destroy)(struct attachment *attachment); // once it has stopped
    struct list link;
};

struct apiary_peer {
    struct swarm_peer self;
    pthread_t thread;
    int wake_fd; // an eventfd that wakes the loop for new commands
    struct event *wake_event;
    pthread_mutex_t lock; // guards `commands`
    pthread_cond_t command_done;
    struct list commands;
    struct peer_gpu gpu;
    bool is_client_by_choice;

    // Only the peer's thread may use the rest.
    bool has_joined;
    apiary_task *joining;
    struct list averagers, dilocos, attachments;
    apiary_server *server;       // NULL unless one is serving
    struct transfers *transfers; // NULL until the first offer or fetch
    struct caller_validator validator;
};

// Runs the function on the peer's thread, and waits until it has returned.
void peer_run(apiary_peer *peer, void (*function)(void *context), void *context);
// Returns NULL if the peer may use the swarm, and else the reason. Call it on the peer's thread.
const char *peer_unready_reason(const apiary_peer *peer);
// Defined in averager.c. Call the first on the peer's thread when it begins to stop, and the second once it has.
void peer_dismiss_owners(apiary_peer *peer);
void peer_free_averagers(apiary_peer *peer);
// Defined in diloco.c. Call it once the peer has stopped.
void peer_free_dilocos(apiary_peer *peer);
// Lets the peer's jobs and sockets use that GPU, which may be NULL. Call it on the peer's thread.
void peer_take_device(apiary_peer *peer, struct device *device);

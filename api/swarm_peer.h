// One peer of a live swarm on an event loop of its own, with its DHT node. The library runs it on a thread; the
// commands that need more than the library offers run it themselves.
#pragma once

#include "api/apiary.h"
#include "net/dht/signature.h"
#include "net/real/addresses/address_text.h"
#include "net/real/real_peer.h"

struct swarm_peer {
    struct loop *loop;
    struct real_peer *peer; // NULL once it is stopping
    struct dht *dht;

    struct initial_peers initial;
    struct dht_options dht_options;
    struct signature_validator signatures;
    const struct dht_validator *validators[1];
    struct buffer id_text, addresses_text;
    dht_joined_fn *joined;
    void *context;
    size_t inquiries; // after the ids of initial peers
    int64_t join_deadline_ns;
    struct error inquiry_failure;
};

// `device` may be NULL. One that is `outside_dht` listens, and is no node of the DHT. Close it after a failure too.
bool swarm_peer_open(struct swarm_peer *self, const apiary_peer_options *options, bool outside_dht,
                     struct device *device, struct error *error);
// One at a time.
void swarm_peer_join(struct swarm_peer *self, dht_joined_fn *joined, void *context);
apiary_peer_info swarm_peer_describe(struct swarm_peer *self);
// The loop exits once it has stopped. It does nothing the second time.
void swarm_peer_stop(struct swarm_peer *self);
// While its loop is not running.
void swarm_peer_close(struct swarm_peer *self);

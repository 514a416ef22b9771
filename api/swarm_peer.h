// One peer of a live swarm, with its own event loop and its DHT node. The library runs the loop on a thread. Commands
// of `real` that need more than the library offers run it themselves.
#pragma once

#include "api/apiary.h"
#include "net/dht/signature.h"
#include "net/real/addresses/address_text.h"
#include "net/real/real_peer.h"
#include "net/real/twin_search.h"

struct swarm_peer {
    struct loop *loop;
    struct real_peer *peer; // NULL once it is stopping
    struct dht *dht;
    struct nat *nat;

    struct initial_peers initial;
    struct dht_options dht_options;
    struct signature_validator signatures;
    const struct dht_validator *validators[2]; // the signatures, and then the owner's own
    struct buffer id_text;
    struct buffer warnings;      // about the options, one on each line; a join reports them
    ARRAY(char *) address_texts; // each list of addresses that it has been described with
    dht_joined_fn *joined;
    void *context;
    size_t pending_probes; // calls in flight that ask for the ids of initial peers
    int64_t join_deadline_ns;
    struct error probe_failure;
    char *identity_path; // NULL for a new identity, which nobody else can have
    struct twin_search twin_search;
    bool has_stopped;
};

extern const struct dht_validator ACCEPTS_ALL;

// `device` may be NULL. With `outside_dht` the peer listens, but is only a client of the DHT. Call swarm_peer_close
// after a failure too.
bool swarm_peer_open(struct swarm_peer *self, const apiary_peer_options *options, bool outside_dht,
                     struct device *device, struct error *error);
// Only one join may be in progress at a time.
void swarm_peer_join(struct swarm_peer *self, dht_joined_fn *joined, void *context);
apiary_peer_info swarm_peer_describe(struct swarm_peer *self);
// The loop exits once the peer has stopped. A second call does nothing.
void swarm_peer_stop(struct swarm_peer *self);
// Stops the peer if need be, and frees everything. The loop must not be running.
void swarm_peer_close(struct swarm_peer *self);

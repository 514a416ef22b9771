// NAT traversal for one peer: it learns whether the peer can be dialed, and makes it reachable if not. This is the
// interface; the parts are:
//
//   file               job                                         in libp2p
//   ----               ---                                         ---------
//   autonat.h          ask others to dial this peer                AutoNAT v1
//   autonat_service.h  dial others that ask                        AutoNAT v1
//   auto_relay.h       choose relays                               AutoRelay
//   reservation.h      stay reachable through one                  circuit relay v2
//   circuit.h          an end of a circuit, which the worlds use   circuit relay v2
//   relay_service.h    be a relay                                  circuit relay v2
//   hole_punch.h       replace a circuit with a direct connection  DCUtR
//
// A peer joins the DHT through nat_join, which also decides whether it serves there:
//
//   the peer       first                                             then
//   --------       -----                                             ----
//   uses relays    AutoNAT, and unless it is public, reservations    It joins. It serves if it is public or has a
//   relay. does not       It joins. An Apiary initial peer dials it back.   If nobody has dialed it, AutoNAT decides.
//
// A client that later turns out to be public, or gets a relay, begins to serve.
#pragma once

#include "net/dht/dht.h"
#include "net/nat/auto_relay.h"
#include "net/nat/autonat.h"
#include "net/nat/relay_service.h"

struct nat_options {
    enum reachability forced; // if it is known, nobody is asked
    bool has_named_addresses; // the user has said where it is reached, which may be a host that AutoNAT never dials
    bool uses_relays;         // reserve at relays unless it is public
    bool is_passive;          // neither answer AutoNAT nor punch holes
    const struct peer_id *trusted_relays;
    size_t trusted_relay_count;
    const struct relay_limits *relay_service; // NULL unless it is a relay
};

struct nat_status {
    enum reachability reachability;
    struct auto_relay_status relays;
    bool is_relay;
    struct relay_service_status service;
};

struct nat;

// It copies what the options refer to.
struct nat *nat_create(struct world *world, const struct nat_options *options);
// Call it only after the peer has stopped. `nat` may be NULL.
void nat_free(struct nat *nat);
// Like dht_join, one at a time. The node must live until the peer has stopped.
void nat_join(struct nat *nat, struct dht *dht, const struct peer_id *initial_peers, size_t count, dht_joined_fn *done,
              void *context);
struct nat_status nat_status(struct nat *nat);
// Whether the join or AutoNAT has found that nobody can dial this peer, and it has no relay.
bool nat_is_cut_off(struct nat *nat);
bool nat_seeks_relays(const struct nat *nat);
// Appends how the peer is reached, such as "reached through 2 relays".
void nat_describe(struct buffer *text, const struct nat_status *status);

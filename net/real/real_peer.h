// A peer of the real world: the backend of net/world.h that speaks libp2p over TCP, as hivemind's daemon (p2pd) does.
//
//   folder       holds
//   -----------  ---------------------------------------------------------------------------------------------
//   libp2p/      connections (connection.h), the handshake (noise.h), encryption (cipher.h), streams (yamux.h)
//   loop/        the event loop, the I/O threads that read and write sockets, and the worker threads
//   addresses/   multiaddrs, the address book, DNS, the interfaces and the allow list
//   nat/         connections through relays, hole punching and port mapping
//   transports/  other ways to move tensors: shared memory, UCX, CUDA IPC and NCCL
#pragma once

#include "base/table.h"
#include "net/real/addresses/announced.h"
#include "net/real/addresses/resolver.h"
#include "net/real/admission.h"
#include "net/real/libp2p/noise.h"
#include "net/real/loop/loop.h"

struct real_peer_options {
    struct span listen;        // an address list; empty for a peer that only dials
    struct span announce;      // what to tell others in place of the addresses that it listens on
    const char *identity_path; // NULL for a new Ed25519 key
    bool allow_plaintext;      // used only with peers that allow it too
    // Join libp2p's own Kademlia and stay in it, so that stock peers anywhere in the swarm can find this one.
    bool discoverable;
    bool follows_interfaces;   // notice when this host's addresses change, at the cost of a descriptor
    const char *allowed_path;  // a file that lists the only peers to talk to, or NULL
    size_t queued_limit_bytes; // 0 for the default
    bool shuns_relays;         // never dial through a relay
    bool maps_port;            // ask the router to forward the listening port
    struct buffer *skipped;    // gets a line for each address to listen on that this host lacks; may be NULL
};

struct real_peer {
    struct peer core;
    struct loop *loop;
    struct identity identity;
    struct peer_id scout_id; // see twin_search.h
    struct noise_credentials credentials;
    bool allow_plaintext, shuns_relays;
    struct admission admission;
    struct buffer addresses;                     // the address list that it announces
    struct announced announced;                  // what that is made of
    struct port_map *port_map;                   // NULL unless it asks the router
    struct buffer scratch;                       // the address list that nat/paths.c has last returned
    struct interface_monitor *interface_monitor; // NULL unless it follows the interfaces
    struct list listeners, connections, dials;
    size_t connection_count;
    struct resolver resolver;
    struct table remotes;
    struct list remotes_by_age; // the least recently used first
    struct random random;
    bool is_discoverable;
    bool awaits_discovery; // it is discoverable, and has not met a server of libp2p's Kademlia yet
    stopped_fn *stopped;
    void *stopped_context;
};

struct real_peer *real_peer_create(struct loop *loop, const struct real_peer_options *options, struct error *error);
// Drops every connection without notice, stops the peer as world.h describes, frees it, and then calls `stopped`.
void real_peer_stop(struct real_peer *peer, stopped_fn *stopped, void *context);
// Tells the peer where another peer listens. Unlike an address hint, this is never forgotten.
void real_peer_introduce(struct real_peer *peer, const struct peer_id *other, struct span addresses);

// An id of size 0, with any bytes, is a placeholder for whoever listens at the addresses that it was introduced with.
// Returns that peer's id once a call has reached it, and an id of size 0 until then.
struct peer_id real_peer_resolve_placeholder(struct real_peer *peer, const struct peer_id *placeholder);

static inline struct real_peer *real_peer_of(struct peer *core)
{
    return CONTAINER_OF(core, struct real_peer, core);
}

// Runs a connection over a circuit (net/nat/circuit.h). The connection gets one end of a socket pair, and treats it
// like any other socket, on any I/O thread. The tunnel copies between the other end and the circuit's stream, on the
// loop's thread. It frees itself once both the connection and the circuit have closed.
#pragma once

#include "net/nat/circuit.h"
#include "net/real/real_peer.h"

struct tunnel {
    struct circuit circuit;
    struct real_peer *peer;
    struct connection *connection; // NULL before a target has been told the caller, and once it has closed
    struct multiaddr address;      // the one that was dialed, or else the relay's with its id
    uint64_t sent_bytes, received_bytes;
    int64_t handshake_ns; // how long the connection's handshake took, which is about a round trip

    // These are relayed.h's.
    uint64_t promised_bytes; // what streams have been allowed to send
    bool is_retired;
    struct list held; // of struct stream
    struct task hold;

    int descriptor; // -1 unless it is open
    struct event *readable, *writable;
    struct payload *unsent; // read from the socket, while the circuit has no room
    struct rope unwritten;  // from the circuit, while the socket has no room
    bool circuit_has_closed;
};

// Like connection_dial, for an address that has a relay.
struct connection *tunnel_dial(struct real_peer *peer, const struct multiaddr *address, const struct peer_id *to);
// Takes circuits from the relays that the peer announces.
void tunnels_serve(struct real_peer *peer);
// The connection with the relay that the circuit runs on, or NULL.
struct connection *tunnel_carrier(const struct tunnel *tunnel);
struct link_stats tunnel_stats(const struct tunnel *tunnel);
// The connection calls this last when it closes.
void tunnel_on_connection_closed(struct tunnel *tunnel);

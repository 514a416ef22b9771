// One end of a circuit: a stream to a relay, which that joins to a stream with another peer. A world runs a connection
// over it, with a handshake of its own, so the relay sees only ciphertext.
//
//   state    the caller's end                   the target's end                    deadline
//   -------  ---------------------------------  ----------------------------------  -----------------
//   opening  sends hop CONNECT, awaits STATUS   awaits stop CONNECT, sends STATUS   60 s
//   open     bytes pass in both directions      the same                            20 minutes idle
//   closing  sends FIN, awaits the other's      sends FIN                           60 s
#pragma once

#include "net/nat/messages.h"

#define CIRCUIT_IDLE_TIMEOUT_NS (1200 * NS_PER_S)

struct circuit;

// Only `closed` is required.
struct circuit_events {
    void (*opened)(struct circuit *circuit);
    // No more come until the owner has granted their size to the circuit's stream. Without this event they are dropped.
    void (*bytes)(struct circuit *circuit, struct payload *bytes);
    void (*writable)(struct circuit *circuit);
    // Always runs, and runs last. The owner may then free the circuit.
    void (*closed)(struct circuit *circuit, struct outcome outcome);
};

// Its owner embeds it. Once it is open, the owner sends on `stream`.
struct circuit {
    struct world *world;
    const struct circuit_events *events;
    handle stream;
    struct peer_id relay, remote; // at the target, `remote` is only the relay's word
    struct circuit_limit limit;
    int64_t opened_ns;
    bool is_inbound, is_open;

    handle deadline;
    unsigned pending; // the stream and its timers
    enum failure failure;
    struct error detail; // of the failure. It stays valid after `closed`
};

void circuit_dial(struct circuit *circuit, struct world *world, const struct peer_id *relay,
                  const struct peer_id *target, const struct circuit_events *events);
// Call it in the handler of STOP_PROTOCOL.
void circuit_accept(struct circuit *circuit, struct world *world, const struct request *request,
                    const struct circuit_events *events);
// What has been sent still arrives.
void circuit_close(struct circuit *circuit);

// A stream stays on the connection where it began. So on a new circuit, whatever may carry tensors waits this long for
// a hole to be punched. The round trip is that of the circuit.
int64_t circuit_hold_ns(int64_t round_trip_ns);
bool circuit_holds(const char *handler_name);

// What the offers and the fetches of apiary_transfer.h share: a peer's transports, and references.
#pragma once

#include "api/apiary_transfer.h"
#include "api/peer.h"
#include "net/transfer/transfer.h"
#include "net/wire/transfer.pb-c.h"

#define TRANSPORT_AUTO TRANSPORT_COUNT

// A use of the caller's memory, whose task may end only when nothing touches that any more.
struct loan {
    struct list link;
    struct transfers *transfers;
    struct region *region; // the loan holds one reference
    int64_t poll_ns;
    // Called once. After the peer's stop, `has_stopped` is set, and the world is gone.
    void (*returned)(struct loan *loan, bool has_stopped);
};

// Only the peer's thread may use it.
struct transfers {
    struct attachment attachment;
    apiary_peer *peer;
    struct world *world;
    struct transfer_node *node;
    struct tensor_transport *transports[TRANSPORT_COUNT];
    struct error *transport_errors[TRANSPORT_COUNT]; // of those that could not be opened
    struct region_pool *pools[2][2];                 // by whether on a device, and whether shared within the machine
    struct table offers;
    size_t shared_offer_count;
    handle trim_timer;
    struct list fetches, loans;
};

struct reference {
    const Pb__TensorReference *fields;
    struct peer_id owner;
    struct tensor_layout layout;
    size_t byte_count;
};

// Starts them at their first use.
struct transfers *transfers_of(apiary_peer *peer);
// Opens the transport at its first use. `kind` is not tcp. Returns NULL, with the cause, if it cannot run here.
struct tensor_transport *transfers_transport(struct transfers *transfers, enum tensor_transport_kind kind,
                                             struct device *device, struct error *error);
// The transport between machines that "auto" takes for such memory, or TRANSPORT_TCP.
enum tensor_transport_kind transfers_far_transport(const struct transfers *transfers, bool on_device);
// Calls `returned` once the loan has the region's only reference, which may be at once.
void transfers_await_return(struct transfers *transfers, struct loan *loan);
// These two are in offers.c. The first returns NULL unless that offer is live. Call the second once the peer has
// stopped.
struct region *transfers_offered_region(const struct transfers *transfers, uint64_t number);
void transfers_free_offers(struct transfers *transfers);

// These may run on any thread.

// `device` is NULL for the host's memory.
struct region *region_borrow(void *data, size_t size, struct device *device);
// Sets *device as peer_gpu_choose does, for memory at that address.
bool transfer_device_choose(apiary_peer *peer, const char *name, void *data, struct device **device,
                            struct error *error);
// Gives TRANSPORT_AUTO for NULL and "auto".
bool transport_kind_read(enum tensor_transport_kind *kind, const char *name, struct error *error);
// The result points into the arena.
bool reference_read(struct reference *reference, apiary_bytes bytes, struct arena *arena, struct error *error);
// Equal for processes that can open each other's shared memory. It differs from offer to offer, and so names no
// machine.
uint64_t machine_mark(uint64_t offer_number);

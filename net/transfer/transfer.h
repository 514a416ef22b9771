// Tensor transfer by reference. A peer offers a region of memory, and passes the reference on in any message. Whoever
// has the reference may fetch the tensor any number of times, until the offer is released. This protocol is Apiary's
// own: no hivemind function matches it, and stock peers do not speak it.
//
// An offer (offers.c) is live from transfer_offer to transfer_release, and has no deadline. A fetch (fetch.c) is one
// TensorTransfer.rpc_fetch stream, unless the tensor is inside its reference:
//
//   state of a fetch    message                                                 deadline
//   ----------------    -------                                                 --------
//   waiting for memory  none; the receiver's pool must have room                none; it can be cancelled
//   queued              none; a serial transport takes one fetch at a time      none; it can be cancelled
//   requesting          to the sender: the offer's number, then the invitation  timeout_ns of silence
//   moving              those of flow.h                                         timeout_ns of silence
//   confirming          the receiver finishes the stream, then the sender does  timeout_ns of silence
//
// Nothing moves before the receiver has room for it, and the sender's regions come from a pool that makes it wait. So
// neither holds more than its pool allows, however fast transfers are issued.
#pragma once

#include "compute/tensor.h"
#include "net/transfer/region.h"
#include "net/wire/transfer.pb-c.h"

#define TRANSFER_FETCH_HANDLER "TensorTransfer.rpc_fetch"
// A host tensor of up to this size is sent inside its reference, which saves a round trip.
#define TRANSFER_INLINE_MAX_BYTES (64 * KIB)

struct transfer_node;

// Unlike a `struct tensor`, it may be longer than 2^32 along one axis.
struct tensor_layout {
    enum dtype dtype;
    unsigned rank;
    uint64_t shape[TENSOR_MAX_RANK];
};

// The region is borrowed; retain it to keep it. The region and the layout are NULL after a failure. After a hand-over,
// the region is a read-only mapping of the sender's memory, which holds the tensor until the offer is released.
typedef void fetched_fn(void *context, struct outcome outcome, const struct tensor_layout *layout,
                        struct region *region);

struct fetch {
    const struct payload *reference;    // borrowed
    struct region_pool *pool;           // provides the memory to receive into
    struct tensor_transport *transport; // NULL for tcp, which every offer allows
    size_t max_bytes;                   // a larger tensor is refused
    fetched_fn *done;
    void *context;
    struct region *destination; // optional: the memory to receive into, in place of the pool's; the fetch retains it
};

// A fetch fails at either end once the other end has been silent for `timeout_ns`.
struct transfer_node *transfer_start(struct world *world, int64_t timeout_ns);
// Call it only after the peer has stopped. It releases the offers. NULL is ignored.
void transfer_free(struct transfer_node *node);

// Returns the offer's number, and takes its own reference to the region. The region's size must match the layout, and
// its bytes must not change from now on. Only `receiver` may fetch it; if that is NULL, so may anybody who has or
// guesses the number.
uint64_t transfer_offer(struct transfer_node *node, struct region *region, const struct tensor_layout *layout,
                        const struct peer_id *receiver);
// The same under a number of the caller's, which no live offer has. `further` may be NULL, or a transport that needs no
// memory of its own and outlives the offer. A receiver may then take that too.
void transfer_offer_as(struct transfer_node *node, uint64_t number, struct region *region,
                       const struct tensor_layout *layout, const struct peer_id *receiver,
                       struct tensor_transport *further);
// Returns a reference to send to a receiver, or NULL once the offer has been released.
struct payload *transfer_reference(struct transfer_node *node, uint64_t number);
// Fetches that have begun still finish, and a reference that has the tensor inside still works.
void transfer_release(struct transfer_node *node, uint64_t number);

// Returns a handle for world_cancel.
handle transfer_fetch(struct transfer_node *node, const struct fetch *fetch);

// False if the fields, which may be NULL, do not describe a tensor that could exist.
bool transfer_read_reference(const Pb__TensorReference *fields, struct peer_id *owner, struct tensor_layout *layout);
// Returns SIZE_MAX for a shape that no machine could hold.
size_t tensor_layout_bytes(const struct tensor_layout *layout);

// A flow moves one tensor from a sender's region (the outflow) to a receiver's (the inflow), over a stream that is
// already open. It is the layer below offers and fetches, and has no counterpart in hivemind.
//
//   state             from      message
//   -----             ----      -------
//   inviting          receiver  a TensorInvitation: the size, the transport, and that transport's handshake
//   moving over tcp   sender    the tensor's bytes, in chunks
//   answering         sender    with any other transport: its handshake. A hand-over is then complete.
//   moving otherwise  both      empty keepalives, which the receiver sends between pieces and the sender echoes, while
//                               jobs move the bytes through the transport
//
// The only deadline is the stream's idle timeout. The caller still owns the stream: it gives the stream
// FLOW_CREDIT_BYTES of credit and forwards its events to the flow. An inflow grants the credit back for each message
// that it is given.
#pragma once

#include "net/transfer/region.h"

// Enough for three pieces of a device's tensor: one that is being uploaded, and two behind it.
#define FLOW_CREDIT_BYTES (12 * MIB)

struct flow;

// Called at most once, and never inside inflow_start or outflow_start. An inflow reports success or failure. An outflow
// reports only failure, since it is the receiver that confirms success.
typedef void flow_fn(void *context, struct outcome outcome);

struct flow_options {
    struct world *world;
    handle stream; // 0 for an inflow whose bytes came inside the reference
    const struct peer_id *remote;
    struct region *region;              // the flow retains it; for a hand-over, it has no memory yet
    struct tensor_transport *transport; // an outflow allows this and the region's, and takes the invitation's
    flow_fn *done;
    void *context;
};

// Each returns NULL and sets the error if the flow cannot start.
struct flow *inflow_start(const struct flow_options *options, struct error *error);
struct flow *outflow_start(const struct flow_options *options, const struct payload *invitation, struct error *error);

void inflow_message(struct flow *flow, struct payload *message);
// Call it for each empty message from the receiver. It echoes the keepalive.
void outflow_keepalive(struct flow *flow);
void outflow_writable(struct flow *flow);

// Ends and frees the flow; no callback follows. `confirmed` says that the receiver has the whole tensor. NULL is
// ignored.
void flow_end(struct flow *flow, bool confirmed);

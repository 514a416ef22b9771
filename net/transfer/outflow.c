// The sending end of a flow (flow.h).
#include "net/transfer/pieces.h"
#include "net/wire/proto.h"
#include "net/wire/transfer.pb-c.h"

#define DOWNLOAD_BYTES (FLOW_CREDIT_BYTES / PIECES_AT_ONCE)
#define INVITATION_MAX_BYTES (64 * KIB)

static void send_from_host(struct flow *flow)
{
    while (flow_unstarted_bytes(flow) > 0) {
        struct slice slice =
            tensor_memory_slice(flow_memory(flow), flow->started_bytes, MIN(flow_unstarted_bytes(flow), CHUNK_BYTES));
        struct payload *chunk = payload_of_slice(slice);
        enum send_result result = world_send(flow->options.world, flow->options.stream, chunk);
        if (result == SEND_FULL)
            payload_release(chunk);
        if (result != SEND_QUEUED)
            return;
        flow->started_bytes += slice.size;
    }
}

static bool download(struct piece *piece, struct device_queue *queue)
{
    return tensor_memory_download(flow_memory(piece->flow), queue, piece->offset, piece->size, &piece->bytes,
                                  &piece->error);
}

static void on_downloaded(struct piece *piece)
{
    outflow_writable(piece->flow);
}

// Later pieces leave the device while earlier ones are on the wire.
static void send_from_device(struct flow *flow)
{
    LIST_EACH (piece, &flow->pieces, struct piece, in_flow) {
        if (!piece->finished || world_send(flow->options.world, flow->options.stream, piece->bytes) == SEND_FULL)
            break;
        piece->bytes = NULL;
        piece_free(piece);
    }
    while (flow->piece_count < PIECES_AT_ONCE && flow_unstarted_bytes(flow) > 0 &&
           world_is_pending(flow->options.world, flow->options.stream))
        piece_start(flow, "download", MIN(flow_unstarted_bytes(flow), DOWNLOAD_BYTES), NULL, download, on_downloaded);
}

void outflow_writable(struct flow *flow)
{
    if (flow->transfer_side.transport || flow->reported)
        return;
    if (flow->transfer_side.region->on_device)
        send_from_device(flow);
    else
        send_from_host(flow);
}

void outflow_keepalive(struct flow *flow)
{
    flow_send_keepalive(flow);
}

static bool send_through_transport(struct piece *piece, struct device_queue *queue)
{
    return piece->flow->transfer_side.transport->ops->send(&piece->flow->transfer_side, queue, &piece->error);
}

static bool answer(struct flow *flow, struct span invitation, struct error *error)
{
    const struct tensor_transport_ops *ops = flow->transfer_side.transport->ops;
    struct transport_handshake handshake;
    handshake.size = 0;
    bool answered = flow_check_memory(flow, error) && ops->answer(&flow->transfer_side, invitation, &handshake, error);
    if (answered) {
        struct payload *message = payload_copy_of(span_of(handshake.bytes, handshake.size));
        if (world_send(flow->options.world, flow->options.stream, message) == SEND_FULL) {
            payload_release(message);
            answered = FAIL(error, "the receiver does not read");
        }
    }
    if (answered && ops->send)
        piece_start(flow, "send", flow_unstarted_bytes(flow), NULL, send_through_transport, piece_free);
    return answered;
}

static bool accept_invitation(struct flow *flow, const Pb__TensorInvitation *invitation, struct error *error)
{
    const struct region *region = flow->transfer_side.region;
    if (!invitation)
        return FAIL(error, "the invitation is malformed");
    if (invitation->size != region->size)
        return FAIL(error, "the receiver expects %.0f bytes, and the tensor has %zu", (double)invitation->size,
                    region->size);
    struct span wanted = proto_span(invitation->transport);
    if (span_equal(wanted, span_of_text(tensor_transport_name(NULL)))) {
        flow->transfer_side.transport = NULL;
        outflow_writable(flow);
        return true;
    }
    struct tensor_transport *further = flow->options.transport;
    if (span_equal(wanted, span_of_text(tensor_transport_name(region->transport))))
        flow->transfer_side.transport = region->transport;
    else if (!span_equal(wanted, span_of_text(tensor_transport_name(further))))
        return FAIL(error, "the tensor is offered through tcp%s%s%s%s only", region->transport ? " and " : "",
                    region->transport ? region->transport->name : "", further ? " and " : "",
                    further ? further->name : "");
    return answer(flow, proto_span(invitation->note), error);
}

struct flow *outflow_start(const struct flow_options *options, const struct payload *invitation, struct error *error)
{
    struct flow *flow = flow_create(options);
    uint64_t scratch[64];
    struct arena arena = arena_over(scratch, sizeof scratch);
    bool started = accept_invitation(flow,
                                     invitation->size <= INVITATION_MAX_BYTES
                                         ? proto_unpack_payload(&pb__tensor_invitation__descriptor, invitation, &arena)
                                         : NULL,
                                     error);
    arena_free(&arena);
    if (started)
        return flow;
    flow_end(flow, true); // nothing has touched the region
    return NULL;
}

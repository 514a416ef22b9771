// The receiving end of a flow (flow.h).
#include "net/transfer/pieces.h"
#include "net/wire/proto.h"
#include "net/wire/transfer.pb-c.h"

// The piece size for a transport that copies: large enough to be worth a job, and small enough that a cancelled flow
// ends soon.
#define COPY_BYTES (8 * MIB)

static void complete(struct flow *flow)
{
    struct error error;
    if (tensor_memory_finish_writing(flow_memory(flow), &error))
        flow_report(flow, FAILURE_NONE, NULL);
    else
        flow_report(flow, FAILURE_MALFORMED, error.message);
}

// Returns false once the flow is complete; it may then have been freed.
static bool count_finished(struct flow *flow, size_t size)
{
    flow->finished_bytes += size;
    if (flow->finished_bytes < flow->transfer_side.region->size)
        return true;
    complete(flow);
    return false;
}

static bool upload(struct piece *piece, struct device_queue *queue)
{
    return tensor_memory_upload(flow_memory(piece->flow), queue, piece->offset, piece->bytes, &piece->error);
}

static void on_uploaded(struct piece *piece)
{
    struct flow *flow = piece->flow;
    size_t size = piece->size;
    piece_free(piece);
    world_grant(flow->options.world, flow->options.stream, size);
    count_finished(flow, size);
}

static void take_chunk(struct flow *flow, struct payload *chunk)
{
    struct tensor_memory *memory = flow_memory(flow);
    // Requiring a minimum size for chunks bounds the number of jobs.
    if (chunk->size > flow_unstarted_bytes(flow) || chunk->size < MIN(flow_unstarted_bytes(flow), CHUNK_BYTES) ||
        !tensor_memory_accepts(memory, chunk)) {
        flow_report(flow, FAILURE_MALFORMED, "the sender's bytes are not those of this tensor");
        return;
    }
    tensor_memory_write(memory, flow->started_bytes, chunk, flow->options.stream != 0);
    if (memory->on_device) {
        piece_start(flow, "upload", chunk->size, payload_retain(chunk), upload, on_uploaded);
        return;
    }
    flow->started_bytes += chunk->size;
    world_grant(flow->options.world, flow->options.stream, chunk->size);
    count_finished(flow, chunk->size);
}

static bool receive_through_transport(struct piece *piece, struct device_queue *queue)
{
    struct transfer_side *transfer_side = &piece->flow->transfer_side;
    return transfer_side->transport->ops->receive(transfer_side, piece->offset, piece->size, queue, &piece->error);
}

static piece_done_fn on_received;

static void start_receiving(struct flow *flow)
{
    size_t piece_bytes = flow->transfer_side.transport->is_serial ? SIZE_MAX : COPY_BYTES;
    while (flow->piece_count < PIECES_AT_ONCE && flow_unstarted_bytes(flow) > 0)
        piece_start(flow, "receive", MIN(flow_unstarted_bytes(flow), piece_bytes), NULL, receive_through_transport,
                    on_received);
}

static void on_received(struct piece *piece)
{
    struct flow *flow = piece->flow;
    size_t size = piece->size;
    piece_free(piece);
    if (!count_finished(flow, size))
        return;
    flow_send_keepalive(flow);
    start_receiving(flow);
}

static void take_answer(struct flow *flow, const struct payload *answer)
{
    const struct tensor_transport *transport = flow->transfer_side.transport;
    struct arena arena = {0};
    struct error error;
    world_grant(flow->options.world, flow->options.stream, answer->size);
    bool attached = flow->attached
                        ? FAIL(&error, "the sender has answered twice")
                        : transport->ops->attach(&flow->transfer_side, payload_flatten(answer, &arena), &error);
    arena_free(&arena);
    flow->attached = true;
    if (!attached)
        flow_report(flow, FAILURE_UNREACHABLE, error.message);
    else if (tensor_transport_hands_over(transport))
        flow_report(flow, FAILURE_NONE, NULL);
    else
        start_receiving(flow);
}

void inflow_message(struct flow *flow, struct payload *message)
{
    if (message->size == 0 || flow->reported)
        return;
    if (flow->transfer_side.transport)
        take_answer(flow, message);
    else
        take_chunk(flow, message);
}

static bool invite(struct flow *flow, struct error *error)
{
    struct tensor_transport *transport = flow->transfer_side.transport;
    struct transport_handshake handshake;
    handshake.size = 0;
    bool invited = flow_check_memory(flow, error) && (!transport || !transport->ops->invite ||
                                                      transport->ops->invite(&flow->transfer_side, &handshake, error));
    if (invited) {
        Pb__TensorInvitation invitation = PB__TENSOR_INVITATION__INIT;
        invitation.size = flow->transfer_side.region->size;
        invitation.transport = proto_bytes(span_of_text(tensor_transport_name(transport)));
        invitation.note = proto_bytes(span_of(handshake.bytes, handshake.size));
        struct payload *message = proto_pack(&invitation.base);
        if (world_send(flow->options.world, flow->options.stream, message) == SEND_FULL) {
            payload_release(message);
            invited = FAIL(error, "the sender does not read");
        }
    }
    return invited;
}

struct flow *inflow_start(const struct flow_options *options, struct error *error)
{
    struct flow *flow = flow_create(options);
    if (options->stream && !invite(flow, error)) {
        flow_end(flow, true); // nothing has touched the region
        return NULL;
    }
    struct slice place;
    tensor_memory_start_writing(flow_memory(flow));
    if (!options->transport && tensor_memory_place(flow_memory(flow), &place))
        world_receive_into(options->world, options->stream, place);
    return flow;
}

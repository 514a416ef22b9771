// The sender's side of a tensor transfer: its offers, and the handler that serves fetches. See transfer.h.
#include "net/marks.h"
#include "net/transfer/node.h"
#include "net/wire/fields.h"
#include "net/wire/proto.h"
#include "net/wire/transfer.pb-c.h"

#include <assert.h>
#include <stdlib.h>

#define TENSOR_MAX_BYTES ((size_t)1 << 48)

struct offer {
    uint64_t number;
    struct region *region;
    struct tensor_layout layout;
    struct peer_id receiver; // its size is 0 if anybody may fetch
    struct tensor_transport *further;
};

// One fetch, at the sender.
struct served_fetch {
    struct transfer_node *node;
    handle stream;
    struct peer_id receiver;
    struct region *region;            // set once the offer's number has arrived
    struct tensor_transport *further; // the offer's
    struct flow *flow;
    bool confirmed;
};

size_t tensor_layout_bytes(const struct tensor_layout *layout)
{
    size_t size = dtype_bytes(layout->dtype);
    for (unsigned axis = 0; axis < layout->rank; axis++)
        if (__builtin_mul_overflow(size, layout->shape[axis], &size) || size > TENSOR_MAX_BYTES)
            return SIZE_MAX;
    return size;
}

static struct offer *find_offer(struct transfer_node *node, uint64_t number)
{
    return table_find(&node->offers, hash_word(number), NULL, NULL);
}

void transfer_offer_as(struct transfer_node *node, uint64_t number, struct region *region,
                       const struct tensor_layout *layout, const struct peer_id *receiver,
                       struct tensor_transport *further)
{
    assert(tensor_layout_bytes(layout) == region->size);
    struct offer *offer = NEW(struct offer);
    *offer = (struct offer){.number = number, .region = region_retain(region), .layout = *layout, .further = further};
    if (receiver)
        offer->receiver = *receiver;
    table_add(&node->offers, hash_word(number), offer);
}

uint64_t transfer_offer(struct transfer_node *node, struct region *region, const struct tensor_layout *layout,
                        const struct peer_id *receiver)
{
    uint64_t number = random_next(&node->random);
    transfer_offer_as(node, number, region, layout, receiver, NULL);
    return number;
}

struct payload *transfer_reference(struct transfer_node *node, uint64_t number)
{
    struct offer *offer = find_offer(node, number);
    if (!offer)
        return NULL;
    Pb__TensorReference fields = PB__TENSOR_REFERENCE__INIT;
    fields.owner = proto_bytes(peer_id_span(&node->world->self));
    fields.offer = number;
    fields.dtype = proto_bytes(span_of_text(dtype_name(offer->layout.dtype)));
    fields.n_shape = offer->layout.rank;
    fields.shape = offer->layout.shape;
    uint8_t packed[256];
    struct rope reference = {0};
    rope_append_copy(&reference, span_of(packed, pb__tensor_reference__pack(&fields, packed)));
    const struct region *region = offer->region;
    if (region->size <= TRANSFER_INLINE_MAX_BYTES && !region->on_device) {
        field_append_header(&reference, REFERENCE_ELEMENTS_FIELD, region->size);
        rope_append_slice(&reference, tensor_memory_slice(&region->memory, 0, region->size));
    }
    return rope_take(&reference, reference.size);
}

static void free_offer(struct offer *offer)
{
    region_release(offer->region);
    free(offer);
}

void transfer_release(struct transfer_node *node, uint64_t number)
{
    struct offer *offer = find_offer(node, number);
    if (!offer)
        return;
    table_remove(&node->offers, hash_word(number), offer);
    free_offer(offer);
}

static void refuse(struct served_fetch *fetch, const char *reason)
{
    world_refuse(fetch->node->world, fetch->stream, reason);
}

static void on_flow_failed(void *context, struct outcome outcome)
{
    refuse(context, outcome.detail);
}

static void take_number(struct served_fetch *fetch, const struct payload *message)
{
    uint8_t number[OFFER_NUMBER_BYTES];
    if (message->size != sizeof number) {
        refuse(fetch, "a fetch starts with the number of an offer");
        return;
    }
    payload_read(message, 0, number, sizeof number);
    const struct offer *offer = find_offer(fetch->node, read_big_endian(number, sizeof number));
    mark_if(!offer, MARK_FETCH_TOO_LATE);
    if (!offer || (offer->receiver.size && !peer_id_equal(&offer->receiver, &fetch->receiver))) {
        refuse(fetch, "the tensor has been released, or was never offered to this peer");
        return;
    }
    fetch->region = region_retain(offer->region);
    fetch->further = offer->further;
}

static void take_invitation(struct served_fetch *fetch, const struct payload *message)
{
    struct error error;
    struct flow_options options = {.world = fetch->node->world,
                                   .stream = fetch->stream,
                                   .remote = &fetch->receiver,
                                   .region = fetch->region,
                                   .transport = fetch->further,
                                   .done = on_flow_failed,
                                   .context = fetch};
    if (!(fetch->flow = outflow_start(&options, message, &error)))
        refuse(fetch, error.message);
}

static void on_message(void *context, struct payload *message)
{
    struct served_fetch *fetch = context;
    world_grant(fetch->node->world, fetch->stream, message->size);
    if (!fetch->region)
        take_number(fetch, message);
    else if (!fetch->flow)
        take_invitation(fetch, message);
    else if (message->size == 0)
        outflow_keepalive(fetch->flow);
    else
        refuse(fetch, "a fetch has one invitation");
}

static void on_ended(void *context)
{
    struct served_fetch *fetch = context;
    fetch->confirmed = true;
    world_finish(fetch->node->world, fetch->stream);
}

static void on_writable(void *context)
{
    struct served_fetch *fetch = context;
    if (fetch->flow)
        outflow_writable(fetch->flow);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct served_fetch *fetch = context;
    flow_end(fetch->flow, fetch->confirmed && !outcome.failure);
    region_release(fetch->region);
    free(fetch);
}

static void on_fetch(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_ended, on_writable, on_closed};
    struct transfer_node *node = context;
    struct served_fetch *fetch = NEW(struct served_fetch);
    *fetch = (struct served_fetch){.node = node, .stream = request->id, .receiver = *request->from};
    world_accept(node->world, request->id, &(struct stream_reader){&EVENTS, fetch, 1, node->timeout_ns});
}

struct transfer_node *transfer_start(struct world *world, int64_t timeout_ns)
{
    struct transfer_node *node = NEW(struct transfer_node);
    *node = (struct transfer_node){.world = world, .timeout_ns = timeout_ns, .random = world_random(world, "offers")};
    list_init(&node->serial_fetches);
    world_serve(world, TRANSFER_FETCH_HANDLER, HANDLER_STREAM, on_fetch, node);
    return node;
}

void transfer_free(struct transfer_node *node)
{
    if (!node)
        return;
    TABLE_EACH (offer, &node->offers, struct offer)
        free_offer(offer);
    table_free(&node->offers);
    free(node);
}

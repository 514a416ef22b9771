// The receiver's side of a tensor transfer: transfer_fetch. transfer.h has the table of its states.
#include "net/marks.h"
#include "net/transfer/node.h"
#include "net/wire/fields.h"
#include "net/wire/proto.h"
#include "net/wire/transfer.pb-c.h"

#include <stdlib.h>

// One fetch in progress. Its timer never expires, and serves as the caller's handle. Every fetch ends by the cancelling
// of that timer, whether by the caller or by `decide`.
struct pending_fetch {
    struct transfer_node *node;
    struct fetch fetch;
    struct peer_id owner;
    uint64_t offer;
    struct tensor_layout layout;
    struct payload *elements; // the tensor's bytes, if they were inside the reference

    handle timer, region_request, stream;
    unsigned pending; // how many of those three have yet to call back
    struct list in_serial;
    struct region *region;
    struct flow *flow;
    bool decided;
    enum failure failure;
    struct error error;
};

static struct world *world_of(const struct pending_fetch *fetching)
{
    return fetching->node->world;
}

static void drop_pending(struct pending_fetch *fetching)
{
    if (--fetching->pending == 0)
        free(fetching);
}

// Ends the fetch with this outcome, unless it has ended already.
static void decide(void *context, struct outcome outcome)
{
    struct pending_fetch *fetching = context;
    if (fetching->decided || !world_is_pending(world_of(fetching), fetching->timer))
        return;
    fetching->decided = true;
    fetching->failure = outcome.failure;
    if (outcome.failure)
        error_set(&fetching->error, "%s", outcome.detail);
    world_cancel(world_of(fetching), fetching->timer);
}

static void on_message(void *context, struct payload *message)
{
    struct pending_fetch *fetching = context;
    if (fetching->flow)
        inflow_message(fetching->flow, message);
}

static void on_closed(void *context, struct outcome outcome)
{
    decide(context, outcome.failure ? outcome : (struct outcome){FAILURE_DISCONNECTED, "the sender stopped early"});
    drop_pending(context);
}

static void open_stream(struct pending_fetch *fetching)
{
    static const struct stream_events EVENTS = {.message = on_message, .closed = on_closed};
    struct stream_reader reader = {&EVENTS, fetching, FLOW_CREDIT_BYTES, fetching->node->timeout_ns};
    fetching->stream = world_open(world_of(fetching), &fetching->owner, TRANSFER_FETCH_HANDLER, &reader);
    fetching->pending++;
    uint8_t number[OFFER_NUMBER_BYTES];
    write_big_endian(number, sizeof number, fetching->offer);
    world_send(world_of(fetching), fetching->stream, payload_copy_of(span_of(number, sizeof number)));
}

static void start_flow(struct pending_fetch *fetching)
{
    if (!fetching->elements)
        open_stream(fetching);
    struct error error;
    struct flow_options options = {.world = world_of(fetching),
                                   .stream = fetching->stream,
                                   .remote = &fetching->owner,
                                   .region = fetching->region,
                                   .transport = fetching->fetch.transport,
                                   .done = decide,
                                   .context = fetching};
    if (!(fetching->flow = inflow_start(&options, &error)))
        decide(fetching, (struct outcome){FAILURE_UNSUPPORTED, error.message});
    else if (fetching->elements)
        inflow_message(fetching->flow, fetching->elements);
}

static void start_or_enqueue(struct pending_fetch *fetching)
{
    struct list *queue = &fetching->node->serial_fetches;
    bool is_serial = fetching->fetch.transport && fetching->fetch.transport->is_serial;
    if (is_serial)
        list_append(queue, &fetching->in_serial);
    if (!is_serial || queue->next == &fetching->in_serial)
        start_flow(fetching);
}

static void leave_queue(struct pending_fetch *fetching)
{
    struct list *queue = &fetching->node->serial_fetches;
    bool was_first = queue->next == &fetching->in_serial;
    list_remove(&fetching->in_serial);
    struct pending_fetch *next = LIST_FIRST(queue, struct pending_fetch, in_serial);
    if (was_first && next && world_is_pending(world_of(next), next->timer))
        start_flow(next);
}

static void on_region(void *context, struct outcome outcome, struct region *region)
{
    struct pending_fetch *fetching = context;
    if (region && world_is_pending(world_of(fetching), fetching->timer)) {
        fetching->region = region;
        start_or_enqueue(fetching);
    } else {
        region_release(region);
        decide(fetching, outcome);
    }
    drop_pending(fetching);
}

static void conclude(void *context, enum failure failure)
{
    struct pending_fetch *fetching = context;
    struct outcome outcome = outcome_of(failure);
    if (fetching->decided && failure == FAILURE_CANCELLED)
        outcome =
            fetching->failure ? (struct outcome){fetching->failure, fetching->error.message} : outcome_of(FAILURE_NONE);
    bool succeeded = !outcome.failure;
    world_cancel(world_of(fetching), fetching->region_request);
    if (succeeded)
        world_finish(world_of(fetching), fetching->stream);
    else
        world_cancel(world_of(fetching), fetching->stream);
    mark_if(!succeeded && fetching->stream && outcome.failure != FAILURE_REFUSED, MARK_FETCH_BROKEN);
    flow_end(fetching->flow, succeeded);
    fetching->flow = NULL;
    leave_queue(fetching);
    payload_release(fetching->elements);
    fetching->fetch.done(fetching->fetch.context, outcome, succeeded ? &fetching->layout : NULL,
                         succeeded ? fetching->region : NULL);
    region_release(fetching->region);
    drop_pending(fetching);
}

bool transfer_read_reference(const Pb__TensorReference *fields, struct peer_id *owner, struct tensor_layout *layout)
{
    if (!fields || fields->n_shape > TENSOR_MAX_RANK || !peer_id_from_bytes(owner, proto_span(fields->owner)) ||
        !dtype_parse(&layout->dtype, proto_span(fields->dtype)))
        return false;
    for (layout->rank = 0; layout->rank < fields->n_shape; layout->rank++)
        layout->shape[layout->rank] = fields->shape[layout->rank];
    return tensor_layout_bytes(layout) != SIZE_MAX;
}

static bool read_fields(struct pending_fetch *fetching, const Pb__TensorReference *fields)
{
    if (!transfer_read_reference(fields, &fetching->owner, &fetching->layout))
        return false;
    fetching->offer = fields->offer;
    size_t size = tensor_layout_bytes(&fetching->layout);
    return size > 0 && (!fetching->fetch.destination || fetching->fetch.destination->size == size) &&
           (!fetching->elements || (fetching->elements->size == size && size <= TRANSFER_INLINE_MAX_BYTES));
}

static bool read_reference(struct pending_fetch *fetching, const struct payload *reference)
{
    struct buffer rest = {0};
    uint64_t scratch[64];
    struct arena arena = arena_over(scratch, sizeof scratch);
    struct payload *elements;
    int found = fields_cut(reference, REFERENCE_ELEMENTS_FIELD, &elements, 1, &rest);
    fetching->elements = found == 1 ? elements : NULL;
    bool valid = found >= 0 &&
                 read_fields(fetching, proto_unpack(&pb__tensor_reference__descriptor, buffer_span(&rest), &arena));
    arena_free(&arena);
    buffer_free(&rest);
    return valid;
}

static void find_room(struct pending_fetch *fetching)
{
    size_t size = tensor_layout_bytes(&fetching->layout);
    if (fetching->elements)
        fetching->fetch.transport = NULL;
    if (size > fetching->fetch.max_bytes) {
        struct error error;
        error_set(&error, "the tensor has %s, and the most is %s", unit_format(UNIT_BYTES, (double)size).text,
                  unit_format(UNIT_BYTES, (double)fetching->fetch.max_bytes).text);
        decide(fetching, (struct outcome){FAILURE_TOO_LARGE, error.message});
    } else if (fetching->fetch.destination) {
        fetching->region = region_retain(fetching->fetch.destination);
        start_or_enqueue(fetching);
    } else if (tensor_transport_hands_over(fetching->fetch.transport)) {
        fetching->region = region_create_empty(size);
        start_or_enqueue(fetching);
    } else {
        fetching->region_request = region_take(fetching->fetch.pool, size, on_region, fetching);
        fetching->pending++;
    }
}

handle transfer_fetch(struct transfer_node *node, const struct fetch *fetch)
{
    struct pending_fetch *fetching = NEW(struct pending_fetch);
    fetching->node = node;
    fetching->fetch = *fetch;
    fetching->timer = world_after(node->world, NEVER_NS, conclude, fetching);
    fetching->pending = 1;
    if (read_reference(fetching, fetch->reference))
        find_room(fetching);
    else
        decide(fetching, (struct outcome){FAILURE_MALFORMED, "the reference is malformed"});
    return fetching->timer;
}

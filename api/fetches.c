// Implements apiary_fetch. It takes the first transport that both ends have, and falls back to tcp if that fails.
#include "api/transfers.h"
#include "base/text.h"
#include "net/wire/proto.h"

#include <stdlib.h>

struct user_fetch {
    struct loan loan;
    struct list link;
    apiary_peer *peer;
    apiary_task *task;
    struct payload *packed;
    struct reference reference; // in the task's arena
    uint8_t *destination;
    struct device *device;
    enum tensor_transport_kind wanted;
    struct tensor_transport *transport; // of the present attempt
    handle operation;
    bool may_fall_back, is_cancelled;
    struct error error;
    struct region *own; // the source, where this peer has offered the tensor itself
    struct job copying;
};

static void finish(struct user_fetch *fetch, const char *error)
{
    bool is_inline = fetch->reference.fields->elements.len == fetch->reference.byte_count;
    const char *transport = is_inline ? "inline" : fetch->own ? "copy" : tensor_transport_name(fetch->transport);
    fetch->task->result = task_keep(fetch->task, span_of_text(transport));
    list_remove(&fetch->link);
    region_release(fetch->loan.region);
    region_release(fetch->own);
    payload_release(fetch->packed);
    task_end(fetch->task, error ? APIARY_FAILED : APIARY_DONE, error);
    free(fetch);
}

static void attempt(struct user_fetch *fetch);

static void on_returned(struct loan *loan, bool has_stopped)
{
    struct user_fetch *fetch = CONTAINER_OF(loan, struct user_fetch, loan);
    if (has_stopped || fetch->is_cancelled || !fetch->may_fall_back) {
        finish(fetch, fetch->error.message);
        return;
    }
    fetch->transport = NULL;
    attempt(fetch);
}

static void on_fetched(void *context, struct outcome outcome, const struct tensor_layout *layout, struct region *region)
{
    (void)layout;
    (void)region;
    struct user_fetch *fetch = context;
    if (!outcome.failure) {
        finish(fetch, NULL);
        return;
    }
    error_set(&fetch->error, "%s", outcome.detail);
    fetch->may_fall_back = fetch->transport && fetch->wanted == TRANSPORT_AUTO && outcome.failure != FAILURE_STOPPED;
    fetch->loan.returned = on_returned;
    transfers_await_return(fetch->loan.transfers, &fetch->loan);
}

static void attempt(struct user_fetch *fetch)
{
    fetch->operation = transfer_fetch(fetch->loan.transfers->node, &(struct fetch){.reference = fetch->packed,
                                                                                   .transport = fetch->transport,
                                                                                   .max_bytes = SIZE_MAX,
                                                                                   .done = on_fetched,
                                                                                   .context = fetch,
                                                                                   .destination = fetch->loan.region});
}

static bool is_offered(const struct user_fetch *fetch, enum tensor_transport_kind kind)
{
    const Pb__TensorReference *fields = fetch->reference.fields;
    for (size_t i = 0; i < fields->n_transports; i++)
        if (span_equal(proto_span(fields->transports[i]), text_choice_at(TENSOR_TRANSPORT_NAMES, (int)kind)))
            return true;
    return false;
}

static bool choose_transport(struct user_fetch *fetch)
{
    struct transfers *transfers = fetch->loan.transfers;
    const Pb__TensorReference *fields = fetch->reference.fields;
    if (fetch->wanted == TRANSPORT_TCP || fields->elements.len)
        return true;
    if (fetch->wanted != TRANSPORT_AUTO)
        return (fetch->transport = transfers_transport(transfers, fetch->wanted, fetch->device, &fetch->error)) != NULL;
    bool is_near = fields->machine == machine_mark(fields->offer);
    enum tensor_transport_kind kind = !is_near        ? transfers_far_transport(transfers, fetch->device != NULL)
                                      : fetch->device ? TRANSPORT_CUDA_IPC
                                                      : TRANSPORT_SHM;
    if (kind != TRANSPORT_TCP && is_offered(fetch, kind))
        fetch->transport = transfers_transport(transfers, kind, fetch->device, &fetch->error);
    return true;
}

static void copy_own(struct job *job, struct device_queue *queue)
{
    struct user_fetch *fetch = CONTAINER_OF(job, struct user_fetch, copying);
    const struct region *own = fetch->own;
    if (!queue) {
        memmove(fetch->destination, own->block->data, own->size);
        return;
    }
    if (!own->on_device)
        queue->device->ops->upload(queue, fetch->destination, own->block->data, own->size);
    else if (!fetch->device)
        queue->device->ops->download(queue, fetch->destination, own->device_memory, own->size);
    else if (fetch->destination != own->device_memory)
        queue->device->ops->copy(queue, fetch->destination, own->device_memory, own->size);
    queue->device->ops->finish(queue, &fetch->error);
}

static void on_copied(struct job *job, enum failure failure)
{
    struct user_fetch *fetch = CONTAINER_OF(job, struct user_fetch, copying);
    finish(fetch, failure ? outcome_of(failure).detail : fetch->error.message[0] ? fetch->error.message : NULL);
}

// A peer cannot call itself.
static void start_own_fetch(struct user_fetch *fetch)
{
    struct region *own = transfers_offered_region(fetch->loan.transfers, fetch->reference.fields->offer);
    if (!own || own->size != fetch->reference.byte_count) {
        finish(fetch, "the tensor has been released");
        return;
    }
    fetch->own = region_retain(own);
    fetch->copying = (struct job){copy_own, on_copied, "copy", own->on_device || fetch->device};
    world_compute(fetch->loan.transfers->world, &fetch->copying);
}

static void start_fetch(void *context)
{
    struct user_fetch *fetch = context;
    const struct reference *reference = &fetch->reference;
    struct transfers *transfers = fetch->loan.transfers = transfers_of(fetch->peer);
    peer_take_device(fetch->peer, fetch->device);
    if (peer_id_equal(&reference->owner, &transfers->world->self) && reference->fields->elements.len == 0) {
        start_own_fetch(fetch);
        return;
    }
    if (!choose_transport(fetch)) {
        finish(fetch, fetch->error.message);
        return;
    }
    list_append(&transfers->fetches, &fetch->link);
    fetch->loan.region = region_borrow(fetch->destination, reference->byte_count, fetch->device);
    world_learn_address(transfers->world, &reference->owner, proto_span(reference->fields->addresses));
    attempt(fetch);
}

static bool read_arguments(struct user_fetch *fetch, apiary_bytes reference, size_t byte_count,
                           const apiary_fetch_options *options)
{
    apiary_fetch_options given;
    struct error *error = &fetch->error;
    if (!options_read(&given, sizeof given, options, error) ||
        !transport_kind_read(&fetch->wanted, given.transport, error) ||
        !reference_read(&fetch->reference, reference, &fetch->task->arena, error))
        return false;
    if (byte_count != fetch->reference.byte_count || (byte_count && !fetch->destination))
        return FAIL(error, "the tensor has %zu bytes, and the destination %zu", fetch->reference.byte_count,
                    fetch->destination ? byte_count : 0);
    return byte_count == 0 ||
           transfer_device_choose(fetch->peer, given.device, fetch->destination, &fetch->device, error);
}

apiary_task *apiary_fetch(apiary_peer *peer, apiary_bytes reference, void *destination, size_t byte_count,
                          const apiary_fetch_options *options)
{
    apiary_task *task = task_create();
    struct user_fetch *fetch = NEW(struct user_fetch);
    *fetch = (struct user_fetch){.peer = peer, .task = task, .destination = destination};
    if (!read_arguments(fetch, reference, byte_count, options)) {
        task_end(task, APIARY_INVALID, fetch->error.message);
        free(fetch);
    } else if (byte_count == fetch->reference.fields->elements.len && !fetch->device) {
        if (byte_count)
            memcpy(destination, fetch->reference.fields->elements.data, byte_count);
        finish(fetch, NULL);
    } else {
        fetch->packed = payload_copy_of(span_of_bytes(reference));
        peer_run(peer, start_fetch, fetch);
    }
    return task;
}

struct cancellation {
    apiary_peer *peer;
    const apiary_task *task;
};

static void cancel(void *context)
{
    const struct cancellation *cancellation = context;
    struct transfers *transfers = transfers_of(cancellation->peer);
    LIST_EACH (fetch, &transfers->fetches, struct user_fetch, link) {
        if (fetch->task != cancellation->task)
            continue;
        fetch->is_cancelled = true;
        world_cancel(transfers->world, fetch->operation);
    }
}

void apiary_cancel_fetch(apiary_peer *peer, const apiary_task *fetch)
{
    peer_run(peer, cancel, &(struct cancellation){peer, fetch});
}

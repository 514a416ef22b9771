// Implements apiary_offer and apiary_withdraw.
#include "api/transfers.h"
#include "net/wire/proto.h"

#include <openssl/rand.h>
#include <stdlib.h>

#define TAG_MAX_BYTES 31
// Shared memory costs a descriptor for each tensor, and saves little on small ones.
#define SHARED_MIN_BYTES (256 * KIB)
#define SHARED_OFFERS_MAX 256
#define COPY_JOBS_MAX 8
#define COPY_MIN_BYTES (4 * MIB)
// The memory of withdrawn offers serves the next ones, since touching new memory is slower than sending it.
#define IDLE_REGIONS_MAX 8
#define IDLE_MAX_BYTES (2 * GIB)
#define IDLE_LIFETIME_NS (30 * NS_PER_S)

struct copy_job {
    struct job job;
    struct user_offer *offer;
    size_t offset, size;
    bool succeeded;
    struct error error;
};

struct user_offer {
    struct loan loan; // its region is the offer's, whether borrowed or not
    apiary_peer *peer;
    apiary_task *task; // of the offer, and later of its withdrawal
    uint64_t number;
    uint8_t *data;
    struct device *device;
    struct tensor_layout layout;
    struct peer_id receiver;
    enum tensor_transport_kind wanted;
    struct tensor_transport *far_transport;
    char tag[TAG_MAX_BYTES + 1];
    bool borrows, is_shared;
    struct copy_job *copies;
    size_t copies_left;
};

static struct transfers *transfers_for(const struct user_offer *offer)
{
    return offer->loan.transfers;
}

static void offer_free(struct user_offer *offer)
{
    transfers_for(offer)->shared_offer_count -= offer->is_shared;
    region_release(offer->loan.region);
    free(offer->copies);
    free(offer);
}

static void fail(struct user_offer *offer, const char *cause)
{
    task_end(offer->task, APIARY_FAILED, cause);
    offer_free(offer);
}

// Without a region, the tensor goes inside the reference.
static void give_reference(const struct user_offer *offer)
{
    const struct region *region = offer->loan.region;
    ProtobufCBinaryData transports[2];
    Pb__TensorReference fields = PB__TENSOR_REFERENCE__INIT;
    fields.owner = proto_bytes(peer_id_span(&transfers_for(offer)->world->self));
    fields.offer = offer->number;
    fields.dtype = proto_bytes(span_of_text(dtype_name(offer->layout.dtype)));
    fields.n_shape = offer->layout.rank;
    fields.shape = (uint64_t *)offer->layout.shape;
    fields.tag = proto_bytes(span_of_text(offer->tag));
    fields.transports = transports;
    if (region)
        fields.addresses = proto_bytes(buffer_span(&offer->peer->self.peer->addresses));
    else
        fields.elements = proto_bytes(span_of(offer->data, tensor_layout_bytes(&offer->layout)));
    if (region && region->transport) {
        fields.machine = machine_mark(offer->number);
        transports[fields.n_transports++] = proto_bytes(span_of_text(region->transport->name));
    }
    if (offer->far_transport)
        transports[fields.n_transports++] = proto_bytes(span_of_text(offer->far_transport->name));
    uint8_t *packed = arena_allocate(&offer->task->arena, pb__tensor_reference__get_packed_size(&fields));
    offer->task->result = (apiary_bytes){packed, pb__tensor_reference__pack(&fields, packed)};
    task_end(offer->task, APIARY_DONE, NULL);
}

static void publish(struct user_offer *offer)
{
    struct transfers *transfers = transfers_for(offer);
    transfer_offer_as(transfers->node, offer->number, offer->loan.region, &offer->layout,
                      offer->receiver.size ? &offer->receiver : NULL, offer->far_transport);
    table_add(&transfers->offers, hash_word(offer->number), offer);
    give_reference(offer);
}

static void copy(struct job *job, struct device_queue *queue)
{
    struct copy_job *part = CONTAINER_OF(job, struct copy_job, job);
    const struct region *region = part->offer->loan.region;
    if (region->on_device)
        queue->device->ops->copy(queue, region->device_memory, part->offer->data, part->size);
    else
        memcpy(region->block->data + part->offset, part->offer->data + part->offset, part->size);
    part->succeeded = !region->on_device || queue->device->ops->finish(queue, &part->error);
}

static void on_copied(struct job *job, enum failure failure)
{
    struct user_offer *offer = CONTAINER_OF(job, struct copy_job, job)->offer;
    if (--offer->copies_left > 0)
        return;
    if (failure || !offer->peer->self.peer)
        fail(offer, outcome_of(FAILURE_STOPPED).detail);
    else if (!offer->copies->succeeded) // only a device's copy can fail, and that is one job
        fail(offer, offer->copies->error.message);
    else
        publish(offer);
}

static void start_copying(struct user_offer *offer)
{
    size_t size = offer->loan.region->size;
    size_t count = offer->device ? 1 : MIN(divide_up(size, COPY_MIN_BYTES), COPY_JOBS_MAX);
    offer->copies = NEW_ARRAY(struct copy_job, offer->copies_left = count);
    for (size_t i = 0; i < count; i++) {
        offer->copies[i] = (struct copy_job){{copy, on_copied, "offer", offer->device != NULL},
                                             offer,
                                             size * i / count,
                                             size * (i + 1) / count - size * i / count};
        world_compute(transfers_for(offer)->world, &offer->copies[i].job);
    }
}

static void take_region(struct user_offer *offer, struct tensor_transport *near_transport);

static void on_region(void *context, struct outcome outcome, struct region *region)
{
    struct user_offer *offer = context;
    offer->loan.region = region;
    if (region)
        start_copying(offer);
    else if (offer->is_shared && offer->wanted == TRANSPORT_AUTO && outcome.failure != FAILURE_STOPPED)
        take_region(offer, NULL);
    else
        fail(offer, outcome.detail);
}

static void take_region(struct user_offer *offer, struct tensor_transport *near_transport)
{
    struct transfers *transfers = transfers_for(offer);
    transfers->shared_offer_count -= offer->is_shared;
    offer->is_shared = near_transport != NULL;
    transfers->shared_offer_count += offer->is_shared;
    struct region_pool **pool = &transfers->pools[offer->device != NULL][offer->is_shared];
    if (!*pool)
        *pool = region_pool_open(transfers->world, &(struct region_pool_options){SIZE_MAX, offer->device != NULL,
                                                                                 .transport = near_transport});
    region_take(*pool, tensor_layout_bytes(&offer->layout), on_region, offer);
}

// A transport that the caller has named must run. Of the others, it takes those that do.
static bool open_transports(struct user_offer *offer, struct tensor_transport **near_transport, struct error *error)
{
    struct transfers *transfers = transfers_for(offer);
    if (offer->wanted == TRANSPORT_TCP)
        return true;
    if (offer->wanted != TRANSPORT_AUTO) {
        bool is_near = offer->wanted == TRANSPORT_SHM || offer->wanted == TRANSPORT_CUDA_IPC;
        if (is_near && offer->borrows)
            return FAIL(error, "a borrowed tensor is not in memory that other processes can open");
        struct tensor_transport **chosen = is_near ? near_transport : &offer->far_transport;
        return (*chosen = transfers_transport(transfers, offer->wanted, offer->device, error)) != NULL;
    }
    enum tensor_transport_kind far_kind = transfers_far_transport(transfers, offer->device != NULL);
    if (far_kind != TRANSPORT_TCP)
        offer->far_transport = transfers_transport(transfers, far_kind, offer->device, error);
    if (!offer->borrows && tensor_layout_bytes(&offer->layout) >= SHARED_MIN_BYTES &&
        transfers->shared_offer_count < SHARED_OFFERS_MAX)
        *near_transport =
            transfers_transport(transfers, offer->device ? TRANSPORT_CUDA_IPC : TRANSPORT_SHM, offer->device, error);
    return true;
}

static void start_offer(void *context)
{
    struct user_offer *offer = context;
    struct tensor_transport *near_transport = NULL;
    struct error error;
    size_t size = tensor_layout_bytes(&offer->layout);
    offer->loan.transfers = transfers_of(offer->peer);
    peer_take_device(offer->peer, offer->device);
    // Inside its reference, a tensor could be read by more than its receiver.
    if (size == 0 || (size <= TRANSFER_INLINE_MAX_BYTES && !offer->device && !offer->receiver.size)) {
        give_reference(offer);
        offer_free(offer);
    } else if (!open_transports(offer, &near_transport, &error)) {
        fail(offer, error.message);
    } else if (offer->borrows) {
        offer->loan.region = region_borrow(offer->data, size, offer->device);
        if (!offer->device)
            offer->loan.region->block->allows_zero_copy = true;
        publish(offer);
    } else {
        take_region(offer, near_transport);
    }
}

static bool read_tensor(struct user_offer *offer, const apiary_state_tensor *tensor, struct error *error)
{
    // The type is checked as for any tensor, but an axis may be longer here.
    struct tensor scalar;
    if (!caller_tensor_read_layout(&scalar, &(apiary_state_tensor){.dtype = tensor->dtype}, error))
        return FAIL_WITHIN(error, "the tensor");
    if (tensor->rank > TENSOR_MAX_RANK || (tensor->rank && !tensor->shape))
        return FAIL(error, "the tensor needs its shape, of up to %d axes", TENSOR_MAX_RANK);
    offer->layout = (struct tensor_layout){scalar.dtype, (unsigned)tensor->rank};
    for (size_t axis = 0; axis < tensor->rank; axis++)
        offer->layout.shape[axis] = (uint64_t)tensor->shape[axis];
    size_t size = tensor_layout_bytes(&offer->layout);
    offer->data = tensor->data;
    return size == SIZE_MAX ? FAIL(error, "the tensor is too large")
                            : size == 0 || tensor->data || FAIL(error, "the tensor's data are NULL");
}

static bool read_options(struct user_offer *offer, const apiary_offer_options *options, struct error *error)
{
    apiary_offer_options given;
    if (!options_read(&given, sizeof given, options, error))
        return false;
    if (given.receiver && !peer_id_from_text(&offer->receiver, span_of_text(given.receiver)))
        return FAIL(error, "the receiver is not a peer's id");
    if (given.tag && strlen(given.tag) > TAG_MAX_BYTES)
        return FAIL(error, "a tag has %d bytes at most", TAG_MAX_BYTES);
    if (given.tag)
        memcpy(offer->tag, given.tag, strlen(given.tag));
    offer->borrows = given.borrows;
    // Whoever guesses the number can fetch the tensor, so one reference must tell nothing of the next.
    if (RAND_bytes((uint8_t *)&offer->number, sizeof offer->number) != 1)
        return FAIL(error, "OpenSSL has no random numbers");
    return transport_kind_read(&offer->wanted, given.transport, error) &&
           (tensor_layout_bytes(&offer->layout) == 0 ||
            transfer_device_choose(offer->peer, given.device, offer->data, &offer->device, error));
}

apiary_task *apiary_offer(apiary_peer *peer, const apiary_state_tensor *tensor, const apiary_offer_options *options)
{
    struct user_offer offer = {.peer = peer};
    struct error error;
    if (!read_tensor(&offer, tensor, &error) || !read_options(&offer, options, &error))
        return task_invalid(error.message);
    offer.task = task_create();
    peer_run(peer, start_offer, duplicate(&offer, sizeof offer));
    return offer.task;
}

static void trim_pools(const struct transfers *transfers, size_t count, size_t bytes)
{
    for (size_t i = 0; i < 4; i++)
        if (transfers->pools[i / 2][i % 2])
            region_pool_trim(transfers->pools[i / 2][i % 2], count, bytes);
}

static void on_idle(void *context, enum failure failure)
{
    if (!failure)
        trim_pools(context, 0, 0);
}

static void on_returned(struct loan *loan, bool has_stopped)
{
    struct user_offer *offer = CONTAINER_OF(loan, struct user_offer, loan);
    struct transfers *transfers = loan->transfers;
    if (offer->task)
        task_end(offer->task, APIARY_DONE, NULL);
    offer_free(offer);
    if (has_stopped)
        return;
    trim_pools(transfers, IDLE_REGIONS_MAX, IDLE_MAX_BYTES);
    world_cancel(transfers->world, transfers->trim_timer);
    transfers->trim_timer = world_after(transfers->world, IDLE_LIFETIME_NS, on_idle, transfers);
}

struct withdrawal {
    apiary_peer *peer;
    apiary_task *task;
    struct reference reference;
};

static void withdraw(void *context)
{
    const struct withdrawal *withdrawal = context;
    struct transfers *transfers = transfers_of(withdrawal->peer);
    if (!peer_id_equal(&withdrawal->reference.owner, &transfers->world->self)) {
        task_end(withdrawal->task, APIARY_INVALID,
                 "another peer has offered this tensor, and only that can release it");
        return;
    }
    uint64_t number = withdrawal->reference.fields->offer;
    struct user_offer *offer = table_find(&transfers->offers, hash_word(number), NULL, NULL);
    if (!offer || !offer->borrows)
        task_end(withdrawal->task, APIARY_DONE, NULL);
    if (!offer)
        return;
    table_remove(&transfers->offers, hash_word(number), offer);
    transfer_release(transfers->node, number);
    offer->task = offer->borrows ? withdrawal->task : NULL;
    offer->loan.returned = on_returned;
    transfers_await_return(transfers, &offer->loan);
}

apiary_task *apiary_withdraw(apiary_peer *peer, apiary_bytes reference)
{
    struct withdrawal withdrawal = {peer, task_create()};
    struct arena arena = {0};
    struct error error;
    if (reference_read(&withdrawal.reference, reference, &arena, &error))
        peer_run(peer, withdraw, &withdrawal);
    else
        task_end(withdrawal.task, APIARY_INVALID, error.message);
    arena_free(&arena);
    return withdrawal.task;
}

struct region *transfers_offered_region(const struct transfers *transfers, uint64_t number)
{
    const struct user_offer *offer = table_find(&transfers->offers, hash_word(number), NULL, NULL);
    return offer ? offer->loan.region : NULL;
}

void transfers_free_offers(struct transfers *transfers)
{
    TABLE_EACH (offer, &transfers->offers, struct user_offer)
        offer_free(offer);
    table_free(&transfers->offers);
    for (size_t i = 0; i < 4; i++)
        region_pool_close(transfers->pools[i / 2][i % 2]);
}

// Giving this peer's state to others.
#include "net/averaging/internal.h"
#include "net/wire/fields.h"
#include "net/wire/pack.h"

#include <stdlib.h>

#define RECORD_LIFETIME_S 30.0
#define RENEWALS_PER_LIFETIME 2
#define CHUNK_BYTES MIB
#define FIELD_METADATA 1
#define FIELD_TENSOR 2
// Each holds a copy of the state. Others go on to the next donor.
#define DONATIONS_MAX 4

struct donation {
    struct averager *averager;
    struct job copy;
    struct list link; // while it waits for its turn
    handle stream, ticker;
    struct buffer metadata;
    struct tensor *tensors;
    size_t next_tensor, next_offset;
    bool is_apiary, is_copying, is_copied, is_closed;
};

struct dht_id donors_key(const struct averager *averager)
{
    return key_under_prefix(averager, "all_averagers");
}

// All that have stepped have one priority, so that downloads spread over them. Nil withdraws the record.
static void declare(void *context, enum failure failure)
{
    struct averager *averager = context;
    if (failure)
        return;
    struct buffer subkey = {0}, priority = {0};
    msgpack_packer packer = pack_into(&priority);
    if (averager->is_retired)
        msgpack_pack_nil(&packer);
    else
        msgpack_pack_double(&packer, averager->has_stepped);
    pack_own_subkey(averager, &subkey);
    struct dht_record record = {donors_key(averager), buffer_span(&subkey), buffer_span(&priority),
                                world_unix_time_s(averager->world) + RECORD_LIFETIME_S};
    store_and_forget(averager, record);
    world_cancel(averager->world, averager->renewal);
    if (!averager->is_retired)
        averager->renewal =
            world_after(averager->world, to_ns(RECORD_LIFETIME_S / RENEWALS_PER_LIFETIME), declare, averager);
    buffer_free(&subkey);
    buffer_free(&priority);
}

static void free_if_over(struct donation *donation)
{
    if (!donation->is_closed || donation->is_copying || donation->ticker)
        return;
    for (size_t i = 0; i < donation->averager->tensor_count; i++)
        payload_release(donation->tensors[i].data);
    donation->averager->donations--;
    buffer_free(&donation->metadata);
    free(donation->tensors);
    free(donation);
}

static void pump(void *context)
{
    struct donation *donation = context;
    struct world *world = donation->averager->world;
    if (!donation->is_copied)
        return;
    while (donation->next_tensor < donation->averager->tensor_count) {
        const struct tensor *tensor = &donation->tensors[donation->next_tensor];
        struct rope chunk = {0};
        if (donation->next_tensor == 0 && donation->next_offset == 0)
            field_append(&chunk, FIELD_METADATA, buffer_span(&donation->metadata));
        size_t end = tensor_write_chunk(&chunk, FIELD_TENSOR, tensor, donation->next_offset, CHUNK_BYTES);
        struct payload *message = rope_take(&chunk, chunk.size);
        enum send_result result = world_send(world, donation->stream, message);
        if (result == SEND_FULL)
            payload_release(message);
        if (result != SEND_QUEUED)
            return;
        donation->next_tensor += end == tensor->data->size;
        donation->next_offset = end == tensor->data->size ? 0 : end;
    }
    world_finish(world, donation->stream);
}

// A shadow tensor has one set of probes, and those of its first part stand for all.
static void copy_state(struct job *job, struct device_queue *queue)
{
    struct donation *donation = CONTAINER_OF(job, struct donation, copy);
    const struct averager *averager = donation->averager;
    for (size_t i = 0; i < averager->tensor_count; i++) {
        struct tensor *copy = &donation->tensors[i];
        const struct part *parts = &averager->parts.items[averager->first_parts[i]];
        *copy = averager->tensors[i];
        if (averager->shadow) {
            copy->codec = averager->options.state_codec;
            copy->data = payload_of_block(block_shadow(tensor_bytes(copy), part_values(parts)), tensor_bytes(copy));
        } else {
            struct error ignored; // the peer's next step reports a lost device
            struct block *block = block_try_allocate(tensor_bytes(copy));
            size_t count = averager->first_parts[i + 1] - averager->first_parts[i];
            copy->data = block && parts_read(parts, count, queue, block->data, &ignored)
                             ? payload_of_block(block, tensor_bytes(copy))
                             : NULL;
            if (!copy->data) {
                block_release(block);
                return;
            }
            tensor_encode(copy, averager->options.state_codec); // without room it goes as it is
        }
    }
}

static void start_holder_if_due(struct averager *averager)
{
    void (*held)(void *) = averager->waiting_holder;
    if (!held || averager->copies_under_way)
        return;
    averager->waiting_holder = NULL;
    held(averager->holder_context);
}

static void on_copied(struct job *job, enum failure failure)
{
    struct donation *donation = CONTAINER_OF(job, struct donation, copy);
    struct averager *averager = donation->averager;
    donation->is_copying = false;
    donation->is_copied = !failure && donation->tensors[averager->tensor_count - 1].data;
    if (!donation->is_copied)
        world_cancel(averager->world, donation->stream);
    pump(donation);
    free_if_over(donation);
    averager->copies_under_way--;
    start_holder_if_due(averager);
}

static void start_copy(struct donation *donation)
{
    struct averager *averager = donation->averager;
    msgpack_packer packer = pack_into(&donation->metadata);
    msgpack_pack_map(&packer, 2);
    pack_text(&donation->metadata, span_of_text("group_key"));
    pack_text(&donation->metadata, span_of_text(averager->bits));
    pack_text(&donation->metadata, span_of_text("round"));
    msgpack_pack_uint64(&packer, averager->round);
    donation->copy = (struct job){copy_state, on_copied, "copy state"};
    for (size_t i = 0; i < averager->tensor_count; i++)
        donation->copy.bytes += 2 * (double)tensor_bytes(&averager->tensors[i]);
    donation->is_copying = true;
    averager->copies_under_way++;
    averager_compute(averager, &donation->copy);
}

void averager_hold(struct averager *averager, void (*held)(void *context), void *context)
{
    averager->is_held = true;
    averager->waiting_holder = held;
    averager->holder_context = context;
    start_holder_if_due(averager);
}

void averager_let_go(struct averager *averager)
{
    averager->is_held = false;
    for (struct donation *donation; (donation = LIST_POP(&averager->waiting_donations, struct donation, link));)
        start_copy(donation);
}

// An all-reduce or a copy may take longer than the downloader's patience, and is sure to end. A hold is not.
static void tick(void *context, enum failure failure)
{
    struct donation *donation = context;
    struct averager *averager = donation->averager;
    if (averager->allreduce || donation->is_copying)
        averaging_show_life(averager->world, donation->stream);
    donation->ticker = failure || donation->is_copied || donation->is_closed
                           ? 0
                           : world_after(averager->world, averager->options.silence_ns, tick, donation);
    free_if_over(donation);
}

// A stock peer's request is empty.
static void on_message(void *context, struct payload *message)
{
    ((struct donation *)context)->is_apiary = message->size > 0;
}

static void on_requested(void *context)
{
    struct donation *donation = context;
    struct averager *averager = donation->averager;
    if (donation->is_apiary)
        donation->ticker = world_after(averager->world, averager->options.silence_ns, tick, donation);
    if (averager->is_retired)
        world_cancel(averager->world, donation->stream);
    else if (averager->is_held)
        list_append(&donation->averager->waiting_donations, &donation->link);
    else
        start_copy(donation);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct donation *donation = context;
    list_remove(&donation->link);
    world_cancel(donation->averager->world, donation->ticker);
    donation->is_closed = true;
    free_if_over(donation);
}

static void handle_download(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_requested, pump, on_closed};
    struct averager *averager = context;
    if (averager->donations == DONATIONS_MAX) {
        world_refuse(averager->world, request->id, "it is busy with other downloads");
        return;
    }
    struct donation *donation = NEW(struct donation);
    *donation =
        (struct donation){averager, .stream = request->id, .tensors = NEW_ARRAY(struct tensor, averager->tensor_count)};
    averager->donations++;
    world_accept(averager->world, request->id,
                 &(struct stream_reader){&EVENTS, donation, KIB, averager->options.silence_ns});
}

void averager_share_state(struct averager *averager)
{
    if (averager->is_donor || !averager->options.shares_state || averager->options.mode != MODE_NODE)
        return;
    averager->is_donor = true;
    world_serve(averager->world, averager->download_name, HANDLER_STREAM, handle_download, averager);
    declare(averager, FAILURE_NONE);
}

void donor_note_step(struct averager *averager)
{
    bool changes_record = averager->is_donor && !averager->has_stepped;
    averager->has_stepped = true;
    if (changes_record)
        declare(averager, FAILURE_NONE);
    averager_share_state(averager);
}

void averager_retire(struct averager *averager)
{
    const char *names[] = {averager->join_name, averager->reduce_name, averager->download_name};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        world_serve(averager->world, names[i], HANDLER_STREAM, NULL, NULL);
    LIST_EACH (donation, &averager->waiting_donations, struct donation, link)
        world_cancel(averager->world, donation->stream);
    averager->is_retired = true;
    if (averager->is_donor)
        declare(averager, FAILURE_NONE);
}

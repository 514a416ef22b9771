#include "net/averaging/state/donor.h"

#include "net/averaging/messages.h"
#include "net/wire/fields.h"
#include "net/wire/pack.h"

#include <stdlib.h>

#define RECORD_LIFETIME_S 30.0
#define RENEWALS_PER_LIFETIME 2
#define CHUNK_BYTES MIB
// Each upload holds a copy of the state. A downloader that is refused goes on to the next donor.
#define UPLOADS_MAX 4

struct donor {
    struct averaging_context *context;
    const struct key_manager *keys;
    struct tensor_lock *lock;
    handle renewal_timer;
    unsigned upload_count;
    bool is_started, has_stepped, is_retired;
};

struct upload {
    struct donor *donor;
    struct read_lock_request lock_request;
    struct job copy;
    handle stream, ticker;
    struct buffer metadata;
    struct tensor *tensors;
    size_t next_tensor, next_offset;
    bool is_apiary, is_copying, is_copied, is_closed;
};

// All peers that have stepped declare the same priority, so that downloads spread over them.
static void declare(void *argument, enum failure failure)
{
    struct donor *donor = argument;
    struct world *world = donor->context->world;
    if (failure)
        return;
    struct buffer subkey = {0}, priority = {0};
    msgpack_packer packer = pack_into(&priority);
    if (donor->is_retired)
        msgpack_pack_nil(&packer);
    else
        msgpack_pack_double(&packer, donor->has_stepped);
    pack_own_subkey(donor->context, &subkey);
    struct dht_record record = {averaging_key(donor->context, DONORS_KEY_NAME), buffer_span(&subkey),
                                buffer_span(&priority), world_unix_time_s(world) + RECORD_LIFETIME_S};
    averaging_store(donor->context, record);
    world_cancel(world, donor->renewal_timer);
    if (!donor->is_retired)
        donor->renewal_timer = world_after(world, to_ns(RECORD_LIFETIME_S / RENEWALS_PER_LIFETIME), declare, donor);
    buffer_free(&subkey);
    buffer_free(&priority);
}

static struct averaging_context *context_of(const struct upload *upload)
{
    return upload->donor->context;
}

static void free_if_over(struct upload *upload)
{
    if (!upload->is_closed || upload->is_copying || upload->ticker)
        return;
    for (size_t i = 0; i < context_of(upload)->tensors.tensor_count; i++)
        payload_release(upload->tensors[i].data);
    upload->donor->upload_count--;
    buffer_free(&upload->metadata);
    free(upload->tensors);
    free(upload);
}

static void send_chunks(void *argument)
{
    struct upload *upload = argument;
    struct world *world = context_of(upload)->world;
    if (!upload->is_copied)
        return;
    while (upload->next_tensor < context_of(upload)->tensors.tensor_count) {
        const struct tensor *tensor = &upload->tensors[upload->next_tensor];
        struct rope chunk = {0};
        if (upload->next_tensor == 0 && upload->next_offset == 0)
            field_append(&chunk, DOWNLOAD_FIELD_METADATA, buffer_span(&upload->metadata));
        size_t end = tensor_write_chunk(&chunk, DOWNLOAD_FIELD_TENSOR, tensor, upload->next_offset, CHUNK_BYTES);
        struct payload *message = rope_take(&chunk, chunk.size);
        enum send_result result = world_send(world, upload->stream, message);
        if (result == SEND_FULL)
            payload_release(message);
        if (result != SEND_QUEUED)
            return;
        upload->next_tensor += end == tensor->data->size;
        upload->next_offset = end == tensor->data->size ? 0 : end;
    }
    world_finish(world, upload->stream);
}

static void copy_state(struct job *job, struct device_queue *queue)
{
    struct upload *upload = CONTAINER_OF(job, struct upload, copy);
    const struct averaging_context *context = context_of(upload);
    for (size_t i = 0; i < context->tensors.tensor_count; i++) {
        upload->tensors[i] = tensor_set_copy(&context->tensors, i, queue, context->options.state_codec);
        if (!upload->tensors[i].data)
            return;
    }
}

static void on_copied(struct job *job, enum failure failure)
{
    struct upload *upload = CONTAINER_OF(job, struct upload, copy);
    struct donor *donor = upload->donor;
    upload->is_copying = false;
    upload->is_copied = !failure && upload->tensors[donor->context->tensors.tensor_count - 1].data;
    if (!upload->is_copied)
        world_cancel(donor->context->world, upload->stream);
    send_chunks(upload);
    free_if_over(upload);
    tensor_unlock_read(donor->lock);
}

static void start_copy(struct read_lock_request *request)
{
    struct upload *upload = CONTAINER_OF(request, struct upload, lock_request);
    msgpack_packer packer = pack_into(&upload->metadata);
    msgpack_pack_map(&packer, 3);
    pack_text(&upload->metadata, span_of_text("group_key"));
    pack_text(&upload->metadata, span_of_text(upload->donor->keys->bits));
    pack_text(&upload->metadata, span_of_text("round"));
    msgpack_pack_uint64(&packer, upload->donor->keys->round);
    pack_text(&upload->metadata, span_of_text("revision"));
    msgpack_pack_uint64(&packer, upload->donor->keys->revision);
    upload->copy = (struct job){copy_state, on_copied, "copy state",
                                .bytes = 2 * (double)tensor_set_bytes(&context_of(upload)->tensors)};
    upload->is_copying = true;
    averaging_compute(context_of(upload), &upload->copy);
}

// An all-reduce or a copy may outlast the downloader's timeout, but is sure to end. The owner's lock may never end, so
// that gets no sign of life.
static void tick(void *argument, enum failure failure)
{
    struct upload *upload = argument;
    const struct averaging_context *context = context_of(upload);
    if (upload->donor->lock->writer_is_busy || upload->is_copying)
        averaging_show_life(context->world, upload->stream);
    upload->ticker = failure || upload->is_copied || upload->is_closed
                         ? 0
                         : world_after(context->world, context->options.silence_ns, tick, upload);
    free_if_over(upload);
}

// A stock peer's request is empty.
static void on_message(void *argument, struct payload *message)
{
    ((struct upload *)argument)->is_apiary = message->size > 0;
}

static void on_requested(void *argument)
{
    struct upload *upload = argument;
    const struct averaging_context *context = context_of(upload);
    if (upload->is_apiary)
        upload->ticker = world_after(context->world, context->options.silence_ns, tick, upload);
    if (upload->donor->is_retired)
        world_cancel(context->world, upload->stream);
    else
        tensor_lock_read(upload->donor->lock, &upload->lock_request);
}

static void on_closed(void *argument, struct outcome outcome)
{
    (void)outcome;
    struct upload *upload = argument;
    list_remove(&upload->lock_request.link);
    world_cancel(context_of(upload)->world, upload->ticker);
    upload->is_closed = true;
    free_if_over(upload);
}

static void handle_download(void *argument, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_requested, send_chunks, on_closed};
    struct donor *donor = argument;
    const struct averaging_context *context = donor->context;
    if (donor->upload_count == UPLOADS_MAX) {
        world_refuse(context->world, request->id, "it is busy with other downloads");
        return;
    }
    struct upload *upload = NEW(struct upload);
    *upload = (struct upload){donor, .lock_request.granted = start_copy, .stream = request->id,
                              .tensors = NEW_ARRAY(struct tensor, context->tensors.tensor_count)};
    donor->upload_count++;
    world_accept(context->world, request->id,
                 &(struct stream_reader){&EVENTS, upload, KIB, context->options.silence_ns});
}

struct donor *donor_create(struct averaging_context *context, const struct key_manager *keys, struct tensor_lock *lock)
{
    struct donor *donor = NEW(struct donor);
    *donor = (struct donor){context, keys, lock};
    return donor;
}

void donor_start(struct donor *donor)
{
    if (donor->is_started || !donor->context->options.shares_state || donor->context->options.mode != MODE_NODE)
        return;
    donor->is_started = true;
    world_serve(donor->context->world, donor->context->download_handler, HANDLER_STREAM, handle_download, donor);
    declare(donor, FAILURE_NONE);
}

void donor_note_step(struct donor *donor)
{
    bool changes_record = donor->is_started && !donor->has_stepped;
    donor->has_stepped = true;
    if (changes_record)
        declare(donor, FAILURE_NONE);
    donor_start(donor);
}

unsigned donor_upload_count(const struct donor *donor)
{
    return donor->upload_count;
}

void donor_retire(struct donor *donor)
{
    world_serve(donor->context->world, donor->context->download_handler, HANDLER_STREAM, NULL, NULL);
    LIST_EACH (upload, &donor->lock->waiting_readers, struct upload, lock_request.link)
        world_cancel(donor->context->world, upload->stream);
    donor->is_retired = true;
    if (donor->is_started)
        declare(donor, FAILURE_NONE);
}

void donor_free(struct donor *donor)
{
    free(donor);
}

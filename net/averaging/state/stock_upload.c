// hivemind's rpc_download_state, for stock and released peers: the metadata, and then each tensor in chunks.
#include "net/averaging/messages.h"
#include "net/averaging/state/donor.h"
#include "net/wire/fields.h"
#include "net/wire/pack.h"

#include <stdlib.h>

#define CHUNK_BYTES MIB

struct upload {
    struct donor *donor;
    struct lease lease;
    handle stream, ticker;
    struct tensor tensor; // the one that is being sent; it has no data between two
    size_t next_tensor, next_offset;
    bool is_apiary, has_sent_metadata, is_closed;
};

static struct world *world_of(const struct upload *upload)
{
    return upload->donor->context->world;
}

static void free_if_over(struct upload *upload)
{
    if (upload->is_closed && !upload->ticker)
        free(upload);
}

// Without metadata of the owner's it is hivemind's default, with the round and the revision for released peers.
static void append_metadata(struct rope *message, const struct upload *upload)
{
    const struct cache_entry *entry = upload->lease.entry;
    struct buffer metadata = {0};
    msgpack_packer packer = pack_into(&metadata);
    msgpack_pack_map(&packer, 3);
    pack_text(&metadata, span_of_text("group_key"));
    pack_text(&metadata, span_of_text(upload->donor->keys->bits));
    pack_text(&metadata, span_of_text("round"));
    msgpack_pack_uint64(&packer, entry->round);
    pack_text(&metadata, span_of_text("revision"));
    msgpack_pack_uint64(&packer, entry->revision);
    field_append(message, DOWNLOAD_FIELD_METADATA,
                 entry->snapshot->metadata.size ? entry->snapshot->metadata : buffer_span(&metadata));
    buffer_free(&metadata);
}

static void send_chunks(void *argument)
{
    struct upload *upload = argument;
    if (!upload->lease.entry)
        return;
    const struct snapshot *snapshot = upload->lease.entry->snapshot;
    while (upload->next_tensor < snapshot->tensor_count || !upload->has_sent_metadata) {
        struct rope chunk = {0};
        size_t end = 0;
        if (!upload->has_sent_metadata)
            append_metadata(&chunk, upload);
        if (snapshot->tensor_count && !upload->tensor.data)
            upload->tensor = snapshot_tensor(snapshot, upload->next_tensor);
        if (snapshot->tensor_count)
            end = tensor_write_chunk(&chunk, DOWNLOAD_FIELD_TENSOR, &upload->tensor, upload->next_offset, CHUNK_BYTES);
        struct payload *message = rope_take(&chunk, chunk.size);
        enum send_result result = world_send(world_of(upload), upload->stream, message);
        if (result == SEND_FULL)
            payload_release(message);
        if (result != SEND_QUEUED)
            return;
        upload->has_sent_metadata = true;
        upload->next_offset = end;
        if (upload->tensor.data && end == upload->tensor.data->size) {
            payload_release(upload->tensor.data);
            upload->tensor.data = NULL;
            upload->next_tensor++;
            upload->next_offset = 0;
        }
    }
    world_finish(world_of(upload), upload->stream);
}

static void on_lease_changed(struct lease *lease, const char *refusal)
{
    struct upload *upload = CONTAINER_OF(lease, struct upload, lease);
    if (refusal)
        world_refuse(world_of(upload), upload->stream, refusal);
    else
        send_chunks(upload);
}

static void tick(void *argument, enum failure failure)
{
    struct upload *upload = argument;
    bool is_waiting = !failure && !upload->is_closed && !upload->lease.entry;
    if (is_waiting && cache_is_working(&upload->donor->cache))
        averaging_show_life(world_of(upload), upload->stream);
    upload->ticker =
        is_waiting ? world_after(world_of(upload), upload->donor->context->options.silence_ns, tick, upload) : 0;
    free_if_over(upload);
}

// A stock peer's request is empty, and it takes a keepalive for a malformed message.
static void on_message(void *argument, struct payload *message)
{
    ((struct upload *)argument)->is_apiary = message->size > 0;
}

static void on_requested(void *argument)
{
    struct upload *upload = argument;
    if (upload->is_apiary)
        upload->ticker = world_after(world_of(upload), upload->donor->context->options.silence_ns, tick, upload);
    // hivemind refuses with an answer that has no metadata.
    if (donor_is_sharing(upload->donor))
        cache_lease_current(&upload->donor->cache, &upload->lease);
    else
        world_finish(world_of(upload), upload->stream);
}

static void on_closed(void *argument, struct outcome outcome)
{
    (void)outcome;
    struct upload *upload = argument;
    cache_release(&upload->donor->cache, &upload->lease);
    payload_release(upload->tensor.data);
    world_cancel(world_of(upload), upload->ticker);
    upload->donor->upload_count--;
    upload->is_closed = true;
    free_if_over(upload);
}

void stock_upload_handle(void *argument, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_requested, send_chunks, on_closed};
    struct donor *donor = argument;
    struct upload *upload = NEW(struct upload);
    *upload = (struct upload){donor, {.is_primary = true, .changed = on_lease_changed}, request->id};
    donor->upload_count++;
    world_accept(world_of(upload), request->id,
                 &(struct stream_reader){&EVENTS, upload, KIB, donor->context->options.silence_ns});
}

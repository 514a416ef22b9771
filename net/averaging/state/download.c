#include "net/averaging/state/download.h"

#include "net/averaging/messages.h"
#include "net/averaging/state/donor.h"
#include "net/marks.h"
#include "net/wire/fields.h"
#include "net/wire/pack.h"

#include <math.h>
#include <stdlib.h>

// A request with field 100 set, which tells the donor that it may send signs of life.
#define APIARY_REQUEST "\xa0\x06\x01"
#define CREDIT_BYTES (8 * MIB)
// A stock donor sends nothing while it ends its all-reduce and copies its state.
#define SILENCE_FACTOR 3

struct candidate_donor {
    struct peer_id peer;
    double priority;
};

struct download {
    struct averaging_context *context;
    struct tensor_lock *lock;
    uint64_t least_revision;
    ARRAY(struct candidate_donor) donors; // those not yet tried, in random order
    size_t tried;
    struct candidate_donor donor;
    handle stream;
    struct tensor_reader reader;
    ARRAY(struct tensor) tensors;
    bool has_metadata, is_sound, has_bad_chunk, is_cancelled, is_adopted;
    struct download_result result;
    struct job adoption;
    struct error error;
    download_done_fn *done;
    void *owner;
};

static void discard(struct download *download)
{
    tensor_reader_clear(&download->reader);
    while (download->tensors.count)
        payload_release(download->tensors.items[--download->tensors.count].data);
    download->has_metadata = download->has_bad_chunk = false;
}

static void finish(struct download *download, bool succeeded)
{
    discard(download);
    download->result.error = succeeded ? NULL : download->error.message;
    download->done(download->owner, &download->result);
    free(download->donors.items);
    free(download->tensors.items);
    free(download);
}

static bool read_count(const msgpack_object *map, const char *name, uint64_t *count)
{
    for (uint32_t i = 0; map->type == MSGPACK_OBJECT_MAP && i < map->via.map.size; i++) {
        const msgpack_object_kv *pair = &map->via.map.ptr[i];
        if (pair->key.type == MSGPACK_OBJECT_STR && span_equal(unpack_span(&pair->key), span_of_text(name)) &&
            pair->val.type == MSGPACK_OBJECT_POSITIVE_INTEGER && pair->val.via.u64 < ROUND_MAX) {
            *count = pair->val.via.u64;
            return true;
        }
    }
    return false;
}

// False if the donor's state is too old.
static bool take_metadata(struct download *download, const struct payload *bytes)
{
    struct arena arena = {0};
    struct download_result *result = &download->result;
    msgpack_unpacked metadata;
    download->has_metadata = bytes->size > 0;
    result->has_round = false;
    if (unpack_value(&metadata, payload_flatten(bytes, &arena))) {
        result->has_round = read_count(&metadata.data, "round", &result->round);
        result->revision = result->round;
        read_count(&metadata.data, "revision", &result->revision);
        msgpack_unpacked_destroy(&metadata);
    }
    arena_free(&arena);
    return !result->has_round || result->revision >= download->least_revision ||
           FAIL(&download->error, "its state is no newer than this peer's");
}

static bool take_chunk(struct download *download, const struct payload *chunk)
{
    const struct averaging_context *context = download->context;
    const struct tensor *tensor = download->reader.list.items,
                        *own = &context->tensors.tensors[download->tensors.count];
    if (download->tensors.count == context->tensors.tensor_count)
        return FAIL(&download->error, "it has more than this peer's %zu tensors", context->tensors.tensor_count);
    download->reader.limit_bytes = SIZE_MAX / 2; // its shape is checked with its first chunk
    if (!tensor_reader_add(&download->reader, chunk, &download->error))
        return false;
    if (tensor->dtype > DTYPE_FLOAT64 || !tensors_have_same_shape(tensor, own))
        return FAIL(&download->error, "its tensor %zu is %s, and this peer's is %s", download->tensors.count,
                    tensor_describe(tensor).text, tensor_describe(own).text);
    if (tensor->data)
        *ARRAY_APPEND(download->tensors) = download->reader.list.items[--download->reader.list.count];
    return true;
}

static void on_message(void *argument, struct payload *message)
{
    struct download *download = argument;
    struct payload *metadata = NULL, *chunk = NULL;
    download->has_bad_chunk =
        (fields_cut(message, DOWNLOAD_FIELD_METADATA, &metadata, 1, NULL) == 1 && !take_metadata(download, metadata)) ||
        (fields_cut(message, DOWNLOAD_FIELD_TENSOR, &chunk, 1, NULL) == 1 && !take_chunk(download, chunk));
    if (download->has_bad_chunk)
        world_cancel(download->context->world, download->stream);
    world_grant(download->context->world, download->stream, message->size);
    payload_release(metadata);
    payload_release(chunk);
}

static void adopt(struct job *job, struct device_queue *queue)
{
    struct download *download = CONTAINER_OF(job, struct download, adoption);
    const struct tensor_set *own = &download->context->tensors;
    download->is_sound = true;
    for (size_t i = 0; download->is_sound && i < own->tensor_count; i++)
        download->is_sound = tensor_set_decode(own, i, &download->tensors.items[i]);
    download->is_adopted = download->is_sound;
    for (size_t i = 0; download->is_adopted && i < own->tensor_count; i++)
        download->is_adopted = tensor_set_write(own, i, queue, &download->tensors.items[i], &download->error);
}

static void try_next(struct download *download);

static void on_adopted(struct job *job, enum failure failure)
{
    struct download *download = CONTAINER_OF(job, struct download, adoption);
    if (failure || !download->is_adopted)
        tensor_unlock_write(download->lock);
    if (failure || !download->is_sound) {
        error_set(&download->error, "%s",
                  failure ? outcome_of(failure).detail : "its state is malformed, or not finite");
    } else if (!download->is_adopted) {
        error_append(&download->error, "; the tensors may hold a part of the donor's state");
    }
    if (failure || download->is_sound)
        finish(download, !failure && download->is_adopted);
    else
        try_next(download);
}

static void start_adoption(void *argument)
{
    struct download *download = argument;
    download->adoption = (struct job){adopt, on_adopted, "adopt state",
                                      .bytes = 4 * (double)tensor_set_bytes(&download->context->tensors)};
    averaging_compute(download->context, &download->adoption);
}

static void on_closed(void *argument, struct outcome outcome)
{
    struct download *download = argument;
    if (!outcome.failure && download->has_metadata &&
        download->tensors.count == download->context->tensors.tensor_count) {
        tensor_lock_write(download->lock, start_adoption, download);
        return;
    }
    if (!download->has_bad_chunk)
        error_set(&download->error, "%s",
                  outcome.failure          ? outcome.detail
                  : download->has_metadata ? "it sent too few tensors"
                                           : "it does not share its state");
    if (outcome.failure == FAILURE_STOPPED)
        finish(download, false);
    else
        try_next(download);
}

static void try_next(struct download *download)
{
    static const struct stream_events EVENTS = {.message = on_message, .closed = on_closed};
    struct averaging_context *context = download->context;
    discard(download);
    if (download->donors.count == 0 || download->is_cancelled) {
        if (download->is_cancelled)
            error_set(&download->error, "it was cancelled");
        else if (download->tried)
            error_prefix(&download->error, "none of %zu donors gave its state; the last was %s", download->tried,
                         peer_id_to_text(&download->donor.peer).text);
        else
            error_set(&download->error, "no peer under the prefix %s shares its state", context->options.prefix);
        if (download->least_revision && !download->is_cancelled)
            error_prefix(&download->error,
                         "no newer state was found, so this peer goes on from its last committed one");
        finish(download, false);
        return;
    }
    struct candidate_donor *donors = download->donors.items, *best = donors;
    for (size_t i = 1; i < download->donors.count; i++)
        best = donors[i].priority > best->priority ? &donors[i] : best;
    download->donor = *best;
    *best = donors[--download->donors.count];
    mark_if(download->tried, MARK_NEXT_DONOR);
    download->tried++;
    download->stream = world_open(
        context->world, &download->donor.peer, context->download_handler,
        &(struct stream_reader){&EVENTS, download, CREDIT_BYTES,
                                MIN(context->options.silence_ns, INT64_MAX / SILENCE_FACTOR) * SILENCE_FACTOR});
    world_send(context->world, download->stream, payload_copy_of(span_of_text(APIARY_REQUEST)));
    world_finish(context->world, download->stream);
}

static void on_donors_found(void *argument, const struct dht_value *values, size_t count)
{
    (void)count;
    struct download *download = argument;
    struct averaging_context *context = download->context;
    for (size_t i = 0; i < values->entries.count; i++) {
        struct dht_record record = dht_value_at(values, i);
        struct candidate_donor donor = {.priority = NAN};
        msgpack_unpacked priority;
        if (unpack_value(&priority, record.value)) {
            unpack_number(&priority.data, &donor.priority);
            msgpack_unpacked_destroy(&priority);
        }
        if (isnan(donor.priority) || !read_peer_subkey(record.subkey, &donor.peer) ||
            peer_id_equal(&donor.peer, &context->world->self))
            continue;
        *ARRAY_APPEND(download->donors) = donor;
        struct candidate_donor *place = &download->donors.items[random_below(&context->random, download->donors.count)];
        download->donors.items[download->donors.count - 1] = *place;
        *place = donor;
    }
    try_next(download);
}

struct download *download_start(struct averaging_context *context, struct tensor_lock *lock, uint64_t least_revision,
                                download_done_fn *done, void *owner)
{
    struct download *download = NEW(struct download);
    *download = (struct download){context, lock, least_revision, .done = done, .owner = owner};
    struct dht_id key = averaging_key(context, DONORS_KEY_NAME);
    dht_get(context->dht, &key, 1, true, on_donors_found, download);
    return download;
}

void download_cancel(struct download *download)
{
    download->is_cancelled = true;
    world_cancel(download->context->world, download->stream);
}

// Taking the state from a donor. Nothing of this peer changes until a whole, sound state has come.
#include "net/averaging/internal.h"
#include "net/marks.h"
#include "net/wire/fields.h"
#include "net/wire/pack.h"

#include <math.h>
#include <stdlib.h>

#define FIELD_METADATA 1
#define FIELD_TENSOR 2
// Field 100, which says that signs of life are welcome.
#define APIARY_REQUEST "\xa0\x06\x01"
#define CREDIT_BYTES (8 * MIB)
#define PIECE_VALUES 32768
// A donor first ends its all-reduce, and copies its state.
#define SILENCE_FACTOR 3

struct donor {
    struct peer_id peer;
    double priority;
};

struct download {
    struct averager *averager;
    ARRAY(struct donor) donors; // those not yet tried, in random order
    size_t tried;
    struct donor donor;
    handle stream;
    struct tensor_reader reader;
    ARRAY(struct tensor) tensors;
    bool has_metadata, is_sound, is_spoilt, is_cancelled, is_adopted;
    uint64_t round;
    struct job adoption;
    struct error error;
    void (*done)(void *context, const char *error);
    void *context;
};

static void discard(struct download *download)
{
    tensor_reader_clear(&download->reader);
    while (download->tensors.count)
        payload_release(download->tensors.items[--download->tensors.count].data);
    download->has_metadata = download->is_spoilt = false;
}

static void finish(struct download *download, bool succeeded)
{
    discard(download);
    download->averager->download = NULL;
    download->done(download->context, succeeded ? NULL : download->error.message);
    free(download->donors.items);
    free(download->tensors.items);
    free(download);
}

static void read_metadata(struct download *download, const struct payload *bytes)
{
    struct arena arena = {0};
    msgpack_unpacked metadata;
    download->has_metadata = bytes->size > 0;
    download->round = download->averager->round;
    if (unpack_value(&metadata, payload_flatten(bytes, &arena))) {
        for (uint32_t i = 0; metadata.data.type == MSGPACK_OBJECT_MAP && i < metadata.data.via.map.size; i++) {
            const msgpack_object_kv *pair = &metadata.data.via.map.ptr[i];
            if (pair->key.type == MSGPACK_OBJECT_STR && span_equal(unpack_span(&pair->key), span_of_text("round")) &&
                pair->val.type == MSGPACK_OBJECT_POSITIVE_INTEGER)
                download->round = pair->val.via.u64;
        }
        msgpack_unpacked_destroy(&metadata);
    }
    arena_free(&arena);
}

static bool take_chunk(struct download *download, const struct payload *chunk)
{
    const struct averager *averager = download->averager;
    const struct tensor *tensor = download->reader.list.items, *own = &averager->tensors[download->tensors.count];
    if (download->tensors.count == averager->tensor_count)
        return FAIL(&download->error, "it has more than this peer's %zu tensors", averager->tensor_count);
    download->reader.limit_bytes = SIZE_MAX / 2; // its shape is checked with its first chunk
    if (!tensor_reader_add(&download->reader, chunk, &download->error))
        return false;
    if (tensor->dtype > DTYPE_FLOAT64 || !tensors_have_one_shape(tensor, own))
        return FAIL(&download->error, "its tensor %zu is %s, and this peer's is %s", download->tensors.count,
                    tensor_describe(tensor).text, tensor_describe(own).text);
    if (tensor->data)
        *ARRAY_APPEND(download->tensors) = download->reader.list.items[--download->reader.list.count];
    return true;
}

static void on_message(void *context, struct payload *message)
{
    struct download *download = context;
    struct payload *metadata = NULL, *chunk = NULL;
    if (fields_cut(message, FIELD_METADATA, &metadata, 1, NULL) == 1)
        read_metadata(download, metadata);
    download->is_spoilt = fields_cut(message, FIELD_TENSOR, &chunk, 1, NULL) == 1 && !take_chunk(download, chunk);
    if (download->is_spoilt)
        world_cancel(download->averager->world, download->stream);
    world_grant(download->averager->world, download->stream, message->size);
    payload_release(metadata);
    payload_release(chunk);
}

// Replaces its data with finite float32 values, or for a shadow its probes.
static bool decode(struct tensor *tensor, bool shadow)
{
    struct error ignored;
    const float *probes = shadow ? payload_probes(tensor->data) : NULL;
    struct payload *decoded = probes   ? payload_copy_of(span_of(probes, SHADOW_PROBES * sizeof(float)))
                              : shadow ? NULL
                                       : tensor_decode(tensor, &ignored);
    if (!decoded)
        return false;
    payload_release(tensor->data);
    tensor->data = decoded;
    float piece[PIECE_VALUES];
    bool is_finite = true;
    for (size_t offset = 0; offset < decoded->size; offset += sizeof piece) {
        payload_read(decoded, offset, piece, MIN(decoded->size - offset, sizeof piece));
        is_finite &= floats_are_finite(piece, MIN(decoded->size - offset, sizeof piece) / sizeof *piece);
    }
    return is_finite;
}

static void adopt(struct job *job, struct device_queue *queue)
{
    struct download *download = CONTAINER_OF(job, struct download, adoption);
    const struct averager *averager = download->averager;
    download->is_sound = true;
    for (size_t i = 0; i < averager->tensor_count; i++)
        download->is_sound = download->is_sound && decode(&download->tensors.items[i], averager->shadow);
    download->is_adopted = download->is_sound;
    for (size_t i = 0; download->is_adopted && i < averager->tensor_count; i++) {
        const struct payload *values = download->tensors.items[i].data;
        size_t first = averager->first_parts[i], end = averager->first_parts[i + 1];
        // Every part of a shadow takes the one set of probes.
        for (size_t step = averager->shadow ? 1 : end - first; first < end; first += step)
            download->is_adopted = parts_write(&averager->parts.items[first], step, queue, values, &download->error);
    }
}

static void try_next(struct download *download);

static void on_adopted(struct job *job, enum failure failure)
{
    struct download *download = CONTAINER_OF(job, struct download, adoption);
    averager_let_go(download->averager);
    if (failure || !download->is_sound) {
        error_set(&download->error, "%s",
                  failure ? outcome_of(failure).detail : "its state is malformed, or not finite");
    } else if (!download->is_adopted) {
        error_append(&download->error, "; the tensors may hold a part of the donor's state");
    } else {
        download->averager->round = download->round;
        donor_note_step(download->averager);
    }
    if (failure || download->is_sound)
        finish(download, !failure && download->is_adopted);
    else
        try_next(download);
}

static void start_adoption(void *context)
{
    struct averager *averager = context;
    struct download *download = averager->download;
    download->adoption = (struct job){adopt, on_adopted, "adopt state"};
    for (size_t i = 0; i < averager->tensor_count; i++)
        download->adoption.bytes += 4 * (double)tensor_bytes(&averager->tensors[i]);
    averager_compute(averager, &download->adoption);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct download *download = context;
    if (!outcome.failure && download->has_metadata && download->tensors.count == download->averager->tensor_count) {
        averager_hold(download->averager, start_adoption, download->averager);
        return;
    }
    if (!download->is_spoilt)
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
    struct averager *averager = download->averager;
    discard(download);
    if (download->donors.count == 0 || download->is_cancelled) {
        if (download->is_cancelled)
            error_set(&download->error, "it was cancelled");
        else if (download->tried)
            error_prefix(&download->error, "none of %zu donors gave its state; the last was %s", download->tried,
                         peer_id_to_text(&download->donor.peer).text);
        else
            error_set(&download->error, "no peer under the prefix %s shares its state", averager->options.prefix);
        finish(download, false);
        return;
    }
    struct donor *donors = download->donors.items, *best = donors;
    for (size_t i = 1; i < download->donors.count; i++)
        best = donors[i].priority > best->priority ? &donors[i] : best;
    download->donor = *best;
    *best = donors[--download->donors.count];
    mark_if(download->tried, MARK_NEXT_DONOR);
    download->tried++;
    download->stream = world_open(
        averager->world, &download->donor.peer, averager->download_name,
        &(struct stream_reader){&EVENTS, download, CREDIT_BYTES,
                                MIN(averager->options.silence_ns, INT64_MAX / SILENCE_FACTOR) * SILENCE_FACTOR});
    world_send(averager->world, download->stream, payload_copy_of(span_of_text(APIARY_REQUEST)));
    world_finish(averager->world, download->stream);
}

static void on_donors_found(void *context, const struct dht_value *values, size_t count)
{
    (void)count;
    struct download *download = context;
    struct averager *averager = download->averager;
    for (size_t i = 0; i < values->entries.count; i++) {
        struct dht_record record = dht_value_at(values, i);
        struct donor donor = {.priority = NAN};
        msgpack_unpacked priority;
        if (unpack_value(&priority, record.value)) {
            unpack_number(&priority.data, &donor.priority);
            msgpack_unpacked_destroy(&priority);
        }
        if (isnan(donor.priority) || !read_peer_subkey(record.subkey, &donor.peer) ||
            peer_id_equal(&donor.peer, &averager->world->self))
            continue;
        *ARRAY_APPEND(download->donors) = donor;
        struct donor *place = &download->donors.items[random_below(&averager->random, download->donors.count)];
        download->donors.items[download->donors.count - 1] = *place;
        *place = donor;
    }
    try_next(download);
}

void averager_download(struct averager *averager, void (*done)(void *context, const char *error), void *context)
{
    struct download *download = averager->download = NEW(struct download);
    *download = (struct download){averager, .done = done, .context = context};
    struct dht_id key = donors_key(averager);
    dht_get(averager->dht, &key, 1, true, on_donors_found, download);
}

void download_cancel(struct download *download)
{
    download->is_cancelled = true;
    world_cancel(download->averager->world, download->stream);
}

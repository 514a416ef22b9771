#include "net/averaging/state/stock_fetch.h"

#include "net/averaging/group.h"
#include "net/averaging/messages.h"
#include "net/averaging/state/adoption.h"
#include "net/averaging/state/donor.h"
#include "net/wire/fields.h"
#include "net/wire/pack.h"

#include <stdlib.h>

// A request with field 100 set, which tells a released donor that it may send signs of life.
#define APIARY_REQUEST "\xa0\x06\x01"
#define CREDIT_BYTES (8 * MIB)

struct stock_fetch {
    const struct averaging_context *context;
    uint64_t least_revision;
    bool takes_any_state;
    handle stream;
    struct tensor_reader reader;
    struct stock_fetch_result result;
    struct error error; // empty unless the donor has sent something wrong
    stock_fetch_done_fn *done;
    void *owner;
};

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
static bool take_metadata(struct stock_fetch *fetch, const struct payload *bytes)
{
    struct stock_fetch_result *result = &fetch->result;
    struct buffer *kept = &result->state.metadata;
    if (bytes->size == 0 || kept->size > 0)
        return true;
    payload_read(bytes, 0, buffer_extend(kept, bytes->size), bytes->size);
    msgpack_unpacked metadata;
    if (unpack_value(&metadata, buffer_span(kept))) {
        result->has_round = read_count(&metadata.data, "round", &result->round);
        result->has_revision = read_count(&metadata.data, "revision", &result->revision) ||
                               read_count(&metadata.data, "round", &result->revision) ||
                               read_count(&metadata.data, "epoch", &result->revision);
        msgpack_unpacked_destroy(&metadata);
    }
    return !result->has_revision || result->revision >= fetch->least_revision ||
           FAIL(&fetch->error, "its state is no newer than this peer's");
}

static bool take_chunk(struct stock_fetch *fetch, const struct payload *chunk)
{
    struct local_state *state = &fetch->result.state;
    const struct tensor *tensor = fetch->reader.list.items;
    if (state->tensors.count == STATE_TENSORS_MAX)
        return FAIL(&fetch->error, "it has more than %d tensors", STATE_TENSORS_MAX);
    if (!tensor_reader_add(&fetch->reader, chunk, &fetch->error) ||
        (!fetch->takes_any_state && !adoption_fits_tensor(fetch->context, state->tensors.count, tensor, &fetch->error)))
        return false;
    if (tensor->data)
        *ARRAY_APPEND(state->tensors) = fetch->reader.list.items[--fetch->reader.list.count];
    return true;
}

static void on_message(void *argument, struct payload *message)
{
    struct stock_fetch *fetch = argument;
    struct payload *metadata = NULL, *chunk = NULL;
    if (fetch->error.message[0] ||
        (fields_cut(message, DOWNLOAD_FIELD_METADATA, &metadata, 1, NULL) == 1 && !take_metadata(fetch, metadata)) ||
        (fields_cut(message, DOWNLOAD_FIELD_TENSOR, &chunk, 1, NULL) == 1 && !take_chunk(fetch, chunk)))
        world_cancel(fetch->context->world, fetch->stream);
    world_grant(fetch->context->world, fetch->stream, message->size);
    payload_release(metadata);
    payload_release(chunk);
}

static bool is_whole(struct stock_fetch *fetch)
{
    const struct local_state *state = &fetch->result.state;
    return (state->metadata.size > 0 || FAIL(&fetch->error, "it does not share its state")) &&
           tensor_reader_finish(&fetch->reader, &fetch->error) &&
           (fetch->takes_any_state ||
            adoption_fits(fetch->context, state->tensors.items, state->tensors.count, &fetch->error));
}

static void on_closed(void *argument, struct outcome outcome)
{
    struct stock_fetch *fetch = argument;
    bool is_wrong = fetch->error.message[0] || (!outcome.failure && !is_whole(fetch));
    fetch->result.outcome = is_wrong ? (struct outcome){FAILURE_MALFORMED, fetch->error.message} : outcome;
    fetch->done(fetch->owner, &fetch->result);
    tensor_reader_clear(&fetch->reader);
    local_state_clear(&fetch->result.state);
    free(fetch);
}

// A stock donor sends nothing while it ends its all-reduce and copies its state.
handle stock_fetch_start(const struct averaging_context *context, const struct peer_id *donor, uint64_t least_revision,
                         bool takes_any_state, stock_fetch_done_fn *done, void *owner)
{
    static const struct stream_events EVENTS = {.message = on_message, .closed = on_closed};
    struct stock_fetch *fetch = NEW(struct stock_fetch);
    // Memory grows only with the bytes that come, whatever a shape claims.
    *fetch = (struct stock_fetch){context,      least_revision, takes_any_state, .reader.limit_bytes = SIZE_MAX / 2,
                                  .done = done, .owner = owner};
    int64_t timeout_ns = MIN(context->options.silence_ns, INT64_MAX / DONOR_SILENCE_FACTOR) * DONOR_SILENCE_FACTOR;
    fetch->stream = world_open(context->world, donor, context->download_handler,
                               &(struct stream_reader){&EVENTS, fetch, CREDIT_BYTES, timeout_ns});
    world_send(context->world, fetch->stream, payload_copy_of(span_of_text(APIARY_REQUEST)));
    world_finish(context->world, fetch->stream);
    return fetch->stream;
}

// Implements the DHT functions of apiary.h: apiary_store and apiary_get.
#include "api/peer.h"

#include <math.h>

struct dht_call {
    apiary_peer *peer;
    apiary_task *task;
    struct dht_record record;
    bool latest;
};

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    (void)count;
    bool is_stored = verdicts[0] == DHT_STORED;
    task_end(context, is_stored ? APIARY_DONE : APIARY_FAILED, is_stored ? NULL : dht_verdict_text(verdicts[0]));
}

static void store(void *context)
{
    struct dht_call *call = context;
    if (peer_unready_reason(call->peer))
        task_end(call->task, APIARY_INVALID, peer_unready_reason(call->peer));
    else
        dht_store(call->peer->self.dht, &call->record, 1, on_stored, call->task);
}

static apiary_task *store_under(apiary_peer *peer, struct dht_id key, apiary_bytes subkey, apiary_bytes value,
                                double expiration_s)
{
    struct buffer normal = {0};
    struct dht_call call = {peer, task_create(), {key, .value = span_of_bytes(value), expiration_s}};
    if (subkey.size && !dht_subkey_normalize(&normal, span_of_bytes(subkey))) {
        task_end(call.task, APIARY_INVALID, "the subkey is not one msgpack value that can be a key");
    } else if (!isfinite(expiration_s)) {
        task_end(call.task, APIARY_INVALID, "the expiration time is not finite");
    } else {
        call.record.subkey = buffer_span(&normal);
        peer_run(peer, store, &call);
    }
    buffer_free(&normal);
    return call.task;
}

apiary_task *apiary_store(apiary_peer *peer, const char *key, apiary_bytes subkey, apiary_bytes value,
                          double expiration_s)
{
    return store_under(peer, dht_id_of_text(key), subkey, value, expiration_s);
}

apiary_task *apiary_store_by_bytes(apiary_peer *peer, apiary_bytes key, apiary_bytes subkey, apiary_bytes value,
                                   double expiration_s)
{
    return store_under(peer, dht_id_of_bytes(span_of_bytes(key)), subkey, value, expiration_s);
}

static void on_found(void *context, const struct dht_value *values, size_t count)
{
    (void)count;
    apiary_task *task = context;
    for (size_t i = 0; i < values->entries.count; i++) {
        struct dht_record record = dht_value_at(values, i);
        *ARRAY_APPEND(task->entries) =
            (apiary_entry){task_keep(task, record.subkey), task_keep(task, record.value), record.expiration_s};
    }
    task_end(task, APIARY_DONE, NULL);
}

static void get(void *context)
{
    struct dht_call *call = context;
    if (peer_unready_reason(call->peer))
        task_end(call->task, APIARY_INVALID, peer_unready_reason(call->peer));
    else
        dht_get(call->peer->self.dht, &call->record.key, 1, call->latest, on_found, call->task);
}

static apiary_task *get_under(apiary_peer *peer, struct dht_id key, bool latest)
{
    struct dht_call call = {peer, task_create(), {key}, latest};
    peer_run(peer, get, &call);
    return call.task;
}

apiary_task *apiary_get(apiary_peer *peer, const char *key, bool latest)
{
    return get_under(peer, dht_id_of_text(key), latest);
}

apiary_task *apiary_get_by_bytes(apiary_peer *peer, apiary_bytes key, bool latest)
{
    return get_under(peer, dht_id_of_bytes(span_of_bytes(key)), latest);
}

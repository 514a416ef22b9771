#include "net/averaging/context.h"

#include "net/averaging/liveness.h"
#include "net/wire/pack.h"

#include <stdlib.h>

static const char *handler_name(struct averaging_context *context, const char *method)
{
    return arena_print(&context->arena, "%s::%s.%s", context->options.prefix, context->options.class_name, method);
}

void averaging_context_init(struct averaging_context *context, struct dht *dht, const struct averager_options *options,
                            const struct tensor *tensors, size_t count)
{
    *context = (struct averaging_context){dht, dht_world(dht), *options,
                                          .random = world_random(dht_world(dht), options->prefix)};
    context->check_period_ns = options->silence_ns / CHECKS_PER_TIMEOUT;
    context->options.prefix = arena_print(&context->arena, "%s", options->prefix);
    context->exchanged = &context->tensors;
    context->options.traits = NULL;
    context->options.tensor_codecs = NULL; // the caller's array does not last, and the parts have their codecs
    context->join_handler = handler_name(context, "rpc_join_group");
    context->reduce_handler = handler_name(context, "rpc_aggregate_part");
    context->download_handler = handler_name(context, "rpc_download_state");
    context->probe_handler = handler_name(context, "apiary_probe");
    context->vote_handler = handler_name(context, "apiary_vote");
    context->verdict_handler = handler_name(context, "apiary_verdict");
    context->offer_handler = handler_name(context, "apiary_offer");
    context->pieces_handler = handler_name(context, "apiary_pieces");
    context->ping_handler = handler_name(context, "apiary_ping");
    context->filler_handler = handler_name(context, "apiary_filler");
    context->has_group_bits = *options->initial_group_bits;
    tensor_set_init(&context->tensors, tensors, count,
                    (struct part_layout){options->part_bytes, options->codec, options->tensor_codecs,
                                         options->has_no_values, options->traits},
                    options->on_device);
}

void averaging_context_free(struct averaging_context *context)
{
    tensor_set_free(&context->tensors);
    free(context->network.map);
    free(context->network.peers);
    free(context->network.connections.items);
    arena_free(&context->arena);
}

struct dht_id averaging_key(const struct averaging_context *context, const char *name)
{
    struct buffer key = {0};
    buffer_print(&key, "%s.%s", context->options.prefix, name);
    struct dht_id id = dht_id_of_text(buffer_text(&key));
    buffer_free(&key);
    return id;
}

static void ignore_verdict(void *context, const enum dht_verdict *verdicts, size_t count)
{
    (void)context;
    (void)verdicts;
    (void)count;
}

void averaging_store(const struct averaging_context *context, struct dht_record record)
{
    dht_store(context->dht, &record, 1, ignore_verdict, NULL);
}

void pack_own_subkey(const struct averaging_context *context, struct buffer *subkey)
{
    pack_binary(subkey, peer_id_span(&context->world->self));
}

bool read_peer_subkey(struct span subkey, struct peer_id *peer)
{
    msgpack_unpacked id;
    if (!unpack_value(&id, subkey))
        return false;
    bool valid = id.data.type == MSGPACK_OBJECT_BIN && peer_id_from_bytes(peer, unpack_span(&id.data));
    msgpack_unpacked_destroy(&id);
    return valid;
}

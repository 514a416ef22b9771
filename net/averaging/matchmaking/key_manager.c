#include "net/averaging/matchmaking/key_manager.h"

#include "net/wire/pack.h"

#include <inttypes.h>
#include <stdio.h>

// Rounds rotate through this many subkeys, so that an old round's late record does not hide a newer one.
#define SUBKEYS 8

void key_manager_init(struct key_manager *keys, const struct averaging_context *context)
{
    *keys = (struct key_manager){context};
    snprintf(keys->bits, sizeof keys->bits, "%s", context->options.initial_group_bits);
}

void key_manager_write_key(const struct key_manager *keys, uint64_t round, const char *bits, struct buffer *key)
{
    buffer_print(key, "%s.", keys->context->options.prefix);
    if (keys->context->options.tags_rounds)
        buffer_print(key, "round%" PRIu64 ".", round);
    buffer_print(key, "0b%s", bits);
}

void key_manager_advance_bits(struct key_manager *keys, const struct group *group)
{
    group_bits_advance(keys->bits, group->id, group->own, group->count, keys->context->options.target_group_size);
}

struct dht_id key_manager_rounds_key(const struct key_manager *keys)
{
    return averaging_key(keys->context, "rounds");
}

void key_manager_publish_round(const struct key_manager *keys, uint64_t round)
{
    uint8_t subkey = (uint8_t)(round % SUBKEYS); // a number this small is its own msgpack encoding
    struct buffer value = {0};
    msgpack_packer packer = pack_into(&value);
    msgpack_pack_uint64(&packer, round);
    averaging_store(keys->context,
                    (struct dht_record){key_manager_rounds_key(keys), span_of(&subkey, 1), buffer_span(&value),
                                        world_unix_time_s(keys->context->world) + ROUND_RECORD_LIFETIME_S});
    buffer_free(&value);
}

uint64_t key_manager_swarm_round(const struct dht_value *published)
{
    uint64_t next = 0;
    for (size_t i = 0; i < published->entries.count; i++) {
        msgpack_unpacked round;
        if (!unpack_value(&round, dht_value_at(published, i).value))
            continue;
        if (round.data.type == MSGPACK_OBJECT_POSITIVE_INTEGER && round.data.via.u64 < ROUND_MAX)
            next = MAX(next, round.data.via.u64 + 1);
        msgpack_unpacked_destroy(&round);
    }
    return next;
}

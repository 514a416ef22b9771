// Runs a node's record validators in order, as hivemind's CompositeValidator does. node.h declares these functions.
#include "net/dht/node.h"

bool validators_accept(const struct dht *dht, struct dht_record record)
{
    for (size_t i = 0; i < dht->options.validator_count; i++) {
        const struct dht_validator *validator = dht->options.validators[i];
        if (!validator->validate(validator, &record))
            return false;
        if (validator->strip)
            record.value = validator->strip(validator, &record);
    }
    return true;
}

bool validators_accept_value(const struct dht *dht, const struct dht_id *key, const struct dht_value *value)
{
    for (size_t i = 0; dht->options.validator_count && i < value->entries.count; i++) {
        struct dht_record record = dht_value_at(value, i);
        record.key = *key;
        if (!validators_accept(dht, record))
            return false;
    }
    return true;
}

struct span validators_sign(const struct dht *dht, struct dht_record record, struct arena *arena)
{
    for (size_t i = dht->options.validator_count; i-- > 0;) {
        const struct dht_validator *validator = dht->options.validators[i];
        if (!validator->sign)
            continue;
        struct buffer stored = {0};
        validator->sign(validator, &record, &stored);
        record.value = arena_copy(arena, buffer_span(&stored));
        buffer_free(&stored);
    }
    return record.value;
}

struct span validators_strip(const struct dht *dht, struct dht_record record)
{
    for (size_t i = 0; i < dht->options.validator_count; i++)
        if (dht->options.validators[i]->strip)
            record.value = dht->options.validators[i]->strip(dht->options.validators[i], &record);
    return record.value;
}

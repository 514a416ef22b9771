#include "net/moe/directory.h"

#include "base/table.h"
#include "net/moe/messages.h"
#include "net/wire/pack.h"

#define COORDINATE_MAX_DIGITS 9
// The subkey under which a one-dimensional grid lists its experts.
#define FLAT_COORDINATE (-1)

bool expert_uid_is_valid(const char *uid)
{
    const char *next = uid + strcspn(uid, ".");
    if (next == uid || !*next || strlen(uid) >= EXPERT_UID_MAX_BYTES)
        return false;
    for (const char *name = uid; name < next; name++)
        if (*name <= ' ' || *name > '~')
            return false;
    while (*next == '.') {
        size_t digits = strspn(++next, "0123456789");
        if (digits == 0 || digits > COORDINATE_MAX_DIGITS || (digits > 1 && *next == '0'))
            return false;
        next += digits;
    }
    return !*next;
}

struct record_maker {
    struct expert_records *records;
    struct table slots; // holds indexes into the records, since the array moves as it grows
    struct buffer scratch;
    double expiration_s;
};

struct slot {
    const struct expert_records *records;
    const struct dht_record *record;
};

static bool fills_slot(const void *position, const void *wanted)
{
    const struct slot *slot = wanted;
    const struct dht_record *record = &slot->records->records.items[*(const size_t *)position];
    return dht_id_equal(&record->key, &slot->record->key) && span_equal(record->subkey, slot->record->subkey);
}

static struct span keep_scratch(struct record_maker *maker)
{
    struct span kept = arena_copy(&maker->records->arena, buffer_span(&maker->scratch));
    maker->scratch.size = 0;
    return kept;
}

// If several experts of one declaration share a key and subkey, the last one wins.
static void add_record(struct record_maker *maker, const char *key, struct span subkey, struct span value)
{
    struct expert_records *records = maker->records;
    struct dht_record record = {dht_id_of_text(key), subkey, value, maker->expiration_s};
    uint64_t hash = hash_bytes(dht_id_head(&record.key), subkey);
    size_t *position = table_find(&maker->slots, hash, fills_slot, &(struct slot){records, &record});
    if (!position) {
        position = arena_allocate(&records->arena, sizeof *position);
        *position = records->records.count;
        (void)ARRAY_APPEND(records->records);
        table_add(&maker->slots, hash, position);
    }
    records->records.items[*position] = record;
}

static void add_prefix(struct record_maker *maker, const char *prefix, long coordinate, struct span example)
{
    msgpack_packer packer = pack_into(&maker->scratch);
    msgpack_pack_long(&packer, coordinate);
    add_record(maker, prefix, keep_scratch(maker), example);
}

static void add_expert(struct record_maker *maker, const char *uid, struct span server_text, struct span server_value)
{
    add_record(maker, uid, (struct span){0}, server_value);
    msgpack_packer packer = pack_into(&maker->scratch);
    msgpack_pack_array(&packer, 2);
    pack_text(&maker->scratch, span_of_text(uid));
    pack_text(&maker->scratch, server_text);
    pack_wrap(&maker->scratch, 0, PACK_TUPLE);
    struct span example = keep_scratch(maker);

    char prefix[EXPERT_UID_MAX_BYTES + 1];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "%s.", uid), root_length = strcspn(uid, ".") + 1;
    if (!strchr(uid + root_length, '.'))
        add_prefix(maker, prefix, FLAT_COORDINATE, example);
    for (size_t end = length - 1; end > root_length; end--) {
        if (uid[end - 1] == '.') {
            prefix[end] = '\0';
            add_prefix(maker, prefix, strtol(uid + end, NULL, 10), example);
        }
    }
}

void expert_records_init(struct expert_records *records, const char *const *uids, size_t count,
                         const struct peer_id *server, double expiration_s)
{
    *records = (struct expert_records){0};
    struct record_maker maker = {.records = records, .expiration_s = expiration_s};
    struct peer_id_text text = peer_id_to_text(server);
    pack_text(&maker.scratch, span_of_text(text.text));
    struct span server_value = keep_scratch(&maker);
    for (size_t i = 0; i < count; i++)
        add_expert(&maker, uids[i], span_of_text(text.text), server_value);
    table_free(&maker.slots);
    buffer_free(&maker.scratch);
}

void expert_records_free(struct expert_records *records)
{
    free(records->records.items);
    arena_free(&records->arena);
}

void experts_declare(struct dht *dht, const char *const *uids, size_t count, const struct peer_id *server,
                     double expiration_s, dht_stored_fn *done, void *context)
{
    struct expert_records records;
    expert_records_init(&records, uids, count, server, expiration_s);
    dht_store(dht, records.records.items, records.records.count, done, context);
    expert_records_free(&records);
}

struct search {
    experts_found_fn *done;
    void *context;
};

static void read_server(struct peer_id *server, const struct dht_value *value)
{
    msgpack_unpacked text;
    if (value->entries.count == 0 || dht_value_is_dictionary(value) ||
        !unpack_value(&text, dht_value_at(value, 0).value))
        return;
    if (text.data.type == MSGPACK_OBJECT_STR)
        peer_id_from_text(server, unpack_span(&text.data));
    msgpack_unpacked_destroy(&text);
}

static void on_found(void *context, const struct dht_value *values, size_t count)
{
    struct search *search = context;
    struct peer_id *servers = NEW_ARRAY(struct peer_id, count);
    for (size_t i = 0; i < count; i++)
        read_server(&servers[i], &values[i]);
    search->done(search->context, servers, count);
    free(servers);
    free(search);
}

void experts_find(struct dht *dht, const char *const *uids, size_t count, experts_found_fn *done, void *context)
{
    struct search *search = NEW(struct search);
    *search = (struct search){done, context};
    struct dht_id *keys = NEW_ARRAY(struct dht_id, count);
    for (size_t i = 0; i < count; i++)
        keys[i] = dht_id_of_text(uids[i]);
    dht_get(dht, keys, count, false, on_found, search);
    free(keys);
}

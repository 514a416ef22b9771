// Tests the DHT's storage, routing table, traversal and signatures against vectors recorded from hivemind.
#include "base/hash.h"
#include "net/dht/routing.h"
#include "net/dht/signature.h"
#include "net/dht/storage.h"
#include "net/dht/traversal.h"
#include "tests/support/vectors.h"

static struct contact node(size_t number)
{
    return (struct contact){
        dht_id_of_text(arena_print(&test_arena, "node%zu", number)),
        peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){(uint8_t)number, (uint8_t)(number >> 8)})};
}

static void expect_node(const struct contact *got, const json_t *number)
{
    struct contact expected = node((size_t)json_integer_value(number));
    cr_expect(got && dht_id_equal(&got->id, &expected.id), "expected node %lld", json_integer_value(number));
}

static void check_read(const struct dht_value *value, const json_t *expected)
{
    cr_assert_eq(value == NULL, json_is_null(expected));
    if (!value)
        return;
    const json_t *entries = json_object_get(expected, "entries");
    cr_assert_eq(value->expiration_s, number_at(expected, "expiration"));
    cr_assert_eq(value->entries.count, entries ? json_array_size(entries) : 1);
    for (size_t i = 0; i < value->entries.count; i++) {
        expect_bytes(dht_value_at(value, i).value,
                     packed(entries ? at(json_array_get(entries, i), "1") : at(expected, "value")), "value");
        expect_bytes(dht_value_at(value, i).subkey,
                     entries ? packed(at(json_array_get(entries, i), "0")) : (struct span){0}, "subkey");
    }
}

static void follow_script(const char *name, size_t steps, struct storage *storage)
{
    const json_t *script = at(at(vectors_load("dht_logic"), "storage"), name);
    for (size_t i = 0; i < MIN(steps, json_array_size(script)); i++) {
        const json_t *step = json_array_get(script, i);
        if (strcmp(text_at(step, "op"), "get") == 0) {
            check_read(storage_read(storage, &(struct dht_id){{0}}, number_at(step, "now")), at(step, "result"));
            continue;
        }
        struct dht_record record = {.subkey = json_is_null(at(step, "subkey")) ? (struct span){0}
                                                                               : packed(at(step, "subkey")),
                                    .value = packed(at(step, "value")),
                                    .expiration_s = number_at(step, "expiration")};
        cr_assert_eq(storage_write(storage, &record, number_at(step, "now")) == DHT_STORED,
                     json_is_true(at(step, "ok")), "%s, step %zu", name, i);
    }
}

Test(dht_logic, the_newest_wins_as_in_hivemind)
{
    static const char *const SCRIPTS[] = {"newest_wins", "dictionary"};
    for (size_t i = 0; i < COUNT_OF(SCRIPTS); i++) {
        struct storage storage = {{MIB, KIB, 1000}};
        follow_script(SCRIPTS[i], SIZE_MAX, &storage);
        storage_free(&storage);
    }
}

Test(dht_logic, a_refused_store_does_not_shorten_the_lifetime_of_a_record)
{
    struct storage storage = {{MIB, KIB, 1000}};
    follow_script("stock_bug_rejected_store_shortens_life", 3, &storage);
    cr_assert_not_null(storage_read(&storage, &(struct dht_id){{0}}, 11));
    storage_free(&storage);
}

Test(dht_logic, storage_is_bounded_and_says_which_bound)
{
    struct storage storage = {{.total_bytes = 4 * KIB, .key_bytes = KIB, .lifetime_s = 100}};
    static const uint8_t FILLING[2 * KIB];
    struct dht_record record = {.value = span_of(FILLING, 2 * KIB), .expiration_s = 10};
    cr_assert_eq(storage_write(&storage, &record, 0), DHT_TOO_LARGE);
    record.value.size = 500;
    cr_assert_eq(storage_write(&storage, &record, 11), DHT_EXPIRED);
    cr_assert_eq(storage_write(&storage, &record, -91), DHT_LIVES_TOO_LONG);
    enum dht_verdict verdict;
    while ((verdict = storage_write(&storage, &record, 0)) == DHT_STORED)
        cr_assert_lt(++record.key.bytes[0], 9);
    cr_assert_eq(verdict, DHT_STORAGE_FULL);
    record.expiration_s = 50;
    cr_assert_eq(storage_write(&storage, &record, 20), DHT_STORED, "what has expired makes room");
    storage_free(&storage);
}

static void expect_entries(const struct bucket_entries *entries, const json_t *numbers)
{
    cr_assert_eq(entries->count, json_array_size(numbers));
    for (size_t i = 0; i < entries->count; i++)
        expect_node(&entries->items[i].contact, json_array_get(numbers, i));
}

Test(dht_logic, routing_tables_grow_as_in_hivemind)
{
    size_t i, j, k;
    json_t *vector, *item, *number;
    json_array_foreach (at(vectors_load("dht_logic"), "routing"), i, vector) {
        struct routing_table table;
        struct contact own = node(0);
        size_t pings = 0;
        routing_init(&table, &own.id, (unsigned)number_at(vector, "bucket_size"),
                     (unsigned)number_at(vector, "depth_modulo"), 100);
        for (j = 1; j <= (size_t)number_at(vector, "inserted.1"); j++) {
            struct contact contact = node(j);
            const struct contact *to_ping = routing_add(&table, &contact, 0);
            if (to_ping)
                expect_node(to_ping, at(json_array_get(at(vector, "ping_requests"), pings++), "1"));
        }
        cr_assert_eq(pings, json_array_size(at(vector, "ping_requests")));
        cr_assert_eq(table.buckets.count, json_array_size(at(vector, "buckets")));
        json_array_foreach (at(vector, "buckets"), j, item) {
            expect_bytes(dht_id_span(&table.buckets.items[j].lower), hex_at(item, "lower"), "lower bound");
            expect_entries(&table.buckets.items[j].nodes, at(item, "nodes"));
            expect_entries(&table.buckets.items[j].replacements, at(item, "replacements"));
        }
        json_array_foreach (at(vector, "nearest"), j, item) {
            const struct contact *nearest[8];
            struct dht_id key = dht_id_of_text(text_at(item, "key"));
            cr_assert_eq(routing_nearest(&table, &key, NULL, nearest, 8), 8);
            json_array_foreach (at(item, "nodes"), k, number)
                expect_node(nearest[k], number);
        }
        routing_free(&table);
    }
    cr_assert_eq(i, 2);
}

static void offer(struct traversal *traversal, size_t number)
{
    bool added;
    struct contact contact = node(number);
    traversal_offer(traversal, 0, traversal_add_node(traversal, &contact, &added));
}

Test(dht_logic, a_traversal_visits_whom_hivemind_visits)
{
    const json_t *vector = at(vectors_load("dht_logic"), "traversal");
    struct dht_id key = dht_id_of_text(text_at(vector, "key"));
    struct traversal traversal;
    traversal_init(&traversal, &key, 1, 4);
    traversal_activate(&traversal, 0);
    offer(&traversal, 1);
    offer(&traversal, 2);
    size_t visits = 0, count;
    for (uint32_t asked, keys[1]; (asked = traversal_next(&traversal, 1, keys, 1, &count)) != NO_NODE; visits++) {
        const json_t *expected = json_array_get(at(vector, "visit_order"), visits);
        expect_node(&traversal.nodes.items[asked].contact, expected);
        traversal_release(&traversal, keys, count);
        traversal_answered(&traversal, 0, asked, false);
        size_t i = (size_t)json_integer_value(expected), neighbours[] = {i + 1, 2 * i + 1, 7 * i + 3, 11 * i + 5};
        for (size_t j = 0; j < COUNT_OF(neighbours); j++)
            offer(&traversal, neighbours[j] % 60);
    }
    cr_assert(visits == json_array_size(at(vector, "visit_order")) && traversal_is_settled(&traversal, 0));
    for (size_t i = 0; i < 4; i++)
        expect_node(&traversal.nodes.items[traversal.keys[0].candidates[i].node].contact,
                    json_array_get(at(vector, "nearest"), i));
    traversal_free(&traversal);
}

Test(dht_logic, a_signature_covers_the_whole_record)
{
    const json_t *vector = at(vectors_load("dht_logic"), "signed_record");
    struct signature_validator checker;
    struct error error;
    cr_assert(signature_validator_init(&checker, NULL, &error));
    const struct dht_validator *validator = &checker.validator;
    struct dht_record record = {.subkey = hex_at(vector, "subkey"),
                                .value = hex_at(vector, "stored_value"),
                                .expiration_s = number_at(vector, "expiration")};
    cr_assert(dht_id_from_wire(&record.key, hex_at(vector, "key")));
    cr_assert(validator->validate(validator, &record));
    expect_bytes(validator->strip(validator, &record), hex_at(vector, "plain_value"), "stripped");
    struct dht_record forged[] = {record, record, record, record};
    forged[0].expiration_s++;
    forged[1].key.bytes[0] ^= 1;
    forged[2].value = hex_at(vector, "plain_value");
    forged[3].value = hex_at(vector, "stored_value");
    ((uint8_t *)forged[3].value.data)[1] ^= 1;
    for (size_t i = 0; i < COUNT_OF(forged); i++)
        cr_expect_not(validator->validate(validator, &forged[i]), "forgery %zu", i);
    signature_validator_free(&checker);
}

// Under hash_bytes, a first word equal to the seed's secret wipes out the second.
Test(strangers_keys, subkeys_that_are_made_to_collide_do_not)
{
    struct dht_value value = {0};
    uint64_t words[2] = {hash_combine(0, sizeof words)};
    size_t collisions = 0;
    for (; words[1] < 1000; words[1]++) {
        struct dht_record record = {.subkey = span_of(words, sizeof words), .expiration_s = 1};
        cr_assert_eq(dht_value_write(&value, &record, 0, MIB), DHT_STORED);
        collisions += value.entries.items[words[1]].subkey_hash == value.entries.items[0].subkey_hash;
    }
    cr_assert_lt(collisions, 5);
    dht_value_clear(&value);
}

// Tests our wire formats against hivemind's bytes in tests/vectors.
#include "net/dht/messages.h"
#include "net/moe/directory.h"
#include "net/moe/messages.h"
#include "net/real/addresses/multiaddr.h"
#include "net/real/libp2p/framing.h"
#include "net/wire/pack_json.h"
#include "tests/support/vectors.h"

static json_t *message(const char *name)
{
    return vectors_named(at(vectors_load("protobuf"), "messages"), name);
}

static struct span message_bytes(const char *name)
{
    return hex_at(message(name), "hex");
}

static struct dht_id id_at(const json_t *value, const char *path)
{
    struct dht_id id;
    cr_assert(dht_id_from_wire(&id, hex_at(value, path)));
    return id;
}

Test(wire, dht_ids)
{
    size_t i;
    json_t *item;
    json_array_foreach (vectors_load("dht_ids"), i, item) {
        const json_t *key = at(item, "key");
        struct dht_id id = json_is_string(key)
                               ? dht_id_of_text(json_string_value(key))
                               : dht_id_of_bytes(json_object_get(key, "bin") ? hex_at(key, "bin") : packed(key));
        expect_bytes(dht_id_span(&id), hex_at(item, "id"), text_at(item, "hashed"));
    }
    cr_assert_eq(i, 25);
}

Test(wire, msgpack_values)
{
    size_t i;
    json_t *item;
    json_array_foreach (at(vectors_load("msgpack"), "values"), i, item)
        expect_bytes(packed(at(item, "value")), hex_at(item, "hex"), text_at(item, "name"));
    cr_assert_eq(i, 21);
}

Test(wire, json_at_the_shell)
{
    json_t *value = json_loads(
        "{\"a\": [1, -2.5, null, true, \"ä\"], \"b\": {\"$hex\": \"00ff\"}, \"c\": {\"$tuple\": [1]}}", 0, NULL);
    struct buffer bytes = {0}, text = {0};
    struct error error;
    cr_assert(pack_from_json(&bytes, value, &error));
    json_t *back = unpack_to_json(buffer_span(&bytes));
    json_object_set_new(value, "c", json_pack("[i]", 1));
    cr_assert(json_equal(back, value));
    json_decref(back);
    json_object_set_new(value, "b", json_pack("{s:s}", "$hex", "0g"));
    cr_assert_not(pack_from_json(&text, value, &error));
    json_decref(value);
    buffer_free(&bytes);
    buffer_free(&text);
}

Test(wire, records_of_declared_experts)
{
    size_t i, j;
    json_t *item, *record;
    json_array_foreach (at(vectors_load("msgpack"), "declare_experts"), i, item) {
        const char *uids[8];
        struct peer_id server;
        struct expert_records records;
        json_array_foreach (at(item, "uids"), j, record)
            uids[j] = json_string_value(record);
        cr_assert(peer_id_from_text(&server, span_of_text(text_at(item, "peer_id"))));
        expert_records_init(&records, uids, j, &server, 0);
        cr_assert_eq(records.records.count, json_array_size(at(item, "records")));
        json_array_foreach (at(item, "records"), j, record) {
            const struct dht_record *ours = &records.records.items[j];
            expect_bytes(dht_id_span(&ours->key), hex_at(record, "id"), text_at(record, "key"));
            expect_bytes(ours->subkey.size ? ours->subkey : span_of_text("\xc0"), hex_at(record, "subkey_hex"),
                         "subkey");
            expect_bytes(ours->value, hex_at(record, "value_hex"), "value");
        }
        expert_records_free(&records);
    }
    cr_assert_eq(i, 3);
}

Test(wire, peer_ids_and_addresses)
{
    const json_t *vectors = vectors_load("peer_ids"), *item;
    for (size_t i = 0; i < 2; i++) {
        struct peer_id id, parsed;
        item = at(vectors, i ? "rsa" : "ed25519");
        cr_assert(peer_id_from_public_key(&id, hex_at(item, "public_key_message")));
        expect_bytes(peer_id_span(&id), hex_at(item, "id"), "id");
        cr_assert_str_eq(peer_id_to_text(&id).text, text_at(item, "base58"));
        cr_assert(peer_id_from_text(&parsed, span_of_text(text_at(item, "base58"))) && peer_id_equal(&id, &parsed));
    }
    for (size_t i = 0; (item = json_array_get(at(vectors, "multiaddrs"), i)); i++) {
        struct multiaddr address;
        struct error error;
        struct buffer bytes = {0}, text = {0};
        if (!strstr(text_at(item, "text"), "/tcp/")) {
            cr_assert_not(multiaddr_decode(&address, hex_at(item, "hex")));
            continue;
        }
        cr_assert(multiaddr_parse(&address, NULL, text_at(item, "text"), &error), "%s", error.message);
        multiaddr_encode(&bytes, &address);
        expect_bytes(buffer_span(&bytes), hex_at(item, "hex"), "address");
        cr_assert(multiaddr_decode(&address, buffer_span(&bytes)));
        multiaddr_print(&text, &address, NULL);
        cr_assert_str_eq(buffer_text(&text), text_at(item, "text"));
        buffer_free(&bytes);
        buffer_free(&text);
    }
}

static struct payload *received(const char *name)
{
    static struct payload *latest;
    payload_release(latest);
    return latest = payload_copy_of(message_bytes(name));
}

Test(wire, dht_messages_are_read_and_written_back_the_same)
{
    struct dht_id caller = id_at(message("ping"), "fields.peer.node_id"),
                  callee = id_at(message("ping_reply"), "fields.peer.node_id");
    expect_payload(dht_write_ping(&caller, true), message_bytes("ping"), "ping");
    expect_payload(dht_write_ping(NULL, false), message_bytes("ping_from_client"), "ping from a client");
    expect_payload(dht_write_ping_reply(&callee, 1700000000.25, true), message_bytes("ping_reply"), "ping reply");
    struct store_request store;
    cr_assert(dht_read_store(&store, received("store"), &test_arena) && store.count == 3);
    cr_assert(store.items[0].record.subkey.size == 0 && store.items[2].whole_dictionary && store.items[2].in_cache);
    expect_payload(dht_write_store(&caller, store.items, store.count), message_bytes("store"), "store");
    struct store_reply stored;
    cr_assert(dht_read_store_reply(&stored, received("store_reply"), &test_arena) && stored.verdicts[1] == DHT_REFUSED);
    expect_payload(dht_write_store_reply(&callee, stored.verdicts, stored.count, false), message_bytes("store_reply"),
                   "store reply");
    struct find_request find;
    cr_assert(dht_read_find(&find, received("find"), &test_arena) && find.count == 3 && !find.compact);
    expect_payload(dht_write_find(&caller, find.keys, find.count, false), message_bytes("find"), "find");
    struct find_reply found;
    cr_assert(dht_read_find_reply(&found, received("find_reply"), &test_arena) && found.results[1].nearest_count == 2);
    expect_payload(dht_write_find_reply(&callee, &found, false, &test_arena), message_bytes("find_reply"),
                   "find reply");
}

static void expect_info(struct expert_spec spec, const char *name)
{
    struct payload *info = moe_write_info(&spec);
    struct span after_header = span_from(payload_flatten(info, &test_arena), 3);
    expect_bytes(after_header, hex_at(vectors_named(at(vectors_load("msgpack"), "values"), name), "hex"), name);
    payload_release(info);
}

Test(wire, expert_messages)
{
    struct tensor_reader reader = {.limit_bytes = KIB};
    struct error error;
    char uid[EXPERT_UID_MAX_BYTES];
    cr_assert(moe_read(received("forward"), uid, &reader, &error) && tensor_reader_finish(&reader, &error), "%s",
              error.message);
    cr_assert_str_eq(uid, "expert.0");
    cr_assert_str_eq(tensor_describe(reader.list.items).text, "float32 [2, 3]");
    expect_payload(moe_write(uid, &reader.list), message_bytes("forward"), "forward");
    expect_payload(moe_write(NULL, &reader.list), message_bytes("forward_reply"), "forward reply");
    expect_payload(moe_write(uid, &(struct tensor_list){.count = 0}), message_bytes("info"), "info");
    expect_payload(moe_write_info(&(struct expert_spec){EXPERT_NOP, 3}), message_bytes("info_reply"), "info reply");
    expect_info((struct expert_spec){EXPERT_FFN, 16}, "info_ffn_hid16_compression0");
    expect_info((struct expert_spec){EXPERT_FFN, 16, .input_codec = CODEC_FLOAT16}, "info_ffn_hid16_compression2");
    expect_info((struct expert_spec){EXPERT_TRANSFORMER, 16}, "info_transformer_hid16_compression0");
    expect_info((struct expert_spec){EXPERT_DET_DROPOUT, 16}, "info_det_dropout_hid16_compression0");
    const json_t *chunks = at(vectors_load("protobuf"), "tensor_chunks.chunks");
    for (size_t i = 0, offset = 0; i < json_array_size(chunks); i++) {
        struct rope chunk = {0};
        offset = tensor_write_chunk(&chunk, 1, reader.list.items, offset, 10);
        rope_drop(&chunk, 2); // the header of the field that holds it
        expect_payload(rope_take(&chunk, chunk.size), hex_at(json_array_get(chunks, i), "hex"), "chunk");
    }
    tensor_reader_clear(&reader);
}

static void expect_frame(struct rope *rope, size_t index)
{
    const json_t *frame = json_array_get(at(vectors_load("protobuf"), "framing"), index);
    expect_payload(rope_take(rope, rope->size), hex_at(frame, "hex"), text_at(frame, "message"));
}

Test(wire, framing)
{
    const uint8_t *call_id = hex_at(message("unary_call"), "fields.callId").data;
    struct peer_id callee;
    struct rope rope = {0};
    cr_assert(peer_id_from_bytes(&callee, hex_at(message("unary_call"), "fields.callUnary.peer")));
    framing_write_request(&rope, call_id, &callee, DHT_PING, received("ping"));
    expect_frame(&rope, 0);
    framing_write_response(&rope, call_id, (struct frame){FRAME_MESSAGE, received("ping_reply")});
    expect_frame(&rope, 1);
    struct payload *text = payload_copy_of(span_of_text("KeyError('expert.9')")),
                   *boom = payload_copy_of(span_of_text("boom"));
    framing_write_response(&rope, call_id, (struct frame){FRAME_ERROR, text});
    expect_frame(&rope, 2);
    framing_write_marked(&rope, (struct frame){FRAME_MESSAGE, received("join")});
    expect_frame(&rope, 3);
    framing_write_marked(&rope, (struct frame){FRAME_ERROR, boom});
    expect_frame(&rope, 6);
    framing_write_marked(&rope, (struct frame){FRAME_END});
    expect_frame(&rope, 7);
    payload_release(text);
    payload_release(boom);
}

static unsigned count_readers_that_accept(struct span bytes)
{
    struct payload *payload = payload_copy_of(bytes);
    struct arena arena = {0};
    struct tensor_reader reader = {.limit_bytes = KIB};
    struct error error;
    char uid[EXPERT_UID_MAX_BYTES];
    unsigned count = dht_read_ping(&(struct ping){0}, payload, &arena) +
                     dht_read_store(&(struct store_request){0}, payload, &arena) +
                     dht_read_store_reply(&(struct store_reply){0}, payload, &arena) +
                     dht_read_find(&(struct find_request){0}, payload, &arena) +
                     dht_read_find_reply(&(struct find_reply){0}, payload, &arena) +
                     moe_read(payload, uid, &reader, &error);
    json_decref(unpack_to_json(bytes));
    tensor_reader_clear(&reader);
    arena_free(&arena);
    payload_release(payload);
    return count;
}

// Out-of-bounds reads are caught by the sanitizers.
Test(wire, damaged_messages_are_refused_or_read_within_their_bounds)
{
    struct random random = {1};
    size_t i, refused = 0, accepted = 0;
    json_t *item;
    json_array_foreach (at(vectors_load("protobuf"), "messages"), i, item) {
        struct span whole = hex_at(item, "hex");
        for (int round = 0; round < 300 && whole.size; round++) {
            uint8_t *bytes = duplicate(whole.data, whole.size);
            size_t place = random_below(&random, whole.size);
            bytes[place] = (uint8_t)random_next(&random);
            unsigned count = count_readers_that_accept(span_of(bytes, round % 3 ? whole.size : place));
            refused += count == 0;
            accepted += count > 0;
            free(bytes);
        }
    }
    cr_assert(refused > 1000 && accepted > 1000, "%zu refused, %zu accepted", refused, accepted);
}

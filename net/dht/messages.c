#include "net/dht/messages.h"

#include "base/varint.h"
#include "net/wire/hivemind.pb-c.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// In the subkey field, msgpack's nil marks a plain value, and an empty field marks a whole dictionary.
static const uint8_t PLAIN_MARK[] = {0xc0};

#define NEIGHBOUR_MIN_BYTES (DHT_ID_BYTES + 2)

static Pb__NodeInfo write_sender(const struct dht_id *sender)
{
    Pb__NodeInfo info = PB__NODE_INFO__INIT;
    if (sender)
        info.node_id = proto_bytes(dht_id_span(sender));
    return info;
}

static bool read_sender(struct sender *sender, const Pb__NodeInfo *info)
{
    *sender = (struct sender){.is_node = info && info->node_id.len > 0};
    return !sender->is_node || dht_id_from_wire(&sender->id, proto_span(info->node_id));
}

static struct payload *write_ping(const struct dht_id *sender, bool validate, bool is_patient)
{
    Pb__NodeInfo info = write_sender(sender);
    Pb__PingRequest fields = PB__PING_REQUEST__INIT;
    fields.peer = &info;
    fields.validate = validate;
    fields.patient = is_patient;
    return proto_pack(&fields.base);
}

struct payload *dht_write_ping(const struct dht_id *sender, bool validate)
{
    return write_ping(sender, validate, false);
}

struct payload *dht_write_join_ping(const struct dht_id *sender)
{
    return write_ping(sender, true, true);
}

struct payload *dht_write_merge_ping(const struct dht_id *sender, const struct merge_notice *notice)
{
    ProtobufCBinaryData node_ids[MERGE_NOTICE_NODES], peer_ids[MERGE_NOTICE_NODES], hints[MERGE_NOTICE_NODES];
    for (size_t i = 0; i < notice->count; i++) {
        node_ids[i] = proto_bytes(dht_id_span(&notice->old_nodes[i].contact.id));
        peer_ids[i] = proto_bytes(peer_id_span(&notice->old_nodes[i].contact.peer));
        hints[i] = proto_bytes(notice->old_nodes[i].address_hint);
    }
    Pb__MergeNotice merge = PB__MERGE_NOTICE__INIT;
    merge.span_ms = (uint32_t)(notice->span_ns / NS_PER_MS);
    merge.n_node_ids = merge.n_peer_ids = merge.n_address_hints = notice->count;
    merge.node_ids = node_ids;
    merge.peer_ids = peer_ids;
    merge.address_hints = hints;
    Pb__NodeInfo info = write_sender(sender);
    Pb__PingRequest fields = PB__PING_REQUEST__INIT;
    fields.peer = &info;
    fields.merge = &merge;
    return proto_pack(&fields.base);
}

// Old nodes beyond MERGE_NOTICE_NODES are ignored.
static bool read_merge_notice(struct ping *ping, const Pb__MergeNotice *fields, struct arena *arena)
{
    if (fields->n_peer_ids != fields->n_node_ids || fields->n_address_hints != fields->n_node_ids)
        return false;
    struct merge_notice *notice = ARENA_ARRAY(arena, struct merge_notice, 1);
    notice->span_ns = (int64_t)fields->span_ms * NS_PER_MS;
    notice->count = MIN(fields->n_node_ids, MERGE_NOTICE_NODES);
    for (size_t i = 0; i < notice->count; i++) {
        struct neighbour *node = &notice->old_nodes[i];
        if (!dht_id_from_wire(&node->contact.id, proto_span(fields->node_ids[i])) ||
            !peer_id_from_bytes(&node->contact.peer, proto_span(fields->peer_ids[i])))
            return false;
        node->address_hint = proto_span(fields->address_hints[i]);
    }
    ping->merge = notice;
    return true;
}

bool dht_read_ping(struct ping *ping, const struct payload *message, struct arena *arena)
{
    const Pb__PingRequest *fields = proto_unpack_payload(&pb__ping_request__descriptor, message, arena);
    *ping = (struct ping){.validate = fields && fields->validate, .is_patient = fields && fields->patient};
    return fields && read_sender(&ping->sender, fields->peer) &&
           (!fields->merge || read_merge_notice(ping, fields->merge, arena));
}

struct payload *dht_write_ping_reply(const struct dht_id *sender, double time_s, bool available)
{
    Pb__NodeInfo info = write_sender(sender);
    Pb__PingResponse fields = PB__PING_RESPONSE__INIT;
    fields.peer = &info;
    fields.dht_time = time_s;
    fields.available = available;
    return proto_pack(&fields.base);
}

bool dht_read_ping_reply(struct ping *ping, const struct payload *message, struct arena *arena)
{
    const Pb__PingResponse *fields = proto_unpack_payload(&pb__ping_response__descriptor, message, arena);
    if (!fields)
        return false;
    *ping = (struct ping){.available = fields->available, .time_s = fields->dht_time};
    return read_sender(&ping->sender, fields->peer);
}

struct payload *dht_write_store(const struct dht_id *sender, const struct store_item *items, size_t count)
{
    struct arena arena = {0};
    Pb__NodeInfo info = write_sender(sender);
    Pb__StoreRequest fields = PB__STORE_REQUEST__INIT;
    fields.peer = &info;
    fields.n_keys = fields.n_subkeys = fields.n_values = fields.n_expiration_time = fields.n_in_cache = count;
    fields.keys = ARENA_ARRAY(&arena, ProtobufCBinaryData, count);
    fields.subkeys = ARENA_ARRAY(&arena, ProtobufCBinaryData, count);
    fields.values = ARENA_ARRAY(&arena, ProtobufCBinaryData, count);
    fields.expiration_time = ARENA_ARRAY(&arena, double, count);
    fields.in_cache = ARENA_ARRAY(&arena, protobuf_c_boolean, count);
    for (size_t i = 0; i < count; i++) {
        const struct dht_record *record = &items[i].record;
        bool plain = record->subkey.size == 0 && !items[i].whole_dictionary;
        fields.keys[i] = proto_bytes(dht_id_span(&record->key));
        fields.subkeys[i] = proto_bytes(plain ? span_of(PLAIN_MARK, sizeof PLAIN_MARK) : record->subkey);
        fields.values[i] = proto_bytes(record->value);
        fields.expiration_time[i] = record->expiration_s;
        fields.in_cache[i] = items[i].in_cache;
    }
    struct payload *message = proto_pack(&fields.base);
    arena_free(&arena);
    return message;
}

bool dht_read_store(struct store_request *request, const struct payload *message, struct arena *arena)
{
    const Pb__StoreRequest *fields = proto_unpack_payload(&pb__store_request__descriptor, message, arena);
    size_t count = fields ? fields->n_keys : 0;
    if (!fields || fields->n_subkeys != count || fields->n_values != count || fields->n_expiration_time != count ||
        fields->n_in_cache != count)
        return false;
    request->count = count;
    request->items = ARENA_ARRAY(arena, struct store_item, count);
    for (size_t i = 0; i < count; i++) {
        struct store_item *item = &request->items[i];
        struct span subkey = proto_span(fields->subkeys[i]);
        if (!dht_id_from_wire(&item->record.key, proto_span(fields->keys[i])))
            return false;
        if (!span_equal(subkey, span_of(PLAIN_MARK, sizeof PLAIN_MARK)))
            item->record.subkey = subkey;
        item->record.value = proto_span(fields->values[i]);
        item->record.expiration_s = fields->expiration_time[i];
        item->whole_dictionary = subkey.size == 0;
        item->in_cache = fields->in_cache[i];
    }
    return read_sender(&request->sender, fields->peer);
}

struct payload *dht_write_store_reply(const struct dht_id *sender, const uint8_t *verdicts, size_t count,
                                      bool with_reasons)
{
    Pb__NodeInfo info = write_sender(sender);
    Pb__StoreResponse fields = PB__STORE_RESPONSE__INIT;
    fields.peer = &info;
    fields.n_store_ok = count;
    fields.store_ok = NEW_ARRAY(protobuf_c_boolean, count);
    for (size_t i = 0; i < count; i++) {
        fields.store_ok[i] = verdicts[i] == DHT_STORED;
        if (with_reasons && verdicts[i] != DHT_STORED)
            fields.verdicts = proto_bytes(span_of(verdicts, count));
    }
    struct payload *message = proto_pack(&fields.base);
    free(fields.store_ok);
    return message;
}

bool dht_read_store_reply(struct store_reply *reply, const struct payload *message, struct arena *arena)
{
    const Pb__StoreResponse *fields = proto_unpack_payload(&pb__store_response__descriptor, message, arena);
    if (!fields)
        return false;
    reply->count = fields->n_store_ok;
    reply->verdicts = ARENA_ARRAY(arena, uint8_t, reply->count);
    for (size_t i = 0; i < reply->count; i++) {
        uint8_t reason = i < fields->verdicts.len ? fields->verdicts.data[i] : DHT_REFUSED;
        if (!fields->store_ok[i])
            reply->verdicts[i] = reason > DHT_STORED && reason < DHT_REFUSED ? reason : DHT_REFUSED;
    }
    return read_sender(&reply->sender, fields->peer);
}

struct payload *dht_write_find(const struct dht_id *sender, const struct dht_id *keys, size_t count, bool compact)
{
    ProtobufCBinaryData listed[DHT_FIND_MAX_KEYS];
    Pb__NodeInfo info = write_sender(sender);
    Pb__FindRequest fields = PB__FIND_REQUEST__INIT;
    fields.peer = &info;
    fields.compact = compact;
    fields.n_keys = count;
    fields.keys = listed;
    for (size_t i = 0; i < count; i++)
        listed[i] = proto_bytes(dht_id_span(&keys[i]));
    return proto_pack(&fields.base);
}

bool dht_read_find(struct find_request *request, const struct payload *message, struct arena *arena)
{
    const Pb__FindRequest *fields = proto_unpack_payload(&pb__find_request__descriptor, message, arena);
    if (!fields || fields->n_keys > DHT_FIND_MAX_KEYS)
        return false;
    request->count = fields->n_keys;
    request->compact = fields->compact;
    request->keys = arena_allocate(arena, request->count * sizeof *request->keys);
    for (size_t i = 0; i < request->count; i++)
        if (!dht_id_from_wire(&request->keys[i], proto_span(fields->keys[i])))
            return false;
    return read_sender(&request->sender, fields->peer);
}

static uint8_t *put_delimited(uint8_t *next, struct span bytes)
{
    next += varint_write(next, bytes.size);
    if (bytes.size)
        memcpy(next, bytes.data, bytes.size);
    return next + bytes.size;
}

static struct span write_contacts(const struct find_reply *reply, struct arena *arena)
{
    size_t room = reply->neighbour_count * (sizeof(struct contact) + VARINT_MAX_BYTES);
    for (size_t i = 0; i < reply->neighbour_count; i++)
        room += reply->neighbours[i].address_hint.size;
    uint8_t *start = arena_allocate(arena, room), *next = start;
    for (const struct neighbour *each = reply->neighbours; each < reply->neighbours + reply->neighbour_count; each++) {
        // A peer id starts with its size in one byte, which is also a valid varint, so the struct is copied as it is.
        memcpy(next, &each->contact, sizeof each->contact);
        next = put_delimited(next + DHT_ID_BYTES + 1 + each->contact.peer.size, each->address_hint);
    }
    return span_of(start, (size_t)(next - start));
}

static void write_nearest(Pb__FindResult *fields, const struct find_reply *reply, const struct find_result *result,
                          bool compact, struct arena *arena)
{
    if (compact) {
        fields->nearest_contacts.data = arena_allocate(arena, result->nearest_count * VARINT_MAX_BYTES / 2);
        for (size_t i = 0; i < result->nearest_count; i++)
            fields->nearest_contacts.len +=
                varint_write(fields->nearest_contacts.data + fields->nearest_contacts.len, result->nearest[i]);
        return;
    }
    fields->n_nearest_node_ids = fields->n_nearest_peer_ids = result->nearest_count;
    fields->nearest_node_ids = ARENA_ARRAY(arena, ProtobufCBinaryData, result->nearest_count);
    fields->nearest_peer_ids = ARENA_ARRAY(arena, ProtobufCBinaryData, result->nearest_count);
    for (size_t i = 0; i < result->nearest_count; i++) {
        const struct contact *contact = &reply->neighbours[result->nearest[i]].contact;
        fields->nearest_node_ids[i] = proto_bytes(dht_id_span(&contact->id));
        fields->nearest_peer_ids[i] = proto_bytes(peer_id_span(&contact->peer));
    }
}

struct payload *dht_write_find_reply(const struct dht_id *sender, const struct find_reply *reply, bool compact,
                                     struct arena *arena)
{
    Pb__NodeInfo info = write_sender(sender);
    Pb__FindResponse fields = PB__FIND_RESPONSE__INIT;
    fields.peer = &info;
    fields.n_results = reply->count;
    fields.results = ARENA_ARRAY(arena, Pb__FindResult *, reply->count);
    for (size_t i = 0; i < reply->count; i++) {
        const struct find_result *result = &reply->results[i];
        Pb__FindResult *written = fields.results[i] = arena_allocate(arena, sizeof *written);
        pb__find_result__init(written);
        written->type = result->type;
        written->value = proto_bytes(result->value);
        written->expiration_time = result->expiration_s;
        written->withheld = result->withheld;
        write_nearest(written, reply, result, compact, arena);
    }
    if (compact)
        fields.contacts = proto_bytes(write_contacts(reply, arena));
    return proto_pack(&fields.base);
}

static bool read_contacts(struct find_reply *reply, struct span contacts)
{
    while (contacts.size > 0) {
        // The neighbour is filled in place, since copying it would stall on the narrow stores. The array has room only
        // for valid ones.
        struct neighbour *neighbour = &reply->neighbours[reply->neighbour_count];
        struct span id, peer, address_hint;
        if (!span_take(&contacts, DHT_ID_BYTES, &id) || !varint_take_delimited(&contacts, &peer) ||
            !varint_take_delimited(&contacts, &address_hint) || !peer_id_from_bytes(&neighbour->contact.peer, peer))
            return false;
        dht_id_from_wire(&neighbour->contact.id, id);
        neighbour->address_hint = address_hint;
        reply->neighbour_count++;
    }
    return true;
}

static bool read_nearest(struct find_reply *reply, struct find_result *result, const Pb__FindResult *fields,
                         struct arena *arena)
{
    size_t listed = MIN(fields->n_nearest_node_ids, fields->n_nearest_peer_ids);
    result->nearest = arena_allocate(arena, (listed + fields->nearest_contacts.len) * sizeof *result->nearest);
    for (size_t i = 0; i < listed; i++) {
        struct neighbour neighbour = {0};
        if (!dht_id_from_wire(&neighbour.contact.id, proto_span(fields->nearest_node_ids[i])) ||
            !peer_id_from_bytes(&neighbour.contact.peer, proto_span(fields->nearest_peer_ids[i])))
            continue;
        result->nearest[result->nearest_count++] = (uint32_t)reply->neighbour_count;
        reply->neighbours[reply->neighbour_count++] = neighbour;
    }
    for (struct span positions = proto_span(fields->nearest_contacts); positions.size > 0;) {
        uint64_t position;
        if (varint_take(&positions, &position) != PARSED_WHOLE || position >= reply->neighbour_count)
            return false;
        result->nearest[result->nearest_count++] = (uint32_t)position;
    }
    return true;
}

bool dht_read_find_reply(struct find_reply *reply, const struct payload *message, struct arena *arena)
{
    const Pb__FindResponse *fields = proto_unpack_payload(&pb__find_response__descriptor, message, arena);
    if (!fields || fields->n_results > DHT_FIND_MAX_KEYS)
        return false;
    size_t room = fields->contacts.len / NEIGHBOUR_MIN_BYTES;
    for (size_t i = 0; i < fields->n_results; i++)
        room += fields->results[i]->n_nearest_node_ids;
    *reply = (struct find_reply){.count = fields->n_results};
    reply->neighbours = arena_allocate(arena, room * sizeof *reply->neighbours);
    reply->results = ARENA_ARRAY(arena, struct find_result, reply->count);
    if (!read_contacts(reply, proto_span(fields->contacts)))
        return false;
    for (size_t i = 0; i < reply->count; i++) {
        const Pb__FindResult *result = fields->results[i];
        if (result->type > FOUND_DICTIONARY || !read_nearest(reply, &reply->results[i], result, arena))
            return false;
        reply->results[i].type = result->type;
        reply->results[i].withheld = result->withheld;
        reply->results[i].value = proto_span(result->value);
        reply->results[i].expiration_s = result->expiration_time;
    }
    return read_sender(&reply->sender, fields->peer);
}

#include "net/nat/messages.h"

#include "base/text.h"
#include "base/varint.h"
#include "net/wire/nat.pb-c.h"
#include "net/wire/proto.h"

#define ADDRESSES_MAX 16

enum {
    STOP_CONNECT = 0,
    STOP_STATUS = 1,
    AUTONAT_DIAL = 0,
    AUTONAT_RESPONSE = 1,
    PUNCH_CONNECT = 100,
    PUNCH_SYNC = 300,
};

static void add_address(struct addresses *addresses, struct span address)
{
    if (address.size == 0 || address.size + VARINT_MAX_BYTES > sizeof addresses->bytes - addresses->size)
        return;
    addresses->size += varint_write(addresses->bytes + addresses->size, address.size);
    memcpy(addresses->bytes + addresses->size, address.data, address.size);
    addresses->size += address.size;
}

struct addresses addresses_of(struct span list)
{
    struct addresses addresses = {0};
    for (struct span address; varint_take_delimited(&list, &address);)
        add_address(&addresses, address);
    return addresses;
}

static void read_addresses(struct addresses *addresses, const ProtobufCBinaryData *fields, size_t count)
{
    for (size_t i = 0; i < MIN(count, ADDRESSES_MAX); i++)
        add_address(addresses, proto_span(fields[i]));
}

// Returns their number. The fields refer to the list's memory.
static size_t write_addresses(ProtobufCBinaryData fields[ADDRESSES_MAX], const struct addresses *addresses)
{
    size_t count = 0;
    for (struct span rest = addresses_span(addresses), one;
         count < ADDRESSES_MAX && varint_take_delimited(&rest, &one);)
        fields[count++] = proto_bytes(one);
    return count;
}

static void *unpack(const ProtobufCMessageDescriptor *type, const struct payload *bytes, struct arena *arena)
{
    return bytes->size <= NAT_MESSAGE_MAX_BYTES ? proto_unpack_payload(type, bytes, arena) : NULL;
}

static Pb__AddressedPeer peer_fields(const struct peer_id *id)
{
    Pb__AddressedPeer fields = PB__ADDRESSED_PEER__INIT;
    fields.has_id = true;
    fields.id = proto_bytes(peer_id_span(id));
    return fields;
}

static bool read_peer(struct peer_id *id, const Pb__AddressedPeer *fields)
{
    return fields && peer_id_from_bytes(id, proto_span(fields->id));
}

// Returns NULL for no limit at all, since stock peers distrust any circuit that comes with one.
static Pb__CircuitLimit *write_limit(Pb__CircuitLimit *fields, struct circuit_limit limit)
{
    pb__circuit_limit__init(fields);
    fields->has_duration = limit.duration_s > 0;
    fields->duration = limit.duration_s;
    fields->has_data = limit.bytes > 0;
    fields->data = limit.bytes;
    return limit.duration_s || limit.bytes ? fields : NULL;
}

static struct circuit_limit read_limit(const Pb__CircuitLimit *fields)
{
    return fields ? (struct circuit_limit){fields->duration, fields->data} : (struct circuit_limit){0};
}

static const char *status_text(uint32_t status)
{
    switch (status) {
    case RELAY_OK:
        return "";
    case RELAY_RESERVATION_REFUSED:
        return "it takes no more reservations";
    case RELAY_RESOURCE_LIMIT:
        return "it is at its limit of circuits";
    case RELAY_PERMISSION_DENIED:
        return "it does not permit that";
    case RELAY_CONNECTION_FAILED:
        return "the peer does not answer it";
    case RELAY_NO_RESERVATION:
        return "the peer has no reservation there";
    default:
        return "it does not understand the request";
    }
}

static void read_reason(struct relay_message *message, struct span given)
{
    if (message->type != RELAY_STATUS)
        return;
    text_sanitize(message->reason, sizeof message->reason,
                  given.size ? given : span_of_text(status_text(message->status)));
}

struct payload *hop_write(const struct relay_message *message)
{
    ProtobufCBinaryData addresses[ADDRESSES_MAX];
    Pb__CircuitLimit limit;
    Pb__AddressedPeer peer = peer_fields(&message->peer);
    Pb__Reservation reservation = PB__RESERVATION__INIT;
    reservation.has_expiry = true;
    reservation.expiry = message->expiry_unix_s;
    reservation.addrs = addresses;
    reservation.n_addrs = write_addresses(addresses, &message->addresses);
    Pb__HopMessage fields = PB__HOP_MESSAGE__INIT;
    fields.has_type = true;
    fields.type = message->type;
    fields.peer = message->type == RELAY_CONNECT ? &peer : NULL;
    fields.reservation = message->expiry_unix_s ? &reservation : NULL;
    fields.limit = write_limit(&limit, message->limit);
    fields.has_status = message->type == RELAY_STATUS;
    fields.status = message->status;
    fields.has_reason = message->reason[0] != '\0';
    fields.reason = proto_bytes(span_of_text(message->reason));
    return proto_pack(&fields.base);
}

bool hop_read(struct relay_message *message, const struct payload *bytes)
{
    struct arena arena = {0};
    const Pb__HopMessage *fields = unpack(&pb__hop_message__descriptor, bytes, &arena);
    bool valid = fields && fields->type <= RELAY_STATUS;
    if (valid) {
        *message = (struct relay_message){(enum relay_message_type)fields->type, fields->status,
                                          .limit = read_limit(fields->limit)};
        if (fields->reservation) {
            message->expiry_unix_s = fields->reservation->expiry;
            read_addresses(&message->addresses, fields->reservation->addrs, fields->reservation->n_addrs);
        }
        read_reason(message, proto_span(fields->reason));
        valid = message->type != RELAY_CONNECT || read_peer(&message->peer, fields->peer);
    }
    arena_free(&arena);
    return valid;
}

struct payload *stop_write(const struct relay_message *message)
{
    Pb__CircuitLimit limit;
    Pb__AddressedPeer peer = peer_fields(&message->peer);
    Pb__StopMessage fields = PB__STOP_MESSAGE__INIT;
    fields.has_type = true;
    fields.type = message->type == RELAY_CONNECT ? STOP_CONNECT : STOP_STATUS;
    fields.peer = message->type == RELAY_CONNECT ? &peer : NULL;
    fields.limit = write_limit(&limit, message->limit);
    fields.has_status = message->type == RELAY_STATUS;
    fields.status = message->status;
    return proto_pack(&fields.base);
}

bool stop_read(struct relay_message *message, const struct payload *bytes)
{
    struct arena arena = {0};
    const Pb__StopMessage *fields = unpack(&pb__stop_message__descriptor, bytes, &arena);
    bool valid = fields && fields->type <= STOP_STATUS;
    if (valid) {
        *message = (struct relay_message){fields->type == STOP_CONNECT ? RELAY_CONNECT : RELAY_STATUS, fields->status,
                                          .limit = read_limit(fields->limit)};
        read_reason(message, (struct span){0});
        valid = message->type != RELAY_CONNECT || read_peer(&message->peer, fields->peer);
    }
    arena_free(&arena);
    return valid;
}

struct payload *autonat_write(const struct autonat_message *message)
{
    ProtobufCBinaryData addresses[ADDRESSES_MAX] = {0};
    Pb__AddressedPeer peer = peer_fields(&message->peer);
    peer.addrs = addresses;
    peer.n_addrs = write_addresses(addresses, &message->addresses);
    Pb__AutoNatDial dial = PB__AUTO_NAT_DIAL__INIT;
    dial.peer = &peer;
    Pb__AutoNatResponse response = PB__AUTO_NAT_RESPONSE__INIT;
    response.has_status = true;
    response.status = message->status;
    response.has_addr = peer.n_addrs > 0;
    response.addr = addresses[0];
    Pb__AutoNatMessage fields = PB__AUTO_NAT_MESSAGE__INIT;
    fields.has_type = true;
    fields.type = message->is_response ? AUTONAT_RESPONSE : AUTONAT_DIAL;
    fields.dial = message->is_response ? NULL : &dial;
    fields.response = message->is_response ? &response : NULL;
    return proto_pack(&fields.base);
}

bool autonat_read(struct autonat_message *message, const struct payload *bytes)
{
    struct arena arena = {0};
    const Pb__AutoNatMessage *fields = unpack(&pb__auto_nat_message__descriptor, bytes, &arena);
    bool is_response = fields && fields->type == AUTONAT_RESPONSE && fields->response;
    *message = (struct autonat_message){is_response};
    bool is_request =
        fields && fields->type == AUTONAT_DIAL && fields->dial && read_peer(&message->peer, fields->dial->peer);
    if (is_request) {
        read_addresses(&message->addresses, fields->dial->peer->addrs, fields->dial->peer->n_addrs);
    } else if (is_response) {
        message->status = fields->response->status;
        add_address(&message->addresses, proto_span(fields->response->addr));
    }
    arena_free(&arena);
    return is_request || is_response;
}

struct payload *punch_write(const struct punch_message *message)
{
    ProtobufCBinaryData addresses[ADDRESSES_MAX];
    Pb__HolePunch fields = PB__HOLE_PUNCH__INIT;
    fields.type = message->is_sync ? PUNCH_SYNC : PUNCH_CONNECT;
    fields.addrs = addresses;
    fields.n_addrs = write_addresses(addresses, &message->addresses);
    return proto_pack(&fields.base);
}

bool punch_read(struct punch_message *message, const struct payload *bytes)
{
    struct arena arena = {0};
    const Pb__HolePunch *fields = unpack(&pb__hole_punch__descriptor, bytes, &arena);
    bool valid = fields && (fields->type == PUNCH_CONNECT || fields->type == PUNCH_SYNC);
    if (valid) {
        *message = (struct punch_message){fields->type == PUNCH_SYNC};
        read_addresses(&message->addresses, fields->addrs, fields->n_addrs);
    }
    arena_free(&arena);
    return valid;
}

#include "net/real/libp2p/identify.h"

#include "base/varint.h"
#include "net/nat/messages.h"
#include "net/real/libp2p/dialer.h"
#include "net/real/libp2p/kademlia.h"
#include "net/wire/libp2p.pb-c.h"
#include "net/wire/proto.h"

#include <stdlib.h>

#define IDENTIFY_PROTOCOL "/ipfs/id/1.0.0"
#define PUSH_PROTOCOL "/ipfs/id/push/1.0.0"
#define AGENT "apiary"
#define TIMEOUT_NS (15 * NS_PER_S)
#define TIMEOUT_ROUND_TRIPS 6
#define ANSWER_MAX_BYTES (72 * KIB)

struct query {
    struct real_peer *peer;
    struct remote *remote;
    struct multiaddr seen_at;
    handle stream;
    unsigned pushes_before;
    bool dialed, is_pushed, has_message;
    struct buffer addresses;
    struct buffer announced; // all of them, also those that `addresses` leaves out
    bool serves_kademlia, serves_relay, serves_autonat;
};

static void ignore_close(void *context, struct outcome outcome)
{
    (void)context;
    (void)outcome;
}

// `connection` is the one that the message travels on, and may be NULL.
static struct payload *describe(struct real_peer *peer, const struct connection *connection)
{
    struct arena arena = {0};
    struct buffer observed = {0};
    Pb__Identify message = PB__IDENTIFY__INIT;
    message.has_public_key = message.has_agent_version = true;
    message.public_key = proto_bytes(buffer_span(&peer->identity.public_key));
    message.agent_version = proto_bytes(span_of_text(AGENT));
    message.listen_addrs = ARENA_ARRAY(&arena, ProtobufCBinaryData, peer->addresses.size);
    for (struct span rest = buffer_span(&peer->addresses), address; varint_take_delimited(&rest, &address);)
        message.listen_addrs[message.n_listen_addrs++] = proto_bytes(address);
    message.protocols = ARENA_ARRAY(&arena, ProtobufCBinaryData, peer->core.handlers.count);
    for (size_t i = 0; i < peer->core.handlers.count; i++)
        message.protocols[message.n_protocols++] = proto_bytes(span_of_text(peer->core.handlers.items[i].name));
    if (connection && !connection->tunnel) {
        struct multiaddr seen_at = connection_address(connection);
        multiaddr_encode(&observed, &seen_at);
        message.has_observed_addr = true;
        message.observed_addr = proto_bytes(buffer_span(&observed));
    }
    struct payload *bytes = proto_pack(&message.base);
    buffer_free(&observed);
    arena_free(&arena);
    return bytes;
}

static const struct stream_events SENDING = {.closed = ignore_close};

static void send_description(struct real_peer *peer, handle stream)
{
    world_send(&peer->core.world, stream, describe(peer, stream_connection(peer, stream)));
    world_finish(&peer->core.world, stream);
}

static void answer(void *context, const struct request *request)
{
    struct real_peer *peer = context;
    world_accept(&peer->core.world, request->id,
                 &(struct stream_reader){.events = &SENDING, .idle_timeout_ns = TIMEOUT_NS});
    send_description(peer, request->id);
}

void identify_push(struct real_peer *peer)
{
    LIST_EACH (connection, &peer->connections, struct connection, in_peer)
        if (connection->remote && connection == dialer_usable_connection(connection->remote, 0))
            send_description(peer, world_open(&peer->core.world, &connection->remote->id, PUSH_PROTOCOL,
                                              &(struct stream_reader){&SENDING, .idle_timeout_ns = TIMEOUT_NS}));
}

// Addresses on the host that the peer was seen at go first, since they are the likeliest to work. Its loopback
// addresses are useless unless it was seen on loopback.
static void take_addresses(struct query *query, const Pb__Identify *message)
{
    for (int same_host = 1; same_host >= 0; same_host--) {
        for (size_t i = 0; i < message->n_listen_addrs; i++) {
            struct multiaddr address;
            if (multiaddr_decode(&address, proto_span(message->listen_addrs[i])) &&
                multiaddr_same_host(&address, &query->seen_at) == same_host &&
                (multiaddr_is_loopback(&query->seen_at) || !multiaddr_is_loopback(&address)))
                address_list_add(&query->addresses, &address, ADDRESS_LIST_MAX);
        }
    }
}

// Only the peer that sees this one can say where, so the address stays with that connection.
static void take_observed(struct query *query, struct span bytes)
{
    struct connection *connection = stream_connection(query->peer, query->stream);
    struct multiaddr address;
    if (connection && !connection->tunnel && multiaddr_decode(&address, bytes) && !multiaddr_is_name(&address))
        multiaddr_to_socket(&address, &connection->observed);
}

static bool lists_protocol(const Pb__Identify *message, const char *name)
{
    for (size_t i = 0; i < message->n_protocols; i++)
        if (span_equal(proto_span(message->protocols[i]), span_of_text(name)))
            return true;
    return false;
}

static void on_answer(void *context, struct payload *bytes)
{
    struct query *query = context;
    struct arena arena = {0};
    const Pb__Identify *message = proto_unpack_payload(&pb__identify__descriptor, bytes, &arena);
    if (message) {
        take_addresses(query, message);
        for (size_t i = 0; i < message->n_listen_addrs; i++)
            varint_append_delimited(&query->announced, proto_span(message->listen_addrs[i]));
        take_observed(query, proto_span(message->observed_addr));
        query->has_message = true;
        query->serves_kademlia |= lists_protocol(message, KADEMLIA_PROTOCOL);
        query->serves_relay |= lists_protocol(message, HOP_PROTOCOL);
        query->serves_autonat |= lists_protocol(message, AUTONAT_PROTOCOL);
    }
    arena_free(&arena);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct query *query = context;
    struct remote *remote = query->remote;
    if (!outcome.failure && (query->is_pushed ? query->has_message : remote->pushes == query->pushes_before)) {
        remote->pushes += query->is_pushed;
        buffer_free(&remote->addresses);
        remote->addresses = query->addresses;
        if (query->dialed)
            remote_confirm(remote, &query->seen_at);
        remote->serves_kademlia = query->serves_kademlia;
        remote->serves_relay = query->serves_relay;
        remote->serves_autonat = query->serves_autonat;
        remote->last_dial_failed = false;
        liveness_take_announced(remote, buffer_span(&query->announced), &query->seen_at);
        kademlia_on_identified(query->peer, remote);
    } else {
        buffer_free(&query->addresses);
    }
    buffer_free(&query->announced);
    remote->identifying &= query->is_pushed;
    remote->users--;
    dialer_wake(query->peer, remote);
    free(query);
}

static void on_push_ended(void *context)
{
    struct query *query = context;
    world_finish(&query->peer->core.world, query->stream);
}

static struct stream_reader begin_query(struct connection *connection, bool is_pushed)
{
    static const struct stream_events EVENTS = {on_answer, on_push_ended, NULL, on_closed};
    struct query *query = NEW(struct query);
    query->peer = connection->peer;
    query->remote = connection->remote;
    query->is_pushed = is_pushed;
    query->pushes_before = connection->remote->pushes;
    // The port of a punched hole takes no other connection, and a relay may be the very thing that has changed.
    query->dialed = connection->dialed && !connection->is_punched && !connection->tunnel;
    query->seen_at = connection_address(connection);
    connection->remote->users++;
    return (struct stream_reader){&EVENTS, query, ANSWER_MAX_BYTES, TIMEOUT_NS, .round_trips = TIMEOUT_ROUND_TRIPS};
}

void identify_ask(struct connection *connection)
{
    if (connection->remote->identifying)
        return;
    connection->remote->identifying = true;
    struct stream_reader reader = begin_query(connection, false);
    ((struct query *)reader.context)->stream =
        world_open(&connection->peer->core.world, &connection->remote->id, IDENTIFY_PROTOCOL, &reader);
}

static void take_push(void *context, const struct request *request)
{
    struct connection *connection = stream_connection(context, request->id);
    if (!connection)
        return;
    struct stream_reader reader = begin_query(connection, true);
    ((struct query *)reader.context)->stream = request->id;
    world_accept(&connection->peer->core.world, request->id, &reader);
}

void identify_serve(struct real_peer *peer)
{
    world_serve(&peer->core.world, IDENTIFY_PROTOCOL, HANDLER_STREAM, answer, peer);
    world_serve(&peer->core.world, PUSH_PROTOCOL, HANDLER_STREAM, take_push, peer);
}

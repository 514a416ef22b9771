#include "net/real/libp2p/identify.h"

#include "base/varint.h"
#include "net/real/libp2p/dialer.h"
#include "net/real/libp2p/kademlia.h"
#include "net/wire/libp2p.pb-c.h"
#include "net/wire/proto.h"

#include <stdlib.h>

#define IDENTIFY_PROTOCOL "/ipfs/id/1.0.0"
#define AGENT "apiary"
#define TIMEOUT_NS (15 * NS_PER_S)
#define TIMEOUT_ROUND_TRIPS 6
#define ANSWER_MAX_BYTES (72 * KIB)

struct query {
    struct real_peer *peer;
    struct remote *remote;
    struct multiaddr seen_at;
    bool dialed;
    struct buffer addresses;
    struct buffer announced; // all of them, also those that `addresses` leaves out
    bool serves_kademlia;
};

static void ignore_close(void *context, struct outcome outcome)
{
    (void)context;
    (void)outcome;
}

static void answer(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {.closed = ignore_close};
    struct real_peer *peer = context;
    struct arena arena = {0};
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

    struct world *world = &peer->core.world;
    world_accept(world, request->id, &(struct stream_reader){.events = &EVENTS, .idle_timeout_ns = TIMEOUT_NS});
    world_send(world, request->id, proto_pack(&message.base));
    world_finish(world, request->id);
    arena_free(&arena);
}

void identify_serve(struct real_peer *peer)
{
    world_serve(&peer->core.world, IDENTIFY_PROTOCOL, HANDLER_STREAM, answer, peer);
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

static void on_answer(void *context, struct payload *bytes)
{
    struct query *query = context;
    struct arena arena = {0};
    const Pb__Identify *message = proto_unpack_payload(&pb__identify__descriptor, bytes, &arena);
    if (message) {
        take_addresses(query, message);
        for (size_t i = 0; i < message->n_listen_addrs; i++)
            varint_append_delimited(&query->announced, proto_span(message->listen_addrs[i]));
        for (size_t i = 0; i < message->n_protocols; i++)
            query->serves_kademlia |= span_equal(proto_span(message->protocols[i]), span_of_text(KADEMLIA_PROTOCOL));
    }
    arena_free(&arena);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct query *query = context;
    struct remote *remote = query->remote;
    if (!outcome.failure) {
        buffer_free(&remote->addresses);
        remote->addresses = query->addresses;
        if (query->dialed)
            remote_confirm(remote, &query->seen_at);
        remote->serves_kademlia = query->serves_kademlia;
        remote->last_dial_failed = false;
        liveness_take_announced(remote, buffer_span(&query->announced), &query->seen_at);
        kademlia_on_identified(query->peer, remote);
    } else {
        buffer_free(&query->addresses);
    }
    buffer_free(&query->announced);
    remote->identifying = false;
    remote->users--;
    dialer_wake(query->peer, remote);
    free(query);
}

void identify_ask(struct connection *connection)
{
    static const struct stream_events EVENTS = {.message = on_answer, .closed = on_closed};
    if (connection->remote->identifying)
        return;
    struct query *query = NEW(struct query);
    query->peer = connection->peer;
    query->remote = connection->remote;
    query->dialed = connection->dialed;
    multiaddr_from_socket(&query->seen_at, &connection->address.any);
    connection->remote->identifying = true;
    connection->remote->users++;
    world_open(
        &connection->peer->core.world, &connection->remote->id, IDENTIFY_PROTOCOL,
        &(struct stream_reader){&EVENTS, query, ANSWER_MAX_BYTES, TIMEOUT_NS, .round_trips = TIMEOUT_ROUND_TRIPS});
}

#include "net/real/libp2p/identify.h"

#include "net/real/libp2p/dialer.h"
#include "net/real/libp2p/kademlia.h"
#include "net/wire/libp2p.pb-c.h"
#include "net/wire/proto.h"

#include <stdlib.h>

#define IDENTIFY_PROTOCOL "/ipfs/id/1.0.0"
#define AGENT "apiary"
#define TIMEOUT_NS (15 * NS_PER_S)
#define ANSWER_MAX_BYTES (72 * KIB)

struct question {
    struct real_peer *peer;
    struct remote *remote;
    struct multiaddr seen_at;
    bool dialed;
    struct buffer addresses;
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

// An address on the host that the peer was seen at is the likeliest to work. Its loopback is of no use from elsewhere.
static void take_addresses(struct question *question, const Pb__Identify *message)
{
    for (int same_host = 1; same_host >= 0; same_host--) {
        for (size_t i = 0; i < message->n_listen_addrs; i++) {
            struct multiaddr address;
            if (multiaddr_decode(&address, proto_span(message->listen_addrs[i])) &&
                multiaddr_same_host(&address, &question->seen_at) == same_host &&
                (multiaddr_is_loopback(&question->seen_at) || !multiaddr_is_loopback(&address)))
                address_list_add(&question->addresses, &address, ADDRESS_LIST_MAX);
        }
    }
}

static void on_answer(void *context, struct payload *bytes)
{
    struct question *question = context;
    struct arena arena = {0};
    const Pb__Identify *message = proto_unpack_payload(&pb__identify__descriptor, bytes, &arena);
    if (message) {
        take_addresses(question, message);
        for (size_t i = 0; i < message->n_protocols; i++)
            question->serves_kademlia |= span_equal(proto_span(message->protocols[i]), span_of_text(KADEMLIA_PROTOCOL));
    }
    arena_free(&arena);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct question *question = context;
    struct remote *remote = question->remote;
    if (!outcome.failure) {
        buffer_free(&remote->addresses);
        remote->addresses = question->addresses;
        if (question->dialed)
            remote_confirm(remote, &question->seen_at);
        remote->serves_kademlia = question->serves_kademlia;
        remote->last_dial_failed = false;
        kademlia_peer_met(question->peer, remote);
    } else {
        buffer_free(&question->addresses);
    }
    remote->identifying = false;
    remote->users--;
    dialer_identified(question->peer, remote);
    free(question);
}

void identify_ask(struct connection *connection)
{
    static const struct stream_events EVENTS = {.message = on_answer, .closed = on_closed};
    if (connection->remote->identifying)
        return;
    struct question *question = NEW(struct question);
    question->peer = connection->peer;
    question->remote = connection->remote;
    question->dialed = connection->dialed;
    multiaddr_from_socket(&question->seen_at, &connection->address.any);
    connection->remote->identifying = true;
    connection->remote->users++;
    world_open(&connection->peer->core.world, &connection->remote->id, IDENTIFY_PROTOCOL,
               &(struct stream_reader){&EVENTS, question, ANSWER_MAX_BYTES, TIMEOUT_NS});
}

// Fuzzes a whole real peer, behind a socket pair and without encryption: the upgrade, yamux, streams in both
// directions, identify and Kademlia.
#include "net/real/libp2p/connection.h"
#include "net/nat/messages.h"
#include "net/real/libp2p/kademlia.h"
#include "net/real/libp2p/stream.h"
#include "net/wire/libp2p.pb-c.h"
#include "net/wire/proto.h"
#include "tests/fuzz/fuzz.h"

#include <event2/event.h>
#include <stdlib.h>
#include <unistd.h>

#define ECHO_CALL "Echo.rpc_call"
#define ECHO_STREAM "Echo.rpc_stream"
#define READER_CREDIT_BYTES 64

enum {
    FROM_THE_START = 1, // the input holds the upgrade too
};

static struct loop *loop;
static struct identity remote_identity;
static size_t open_operations;

struct echo {
    struct world *world;
    handle stream;
};

static void on_message(void *context, struct payload *message)
{
    struct echo *echo = context;
    if (world_send(echo->world, echo->stream, payload_retain(message)) == SEND_FULL)
        payload_release(message);
    if (message->size % 2) // so that credit runs out now and then
        world_grant(echo->world, echo->stream, message->size);
}

static void on_ended(void *context)
{
    world_finish(((struct echo *)context)->world, ((struct echo *)context)->stream);
}

static void on_closed(void *context, struct outcome outcome)
{
    REQUIRE(outcome.detail && open_operations-- > 0);
    free(context);
}

static struct stream_reader echo_reader(struct world *world, handle stream)
{
    static const struct stream_events EVENTS = {on_message, on_ended, NULL, on_closed};
    struct echo *echo = NEW(struct echo);
    *echo = (struct echo){world, stream};
    open_operations++;
    return (struct stream_reader){&EVENTS, echo, READER_CREDIT_BYTES, 100 * NS_PER_S};
}

static void serve_stream(void *world, const struct request *request)
{
    struct stream_reader reader = echo_reader(world, request->id);
    world_accept(world, request->id, &reader);
}

static void serve_call(void *world, const struct request *request)
{
    if (request->message->size % 3 == 0)
        world_reply(world, request->id, payload_retain(request->message));
    else if (request->message->size % 3 == 1)
        world_refuse(world, request->id, "not this one");
}

static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    REQUIRE((reply == NULL) == (outcome.failure != FAILURE_NONE));
    on_closed(context, outcome);
}

static void on_searched(void *context)
{
    on_closed(context, outcome_of(FAILURE_NONE));
}

// Starts a call, a stream and a Kademlia search. They get the yamux streams 4, 6 and 8, since identify has 2.
static void call_remote(struct real_peer *peer)
{
    struct world *world = &peer->core.world;
    open_operations += 2;
    world_call(world, &(struct call){&remote_identity.id, ECHO_CALL, payload_copy_of(span_of_text("ping")),
                                     100 * NS_PER_S, .done = on_reply});
    struct stream_reader reader = echo_reader(world, 0);
    ((struct echo *)reader.context)->stream = world_open(world, &remote_identity.id, ECHO_STREAM, &reader);
    struct buffer addresses = {0};
    address_list_add(&addresses, &(struct multiaddr){HOST_IP4, 1, {127, 0, 0, 1}}, 1);
    real_peer_introduce(peer, &remote_identity.id, buffer_span(&addresses));
    kademlia_find(peer, &world->self, on_searched, NULL);
    buffer_free(&addresses);
}

static void feed(int descriptor, struct span bytes)
{
    uint8_t answer[4096];
    send(descriptor, bytes.data, bytes.size, MSG_NOSIGNAL);
    event_base_loop(loop->events, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    loop_exit(loop);
    loop_run(loop);
    while (read(descriptor, answer, sizeof answer) > 0)
        continue;
}

static void write_delimited(struct rope *output, const ProtobufCMessage *message)
{
    struct payload *packed = proto_pack(message);
    delimited_write_length(output, packed->size);
    rope_append_payload(output, packed);
    payload_release(packed);
}

static void write_upgrade(struct rope *output)
{
    struct error error;
    if (!loop)
        REQUIRE((loop = loop_create(NULL, 1, &error)) && identity_generate(&remote_identity, &error));
    Pb__Exchange exchange = PB__EXCHANGE__INIT;
    exchange.id = proto_bytes(peer_id_span(&remote_identity.id));
    exchange.pubkey = proto_bytes(buffer_span(&remote_identity.public_key));
    multistream_write(&(struct multistream){0}, output, "/plaintext/2.0.0");
    write_delimited(output, &exchange.base);
    multistream_write(&(struct multistream){0}, output, YAMUX_PROTOCOL);
}

static void on_stopped(void *context)
{
    loop_exit(context);
}

static void run(struct span input)
{
    uint8_t mode = fuzz_take_byte(&input), upgrade[256];
    struct rope output = {0};
    write_upgrade(&output);
    size_t upgrade_bytes = rope_peek(&output, upgrade, sizeof upgrade);
    rope_clear(&output);

    struct error error;
    struct real_peer *peer = real_peer_create(loop, &(struct real_peer_options){.allow_plaintext = true}, &error);
    int ends[2];
    REQUIRE(peer && socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    peer->random.state = 0; // so that the seeds can know the id of its call
    kademlia_serve(peer, true);
    world_serve(&peer->core.world, PING_PROTOCOL, HANDLER_STREAM, serve_stream, &peer->core.world);
    world_announce(&peer->core.world, (struct span){0}, &remote_identity.id, 1);
    world_serve(&peer->core.world, ECHO_CALL, HANDLER_CALL, serve_call, &peer->core.world);
    world_serve(&peer->core.world, ECHO_STREAM, HANDLER_STREAM, serve_stream, &peer->core.world);
    connection_accept(peer, ends[0], &(union socket_address){.ip4.sin_family = AF_INET});
    if (!(mode & FROM_THE_START)) {
        feed(ends[1], span_of(upgrade, upgrade_bytes));
        REQUIRE(address_book_find(peer, &remote_identity.id));
        call_remote(peer);
        feed(ends[1], (struct span){0});
    }
    for (size_t piece_bytes = MAX(mode / 2 * 8U + 5, input.size / 32); input.size > 0;)
        feed(ends[1], fuzz_take_piece(&input, piece_bytes));
    close(ends[1]);
    feed(-1, input);
    real_peer_stop(peer, on_stopped, loop);
    loop_run(loop);
    REQUIRE(open_operations == 0 && loop->descriptor_count == 0);
}

enum {
    SYN = 1,
    ACK = 2,
    FIN = 4,
};

// Moves `data` into a yamux frame.
static void write_data(struct rope *output, unsigned flags, uint32_t id, struct rope *data)
{
    uint8_t header[12] = {0};
    write_big_endian(header + 2, 2, flags);
    write_big_endian(header + 4, 4, id);
    write_big_endian(header + 8, 4, data->size);
    rope_append_copy(output, span_of(header, sizeof header));
    rope_move(output, data, data->size);
}

static void add_stream_seed(uint32_t id, const char *name, struct rope *body)
{
    struct rope output = {0}, data = {0};
    multistream_write(&(struct multistream){0}, &data, name);
    write_data(&output, id % 2 ? SYN : ACK, id, &data);
    write_data(&output, 0, id, body);
    rope_append_copy(&output, span_of("\0\2\0\1\0\0\0\0\0\0\0\7", 12)); // a ping
    write_data(&output, FIN, id, &data);
    fuzz_add_seed_of_rope(8, &output);
}

static void write_libp2p_seeds(void)
{
    struct rope body = {0};
    ProtobufCBinaryData address = proto_bytes(span_of("\4\x7f\0\0\1\6\0\1", 8));
    Pb__Identify identify = PB__IDENTIFY__INIT;
    identify.n_listen_addrs = identify.n_protocols = 1;
    identify.listen_addrs = &address;
    ProtobufCBinaryData protocol = proto_bytes(span_of_text(KADEMLIA_PROTOCOL));
    identify.protocols = &protocol;
    write_delimited(&body, &identify.base);
    add_stream_seed(2, "/ipfs/id/1.0.0", &body);
    add_stream_seed(1, "/ipfs/id/1.0.0", &body);
    identify.has_observed_addr = true;
    identify.observed_addr = address;
    write_delimited(&body, &identify.base);
    add_stream_seed(1, "/ipfs/id/push/1.0.0", &body);
    rope_append_copy(&body, span_of_text("a block of a ping"));
    add_stream_seed(1, PING_PROTOCOL, &body);

    struct payload *connect = stop_write(&(struct relay_message){RELAY_CONNECT, .peer = remote_identity.id});
    delimited_write_length(&body, connect->size);
    rope_append_payload(&body, connect);
    payload_release(connect);
    multistream_write(&(struct multistream){0}, &body, "/noise");
    add_stream_seed(1, STOP_PROTOCOL, &body);

    struct peer_id other = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){1});
    Pb__KadPeer listed = PB__KAD_PEER__INIT, *list = &listed;
    Pb__KadMessage find = PB__KAD_MESSAGE__INIT;
    listed.has_id = find.has_type = find.has_key = true;
    listed.id = find.key = proto_bytes(peer_id_span(&other));
    listed.n_addrs = find.n_closer_peers = 1;
    listed.addrs = &address;
    find.type = 4;
    find.closer_peers = &list;
    for (uint32_t id = 1; id <= 8; id += 7) {
        write_delimited(&body, &find.base);
        add_stream_seed(id, KADEMLIA_PROTOCOL, &body);
    }
}

static void write_seeds(void)
{
    struct rope body = {0};
    write_upgrade(&body);
    fuzz_add_seed_of_rope(FROM_THE_START, &body);
    multistream_write(&(struct multistream){0}, &body, "/noise");
    rope_append_copy(&body, span_of("\0\x20 an ephemeral key, of 32 bytes. ", 34));
    fuzz_add_seed_of_rope(FROM_THE_START, &body);

    uint8_t call_id[CALL_ID_BYTES];
    random_bytes(&(struct random){0}, call_id, sizeof call_id);
    struct frame frame = {FRAME_MESSAGE, payload_copy_of(span_of_text("abc"))};
    framing_write_request(&body, call_id, &remote_identity.id, ECHO_CALL, frame.payload);
    add_stream_seed(1, ECHO_CALL, &body);
    framing_write_response(&body, call_id, frame);
    add_stream_seed(4, ECHO_CALL, &body);
    framing_write_marked(&body, frame);
    framing_write_marked(&body, (struct frame){FRAME_END, NULL});
    add_stream_seed(1, ECHO_STREAM, &body);
    framing_write_marked(&body, frame);
    add_stream_seed(6, ECHO_STREAM, &body);
    payload_release(frame.payload);
    write_libp2p_seeds();
}

const struct fuzz_target FUZZ_YAMUX = {"yamux", run, write_seeds};

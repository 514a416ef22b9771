#include "net/real/nat/tunnel.h"

#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/stream.h"
#include "net/real/libp2p/upgrade.h"
#include "net/real/nat/relayed.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <unistd.h>

#define READ_BYTES (64 * KIB)
#define READS_PER_TURN 16
// Small calls wait behind what the socket pair holds. The kernel doubles this.
#define SOCKET_BUFFER_BYTES (64 * KIB)

static struct tunnel *tunnel_of(struct circuit *circuit)
{
    return CONTAINER_OF(circuit, struct tunnel, circuit);
}

static void close_socket(struct tunnel *tunnel)
{
    if (tunnel->descriptor < 0)
        return;
    event_free(tunnel->readable);
    event_free(tunnel->writable);
    close(tunnel->descriptor);
    tunnel->descriptor = -1;
    tunnel->peer->loop->descriptor_count--;
}

static void free_if_over(struct tunnel *tunnel)
{
    if (tunnel->connection || !tunnel->circuit_has_closed)
        return;
    close_socket(tunnel);
    payload_release(tunnel->unsent);
    rope_clear(&tunnel->unwritten);
    free(tunnel);
}

// Returns false if the circuit has no room.
static bool send_unsent(struct tunnel *tunnel)
{
    size_t size = tunnel->unsent->size;
    if (world_send(tunnel->circuit.world, tunnel->circuit.stream, tunnel->unsent) == SEND_FULL)
        return false;
    tunnel->unsent = NULL;
    tunnel->sent_bytes += size;
    return true;
}

static void copy_to_circuit(struct circuit *circuit)
{
    struct tunnel *tunnel = tunnel_of(circuit);
    for (int reads = 0; !tunnel->unsent || send_unsent(tunnel); reads++) {
        uint8_t bytes[READ_BYTES];
        ssize_t size = reads < READS_PER_TURN ? recv(tunnel->descriptor, bytes, sizeof bytes, 0) : -1;
        if (size > 0) {
            tunnel->unsent = payload_copy_of(span_of(bytes, (size_t)size));
            continue;
        }
        if (size < 0 && (reads == READS_PER_TURN || errno == EAGAIN || errno == EINTR))
            event_add(tunnel->readable, NULL);
        else
            circuit_close(circuit);
        return;
    }
}

static void copy_to_socket(struct tunnel *tunnel)
{
    struct rope *unwritten = &tunnel->unwritten;
    while (unwritten->size) {
        struct span bytes = slice_span(&unwritten->slices[unwritten->first]);
        ssize_t size = send(tunnel->descriptor, bytes.data, bytes.size, MSG_NOSIGNAL);
        if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
            event_add(tunnel->writable, NULL);
            return;
        }
        // After any other error the connection has closed, and needs no more.
        size_t taken = size < 0 ? bytes.size : (size_t)size;
        rope_drop(unwritten, taken);
        world_grant(tunnel->circuit.world, tunnel->circuit.stream, taken);
    }
    if (tunnel->circuit_has_closed)
        close_socket(tunnel);
}

static void on_socket_ready(evutil_socket_t descriptor, short what, void *context)
{
    (void)descriptor;
    struct tunnel *tunnel = context;
    if (what & EV_WRITE)
        copy_to_socket(tunnel);
    else if (!tunnel->circuit_has_closed)
        copy_to_circuit(&tunnel->circuit);
}

static void on_bytes(struct circuit *circuit, struct payload *bytes)
{
    struct tunnel *tunnel = tunnel_of(circuit);
    if (tunnel->descriptor < 0)
        return;
    tunnel->received_bytes += bytes->size;
    rope_append_payload(&tunnel->unwritten, bytes);
    copy_to_socket(tunnel);
}

// Returns false, with errno set, if there are no descriptors.
static bool open_connection(struct tunnel *tunnel, const struct peer_id *to)
{
    struct loop *loop = tunnel->peer->loop;
    int ends[2], buffer_bytes = SOCKET_BUFFER_BYTES;
    connections_make_room(loop);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0)
        return false;
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        setsockopt(ends[i], SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes);
    tunnel->descriptor = ends[0];
    tunnel->readable = event_new(loop->events, ends[0], EV_READ, on_socket_ready, tunnel);
    tunnel->writable = event_new(loop->events, ends[0], EV_WRITE, on_socket_ready, tunnel);
    loop->descriptor_count++;
    tunnel->connection = connection_create(tunnel->peer, ends[1], &(union socket_address){0}, to != NULL, false);
    tunnel->connection->tunnel = tunnel;
    upgrade_start(tunnel->connection, to);
    return true;
}

static void on_opened(struct circuit *circuit)
{
    struct tunnel *tunnel = tunnel_of(circuit);
    const struct connection *carrier = tunnel_carrier(tunnel);
    struct loop *loop = tunnel->peer->loop;
    if (circuit->is_inbound && carrier &&
        (loop->descriptor_count < loop->descriptor_limit || connections_evict_one(loop))) {
        tunnel->address = connection_address(carrier);
        tunnel->address.relay = circuit->relay;
        open_connection(tunnel, NULL);
    }
    if (tunnel->connection)
        copy_to_circuit(circuit);
    else
        world_cancel(circuit->world, circuit->stream);
}

static void on_closed(struct circuit *circuit, struct outcome outcome)
{
    struct tunnel *tunnel = tunnel_of(circuit);
    tunnel->circuit_has_closed = true;
    if (tunnel->connection && outcome.failure) {
        relayed_explain_end(tunnel);
        connection_fail(tunnel->connection, circuit->detail.message);
    } else if (tunnel->connection) {
        copy_to_socket(tunnel); // the connection reads what is left, and then the end
    }
    free_if_over(tunnel);
}

static const struct circuit_events EVENTS = {on_opened, on_bytes, copy_to_circuit, on_closed};

static struct tunnel *create(struct real_peer *peer)
{
    struct tunnel *tunnel = NEW(struct tunnel);
    tunnel->peer = peer;
    tunnel->descriptor = -1;
    list_init(&tunnel->held);
    return tunnel;
}

struct connection *tunnel_dial(struct real_peer *peer, const struct multiaddr *address, const struct peer_id *to)
{
    struct tunnel *tunnel = create(peer);
    tunnel->address = *address;
    if (!open_connection(tunnel, to)) {
        free(tunnel);
        return NULL;
    }
    struct multiaddr direct = *address;
    struct buffer list = {0};
    direct.relay = (struct peer_id){0};
    address_list_add(&list, &direct, 1);
    world_learn_address(&peer->core.world, &address->relay, buffer_span(&list));
    buffer_free(&list);
    circuit_dial(&tunnel->circuit, &peer->core.world, &address->relay, to, &EVENTS);
    return tunnel->connection;
}

static void on_stop_stream(void *context, const struct request *request)
{
    struct real_peer *peer = context;
    if (peer_id_is_among(request->from, peer->announced.relays, peer->announced.relay_count))
        circuit_accept(&create(peer)->circuit, &peer->core.world, request, &EVENTS);
}

void tunnels_serve(struct real_peer *peer)
{
    world_serve(&peer->core.world, STOP_PROTOCOL, HANDLER_STREAM, on_stop_stream, peer);
}

struct connection *tunnel_carrier(const struct tunnel *tunnel)
{
    struct connection *carrier = stream_connection(tunnel->peer, tunnel->circuit.stream);
    return carrier && !carrier->tunnel ? carrier : NULL;
}

// Only the way to the relay can be measured all the time. The way from there is taken to be as long, until the
// handshake has shown more.
struct link_stats tunnel_stats(const struct tunnel *tunnel)
{
    const struct connection *carrier = tunnel_carrier(tunnel);
    int64_t near_ns = carrier ? connection_stats(carrier).round_trip_ns : 0;
    return (struct link_stats){tunnel->received_bytes, tunnel->sent_bytes,
                               near_ns + MAX(near_ns, tunnel->handshake_ns)};
}

// An open circuit goes on until the socket pair has been read to its end.
void tunnel_on_connection_closed(struct tunnel *tunnel)
{
    tunnel->connection = NULL;
    relayed_release(tunnel);
    if (!tunnel->circuit.is_open && !tunnel->circuit_has_closed)
        circuit_close(&tunnel->circuit);
    free_if_over(tunnel);
}

#include "net/nat/relay_service.h"

#include "base/list.h"
#include "net/marks.h"
#include "net/nat/circuit.h"
#include "net/nat/splice.h"

#include <stdio.h>
#include <stdlib.h>

#define RESERVATION_NS (3600 * NS_PER_S)
#define REQUEST_DEADLINE_NS (30 * NS_PER_S)

enum {
    CALLER,
    TARGET
};

struct reservation {
    struct peer_id peer;
    int64_t expiry_ns;
};

struct relay_service {
    struct world *world;
    struct relay_limits limits;
    ARRAY(struct reservation) reservations;
    struct list circuits; // of struct hop
    struct pacer pacer;
    struct relay_service_status status; // only its circuits and refusals are kept up to date
};

// One hop stream, and the circuit that it may become.
struct hop {
    struct relay_service *service;
    struct list in_circuits;
    struct splice splice;
    struct peer_id peers[2];
    enum {
        AWAITING_REQUEST,
        AWAITING_TARGET,
        JOINED,
        ANSWERED
    } state;
    size_t request_bytes;
    handle deadline;
    unsigned pending; // its streams and deadlines
};

struct relay_limits relay_default_limits(void)
{
    return (struct relay_limits){.reservations = 256, .circuits = 2048, .circuits_per_peer = 256, {3600, 16 * GIB}};
}

static void record_refusal(struct relay_service *service, const struct peer_id *peer, const char *reason)
{
    service->status.refusals++;
    service->status.refused_ns = world_now_ns(service->world);
    snprintf(service->status.last_refusal, sizeof service->status.last_refusal, "%s: %.70s", peer_id_to_text(peer).text,
             reason);
}

static void free_if_over(struct splice *splice)
{
    struct hop *hop = CONTAINER_OF(splice, struct hop, splice);
    if (hop->pending || splice->pauses)
        return;
    splice_cut(splice);
    hop->service->status.circuits -= list_is_linked(&hop->in_circuits);
    list_remove(&hop->in_circuits);
    free(hop);
}

static void answer(struct hop *hop, struct relay_message *message)
{
    struct world *world = hop->service->world;
    message->type = RELAY_STATUS;
    hop->state = ANSWERED;
    world_send(world, hop->splice.sides[CALLER].stream, hop_write(message));
    world_finish(world, hop->splice.sides[CALLER].stream);
    world_cancel(world, hop->splice.sides[TARGET].stream);
}

static void refuse(struct hop *hop, enum relay_status status)
{
    answer(hop, &(struct relay_message){.status = status});
}

static void refuse_at_limit(struct hop *hop, enum relay_status status, size_t limit, const char *what)
{
    struct relay_message message = {.status = status};
    snprintf(message.reason, sizeof message.reason, "the relay is at its limit of %zu %s", limit, what);
    record_refusal(hop->service, &hop->peers[CALLER], message.reason);
    answer(hop, &message);
}

static void on_deadline(void *context, enum failure failure)
{
    struct hop *hop = context;
    if (!failure && hop->state == JOINED)
        record_refusal(hop->service, &hop->peers[CALLER], "its circuit has reached the relay's limit of time");
    if (!failure)
        splice_cut(&hop->splice);
    hop->pending--;
    free_if_over(&hop->splice);
}

static void set_deadline(struct hop *hop, int64_t delay_ns)
{
    world_cancel(hop->service->world, hop->deadline);
    hop->pending += delay_ns > 0;
    hop->deadline = delay_ns > 0 ? world_after(hop->service->world, delay_ns, on_deadline, hop) : 0;
}

static struct reservation *find_reservation(struct relay_service *service, const struct peer_id *peer)
{
    for (size_t i = 0; i < service->reservations.count; i++)
        if (peer_id_equal(&service->reservations.items[i].peer, peer))
            return &service->reservations.items[i];
    return NULL;
}

static bool is_usable(const struct relay_service *service, const struct reservation *reservation)
{
    return reservation->expiry_ns > world_now_ns(service->world) &&
           world_path(service->world, &reservation->peer) == PATH_DIRECT;
}

// A connection may recover, so a reservation goes only when its place is needed.
static void make_room(struct relay_service *service)
{
    for (size_t i = service->reservations.count;
         i-- > 0 && service->reservations.count >= service->limits.reservations;)
        if (!is_usable(service, &service->reservations.items[i]))
            service->reservations.items[i] = service->reservations.items[--service->reservations.count];
}

static void take_reservation(struct hop *hop)
{
    struct relay_service *service = hop->service;
    struct reservation *reservation = find_reservation(service, &hop->peers[CALLER]);
    if (!reservation) {
        make_room(service);
        if (service->reservations.count >= service->limits.reservations) {
            refuse_at_limit(hop, RELAY_RESERVATION_REFUSED, service->limits.reservations, "reservations");
            return;
        }
        reservation = ARRAY_APPEND(service->reservations);
    }
    *reservation = (struct reservation){hop->peers[CALLER], world_now_ns(service->world) + RESERVATION_NS};
    answer(hop, &(struct relay_message){.status = RELAY_OK,
                                        .limit = service->limits.circuit,
                                        .expiry_unix_s =
                                            (uint64_t)(world_unix_time_s(service->world) + to_seconds(RESERVATION_NS)),
                                        .addresses = addresses_of(world_own_addresses(service->world))});
}

static size_t count_circuits(struct relay_service *service, const struct peer_id *peer)
{
    size_t count = 0;
    LIST_EACH (hop, &service->circuits, struct hop, in_circuits)
        count += peer_id_equal(&hop->peers[CALLER], peer) || peer_id_equal(&hop->peers[TARGET], peer);
    return count;
}

static struct stream_reader reader_for(struct hop *hop, size_t side);

static void take_connect(struct hop *hop)
{
    struct relay_service *service = hop->service;
    const struct relay_limits *limits = &service->limits;
    const struct reservation *reservation = find_reservation(service, &hop->peers[TARGET]);
    if (!reservation || !is_usable(service, reservation)) {
        mark_reached(MARK_NO_RESERVATION);
        refuse(hop, RELAY_NO_RESERVATION);
    } else if (service->status.circuits >= limits->circuits) {
        refuse_at_limit(hop, RELAY_RESOURCE_LIMIT, limits->circuits, "circuits");
    } else if (count_circuits(service, &hop->peers[CALLER]) >= limits->circuits_per_peer ||
               count_circuits(service, &hop->peers[TARGET]) >= limits->circuits_per_peer) {
        refuse_at_limit(hop, RELAY_RESOURCE_LIMIT, limits->circuits_per_peer, "circuits for one peer");
    } else {
        hop->state = AWAITING_TARGET;
        list_append(&service->circuits, &hop->in_circuits);
        service->status.circuits++;
        struct stream_reader reader = reader_for(hop, TARGET);
        handle stop = hop->splice.sides[TARGET].stream =
            world_open(service->world, &hop->peers[TARGET], STOP_PROTOCOL, &reader);
        world_send(
            service->world, stop,
            stop_write(&(struct relay_message){RELAY_CONNECT, .peer = hop->peers[CALLER], .limit = limits->circuit}));
    }
}

static void take_request(struct hop *hop, const struct payload *bytes)
{
    struct relay_message request;
    hop->request_bytes = bytes->size;
    if (!hop_read(&request, bytes)) {
        refuse(hop, RELAY_MALFORMED);
    } else if (request.type == RELAY_STATUS) {
        refuse(hop, RELAY_UNEXPECTED);
    } else if (world_path(hop->service->world, &hop->peers[CALLER]) != PATH_DIRECT) {
        refuse(hop, RELAY_PERMISSION_DENIED);
    } else if (request.type == RELAY_RESERVE) {
        take_reservation(hop);
    } else {
        hop->peers[TARGET] = request.peer;
        take_connect(hop);
    }
}

static void take_targets_answer(struct hop *hop, const struct payload *bytes)
{
    struct world *world = hop->service->world;
    struct circuit_limit limit = hop->service->limits.circuit;
    struct relay_message message;
    if (!stop_read(&message, bytes) || message.type != RELAY_STATUS || message.status != RELAY_OK) {
        refuse(hop, RELAY_CONNECTION_FAILED);
        return;
    }
    hop->state = JOINED;
    set_deadline(hop, limit.duration_s * NS_PER_S);
    world_send(world, hop->splice.sides[CALLER].stream,
               hop_write(&(struct relay_message){RELAY_STATUS, RELAY_OK, .limit = limit}));
    world_grant(world, hop->splice.sides[CALLER].stream, hop->request_bytes);
    world_grant(world, hop->splice.sides[TARGET].stream, bytes->size);
}

static struct hop *hop_of(const struct splice_side *side)
{
    return CONTAINER_OF(side->splice, struct hop, splice);
}

static void on_message(void *context, struct payload *bytes)
{
    struct splice_side *side = context;
    struct hop *hop = hop_of(side);
    size_t index = (size_t)(side - hop->splice.sides);
    uint64_t limit_bytes = hop->service->limits.circuit.bytes;
    if (hop->state == AWAITING_REQUEST) {
        take_request(hop, bytes);
    } else if (hop->state == AWAITING_TARGET && index == TARGET) {
        take_targets_answer(hop, bytes);
    } else if (hop->state == JOINED && limit_bytes && side->bytes + bytes->size > limit_bytes) {
        record_refusal(hop->service, &hop->peers[index], "its circuit has reached the relay's limit of bytes");
        splice_cut(&hop->splice);
    } else if (hop->state == JOINED) {
        splice_take(side, bytes);
    }
}

static void on_ended(void *context)
{
    if (hop_of(context)->state == JOINED)
        splice_on_ended(context);
    else
        splice_cut(&hop_of(context)->splice);
}

static void on_writable(void *context)
{
    splice_on_writable(context);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct splice_side *side = context;
    struct hop *hop = hop_of(side);
    if (side == &hop->splice.sides[CALLER]) {
        splice_cut(&hop->splice);
        set_deadline(hop, 0);
    } else if (hop->state == AWAITING_TARGET) {
        refuse(hop, RELAY_CONNECTION_FAILED);
    } else if (hop->state == JOINED && outcome.failure) {
        splice_cut(&hop->splice);
    } else if (hop->state == JOINED) {
        splice_on_ended(side);
    }
    hop->pending--;
    free_if_over(&hop->splice);
}

static struct stream_reader reader_for(struct hop *hop, size_t side)
{
    static const struct stream_events EVENTS = {on_message, on_ended, on_writable, on_closed};
    hop->pending++;
    return (struct stream_reader){&EVENTS, &hop->splice.sides[side], 1, CIRCUIT_IDLE_TIMEOUT_NS, .avoids_relays = true};
}

static void on_stream(void *context, const struct request *request)
{
    struct relay_service *service = context;
    struct hop *hop = NEW(struct hop);
    hop->service = service;
    hop->peers[CALLER] = *request->from;
    hop->splice = (struct splice){
        service->world, &service->pacer, {{&hop->splice, request->id}, {&hop->splice}}, .on_pause_over = free_if_over};
    struct stream_reader reader = reader_for(hop, CALLER);
    world_accept(service->world, request->id, &reader);
    set_deadline(hop, REQUEST_DEADLINE_NS);
}

struct relay_service *relay_service_create(struct world *world, const struct relay_limits *limits)
{
    struct relay_service *service = NEW(struct relay_service);
    *service = (struct relay_service){world, *limits, .pacer.bytes_per_s = limits->bytes_per_s};
    list_init(&service->circuits);
    world_serve(world, HOP_PROTOCOL, HANDLER_STREAM, on_stream, service);
    return service;
}

void relay_service_free(struct relay_service *service)
{
    if (service)
        free(service->reservations.items);
    free(service);
}

struct relay_service_status relay_service_status(struct relay_service *service)
{
    struct relay_service_status status = service->status;
    status.bytes = service->pacer.bytes;
    for (size_t i = 0; i < service->reservations.count; i++)
        status.reservations += is_usable(service, &service->reservations.items[i]);
    return status;
}

#include "sim/rpc.h"

#include "net/dht/messages.h"
#include "sim/dial.h"
#include "sim/nat_pair.h"
#include "sim/network_path.h"
#include "sim/tcp_flow.h"

#include <stdlib.h>

static void release(struct rpc *rpc)
{
    if (--rpc->references > 0)
        return;
    if (rpc->via)
        nat_connection_detach(rpc);
    if (rpc->owns_name)
        free((char *)rpc->name);
    free(rpc);
}

static struct frame *frame_create(struct rpc_end *from, enum frame_type type, struct payload *payload)
{
    struct frame *frame = allocate(sizeof *frame);
    *frame =
        (struct frame){.rpc = from->rpc, .from = from, .to = other_end(from)->host, .type = type, .payload = payload};
    frame->is_bulk = payload && payload->size > INITIAL_WINDOW_BYTES;
    frame->digest = hash_combine(host_number(from->host), type);
    if (payload)
        frame->digest = payload_hash(frame->digest, payload);
    from->rpc->references++;
    return frame;
}

void frame_free(struct frame *frame)
{
    list_remove(&frame->link);
    payload_release(frame->payload);
    release(frame->rpc);
    free(frame);
}

static void depart(struct frame *frame)
{
    if (frame->from->channel && frame->type <= FRAME_TYPE_ERROR)
        channel_sent(frame->from->channel, frame_weight(frame->payload));
    network_path_send(frame);
}

static void pump(struct rpc_end *end)
{
    struct frame *frame;
    while (end->rpc->connected && !end->sending && (frame = LIST_FIRST(&end->waiting, struct frame, link))) {
        if (frame->type == FRAME_TYPE_MESSAGE && end->rpc->kind == HANDLER_STREAM) {
            if (end->sent_bytes >= end->send_limit_bytes)
                return;
            end->sent_bytes += frame_weight(frame->payload);
        }
        list_remove(&frame->link);
        if (frame->is_bulk) {
            end->sending = frame;
            tcp_flow_add_frame(frame);
        } else {
            depart(frame);
        }
    }
}

static void enqueue(struct rpc_end *end, enum frame_type type, struct payload *payload)
{
    list_append(&end->waiting, &frame_create(end, type, payload)->link);
    pump(end);
}

void rpc_frame_sent(struct frame *frame)
{
    struct rpc_end *end = frame->from;
    if (end->rpc->via)
        nat_connection_use(end->rpc->via);
    end->sending = NULL;
    depart(frame);
    pump(end);
}

static void init_end(struct rpc_end *end, struct rpc *rpc, struct host *host)
{
    *end = (struct rpc_end){
        .rpc = rpc,
        .host = host,
        .serial = host->serial,
        .id_serial = host->id_serial,
        .send_limit_bytes = CHANNEL_FIRST_WINDOW_BYTES * bundle_connections(rpc->bundle),
        .granted_bytes = CHANNEL_FIRST_WINDOW_BYTES * bundle_connections(rpc->bundle),
    };
    list_init(&end->waiting);
}

void rpc_open(struct channel *channel)
{
    struct host *from = host_of(channel->operation.peer);
    bool is_current;
    struct host *to = host_with_id(simulation_of(from), &channel->remote, &is_current);
    if (!to) {
        channel_fail(channel, FAILURE_UNREACHABLE, "no address is known for that peer");
        return;
    }
    struct rpc *rpc = allocate(sizeof *rpc);
    *rpc = (struct rpc){
        .name = channel->name, .kind = channel->kind, .connection = channel->reader.connection, .references = 1};
    rpc->bundle = channel->reader.bundle;
    rpc->is_dht = strncmp(channel->name, DHT_CALLS, strlen(DHT_CALLS)) == 0;
    // A relay or a punched hole gives one connection only.
    if (to->relays && to->relays->count)
        rpc->connection = 0;
    init_end(&rpc->caller, rpc, from);
    init_end(&rpc->callee, rpc, to);
    rpc->callee.serial = is_current ? to->serial : 0;
    rpc->caller.channel = channel;
    channel->wire = &rpc->caller;
    channel->link_id = rpc->link_id = channel->operation.id;
    if (channel->kind == HANDLER_STREAM)
        enqueue(&rpc->caller, FRAME_TYPE_OPEN, NULL);
    bool is_new = rpc->connection > 0 && !tcp_flow_is_connected(rpc);
    if (rpc->connection > 0 && !is_new)
        rpc_connected(rpc);
    else
        dial_connect(rpc, channel->fresh_connection || channel->reader.address.size || is_new);
}

void rpc_connected(struct rpc *rpc)
{
    rpc->connected = true;
    nat_connection_attach(rpc);
    channel_connected(rpc->caller.channel);
    if (rpc->connection > 0)
        tcp_flow_connect(rpc);
    pump(&rpc->caller);
    if (rpc->kind == HANDLER_STREAM && channel_wants_more(rpc->caller.channel))
        rpc_resume(rpc->caller.channel);
}

// The receiver gets the same payload object, and may keep it after the sender takes back borrowed memory. So borrowed
// slices are copied.
static struct payload *without_borrowed(struct payload *payload)
{
    struct payload *copy = payload_part(payload, 0, payload->size);
    for (uint32_t i = 0; i < copy->slice_count; i++)
        slice_copy_borrowed(&copy->slices[i]);
    payload_release(payload);
    return copy;
}

void rpc_send(struct channel *channel, enum frame_kind kind, struct payload *payload)
{
    if (channel->kind == HANDLER_STREAM && payload && payload_has_borrowed(payload))
        payload = without_borrowed(payload);
    enqueue(channel->wire, (enum frame_type)kind, payload);
}

void rpc_resume(struct channel *channel)
{
    struct rpc_end *end = channel->wire;
    uint64_t window_bytes = CHANNEL_WINDOW_BYTES * bundle_connections(end->rpc->bundle);
    uint64_t limit_bytes = end->received_bytes + window_bytes;
    if (!end->rpc->connected || limit_bytes < end->granted_bytes + window_bytes / 4)
        return;
    struct frame *frame = frame_create(end, FRAME_TYPE_WINDOW, NULL);
    frame->window_bytes = end->granted_bytes = limit_bytes;
    network_path_send(frame);
}

static void drop_unsent(struct rpc_end *end)
{
    if (end->sending) {
        tcp_flow_remove_frame(end->sending);
        frame_free(end->sending);
        end->sending = NULL;
    }
    for (struct frame *frame; (frame = LIST_POP(&end->waiting, struct frame, link));)
        frame_free(frame);
}

void rpc_detach(struct channel *channel, bool graceful)
{
    struct rpc_end *end = channel->wire;
    struct rpc *rpc = end->rpc;
    end->channel = NULL;
    channel->wire = NULL;
    list_remove(&rpc->dialing);
    drop_unsent(end);
    if (rpc->via && channel->operation.failure == FAILURE_TIMEOUT && rpc->callee.host->relays)
        nat_connection_retire(rpc->via);
    rpc->owns_name |= !rpc->reached_callee;
    if (!rpc->reached_callee)
        rpc->name = duplicate_text(rpc->name);
    if (rpc->connected && !graceful)
        enqueue(end, FRAME_TYPE_RESET, NULL);
    else if (channel->inbound && channel->kind == HANDLER_STREAM)
        enqueue(end, FRAME_TYPE_CLOSE, NULL);
    release(rpc);
}

bool rpc_is_moving(struct channel *channel)
{
    struct rpc_end *end = channel->wire;
    return (end->sending && tcp_flow_is_moving(end->sending)) ||
           (other_end(end)->sending && tcp_flow_is_moving(other_end(end)->sending));
}

static void open_callee(struct rpc *rpc)
{
    struct rpc_end *callee = &rpc->callee;
    rpc->reached_callee = true;
    if (callee->host->serial != callee->serial) {
        enqueue(callee, FRAME_TYPE_RESET, NULL);
        return;
    }
    const struct handler *handler = peer_find_handler(&callee->host->peer, span_of_text(rpc->name));
    if (!handler || handler->kind != rpc->kind) {
        enqueue(callee, FRAME_TYPE_UNSUPPORTED, NULL);
        return;
    }
    struct peer_id from = host_id(simulation_of(callee->host), rpc->caller.host, rpc->caller.id_serial);
    callee->channel = channel_inbound(&callee->host->peer, handler, &from);
    callee->channel->wire = callee;
    callee->channel->link_id = rpc->link_id;
    callee->channel->reader.bundle = rpc->bundle;
    rpc->references++;
}

static void pass_to_channel(struct frame *frame, struct rpc_end *to)
{
    struct arena arena = {0};
    switch (frame->type) {
    case FRAME_TYPE_MESSAGE:
        to->received_bytes += frame_weight(frame->payload);
        if (!frame->is_bulk && to->rpc->kind == HANDLER_STREAM && frame->from->channel)
            tcp_flow_count_small(frame);
        channel_receive(to->channel, frame->payload);
        frame->payload = NULL;
        break;
    case FRAME_TYPE_END:
    case FRAME_TYPE_CLOSE:
        channel_remote_finished(to->channel);
        break;
    case FRAME_TYPE_ERROR:
        channel_remote_error(to->channel, payload_flatten(frame->payload, &arena));
        arena_free(&arena);
        break;
    case FRAME_TYPE_RESET:
        channel_fail(to->channel, FAILURE_DISCONNECTED, NULL);
        break;
    case FRAME_TYPE_UNSUPPORTED:
        channel_fail(to->channel, FAILURE_UNSUPPORTED, NULL);
        break;
    case FRAME_TYPE_OPEN:
    case FRAME_TYPE_WINDOW:
        break;
    }
}

void rpc_deliver(struct frame *frame)
{
    struct rpc *rpc = frame->rpc;
    struct rpc_end *to = other_end(frame->from);
    fingerprint_add(to->host, frame->digest);
    if (frame->type == FRAME_TYPE_WINDOW) {
        to->send_limit_bytes = MAX(to->send_limit_bytes, frame->window_bytes);
        pump(to);
    } else if (to == &rpc->callee && !rpc->reached_callee && frame->type != FRAME_TYPE_RESET) {
        open_callee(rpc);
    }
    if (to->channel)
        pass_to_channel(frame, to);
    frame_free(frame);
}

#include "sim/exchange.h"

#include "sim/dial.h"
#include "sim/pipe.h"
#include "sim/travel.h"

#include <stdlib.h>

#define DHT_CALLS "DHTProtocol."

static void release(struct exchange *exchange)
{
    if (--exchange->references > 0)
        return;
    if (exchange->owns_name)
        free((char *)exchange->name);
    free(exchange);
}

static struct frame *frame_create(struct end *from, enum signal signal, struct payload *payload)
{
    struct frame *frame = allocate(sizeof *frame);
    *frame = (struct frame){.from = from, .to = other_end(from)->host, .signal = signal, .payload = payload};
    frame->is_bulk = payload && payload->size > INITIAL_WINDOW_BYTES;
    from->exchange->references++;
    return frame;
}

void frame_free(struct frame *frame)
{
    list_remove(&frame->link);
    payload_release(frame->payload);
    release(frame->from->exchange);
    free(frame);
}

static void depart(struct frame *frame)
{
    if (frame->from->channel && frame->signal <= SIGNAL_ERROR)
        channel_sent(frame->from->channel, frame_weight(frame->payload));
    travel_begin(frame);
}

static void pump(struct end *end)
{
    struct frame *frame;
    while (end->exchange->connected && !end->leaving && (frame = LIST_FIRST(&end->waiting, struct frame, link))) {
        if (frame->signal == SIGNAL_MESSAGE && end->exchange->kind == HANDLER_STREAM) {
            if (end->sent_bytes >= end->send_limit_bytes)
                return;
            end->sent_bytes += frame_weight(frame->payload);
        }
        list_remove(&frame->link);
        if (frame->is_bulk) {
            end->leaving = frame;
            pipe_add(frame);
        } else {
            depart(frame);
        }
    }
}

static void enqueue(struct end *end, enum signal signal, struct payload *payload)
{
    list_append(&end->waiting, &frame_create(end, signal, payload)->link);
    pump(end);
}

void exchange_frame_left(struct frame *frame)
{
    struct end *end = frame->from;
    end->leaving = NULL;
    depart(frame);
    pump(end);
}

static void init_end(struct end *end, struct exchange *exchange, struct host *host)
{
    *end = (struct end){
        .exchange = exchange,
        .host = host,
        .serial = host->serial,
        .send_limit_bytes = CHANNEL_FIRST_WINDOW_BYTES,
        .granted_bytes = CHANNEL_FIRST_WINDOW_BYTES,
    };
    list_init(&end->waiting);
}

void exchange_open(struct channel *channel)
{
    struct host *from = host_of(channel->operation.peer);
    bool is_current;
    struct host *to = host_with_id(simulation_of(from), &channel->remote, &is_current);
    if (!to) {
        channel_fail(channel, FAILURE_UNREACHABLE, "no address is known for that peer");
        return;
    }
    struct exchange *exchange = allocate(sizeof *exchange);
    *exchange = (struct exchange){
        .name = channel->name, .kind = channel->kind, .connection = channel->reader.connection, .references = 1};
    exchange->is_dht = strncmp(channel->name, DHT_CALLS, strlen(DHT_CALLS)) == 0;
    init_end(&exchange->caller, exchange, from);
    init_end(&exchange->callee, exchange, to);
    exchange->callee.serial = is_current ? to->serial : 0;
    exchange->caller.channel = channel;
    channel->wire = &exchange->caller;
    channel->link_id = exchange->link_id = channel->operation.id;
    if (channel->kind == HANDLER_STREAM)
        enqueue(&exchange->caller, SIGNAL_OPEN, NULL);
    bool is_new = exchange->connection > 0 && !pipe_is_connected(exchange);
    if (exchange->connection > 0 && !is_new)
        exchange_connected(exchange);
    else
        dial_connect(exchange, channel->fresh_connection || is_new);
}

void exchange_connected(struct exchange *exchange)
{
    exchange->connected = true;
    if (exchange->connection > 0)
        pipe_connect(exchange);
    pump(&exchange->caller);
    if (exchange->kind == HANDLER_STREAM && channel_wants_more(exchange->caller.channel))
        exchange_resume(exchange->caller.channel);
}

// The receiver gets the very payload, and may keep it for longer than its sender's memory is borrowed.
static struct payload *without_borrowed(struct payload *payload)
{
    struct payload *copy = payload_part(payload, 0, payload->size);
    for (uint32_t i = 0; i < copy->slice_count; i++)
        slice_copy_borrowed(&copy->slices[i]);
    payload_release(payload);
    return copy;
}

void exchange_send(struct channel *channel, enum frame_kind kind, struct payload *payload)
{
    if (channel->kind == HANDLER_STREAM && payload && payload_has_borrowed(payload))
        payload = without_borrowed(payload);
    enqueue(channel->wire, (enum signal)kind, payload);
}

void exchange_resume(struct channel *channel)
{
    struct end *end = channel->wire;
    uint64_t limit_bytes = end->received_bytes + CHANNEL_WINDOW_BYTES;
    if (!end->exchange->connected || limit_bytes < end->granted_bytes + CHANNEL_WINDOW_BYTES / 4)
        return;
    struct frame *frame = frame_create(end, SIGNAL_WINDOW, NULL);
    frame->window_bytes = end->granted_bytes = limit_bytes;
    travel_begin(frame);
}

static void drop_unsent(struct end *end)
{
    if (end->leaving) {
        pipe_remove(end->leaving);
        frame_free(end->leaving);
        end->leaving = NULL;
    }
    for (struct frame *frame; (frame = LIST_POP(&end->waiting, struct frame, link));)
        frame_free(frame);
}

void exchange_detach(struct channel *channel, bool graceful)
{
    struct end *end = channel->wire;
    struct exchange *exchange = end->exchange;
    end->channel = NULL;
    channel->wire = NULL;
    list_remove(&exchange->dialing);
    drop_unsent(end);
    exchange->owns_name |= !exchange->heard;
    if (!exchange->heard)
        exchange->name = duplicate_text(exchange->name);
    if (exchange->connected && !graceful)
        enqueue(end, SIGNAL_RESET, NULL);
    else if (channel->inbound && channel->kind == HANDLER_STREAM)
        enqueue(end, SIGNAL_CLOSE, NULL);
    release(exchange);
}

bool exchange_is_moving(struct channel *channel)
{
    struct end *end = channel->wire;
    return (end->leaving && pipe_is_moving(end->leaving)) ||
           (other_end(end)->leaving && pipe_is_moving(other_end(end)->leaving));
}

static void open_callee(struct exchange *exchange)
{
    struct end *callee = &exchange->callee;
    exchange->heard = true;
    if (callee->host->serial != callee->serial) {
        enqueue(callee, SIGNAL_RESET, NULL);
        return;
    }
    const struct handler *handler = peer_find_handler(&callee->host->peer, span_of_text(exchange->name));
    if (!handler || handler->kind != exchange->kind) {
        enqueue(callee, SIGNAL_UNSUPPORTED, NULL);
        return;
    }
    prefetch(handler->context, 2 * CACHE_LINE_BYTES);
    struct peer_id from = host_id(exchange->caller.host, exchange->caller.serial);
    callee->channel = channel_inbound(&callee->host->peer, handler, &from);
    callee->channel->wire = callee;
    callee->channel->link_id = exchange->link_id;
    exchange->references++;
}

static void hand_over(struct frame *frame, struct end *to)
{
    struct arena arena = {0};
    switch (frame->signal) {
    case SIGNAL_MESSAGE:
        to->received_bytes += frame_weight(frame->payload);
        channel_receive(to->channel, frame->payload);
        frame->payload = NULL;
        break;
    case SIGNAL_END:
    case SIGNAL_CLOSE:
        channel_remote_finished(to->channel);
        break;
    case SIGNAL_ERROR:
        channel_remote_error(to->channel, payload_flatten(frame->payload, &arena));
        arena_free(&arena);
        break;
    case SIGNAL_RESET:
        channel_fail(to->channel, FAILURE_DISCONNECTED, NULL);
        break;
    case SIGNAL_UNSUPPORTED:
        channel_fail(to->channel, FAILURE_UNSUPPORTED, NULL);
        break;
    case SIGNAL_OPEN:
    case SIGNAL_WINDOW:
        break;
    }
}

void exchange_deliver(struct frame *frame)
{
    struct exchange *exchange = frame->from->exchange;
    struct end *to = other_end(frame->from);
    uint64_t what = hash_combine(host_number(frame->from->host), frame->signal);
    witness(to->host, frame->payload ? payload_hash(what, frame->payload) : what);
    if (frame->signal == SIGNAL_WINDOW) {
        to->send_limit_bytes = MAX(to->send_limit_bytes, frame->window_bytes);
        pump(to);
    } else if (to == &exchange->callee && !exchange->heard && frame->signal != SIGNAL_RESET) {
        open_callee(exchange);
    }
    if (to->channel)
        hand_over(frame, to);
    frame_free(frame);
}

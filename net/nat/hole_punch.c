#include "net/nat/hole_punch.h"

#include "net/marks.h"
#include "net/nat/messages.h"
#include "net/nat/ping.h"

#include <stdlib.h>

#define ATTEMPTS_MAX 3
#define PUNCHES_MAX 1024
#define EXCHANGE_TIMEOUT_NS (10 * NS_PER_S)
#define EXCHANGE_ROUND_TRIPS 4
// The next attempt uses the same ports, so the sockets of this one must have closed.
#define VERDICT_WAIT_NS (PUNCH_TIMEOUT_NS + 200 * NS_PER_MS)

// The other side's punch covers one attempt, and the leader's all of them.
struct punch {
    struct hole_puncher *puncher;
    struct list link;
    struct peer_id other;
    struct addresses addresses; // the other's
    handle stream, timer;
    int64_t sent_ns;
    unsigned attempts, pending;
    bool leads, has_addresses, is_over;
};

static struct world *world_of(const struct punch *punch)
{
    return punch->puncher->world;
}

static struct punch *find(struct hole_puncher *puncher, const struct peer_id *other)
{
    LIST_EACH (punch, &puncher->punches, struct punch, link)
        if (!punch->is_over && peer_id_equal(&punch->other, other))
            return punch;
    return NULL;
}

static struct punch *create(struct hole_puncher *puncher, const struct peer_id *other, bool leads)
{
    struct punch *punch = NEW(struct punch);
    *punch = (struct punch){puncher, .other = *other, .leads = leads};
    list_append(&puncher->punches, &punch->link);
    puncher->count++;
    return punch;
}

static void release(struct punch *punch)
{
    if (--punch->pending > 0)
        return;
    list_remove(&punch->link);
    punch->puncher->count--;
    free(punch);
}

static void abandon(struct punch *punch)
{
    punch->is_over = true;
    world_cancel(world_of(punch), punch->stream);
    world_cancel(world_of(punch), punch->timer);
}

static void wait_for(struct punch *punch, int64_t delay_ns, timer_fn *done)
{
    punch->pending++;
    punch->timer = world_after(world_of(punch), delay_ns, done, punch);
}

static void send_connect(struct punch *punch)
{
    struct world *world = world_of(punch);
    struct punch_message message = {.addresses = addresses_of(world_observed_addresses(world, &punch->other))};
    punch->sent_ns = world_now_ns(world);
    world_send(world, punch->stream, punch_write(&message));
}

static void attempt(struct punch *punch);

static void on_verdict_due(void *context, enum failure failure)
{
    struct punch *punch = context;
    if (!failure && punch->leads && !punch->is_over) {
        bool is_relayed = world_path(world_of(punch), &punch->other) == PATH_RELAYED;
        mark_if(is_relayed && punch->attempts == ATTEMPTS_MAX, MARK_PUNCH_FAILED);
        world_cancel(world_of(punch), punch->stream);
        // The last attempt's stream must have closed, so that its events cannot be taken for the next one's.
        if (is_relayed && punch->attempts < ATTEMPTS_MAX && punch->pending == 1)
            attempt(punch);
    }
    release(punch);
}

static void dial(struct punch *punch)
{
    world_punch(world_of(punch), &punch->other, addresses_span(&punch->addresses), punch->leads);
    wait_for(punch, VERDICT_WAIT_NS, on_verdict_due);
}

static void on_dial_due(void *context, enum failure failure)
{
    struct punch *punch = context;
    if (!failure && !punch->is_over)
        dial(punch);
    release(punch);
}

static void on_message(void *context, struct payload *bytes)
{
    struct punch *punch = context;
    struct world *world = world_of(punch);
    struct punch_message message;
    if (!punch_read(&message, bytes) || message.is_sync != punch->has_addresses) {
        world_cancel(world, punch->stream);
        return;
    }
    if (message.is_sync) {
        world_finish(world, punch->stream);
        dial(punch);
        return;
    }
    punch->addresses = message.addresses;
    punch->has_addresses = true;
    if (punch->leads) {
        world_send(world, punch->stream, punch_write(&(struct punch_message){.is_sync = true}));
        world_finish(world, punch->stream);
        wait_for(punch, (world_now_ns(world) - punch->sent_ns) / 2, on_dial_due);
    } else {
        send_connect(punch);
        world_grant(world, punch->stream, bytes->size);
    }
}

static void on_ended(void *context)
{
    struct punch *punch = context;
    world_cancel(world_of(punch), punch->stream);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct punch *punch = context;
    bool may_retry = outcome.failure != FAILURE_UNSUPPORTED && outcome.failure != FAILURE_STOPPED;
    if (punch->leads && !punch->has_addresses && !punch->is_over && may_retry)
        wait_for(punch, VERDICT_WAIT_NS, on_verdict_due);
    release(punch);
}

static struct stream_reader reader_for(struct punch *punch)
{
    static const struct stream_events EVENTS = {on_message, on_ended, NULL, on_closed};
    punch->pending++;
    return (struct stream_reader){&EVENTS, punch, 1, EXCHANGE_TIMEOUT_NS, .round_trips = EXCHANGE_ROUND_TRIPS};
}

static void attempt(struct punch *punch)
{
    struct stream_reader reader = reader_for(punch);
    punch->attempts++;
    punch->has_addresses = false;
    punch->stream = world_open(world_of(punch), &punch->other, DCUTR_PROTOCOL, &reader);
    send_connect(punch);
}

static void ignore_reply(void *context, struct outcome outcome, struct payload *reply)
{
    (void)context;
    (void)outcome;
    (void)reply;
}

static void on_circuit(void *context, const struct peer_id *caller)
{
    struct hole_puncher *puncher = context;
    if (find(puncher, caller) || puncher->count >= PUNCHES_MAX)
        return;
    struct punch *punch = create(puncher, caller, true);
    // A direct connection that the caller did not use may be dead, and will soon be known to be.
    if (world_path(puncher->world, caller) != PATH_RELAYED) {
        wait_for(punch, VERDICT_WAIT_NS, on_verdict_due);
        return;
    }
    ping_once(puncher->world, caller, (struct span){0}, ignore_reply, NULL);
    attempt(punch);
}

static void on_stream(void *context, const struct request *request)
{
    struct hole_puncher *puncher = context;
    struct world *world = puncher->world;
    struct punch *own = find(puncher, request->from);
    bool both_lead = own && own->leads && world_is_pending(world, own->stream);
    mark_if(both_lead, MARK_PUNCHES_CROSSED);
    if ((both_lead && memcmp(&world->self, request->from, sizeof world->self) < 0) || puncher->count >= PUNCHES_MAX ||
        world_path(world, request->from) != PATH_RELAYED) {
        world_refuse(world, request->id, "no hole is wanted now");
        return;
    }
    if (own)
        abandon(own);
    struct punch *punch = create(puncher, request->from, false);
    struct stream_reader reader = reader_for(punch);
    punch->stream = request->id;
    world_accept(world, request->id, &reader);
}

void hole_puncher_start(struct hole_puncher *puncher, struct world *world)
{
    *puncher = (struct hole_puncher){world};
    list_init(&puncher->punches);
    world_serve(world, DCUTR_PROTOCOL, HANDLER_STREAM, on_stream, puncher);
    world_observe_circuits(world, on_circuit, puncher);
}

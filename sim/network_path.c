#include "sim/network_path.h"

#include "sim/cpu_contention.h"
#include "sim/nat_pair.h"
#include "sim/tcp_flow.h"

// The headers of IP, TCP, Noise and yamux around one small message.
#define OVERHEAD_BYTES 96
#define RETRANSMISSIONS_MAX 15
// So much of a callback's context is prefetched.
#define CONTEXT_BYTES 256

static double wire_bytes(const struct frame *frame)
{
    return OVERHEAD_BYTES + (frame->payload ? (double)frame->payload->size : 0);
}

static struct host *relay_of(const struct frame *frame)
{
    return frame->rpc->via ? frame->rpc->via->relay : NULL;
}

// Control frames, except a stream's opening, are assumed to ride along with other traffic, and cost no processor time.
static int64_t pass_processor(struct host *host, const struct frame *frame, int64_t time_ns)
{
    const struct host_profile *profile = &host->group->profile;
    double cost_s = frame->payload ? profile->message_s : frame->type == FRAME_TYPE_OPEN ? profile->stream_s : 0;
    cost_s *= bundle_messages(frame->rpc->bundle, frame->payload ? frame->payload->size : 0);
    if (frame->payload && !frame->is_bulk)
        cost_s += wire_bytes(frame) * 8 / profile->io_bits_per_s;
    if (frame->payload && frame->rpc->is_dht && host != relay_of(frame))
        cost_s += (double)frame->payload->size * 8 / profile->dht_bits_per_s;
    if (cost_s == 0 && !frame->payload)
        return time_ns;
    return io_thread_work(host, cost_s, time_ns);
}

// How long a small message waits behind the bulk data in a saturated link's queue.
static int64_t bulk_queue_ns(const struct simulation *simulation, const struct resource *link)
{
    if (!resource_is_full(link))
        return 0;
    double queue_s = tcp_flows_queued_bytes(&link->bulk->shared) / link->bytes_per_s;
    return to_ns(MIN(queue_s, simulation->topology->network.queue_delay_s));
}

// The link is reserved from now, even for a frame that reaches it later. Reserving a future interval would make the
// link look busy until then, and delay frames that really arrive first.
static int64_t pass_link(struct simulation *simulation, struct resource *link, const struct frame *frame,
                         int64_t time_ns)
{
    if (!link || frame->is_bulk)
        return time_ns;
    int64_t duration_ns = to_ns(wire_bytes(frame) / link->bytes_per_s);
    int64_t passed_ns = resource_occupy(link, simulation->thread_context.scheduler.now_ns, duration_ns);
    passed_ns = MAX(passed_ns, time_after(time_ns, duration_ns));
    return time_after(passed_ns, bulk_queue_ns(simulation, link));
}

int64_t network_path_delay_ns(const struct host *from, const struct host *to)
{
    const struct simulation *simulation = simulation_of(from);
    const struct route *route = route_between(from, to);
    const struct resource *links[] = {&from->uplink, route->link, &to->downlink};
    int64_t delay_ns = to_ns((route->path.rtt_s + route->path.jitter_s) / 2);
    for (size_t i = 0; i < COUNT_OF(links); i++) {
        if (!links[i])
            continue;
        delay_ns = time_after(delay_ns, MAX(links[i]->free_ns - simulation->thread_context.scheduler.now_ns, 0));
        delay_ns = time_after(delay_ns, bulk_queue_ns(simulation, links[i]));
    }
    return delay_ns;
}

int64_t network_path_round_trip_ns(const struct host *from, const struct host *relay, const struct host *to)
{
    int64_t there_ns = time_after(network_path_delay_ns(from, relay), network_path_delay_ns(relay, to));
    return time_after(there_ns, time_after(network_path_delay_ns(to, relay), network_path_delay_ns(relay, from)));
}

static int64_t propagate(struct host *from, const struct path_spec *path, const struct frame *frame, int64_t time_ns)
{
    double delay_s = path->rtt_s / 2;
    if (path->jitter_s > 0)
        delay_s += (random_fraction(&from->noise) - 0.5) * path->jitter_s;
    time_ns = time_after(time_ns, to_ns(MAX(delay_s, 0)));
    if (path->loss <= 0 || frame->is_bulk)
        return time_ns;
    // Only the loss of the last segment has to wait for the retransmission timer. Any other is repaired within a round
    // trip.
    for (size_t left_bytes = (size_t)wire_bytes(frame); left_bytes > SEGMENT_BYTES; left_bytes -= SEGMENT_BYTES)
        if (random_fraction(&from->noise) < path->loss)
            time_ns = time_after(time_ns, to_ns(path->rtt_s));
    int64_t timeout_ns = retransmission_timeout_ns(path);
    for (int tries = 0; tries < RETRANSMISSIONS_MAX && random_fraction(&from->noise) < path->loss; tries++) {
        time_ns = time_after(time_ns, timeout_ns);
        timeout_ns = time_after(timeout_ns, timeout_ns);
    }
    return time_ns;
}

static void deliver(struct task *task)
{
    rpc_deliver(CONTAINER_OF(task, struct frame, task));
}

static int64_t keep_order(const struct frame *frame, int64_t *last_ns, int64_t time_ns)
{
    return frame->type == FRAME_TYPE_WINDOW ? time_ns : (*last_ns = MAX(*last_ns, time_ns));
}

static void prefetch_for_delivery(const struct frame *frame)
{
    const struct channel *channel = other_end(frame->from)->channel;
    if (channel)
        prefetch(channel, sizeof *channel);
    else
        prefetch(frame->to->peer.handlers.items, frame->to->peer.handlers.count * sizeof(struct handler));
    // A small block's bytes directly follow its header.
    if (frame->payload && !frame->is_bulk && frame->payload->slice_count)
        prefetch(frame->payload->slices[0].block, sizeof(struct block) + frame->payload->size);
}

static bool is_blocked(const struct frame *frame)
{
    const struct host *relay = relay_of(frame);
    return is_partitioned(relay && relay != frame->to ? relay : frame->from->host, frame->to) ||
           (relay == frame->to && relay->frozen);
}

static bool is_lost(const struct frame *frame)
{
    const struct nat_connection *via = frame->rpc->via;
    return via && (via->is_broken || (via->relay == frame->to && via->relay->serial != via->relay_serial));
}

static task_fn arrive;

// Sends the frame to frame->to, from a host that is done with it at `time_ns`.
static void travel(struct frame *frame, struct host *from, int64_t time_ns)
{
    struct simulation *simulation = simulation_of(from);
    struct route *route = route_between(from, frame->to);
    if (frame->payload) {
        const struct host_group *groups = simulation->topology->groups.items;
        route->bytes += frame->payload->size;
        simulation->group_traffic[from->group - groups].bytes_sent += frame->payload->size;
        simulation->group_traffic[frame->to->group - groups].bytes_received += frame->payload->size;
    }
    int64_t *last_ns = frame->to == relay_of(frame) ? &frame->from->last_relayed_ns : &frame->from->last_arrival_ns;
    time_ns = pass_link(simulation, &from->uplink, frame, time_ns);
    time_ns = pass_link(simulation, route->link, frame, time_ns);
    time_ns = propagate(from, &route->path, frame, time_ns);
    frame->task.run = arrive;
    frame->is_prefetched = false;
    scheduler_at(&simulation->thread_context.scheduler, &frame->task, keep_order(frame, last_ns, time_ns));
}

static void arrive(struct task *task)
{
    struct frame *frame = CONTAINER_OF(task, struct frame, task);
    struct host *to = frame->to;
    struct simulation *simulation = simulation_of(to);
    prefetch_for_delivery(frame);
    if (is_lost(frame)) {
        frame_free(frame);
        return;
    }
    if (is_blocked(frame)) {
        list_move_to_end(&simulation->held, &frame->link);
        return;
    }
    int64_t time_ns = pass_link(simulation, &to->downlink, frame, simulation->thread_context.scheduler.now_ns);
    time_ns = pass_processor(to, frame, time_ns);
    if (to == relay_of(frame)) {
        frame->to = other_end(frame->from)->host;
        travel(frame, to, pass_processor(to, frame, time_ns));
        return;
    }
    task->run = deliver;
    frame->is_prefetched = false;
    scheduler_at(&simulation->thread_context.scheduler, task,
                 keep_order(frame, &frame->from->last_delivery_ns, time_ns));
}

void network_path_send(struct frame *frame)
{
    struct host *from = frame->from->host;
    struct simulation *simulation = simulation_of(from);
    if (frame->rpc->via)
        nat_connection_use(frame->rpc->via);
    frame->to = relay_of(frame) ? relay_of(frame) : frame->to;
    int64_t time_ns = pass_processor(from, frame, simulation->thread_context.scheduler.now_ns);
    if (!frame->is_bulk && !list_is_empty(&from->tcp_flows_out))
        time_ns = time_after(time_ns, tcp_flow_backlog_ns(frame));
    list_append(&simulation->frames, &frame->link);
    travel(frame, from, time_ns);
}

void network_path_prefetch(struct task *task)
{
    struct frame *frame = CONTAINER_OF(task, struct frame, task);
    if ((task->run != arrive && task->run != deliver) || frame->is_prefetched)
        return;
    frame->is_prefetched = true;
    if (task->run == arrive) {
        prefetch(frame->to, sizeof *frame->to);
        prefetch(frame->rpc, sizeof *frame->rpc);
        prefetch(frame->payload, sizeof *frame->payload + sizeof(struct slice));
        return;
    }
    const struct channel *channel = other_end(frame->from)->channel;
    const struct peer *peer = &frame->to->peer;
    if (channel) {
        prefetch(channel->reader.context, CONTEXT_BYTES);
        prefetch(&peer->thread_context->handles.slots.items[(uint32_t)channel->operation.id - 1], 1);
        prefetch(channel->operation.link.next, sizeof(struct list));
        prefetch(channel->operation.link.previous, sizeof(struct list));
    } else if (peer->handlers.count) {
        prefetch(peer->handlers.items[0].context, CONTEXT_BYTES);
    }
}

void network_path_release_held(struct simulation *simulation)
{
    LIST_EACH (frame, &simulation->held, struct frame, link) {
        if (!is_blocked(frame)) {
            list_move_to_end(&simulation->frames, &frame->link);
            arrive(&frame->task);
        }
    }
}

void network_path_drop_all(struct simulation *simulation)
{
    struct list *lists[] = {&simulation->frames, &simulation->held};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        for (struct frame *frame; (frame = LIST_POP(lists[i], struct frame, link));) {
            scheduler_cancel(&simulation->thread_context.scheduler, &frame->task);
            frame_free(frame);
        }
    }
}

#include "net/averaging/planning/probe.h"

#include "base/list.h"
#include "net/averaging/messages.h"
#include "net/averaging/planning/step_plan.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdlib.h>

#define PINGS_MIN 3
#define PINGS_MAX 8
#define CONFIRMING_SHARE 0.03
#define CONFIRMING_NOISE_S 3e-4
// Pings that went out together would queue behind each other on a slow link.
#define PING_SPACING_NS (3 * NS_PER_MS)
// The processor is timed on up to this many parts at once, and on a quarter of them at most.
#define TIMED_PARTS_MAX 32
#define TIMED_PARTS_MIN 4
#define TIMED_SHARE_DIVISOR 4
// Filler is handed over this often in a probe, in messages between these sizes.
#define BURSTS_PER_PROBE 64
#define FILLER_MIN_BYTES (16 * KIB)
#define FILLER_MAX_BYTES (256 * KIB)
#define BURST_PAUSE_MIN_NS (5 * NS_PER_MS)
#define FLOW_DURATION_MAX_S 1000
#define CREDIT_BYTES (8 * MIB)
// A flow that comes at this share of the rate at which it is sent was held back by nothing else.
#define PACED_SHARE 0.85

// One stream of filler, in both directions.
struct filler_stream {
    struct prober *prober;
    struct list link;
    handle stream, timer;
    struct peer_id peer;
    bool is_own; // this peer has opened it, and has yet to send its request
    bool has_request, is_closed;
    double bytes_per_s, sent_bytes;
    size_t message_bytes;
    int64_t started_ns, duration_ns;
    bool is_measured; // it was open when the measuring began
};

struct ping {
    struct prober *prober;
    size_t member;
    handle call; // or the timer before the next
    int64_t sent_ns;
    unsigned count;
    float longest_s; // but for the first, which may include a dial
};

struct timing_job {
    struct job job;
    struct prober *prober;
    const struct part *part;
};

struct round_result {
    float rates[MAP_MEMBERS_MAX];
    uint32_t connections[MAP_MEMBERS_MAX];
    protobuf_c_boolean are_paced[MAP_MEMBERS_MAX];
    float duration_s;
};

struct findings {
    size_t member_count, round_count;
    float round_trips_s[MAP_MEMBERS_MAX], spreads_s[MAP_MEMBERS_MAX], processor_bytes_per_s;
    struct round_result rounds[MAP_ROUNDS_MAX];
    uint32_t relayed[MAP_MEMBERS_MAX]; // the members to which the latest probe went through a relay
    size_t relayed_count;
    struct ping pings[MAP_MEMBERS_MAX];
    uint64_t received_bytes[MAP_MEMBERS_MAX]; // when the measuring began
    struct probe_schedule schedule;
};

struct prober {
    struct averaging_context *context;
    const struct group *admitted; // or NULL
    struct list streams;
    struct payload *filler;    // NULL while nobody is admitted
    struct findings *findings; // likewise

    // These belong to the running probe.
    const struct group *group;
    void (*done)(void *owner);
    void *owner;
    unsigned pending; // its jobs, calls and timer
    handle timer;
    bool is_cancelled;
    int64_t phase_started_ns;
    double timed_bytes;
};

static struct world *world_of(const struct prober *prober)
{
    return prober->context->world;
}

static void note_relayed(struct prober *prober)
{
    struct findings *findings = prober->findings;
    findings->relayed_count = 0;
    for (uint32_t i = 0; i < prober->group->count; i++)
        if (world_path(world_of(prober), &prober->group->members[i].peer) == PATH_RELAYED)
            findings->relayed[findings->relayed_count++] = i;
}

static void release(struct prober *prober)
{
    if (--prober->pending > 0)
        return;
    if (prober->findings)
        note_relayed(prober);
    prober->done(prober->owner);
}

static void on_pinged(void *context, struct outcome outcome, struct payload *reply);

static void send_ping(struct ping *ping)
{
    struct prober *prober = ping->prober;
    prober->pending++;
    ping->sent_ns = world_now_ns(world_of(prober));
    ping->call = world_call(world_of(prober), &(struct call){.to = &prober->group->members[ping->member].peer,
                                                             .name = prober->context->ping_handler,
                                                             .request = payload_copy_of((struct span){0}),
                                                             .timeout_ns = prober->context->options.silence_ns,
                                                             .done = on_pinged,
                                                             .context = ping});
}

static void on_ping_due(void *context, enum failure failure)
{
    struct ping *ping = context;
    if (!failure && !ping->prober->is_cancelled)
        send_ping(ping);
    release(ping->prober);
}

static void schedule_ping(struct ping *ping, int64_t delay_ns)
{
    ping->prober->pending++;
    ping->call = world_after(world_of(ping->prober), MAX(delay_ns, 0), on_ping_due, ping);
}

// Other traffic can only add to a round trip, and seldom adds the same twice.
static void on_pinged(void *context, struct outcome outcome, struct payload *reply)
{
    (void)outcome;
    struct ping *ping = context;
    struct prober *prober = ping->prober;
    int64_t elapsed_ns = MAX(world_now_ns(world_of(prober)) - ping->sent_ns, 1);
    int64_t period_ns = (int64_t)prober->group->count * PING_SPACING_NS;
    float *least_s = &prober->findings->round_trips_s[ping->member];
    float round_trip_s = (float)MIN(to_seconds(elapsed_ns), ROUND_TRIP_MAX_S);
    bool is_confirmed = fabsf(round_trip_s - *least_s) <= CONFIRMING_SHARE * *least_s + CONFIRMING_NOISE_S;
    if (reply && (*least_s == 0 || round_trip_s < *least_s))
        *least_s = round_trip_s;
    ping->longest_s = reply && ping->count ? MAX(ping->longest_s, round_trip_s) : ping->longest_s;
    prober->findings->spreads_s[ping->member] = MAX(ping->longest_s - *least_s, 0);
    if (reply && ++ping->count < (is_confirmed ? PINGS_MIN : PINGS_MAX) && !prober->is_cancelled)
        schedule_ping(ping, period_ns / 2 + (int64_t)random_below(&prober->context->random, (uint64_t)period_ns) -
                                elapsed_ns);
    release(prober);
}

static void start_pings(void *context, enum failure failure)
{
    struct prober *prober = context;
    struct member_roles roles = member_roles_of(prober->group);
    for (size_t turn = 0; !failure && !prober->is_cancelled && turn < prober->group->count; turn++) {
        size_t member = (prober->group->own + turn) % prober->group->count;
        struct ping *ping = &prober->findings->pings[member];
        *ping = (struct ping){prober, member};
        if (survey_calls(&roles, prober->group->own, member))
            schedule_ping(ping, (int64_t)turn * PING_SPACING_NS);
    }
    release(prober);
}

// Each part that crosses an edge is encoded at one end and decoded at the other, and so is its answer.
static void run_timing_job(struct job *job, struct device_queue *queue)
{
    const struct part *part = CONTAINER_OF(job, struct timing_job, job)->part;
    struct part_answer encoded = {part_encode(part, queue)};
    part_accepts(part, &encoded);
    payload_release(encoded.tensor.data);
}

static void on_timed(struct job *job, enum failure failure)
{
    struct prober *prober = CONTAINER_OF(job, struct timing_job, job)->prober;
    free(CONTAINER_OF(job, struct timing_job, job));
    if (prober->pending > 1) {
        release(prober);
        return;
    }
    double elapsed_s = to_seconds(world_now_ns(world_of(prober)) - prober->phase_started_ns);
    prober->findings->processor_bytes_per_s = (float)MIN(ratio_of(prober->timed_bytes, elapsed_s), MEASURED_RATE_MAX);
    start_pings(prober, failure);
}

// The pings come afterwards, so that busy cores do not delay them.
static void time_processor(struct prober *prober)
{
    const struct tensor_set *tensors = prober->context->exchanged;
    size_t count = MIN(tensors->parts.count / TIMED_SHARE_DIVISOR, TIMED_PARTS_MAX);
    prober->timed_bytes = 0;
    prober->phase_started_ns = world_now_ns(world_of(prober));
    prober->pending = count < TIMED_PARTS_MIN ? 1 : (unsigned)count;
    if (count < TIMED_PARTS_MIN) {
        prober->timer = world_after(world_of(prober), 0, start_pings, prober);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        const struct part *part = &tensors->parts.items[i * tensors->parts.count / count];
        double plain_bytes = (double)(part->count * sizeof(float)), encoded_bytes = (double)part_encoded_bytes(part);
        struct timing_job *timing = NEW(struct timing_job);
        *timing =
            (struct timing_job){{run_timing_job, on_timed, "time the codec", .bytes = 2 * plain_bytes + encoded_bytes,
                                 .codec = part->codec, .coded_bytes = 2 * plain_bytes},
                                prober,
                                part};
        prober->timed_bytes += encoded_bytes;
        averaging_compute(prober->context, &timing->job);
    }
}

static void free_if_over(struct filler_stream *self)
{
    if (self->is_closed && !self->timer)
        free(self);
}

static void send_burst(void *context, enum failure failure)
{
    struct filler_stream *self = context;
    struct world *world = world_of(self->prober);
    int64_t elapsed_ns = world_now_ns(world) - self->started_ns;
    self->timer = 0;
    if (failure || self->is_closed || !self->prober->filler || elapsed_ns >= self->duration_ns) {
        world_cancel(world, self->stream);
        free_if_over(self);
        return;
    }
    int64_t pause_ns = MAX(self->duration_ns / BURSTS_PER_PROBE, BURST_PAUSE_MIN_NS);
    double due_bytes = self->bytes_per_s * to_seconds(elapsed_ns + pause_ns);
    for (; self->sent_bytes < due_bytes; self->sent_bytes += (double)self->message_bytes) {
        struct payload *message = payload_part(self->prober->filler, 0, self->message_bytes);
        enum send_result result = world_send(world, self->stream, message);
        if (result == SEND_FULL)
            payload_release(message);
        if (result != SEND_QUEUED)
            self->sent_bytes = due_bytes; // what found no room is not made up for
    }
    self->timer = world_after(world, pause_ns, send_burst, self);
}

static void start_sending(struct filler_stream *self, const Pb__ProbeRequest *request)
{
    self->has_request = true;
    self->bytes_per_s = request->rate;
    self->message_bytes = request->message_bytes;
    self->started_ns = world_now_ns(world_of(self->prober)) + to_ns(request->delay_s);
    self->duration_ns = to_ns(request->duration_s);
    self->timer = world_after(world_of(self->prober), to_ns(request->delay_s), send_burst, self);
}

static void on_message(void *context, struct payload *message)
{
    struct filler_stream *self = context;
    world_grant(world_of(self->prober), self->stream, message->size);
    if (self->has_request || self->is_own || message->size == 0)
        return;
    struct arena arena = {0};
    const Pb__ProbeRequest *request = proto_unpack_payload(&pb__probe_request__descriptor, message, &arena);
    if (request && request->rate > 0 && request->rate <= MEASURED_RATE_MAX && request->duration_s > 0 &&
        request->duration_s <= FLOW_DURATION_MAX_S && request->delay_s >= 0 &&
        request->delay_s <= FLOW_DURATION_MAX_S && request->message_bytes >= FILLER_MIN_BYTES &&
        request->message_bytes <= FILLER_MAX_BYTES)
        start_sending(self, request);
    else
        world_cancel(world_of(self->prober), self->stream);
    arena_free(&arena);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct filler_stream *self = context;
    list_remove(&self->link);
    world_cancel(world_of(self->prober), self->timer);
    self->is_closed = true;
    free_if_over(self);
}

static const struct stream_events STREAM_EVENTS = {.message = on_message, .closed = on_closed};

static struct filler_stream *add_stream(struct prober *prober, const struct peer_id *peer)
{
    struct filler_stream *self = NEW(struct filler_stream);
    *self = (struct filler_stream){prober, .peer = *peer};
    list_append(&prober->streams, &self->link);
    if (!prober->filler)
        prober->filler = tensor_set_filler(prober->context->exchanged, FILLER_MAX_BYTES);
    return self;
}

static void open_streams(struct prober *prober, size_t member)
{
    for (unsigned connection = 0; connection < prober->findings->schedule.connections[member]; connection++) {
        struct filler_stream *self = add_stream(prober, &prober->group->members[member].peer);
        self->is_own = true;
        self->stream = world_open(
            world_of(prober), &self->peer, prober->context->filler_handler,
            &(struct stream_reader){&STREAM_EVENTS, self, CREDIT_BYTES, NEVER_NS, connection, .ends_by_cancel = true});
        averaging_show_life(world_of(prober), self->stream);
    }
}

static void send_request(struct filler_stream *self)
{
    const struct probe_schedule *schedule = &self->prober->findings->schedule;
    size_t member = group_find(self->prober->group, &self->peer);
    Pb__ProbeRequest request = PB__PROBE_REQUEST__INIT;
    request.rate = (float)MIN(schedule->bytes_per_s[member] / schedule->connections[member], MEASURED_RATE_MAX / 2);
    request.duration_s = (float)(schedule->end_s - schedule->send_s);
    request.delay_s = (float)schedule->callee_delays_s[member];
    request.message_bytes =
        (uint32_t)MIN(MAX(request.rate * request.duration_s / BURSTS_PER_PROBE, FILLER_MIN_BYTES), FILLER_MAX_BYTES);
    world_send(world_of(self->prober), self->stream, proto_pack(&request.base));
    request.delay_s = (float)(schedule->send_s - schedule->request_s);
    self->is_own = false;
    start_sending(self, &request);
}

static void handle_filler(void *context, const struct request *request)
{
    struct prober *prober = context;
    size_t open_count = 0;
    LIST_EACH (each, &prober->streams, struct filler_stream, link)
        open_count += peer_id_equal(&each->peer, request->from);
    // The streams of the probe before may not have closed yet.
    if (!prober->admitted || group_find(prober->admitted, request->from) == prober->admitted->count ||
        open_count >= 2 * CONNECTIONS_MAX) {
        world_refuse(world_of(prober), request->id, "it does not measure its network with this peer");
        return;
    }
    struct filler_stream *self = add_stream(prober, request->from);
    self->stream = request->id;
    world_accept(world_of(prober), request->id, &(struct stream_reader){&STREAM_EVENTS, self, CREDIT_BYTES, NEVER_NS});
}

static void handle_ping(void *context, const struct request *request)
{
    world_reply(world_of(context), request->id, payload_copy_of((struct span){0}));
}

static uint64_t received_from(const struct prober *prober, size_t member)
{
    return world_link_stats(world_of(prober), &prober->group->members[member].peer).received_bytes;
}

static void on_ended(void *context, enum failure failure)
{
    (void)failure;
    release(context);
}

// Only flows that were open all the time count.
static void on_measured(void *context, enum failure failure)
{
    struct prober *prober = context;
    struct findings *findings = prober->findings;
    if (failure || prober->is_cancelled) {
        release(prober);
        return;
    }
    struct round_result *round = &findings->rounds[findings->round_count++];
    double elapsed_s = to_seconds(MAX(world_now_ns(world_of(prober)) - prober->phase_started_ns, 1));
    double paces[MAP_MEMBERS_MAX] = {0};
    *round = (struct round_result){.duration_s = (float)MIN(elapsed_s, ROUND_TRIP_MAX_S)};
    LIST_EACH (each, &prober->streams, struct filler_stream, link) {
        size_t member = group_find(prober->group, &each->peer);
        if (each->is_measured && member < prober->group->count) {
            round->connections[member]++;
            paces[member] += each->bytes_per_s - (double)each->message_bytes / elapsed_s; // the last may be on its way
        }
    }
    for (size_t i = 0; i < prober->group->count; i++) {
        uint64_t bytes = round->connections[i] ? received_from(prober, i) : 0;
        double bytes_per_s = (double)(bytes - MIN(bytes, findings->received_bytes[i])) / elapsed_s;
        round->rates[i] = (float)MIN(bytes_per_s, MEASURED_RATE_MAX);
        round->are_paced[i] = bytes_per_s >= PACED_SHARE * paces[i];
    }
    prober->timer = world_after(world_of(prober), to_ns(findings->schedule.end_s - findings->schedule.measured_s),
                                on_ended, prober);
}

static void on_warm(void *context, enum failure failure)
{
    struct prober *prober = context;
    struct findings *findings = prober->findings;
    if (failure || prober->is_cancelled) {
        release(prober);
        return;
    }
    LIST_EACH (each, &prober->streams, struct filler_stream, link)
        each->is_measured = each->has_request && each->started_ns < world_now_ns(world_of(prober));
    for (size_t i = 0; i < prober->group->count; i++)
        findings->received_bytes[i] = i == prober->group->own ? 0 : received_from(prober, i);
    prober->phase_started_ns = world_now_ns(world_of(prober));
    prober->timer = world_after(world_of(prober), to_ns(findings->schedule.measured_s - findings->schedule.warm_s),
                                on_measured, prober);
}

static void on_dialed(void *context, enum failure failure)
{
    struct prober *prober = context;
    const struct probe_schedule *schedule = &prober->findings->schedule;
    if (failure || prober->is_cancelled) {
        release(prober);
        return;
    }
    LIST_EACH (each, &prober->streams, struct filler_stream, link)
        if (each->is_own)
            send_request(each);
    prober->timer = world_after(world_of(prober), to_ns(schedule->warm_s - schedule->request_s), on_warm, prober);
}

void prober_start(struct prober *prober, const struct group *group, const struct network_map *map,
                  void (*done)(void *owner), void *owner)
{
    prober->group = group;
    prober->done = done;
    prober->owner = owner;
    prober->is_cancelled = false;
    if (!prober->findings)
        prober->findings = NEW(struct findings);
    struct findings *findings = prober->findings;
    if (map->next_probe == PROBE_PING) {
        *findings = (struct findings){group->count};
        time_processor(prober);
        return;
    }
    struct member_roles roles = member_roles_of(group);
    findings->round_count = map->round_count;
    findings->schedule = survey_schedule(map, &roles, group->own, (double)prober->context->exchanged->encoded_bytes);
    for (size_t i = 0; i < group->count; i++)
        open_streams(prober, i);
    prober->pending = 1;
    prober->timer = world_after(world_of(prober), to_ns(findings->schedule.request_s), on_dialed, prober);
}

static void close_streams(struct prober *prober)
{
    LIST_EACH (each, &prober->streams, struct filler_stream, link)
        world_cancel(world_of(prober), each->stream);
}

void prober_cancel(struct prober *prober)
{
    prober->is_cancelled = true;
    world_cancel(world_of(prober), prober->timer);
    for (size_t i = 0; i < prober->group->count; i++)
        world_cancel(world_of(prober), prober->findings->pings[i].call);
    close_streams(prober);
}

void prober_write_measurement(const struct prober *prober, struct buffer *bytes)
{
    struct findings *findings = prober->findings;
    Pb__ProbeRound rounds[MAP_ROUNDS_MAX], *pointers[MAP_ROUNDS_MAX];
    for (size_t i = 0; i < findings->round_count; i++) {
        Pb__ProbeRound *round = pointers[i] = &rounds[i];
        pb__probe_round__init(round);
        round->n_rates = round->n_connections = round->n_are_paced = findings->member_count;
        round->rates = findings->rounds[i].rates;
        round->connections = findings->rounds[i].connections;
        round->are_paced = findings->rounds[i].are_paced;
        round->duration_s = findings->rounds[i].duration_s;
    }
    Pb__Measurement measurement = PB__MEASUREMENT__INIT;
    measurement.n_round_trips = measurement.n_round_trip_spreads = findings->member_count;
    measurement.round_trip_spreads = findings->spreads_s;
    measurement.round_trips = findings->round_trips_s;
    measurement.processor_rate = findings->processor_bytes_per_s;
    measurement.n_rounds = findings->round_count;
    measurement.rounds = pointers;
    measurement.n_relayed_members = findings->relayed_count;
    measurement.relayed_members = findings->relayed;
    proto_append(bytes, &measurement.base);
}

void prober_admit(struct prober *prober, const struct group *group)
{
    prober->admitted = group;
    if (group)
        return;
    close_streams(prober);
    payload_release(prober->filler);
    free(prober->findings);
    prober->filler = NULL;
    prober->findings = NULL;
}

struct prober *prober_create(struct averaging_context *context)
{
    struct prober *prober = NEW(struct prober);
    prober->context = context;
    list_init(&prober->streams);
    if (context->options.mode == MODE_CLIENT)
        return prober;
    world_serve(context->world, context->ping_handler, HANDLER_CALL, handle_ping, prober);
    world_serve(context->world, context->filler_handler, HANDLER_STREAM, handle_filler, prober);
    return prober;
}

void prober_retire(struct prober *prober)
{
    world_serve(world_of(prober), prober->context->ping_handler, HANDLER_CALL, NULL, NULL);
    world_serve(world_of(prober), prober->context->filler_handler, HANDLER_STREAM, NULL, NULL);
}

void prober_free(struct prober *prober)
{
    free(prober);
}

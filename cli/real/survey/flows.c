#include "cli/real/survey/flows.h"

#include "cli/real/survey/rate_fit.h"

#include <stdlib.h>

#define FILLER_BYTES (256 * KIB)
#define CREDIT_BYTES (8 * MIB)
#define READINGS_MAX 400
#define QUIET_ROUND_TRIPS 2
#define QUIET_READINGS 20
#define DRAIN_MAX_S 30
// The clock starts once more has moved than handshakes account for.
#define START_BYTES (32 * KIB)
#define START_MAX_S 30

struct measurement {
    struct flows *flows;
    struct flow_order order;
    handle streams[SURVEY_PARTNERS_MAX * SURVEY_CONNECTIONS_MAX];
    size_t stream_count, pending; // the open streams, and the timer
    struct reading readings[READINGS_MAX], latest_change;
    size_t reading_count;
    uint64_t counters[SURVEY_PARTNERS_MAX];
    int64_t opened_ns;
    struct reading start; // the last one before filler moved
    bool is_draining;
    struct error error;
    flow_done_fn *done;
    void *context;
};

struct filler_stream {
    struct flows *flows;
    struct measurement *measurement; // NULL on the partner's side
    handle stream;
};

static void release(struct measurement *self)
{
    if (--self->pending > 0)
        return;
    double bits_per_s = rate_fit(self->readings, self->reading_count);
    const char *error = self->error.message[0] ? self->error.message : bits_per_s > 0 ? NULL : "nothing arrived";
    self->done(self->context, (struct flow_result){error, bits_per_s, self->latest_change.bytes});
    free(self);
}

static void send_filler(void *context)
{
    struct filler_stream *self = context;
    enum send_result result;
    while ((result = world_send(self->flows->world, self->stream, payload_retain(self->flows->filler))) == SEND_QUEUED)
        continue;
    if (result == SEND_FULL)
        payload_release(self->flows->filler);
}

static void drop_filler(void *context, struct payload *message)
{
    struct filler_stream *self = context;
    world_grant(self->flows->world, self->stream, message->size);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct measurement *measurement = ((struct filler_stream *)context)->measurement;
    free(context);
    if (!measurement)
        return;
    if (!measurement->is_draining && !measurement->error.message[0])
        error_set(&measurement->error, "%s", outcome.failure ? outcome.detail : "the other side stopped early");
    release(measurement);
}

static const struct stream_events SENDER = {.message = drop_filler, .writable = send_filler, .closed = on_closed};
static const struct stream_events RECEIVER = {.message = drop_filler, .closed = on_closed};

static void accept_stream(struct flows *flows, const struct request *request, bool sends)
{
    if (!peer_id_is_among(request->from, flows->members, flows->member_count)) {
        world_refuse(flows->world, request->id, "only the machines of its survey may measure it");
        return;
    }
    struct filler_stream *self = NEW(struct filler_stream);
    *self = (struct filler_stream){flows, .stream = request->id};
    world_accept(flows->world, request->id,
                 &(struct stream_reader){sends ? &SENDER : &RECEIVER, self, CREDIT_BYTES, flows->idle_timeout_ns});
    if (sends)
        send_filler(self);
}

static void serve_sink(void *context, const struct request *request)
{
    accept_stream(context, request, false);
}

static void serve_source(void *context, const struct request *request)
{
    accept_stream(context, request, true);
}

// The filler is random, since a tunnel might compress it otherwise.
void flows_serve(struct flows *flows)
{
    uint8_t *bytes;
    struct random random = world_random(flows->world, "filler");
    flows->filler = payload_allocate(FILLER_BYTES, &bytes);
    random_bytes(&random, bytes, FILLER_BYTES);
    world_serve(flows->world, SURVEY_SINK, HANDLER_STREAM, serve_sink, flows);
    world_serve(flows->world, SURVEY_SOURCE, HANDLER_STREAM, serve_source, flows);
}

// Returns the bytes since the last call. A counter falls when an idle connection closes.
static double read_counters(struct measurement *self)
{
    double bytes = 0;
    for (size_t i = 0; i < self->order.partner_count; i++) {
        struct link_stats stats = world_link_stats(self->flows->world, &self->order.partners[i]);
        uint64_t counter = self->order.pulls ? stats.received_bytes : stats.delivered_bytes;
        bytes += (double)(counter - MIN(counter, self->counters[i]));
        self->counters[i] = counter;
    }
    return bytes;
}

static void add_reading(struct measurement *self, struct reading reading)
{
    if (reading.bytes < START_BYTES && reading.time_s < START_MAX_S && !self->error.message[0]) {
        self->start = reading;
        return;
    }
    reading = (struct reading){reading.time_s - self->start.time_s, reading.bytes - self->start.bytes};
    self->readings[self->reading_count++] = reading;
    self->is_draining = self->reading_count == READINGS_MAX || reading.time_s >= self->order.duration_s ||
                        reading.bytes >= self->order.most_bytes || self->error.message[0];
    for (size_t i = 0; self->is_draining && i < self->stream_count; i++)
        world_cancel(self->flows->world, self->streams[i]);
}

static void on_reading_due(void *context, enum failure failure)
{
    struct measurement *self = context;
    if (failure) {
        release(self);
        return;
    }
    double period_s = self->order.duration_s / READINGS_MAX;
    struct reading now = {to_seconds(world_now_ns(self->flows->world) - self->opened_ns),
                          self->latest_change.bytes + read_counters(self)};
    if (now.bytes > self->latest_change.bytes)
        self->latest_change = now;
    double quiet_s = QUIET_ROUND_TRIPS * self->order.round_trip_s + QUIET_READINGS * period_s;
    if (!self->is_draining) {
        add_reading(self, now);
    } else if (now.time_s > self->latest_change.time_s + quiet_s ||
               now.time_s > self->start.time_s + self->order.duration_s + DRAIN_MAX_S) {
        release(self);
        return;
    }
    world_after(self->flows->world, to_ns(period_s), on_reading_due, self);
}

static void open_stream(struct measurement *measurement, const struct peer_id *partner, unsigned connection)
{
    bool pulls = measurement->order.pulls;
    struct filler_stream *self = NEW(struct filler_stream);
    *self = (struct filler_stream){measurement->flows, measurement};
    self->stream = world_open(self->flows->world, partner, pulls ? SURVEY_SOURCE : SURVEY_SINK,
                              &(struct stream_reader){pulls ? &RECEIVER : &SENDER, self, CREDIT_BYTES, NEVER_NS,
                                                      connection, .ends_by_cancel = true});
    measurement->streams[measurement->stream_count++] = self->stream;
    measurement->pending++;
    if (!pulls)
        send_filler(self);
}

// Connection 0 is left to the orders and their keepalives.
void flows_measure(struct flows *flows, const struct flow_order *order, flow_done_fn *done, void *context)
{
    struct measurement *self = NEW(struct measurement);
    *self = (struct measurement){flows,
                                 *order,
                                 .pending = 1,
                                 .reading_count = 1,
                                 .opened_ns = world_now_ns(flows->world),
                                 .done = done,
                                 .context = context};
    read_counters(self);
    for (size_t i = 0; i < order->partner_count; i++)
        for (unsigned connection = 1; connection <= order->connections[i]; connection++)
            open_stream(self, &order->partners[i], connection);
    world_after(flows->world, 0, on_reading_due, self);
}

// One source of a fetch: its streams, how many pieces each has under way, and when more connections would help.
#include "net/averaging/state/source.h"

#include "net/averaging/group.h"
#include "net/averaging/messages.h"
#include "net/marks.h"
#include "net/wire/fields.h"
#include "net/wire/proto.h"
#include "net/wire/state.pb-c.h"

#include <stdlib.h>

// A stream keeps as much under way as came in the last two round trips and this much more.
#define WINDOW_SLACK_NS (50 * NS_PER_MS)
#define WINDOW_MIN_BYTES (64 * KIB)
#define WINDOW_MAX_BYTES (8 * MIB)
#define WINDOW_MIN_PIECES 2
// A piece that takes this multiple of that time is held up by the link, so a second request would gain nothing.
#define CRAWL_FACTOR 4
// A piece is overdue after this multiple of what an idle stream's last piece took.
#define OVERDUE_FACTOR 2
// Below this round trip, one window fills any link.
#define NEAR_NS (10 * NS_PER_MS)
// The sources start with so many connections between them, and end with no more than this.
#define FIRST_CONNECTIONS 16
#define STREAMS_MAX 160
// A connection that carried less would end within slow start.
#define BYTES_PER_CONNECTION_MIN (2 * MIB)
// A path that holds more than this for each connection may well be limited by their windows, and gets more at once.
#define IN_FLIGHT_PER_CONNECTION_BYTES (128 * KIB)
// On a lossy path the windows stay small. There the connections double for as long as a trial raises the rate.
#define TRIAL_ROUND_TRIPS 12
#define GAIN_MIN 1.25
// A checksum of this many bytes, which have just arrived and are in the cache, is quicker than a worker's wake-up.
#define BRIEF_CHECK_BYTES (256 * KIB)

struct piece_request {
    uint32_t piece;
    int64_t sent_ns;
};

struct source_stream {
    struct source *source;
    struct list link;
    handle stream;
    bool is_primary;
    ARRAY(struct piece_request) requests; // unanswered, in order
    size_t requested_bytes;
    double recent_bytes; // a sum of what has come, which fades
    int64_t heard_ns, latency_ns;
};

struct piece_check {
    struct job job;
    struct source *source;
    uint32_t piece;
    struct payload *data;
    struct checksum checksum;
};

static struct world *world_of(const struct source *source)
{
    return source->fetch->context->world;
}

static const struct snapshot *snapshot_of(const struct source *source)
{
    return source->fetch->result.snapshot;
}

static void forget_held(struct source *source)
{
    for (size_t i = 0; i < source->held.count; i++)
        source->fetch->picker.demands[source->held.items[i]].holders--;
    source->held.count = source->offered.indices.count = 0;
}

static void end_request(struct fetch *fetch, uint32_t piece)
{
    fetch->picker.demands[piece].requests--;
    fetch->request_count--;
}

static void free_if_over(struct source *source)
{
    struct fetch *fetch = source->fetch;
    if (source->stream_count || source->checking_count)
        return;
    fetch->events->source_ended(fetch->owner, &source->peer, source->received_bytes, source->is_chosen,
                                source->is_fellow, source->failure.message[0] ? source->failure.message : NULL);
    payload_release(source->manifest);
    free(source->offered.indices.items);
    free(source->held.items);
    free(source);
    fetch_release(fetch);
}

void source_drop(struct source *source, const char *failure)
{
    if (failure && !source->failure.message[0])
        error_set(&source->failure, "%s", failure);
    if (source->is_dropped)
        return;
    source->is_dropped = true;
    source->fetch->source_count--;
    list_remove(&source->link);
    forget_held(source);
    LIST_EACH (stream, &source->streams, struct source_stream, link)
        world_cancel(world_of(source), stream->stream);
}

static void send_request(struct source_stream *stream, const Pb__PieceRequest *request)
{
    struct payload *message = proto_pack(&request->base);
    if (world_send(world_of(stream->source), stream->stream, message) != SEND_FULL)
        return;
    payload_release(message); // the other side has left megabytes unread
    world_cancel(world_of(stream->source), stream->stream);
}

static int64_t memory_ns_of(const struct source *source)
{
    return 2 * source->round_trip_ns + WINDOW_SLACK_NS;
}

static bool has_room(const struct source_stream *stream)
{
    double window_bytes = MIN(MAX(stream->recent_bytes, WINDOW_MIN_BYTES), WINDOW_MAX_BYTES);
    // In a crowd, a piece that waits its turn at the donor may soon be had from a fellow.
    if (stream->source->is_crowded &&
        (!stream->latency_ns || stream->latency_ns > CRAWL_FACTOR * memory_ns_of(stream->source)))
        return stream->requests.count == 0;
    return stream->requests.count < WINDOW_MIN_PIECES ||
           ((double)stream->requested_bytes < window_bytes && stream->requests.count < PIECE_REQUESTS_MAX);
}

// An idle stream takes over a piece that it would have had long ago. Otherwise it gives NO_PIECE, and looks again then.
static uint32_t pick_overdue(struct source_stream *stream, struct piece_list *offered)
{
    struct fetch *fetch = stream->source->fetch;
    uint32_t piece = picker_pick_awaited(&fetch->picker, offered);
    if (piece == NO_PIECE)
        return NO_PIECE;
    int64_t latency_ns = stream->latency_ns ? stream->latency_ns : TRIAL_ROUND_TRIPS * stream->source->round_trip_ns;
    int64_t due_ns = fetch->picker.demands[piece].requested_ns + OVERDUE_FACTOR * latency_ns + WINDOW_SLACK_NS;
    if (due_ns > world_now_ns(fetch->context->world)) {
        fetch_wake_at(fetch, due_ns);
        return NO_PIECE;
    }
    mark_reached(MARK_PIECE_DUPLICATED);
    return piece;
}

static void fill(struct source_stream *stream)
{
    struct source *source = stream->source;
    struct fetch *fetch = source->fetch;
    struct piece_list *offered = source->has_all ? &fetch->picker.missing : &source->offered;
    uint32_t pieces[PIECE_REQUESTS_MAX];
    Pb__PieceRequest request = PB__PIECE_REQUEST__INIT;
    request.pieces = pieces;
    while (has_room(stream)) {
        uint32_t piece = picker_pick_new(&fetch->picker, offered);
        piece = piece == NO_PIECE && stream->requests.count == 0 ? pick_overdue(stream, offered) : piece;
        if (piece == NO_PIECE)
            break;
        fetch->request_count++;
        fetch->picker.demands[piece].requests++;
        fetch->picker.demands[piece].requested_ns = world_now_ns(world_of(source));
        *ARRAY_APPEND(stream->requests) = (struct piece_request){piece, world_now_ns(world_of(source))};
        stream->requested_bytes += snapshot_of(source)->pieces[piece].size;
        pieces[request.n_pieces++] = piece;
    }
    if (request.n_pieces)
        send_request(stream, &request);
}

static bool may_request(const struct source *source)
{
    return source->is_active && !source->is_dropped && source->fetch->state == FETCHING;
}

void source_request(struct source *source)
{
    LIST_EACH (stream, &source->streams, struct source_stream, link)
        if (may_request(source))
            fill(stream);
}

static struct source_stream *open_stream(struct source *source, bool has_digest);

static void connect_up_to(struct source *source, size_t wanted)
{
    const struct fetch *fetch = source->fetch;
    wanted = MIN(MIN(wanted, CONNECTIONS_MAX), snapshot_of(source)->missing_bytes / BYTES_PER_CONNECTION_MIN);
    while (source->may_connect && source->opened_count < wanted && fetch->stream_count < STREAMS_MAX)
        fill(open_stream(source, true));
}

static void consider_connecting(struct source *source, size_t bytes)
{
    int64_t now_ns = world_now_ns(world_of(source)), trial_ns = now_ns - source->trial_began_ns;
    if (source->fetch->context->options.connections || source->round_trip_ns <= NEAR_NS)
        return;
    double recent_bytes = 0, memory_ns = (double)memory_ns_of(source);
    LIST_EACH (stream, &source->streams, struct source_stream, link)
        recent_bytes += stream->recent_bytes * memory_ns / (memory_ns + (double)(now_ns - stream->heard_ns));
    // A single piece says nothing of the rate.
    double in_flight_bytes = (recent_bytes - (double)bytes) * (double)source->round_trip_ns / memory_ns;
    connect_up_to(source, (size_t)(MAX(in_flight_bytes, 0) / IN_FLIGHT_PER_CONNECTION_BYTES));
    source->trial_bytes += bytes;
    if (!source->may_double || !source->has_all || trial_ns < TRIAL_ROUND_TRIPS * source->round_trip_ns ||
        source->trial_bytes < WINDOW_MIN_PIECES * source->stream_count * bytes)
        return;
    double bytes_per_ns = (double)source->trial_bytes / (double)trial_ns;
    source->may_double = bytes_per_ns > GAIN_MIN * source->best_bytes_per_ns;
    source->best_bytes_per_ns = bytes_per_ns;
    source->trial_began_ns = now_ns;
    source->trial_bytes = 0;
    if (source->may_double)
        connect_up_to(source, 2 * source->opened_count);
}

static void measure_round_trip(struct source *source)
{
    int64_t round_trip_ns = MAX(world_link_stats(world_of(source), &source->peer).round_trip_ns, 1);
    source->round_trip_ns = source->round_trip_ns ? MIN(source->round_trip_ns, round_trip_ns) : round_trip_ns;
}

void source_activate(struct source *source)
{
    const struct fetch *fetch = source->fetch;
    Pb__PieceRequest request = PB__PIECE_REQUEST__INIT;
    request.is_fetching = source->is_active = true;
    request.serves = fetch->plan.serves;
    send_request(LIST_FIRST(&source->streams, struct source_stream, link), &request);
    measure_round_trip(source);
    source->trial_began_ns = world_now_ns(world_of(source));
    source_request(source);
    size_t first = MIN((size_t)(source->round_trip_ns / NEAR_NS), FIRST_CONNECTIONS / fetch->source_count);
    if (source->has_all)
        connect_up_to(source, fetch->context->options.connections ? fetch->context->options.connections : first);
}

static void run_check(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct piece_check *check = CONTAINER_OF(job, struct piece_check, job);
    check->checksum = checksum_of(check->data);
}

static void on_checked(struct job *job, enum failure failure)
{
    struct piece_check *check = CONTAINER_OF(job, struct piece_check, job);
    struct source *source = check->source;
    struct fetch *fetch = source->fetch;
    end_request(fetch, check->piece);
    if (!failure && checksum_equal(&check->checksum, &snapshot_of(source)->pieces[check->piece].checksum)) {
        source->received_bytes += check->data->size;
        fetch_take_piece(fetch, check->piece, check->data);
    } else {
        payload_release(check->data);
        source_drop(source, failure ? NULL : "it sent a piece with a wrong checksum");
        fetch_reconsider(fetch);
    }
    free(check);
    source->checking_count--;
    free_if_over(source);
}

static bool take_piece(struct source_stream *stream, uint32_t piece, struct payload *data)
{
    struct source *source = stream->source;
    if (stream->requests.count == 0 || stream->requests.items[0].piece != piece ||
        data->size != snapshot_of(source)->pieces[piece].size)
        return false;
    int64_t now_ns = world_now_ns(world_of(source));
    double memory_ns = (double)memory_ns_of(source);
    stream->latency_ns = MAX(now_ns - stream->requests.items[0].sent_ns, 1);
    stream->recent_bytes =
        stream->recent_bytes * memory_ns / (memory_ns + (double)(now_ns - stream->heard_ns)) + (double)data->size;
    stream->heard_ns = now_ns;
    stream->requested_bytes -= data->size;
    memmove(stream->requests.items, stream->requests.items + 1,
            --stream->requests.count * sizeof *stream->requests.items);
    struct piece_check *check = NEW(struct piece_check);
    *check = (struct piece_check){{run_check, on_checked, "check piece", .is_brief = data->size <= BRIEF_CHECK_BYTES,
                                   .bytes = (double)data->size},
                                  source,
                                  piece,
                                  payload_retain(data)};
    source->checking_count++;
    world_compute(world_of(source), &check->job);
    fill(stream);
    consider_connecting(source, data->size);
    return true;
}

static bool take_news(struct source *source, const Pb__PieceReply *news)
{
    struct fetch *fetch = source->fetch;
    if (news->has_all)
        forget_held(source);
    source->has_all |= news->has_all;
    if (!source->is_active)
        return true;
    measure_round_trip(source);
    for (size_t i = 0; !source->has_all && i < news->n_held; i++) {
        if (news->held[i] >= snapshot_of(source)->piece_count || source->held.count == snapshot_of(source)->piece_count)
            return false;
        *ARRAY_APPEND(source->held) = *ARRAY_APPEND(source->offered.indices) = news->held[i];
        fetch->picker.demands[news->held[i]].holders++;
    }
    source->is_crowded |= news->n_fellows > 0;
    for (size_t i = 0; i < news->n_fellows; i++) {
        struct peer_id fellow;
        if (!peer_id_from_bytes(&fellow, proto_span(news->fellows[i]->peer)))
            return false;
        world_learn_address(world_of(source), &fellow, proto_span(news->fellows[i]->address_hint));
        fetch_add_fellow(fetch, &fellow);
    }
    source_request(source);
    return true;
}

static bool take_reply(struct source_stream *stream, const Pb__PieceReply *reply, struct payload *data)
{
    struct source *source = stream->source;
    struct fetch_result *result = &source->fetch->result;
    if (reply->current_revision >= ROUND_MAX || reply->revision >= ROUND_MAX || reply->round >= ROUND_MAX)
        return false;
    source->is_reducing = reply->is_reducing;
    if (reply->period_ns > 0 && reply->current_revision >= result->newest_revision)
        result->period_ns = reply->period_ns;
    result->newest_revision = MAX(result->newest_revision, reply->current_revision);
    if (reply->piece)
        return data && take_piece(stream, reply->piece - 1, data);
    if (!stream->is_primary || !take_news(source, reply) ||
        (data && (source->manifest || source->is_chosen || !source->has_all)))
        return false;
    if (data) {
        source->manifest = payload_retain(data);
        source->digest = checksum_of(data);
        source->revision = reply->revision;
        source->round = reply->round;
        fetch_take_manifest(source->fetch, source);
    }
    return true;
}

static void on_message(void *context, struct payload *message)
{
    struct source_stream *stream = context;
    struct source *source = stream->source;
    if (source->is_dropped)
        return;
    peer_watch_reset(&source->watch, world_of(source));
    world_grant(world_of(source), stream->stream, message->size);
    if (message->size == 0) {
        averaging_show_life(world_of(source), stream->stream);
        return;
    }
    struct payload *data = NULL;
    struct buffer rest = {0};
    struct arena arena = {0};
    const Pb__PieceReply *reply = fields_cut(message, PIECE_FIELD_DATA, &data, 1, &rest) >= 0
                                      ? proto_unpack(&pb__piece_reply__descriptor, buffer_span(&rest), &arena)
                                      : NULL;
    if (!reply || !take_reply(stream, reply, data))
        source_drop(source, "it sent a malformed message");
    payload_release(data);
    buffer_free(&rest);
    arena_free(&arena);
}

// A further connection may fail where the first works: on a full link, or at the source's limit.
static void on_closed(void *context, struct outcome outcome)
{
    struct source_stream *stream = context;
    struct source *source = stream->source;
    struct fetch *fetch = source->fetch;
    for (size_t i = 0; i < stream->requests.count; i++)
        end_request(fetch, stream->requests.items[i].piece);
    list_remove(&stream->link);
    source->may_connect = false;
    if (stream->is_primary && !source->is_dropped)
        source_drop(source, outcome.failure ? outcome.detail : "it ended early");
    free(stream->requests.items);
    free(stream);
    fetch->stream_count--;
    fetch_reconsider(fetch);
    source->stream_count--;
    free_if_over(source);
}

// The fetch watches the source, so the streams need no timeout of their own.
static struct source_stream *open_stream(struct source *source, bool has_digest)
{
    static const struct stream_events EVENTS = {.message = on_message, .closed = on_closed};
    const struct averaging_context *context = source->fetch->context;
    struct source_stream *stream = NEW(struct source_stream);
    *stream = (struct source_stream){source, .is_primary = source->opened_count == 0};
    list_append(&source->streams, &stream->link);
    source->stream_count++;
    source->fetch->stream_count++;
    stream->stream = world_open(
        context->world, &source->peer, context->pieces_handler,
        &(struct stream_reader){&EVENTS, stream, WINDOW_MAX_BYTES, NEVER_NS, (unsigned)source->opened_count++});
    Pb__PieceRequest request = PB__PIECE_REQUEST__INIT;
    request.is_primary = stream->is_primary;
    request.awaits_step = source->fetch->plan.awaits_step;
    request.silence_ns = context->options.silence_ns;
    if (has_digest)
        request.digest = proto_bytes(span_of(snapshot_of(source)->digest.bytes, CHECKSUM_BYTES));
    send_request(stream, &request);
    return stream;
}

void source_start(struct fetch *fetch, const struct peer_id *peer, bool is_fellow)
{
    struct source *source = NEW(struct source);
    *source = (struct source){
        fetch, .peer = *peer, .is_fellow = is_fellow, .is_chosen = is_fellow, .may_double = true, .may_connect = true};
    list_init(&source->streams);
    list_append(&fetch->sources, &source->link);
    fetch->source_count++;
    fetch->references++;
    peer_watch_reset(&source->watch, world_of(source));
    open_stream(source, is_fellow);
    if (is_fellow)
        source_activate(source);
}

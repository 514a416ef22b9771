// A sender sends this peer's parts to one reducer, and applies or stages the answers. To an Apiary reducer it may use
// several connections, each with one stream, since one TCP window fills only a fraction of a long path.
#include "net/averaging/allreduce/internal.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// The most that may be unanswered on one stream to an Apiary reducer. It is more than a TCP window, and less than the
// stream's own window.
#define UNANSWERED_MAX_BYTES (6 * MIB)
// A plan has enough connections to do with less. Parts then go out until near the end, and a connection that is idle
// for less long keeps more of its window for the next step.
#define UNANSWERED_PLANNED_BYTES (3 * MIB)
// Below this round trip, one window fills any link.
#define NEAR_NS (10 * NS_PER_MS)
// A sender starts with one connection for each 10 ms of the round trip. With common windows, that is about 2 Gbit/s.
#define ROUND_TRIP_PER_CONNECTION_NS (10 * NS_PER_MS)
// A connection that carried less would end within slow start.
#define BYTES_PER_CONNECTION_MIN (2 * MIB)
#define PARTS_PER_CONNECTION_MIN 2
// After that, the connections double for as long as a trial of so many round trips raises the rate by this factor.
#define TRIAL_ROUND_TRIPS 12
#define GAIN_MIN 1.25

struct sent_part {
    uint32_t index, count;   // the count is above 1 for a bundle
    struct block *borrowed;  // lends the part's own values until the answer has come; NULL if a copy was sent
    struct payload *message; // kept while its stream may_move
};

struct outgoing_stream {
    struct sender *sender; // NULL once the all-reduce has ended; the stream then frees itself when it closes
    handle stream;
    unsigned connections;          // that it stands for: 1, unless parts are bundled
    ARRAY(struct sent_part) parts; // in the order sent, which is that of the answers
    size_t answered, unanswered_bytes;
    bool is_greeted, is_finished, is_closed;
    bool may_move;   // it is on a further connection, and nothing has come over that yet
    bool is_settled; // the all-reduce no longer waits for it
    bool must_close; // the world may still read an answered part's values, so only closing settles this stream
};

struct sender {
    struct allreduce *allreduce;
    size_t member;
    size_t next_part, end_part;
    size_t part_count, answered, unsent_bytes;
    struct outgoing_stream *streams[CONNECTIONS_MAX];
    size_t stream_count, connection_count;
    size_t next_count;              // how many parts the next message has; 0 until that is chosen
    struct outgoing_stream *chosen; // the stream that it was chosen for, if parts are bundled
    struct job encoding;
    struct tensor encoded;   // the next part, ready to be sent
    struct payload *refused; // a message that the stream had no room for
    struct block *borrowed;  // the borrowed block inside `encoded` or `refused`, or NULL
    unsigned answer_jobs;
    bool is_encoding, is_lost;

    int64_t opened_ns, round_trip_ns, trial_started_ns;
    size_t trial_bytes;
    double best_bytes_per_ns;
    bool may_grow;
    bool has_moved; // a further connection has failed
};

// Checks one answer and, unless the step is atomic, applies it.
struct answer_job {
    struct job job;
    struct sender *sender;
    handle stream;
    size_t part, message_bytes;
    struct part_answer answer;
    bool is_sound;
};

static struct averaging_context *context_of(const struct sender *sender)
{
    return sender->allreduce->context;
}

static struct group_member *reducer_of(const struct sender *sender)
{
    return &sender->allreduce->group->members[sender->member];
}

static const struct part *part_at(const struct sender *sender, size_t index)
{
    return &context_of(sender)->exchanged->parts.items[index];
}

static size_t encoded_bytes(const struct sender *sender, size_t index)
{
    return part_encoded_bytes(part_at(sender, index));
}

static struct part next_parts(const struct sender *sender)
{
    return parts_join(part_at(sender, sender->next_part), sender->next_count);
}

static bool is_bundling(const struct sender *sender)
{
    return sender->allreduce->bundles.side_by_side > 1;
}

static bool has_sent_all(const struct sender *sender)
{
    return sender->next_part == sender->end_part;
}

static void cancel_streams(struct sender *sender)
{
    sender->is_lost = true;
    for (size_t i = 0; i < sender->stream_count; i++)
        world_cancel(context_of(sender)->world, sender->streams[i]->stream);
}

void sender_drop_reducer(struct sender *sender, const char *cause)
{
    mark_if(sender->answered, MARK_REDUCER_LOST);
    allreduce_lose(sender->allreduce, sender->member, "as a reducer, ", cause);
    cancel_streams(sender);
}

// A stock or released reducer does not say why it refuses a part, and has not told its group how it cuts its tensors.
static void drop_refusing_reducer(struct sender *sender, const char *cause)
{
    struct error hinted;
    error_set(&hinted, "%s (if it still runs, check that all members have the same compression and part_size_bytes)",
              cause);
    sender_drop_reducer(sender, reducer_of(sender)->info.is_known || sender->answered ? cause : hinted.message);
}

static struct payload *write_message(struct outgoing_stream *outgoing, const struct tensor *tensor)
{
    const struct sender *sender = outgoing->sender;
    bool is_apiary = reducer_of(sender)->is_apiary;
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.weight = sender->allreduce->plan.weight;
    if (!outgoing->is_greeted) {
        fields.code = CODE_PART_FOR_AVERAGING;
        fields.group_id = proto_bytes(sender->allreduce->group->id);
        fields.is_apiary = is_apiary;
        fields.takes_mean = is_apiary && takes_mean(&context_of(sender)->options);
    }
    if (tensor && is_apiary)
        fields.part = (uint32_t)(sender->next_part - first_part_of(sender->allreduce, sender->member)) + 1;
    outgoing->is_greeted = true;
    struct payload *message = averaging_write_data(&fields, tensor);
    reducer_of(sender)->bytes_sent += message->size;
    return message;
}

// For each connection.
static size_t unanswered_limit_bytes(const struct sender *sender)
{
    if (sender->stream_count > 1)
        return sender->allreduce->plan.measured ? UNANSWERED_PLANNED_BYTES : UNANSWERED_MAX_BYTES;
    // Until the round trip is known, the first stream must not take what others could have carried.
    return sender->round_trip_ns ? UNANSWERED_MAX_BYTES : BYTES_PER_CONNECTION_MIN;
}

// NULL if no stream has room. A stock reducer may hold all answers back until the end, so its one stream has no such
// limit.
static struct outgoing_stream *emptiest_stream(const struct sender *sender)
{
    struct outgoing_stream *best = sender->streams[0];
    for (size_t i = 1; i < sender->stream_count; i++)
        if (sender->streams[i]->unanswered_bytes * best->connections <
            best->unanswered_bytes * sender->streams[i]->connections)
            best = sender->streams[i];
    size_t limit_bytes = unanswered_limit_bytes(sender) * best->connections;
    return !reducer_of(sender)->is_apiary || best->unanswered_bytes < limit_bytes ? best : NULL;
}

// Returns the stream for the next message, or NULL if none has room. It also settles how many parts that message has.
static struct outgoing_stream *choose_stream(struct sender *sender)
{
    struct outgoing_stream *outgoing = sender->chosen ? sender->chosen : emptiest_stream(sender);
    if (!outgoing || sender->next_count)
        return outgoing;
    size_t most = outgoing->connections;
    if (is_bundling(sender) && sender->stream_count == 1) {
        const struct bundle_limits *limits = &sender->allreduce->bundles;
        size_t room_bytes = unanswered_limit_bytes(sender) - outgoing->unanswered_bytes;
        most = MIN(sender->round_trip_ns ? limits->in_a_row : limits->at_first,
                   divide_up(room_bytes, context_of(sender)->options.part_bytes));
    }
    sender->chosen = is_bundling(sender) ? outgoing : NULL;
    sender->next_count =
        parts_count_joinable(part_at(sender, sender->next_part), MIN(most, sender->end_part - sender->next_part));
    return outgoing;
}

static void encode(struct job *job, struct device_queue *queue)
{
    struct sender *sender = CONTAINER_OF(job, struct sender, encoding);
    struct part part = next_parts(sender);
    sender->encoded = part_encode(&part, queue);
}

static void send_parts(struct sender *sender);

static void on_encoded(struct job *job, enum failure failure)
{
    struct sender *sender = CONTAINER_OF(job, struct sender, encoding);
    sender->is_encoding = false;
    if (!failure && !sender->encoded.data) {
        allreduce_lose(sender->allreduce, sender->allreduce->group->own, "",
                       "its device failed, or its memory ran out");
        cancel_streams(sender);
    } else if (!failure) {
        send_parts(sender);
    }
    allreduce_release(sender->allreduce);
}

// Makes the next part ready to be sent. False if a job has to encode it first.
static bool have_next_part(struct sender *sender)
{
    const struct averaging_context *context = context_of(sender);
    struct part part = next_parts(sender);
    if (!sender->encoded.data && part.codec == CODEC_NONE && !context->options.on_device && !part.is_view) {
        // No copy is needed, since the values do not change until their answer comes.
        sender->encoded = part_borrow(&part);
        sender->borrowed =
            payload_has_borrowed(sender->encoded.data) ? block_retain(sender->encoded.data->slices[0].block) : NULL;
    }
    if (sender->encoded.data)
        return true;
    size_t plain_bytes = part.count * sizeof(float);
    sender->encoding = (struct job){encode,
                                    on_encoded,
                                    "encode",
                                    .bytes = (double)(plain_bytes + part_encoded_bytes(&part)),
                                    .codec = part.codec,
                                    .coded_bytes = (double)plain_bytes,
                                    .bundled = part.joined};
    sender->is_encoding = true;
    sender->allreduce->pending++;
    averaging_compute(context, &sender->encoding);
    return false;
}

// A stream to an Apiary reducer is finished only after its last answer has come. That tells the reducer that its
// answers have arrived, so it may leave the swarm as soon as its step is done. The caller holds the all-reduce.
static void finish_streams_if_due(struct sender *sender)
{
    bool is_apiary = reducer_of(sender)->is_apiary;
    for (size_t i = 0; has_sent_all(sender) && i < sender->stream_count; i++) {
        struct outgoing_stream *outgoing = sender->streams[i];
        bool is_answered = outgoing->answered == outgoing->parts.count;
        if (outgoing->is_settled || (is_apiary && !is_answered))
            continue;
        if (!outgoing->is_finished)
            world_finish(context_of(sender)->world, outgoing->stream);
        outgoing->is_finished = true;
        outgoing->is_settled = is_answered && !outgoing->must_close;
        sender->allreduce->pending -= outgoing->is_settled;
    }
}

static void send_parts(struct sender *sender)
{
    struct world *world = context_of(sender)->world;
    struct outgoing_stream *outgoing;
    while (!sender->is_lost && !sender->is_encoding && !has_sent_all(sender) && (outgoing = choose_stream(sender))) {
        if (!sender->refused && !have_next_part(sender))
            return;
        struct payload *message = sender->refused ? sender->refused : write_message(outgoing, &sender->encoded);
        payload_release(sender->encoded.data);
        sender->encoded.data = NULL;
        struct payload *kept = outgoing->may_move ? payload_retain(message) : NULL;
        sender->refused = world_send(world, outgoing->stream, message) == SEND_FULL ? message : NULL;
        if (sender->refused) {
            payload_release(kept);
            return;
        }
        struct sent_part sent = {(uint32_t)sender->next_part, (uint32_t)sender->next_count, sender->borrowed, kept};
        *ARRAY_APPEND(outgoing->parts) = sent;
        outgoing->unanswered_bytes += sent.count * encoded_bytes(sender, sent.index);
        sender->unsent_bytes -= sent.count * encoded_bytes(sender, sent.index);
        sender->next_part += sent.count;
        sender->next_count = 0;
        sender->chosen = NULL;
        sender->borrowed = NULL;
    }
    finish_streams_if_due(sender);
}

static void run_answer_job(struct job *job, struct device_queue *queue)
{
    struct answer_job *self = CONTAINER_OF(job, struct answer_job, job);
    const struct sender *sender = self->sender;
    struct part part = parts_join(part_at(sender, self->part), 1 + self->answer.joined);
    self->is_sound =
        (reducer_of(sender)->info.is_known || !tensor_may_be_clamped(&self->answer.tensor)) &&
        (sender->allreduce->plan.staging ? part_accepts(&part, &self->answer)
                                         : part_apply(&part, queue, &self->answer, context_of(sender)->options.alpha));
}

static void on_answer_job_done(struct job *job, enum failure failure)
{
    struct answer_job *self = CONTAINER_OF(job, struct answer_job, job);
    struct sender *sender = self->sender;
    struct allreduce *allreduce = sender->allreduce;
    sender->answer_jobs--;
    if (failure || !self->is_sound) {
        struct error cause;
        describe_bad_tensor(&cause, part_at(sender, self->part), &self->answer.tensor);
        sender_drop_reducer(sender, failure ? outcome_of(failure).detail : cause.message);
    }
    allreduce->status.has_changed_values |= !allreduce->plan.staging && (self->is_sound || self->answer.is_mean);
    if (allreduce->plan.staging && self->is_sound && !failure)
        allreduce_stage(allreduce, self->part, self->answer);
    else
        payload_release(self->answer.tensor.data);
    world_grant(context_of(sender)->world, self->stream, self->message_bytes);
    free(self);
    allreduce_release(allreduce);
}

static void start_answer_job(struct outgoing_stream *outgoing, size_t part, struct part_answer answer,
                             size_t message_bytes)
{
    struct sender *sender = outgoing->sender;
    struct answer_job *self = NEW(struct answer_job);
    *self = (struct answer_job){
        {run_answer_job, on_answer_job_done, "add delta"}, sender, outgoing->stream, part, message_bytes, answer};
    sender->answer_jobs++;
    sender->allreduce->pending++;
    if (!sender->allreduce->plan.staging) {
        answer_add_cost(&self->job, part_at(sender, part), &answer);
        averaging_compute(context_of(sender), &self->job);
        return;
    }
    self->job.name = "check answer";
    struct part answered = parts_join(part_at(sender, part), 1 + answer.joined);
    answer_set_check_cost(&self->job, &answered, &answer);
    world_compute(context_of(sender)->world, &self->job);
}

static void open_streams(struct sender *sender, size_t wanted);

static void take_round_trip(struct sender *sender)
{
    sender->trial_started_ns = world_now_ns(context_of(sender)->world);
    sender->round_trip_ns = MAX(sender->trial_started_ns - sender->opened_ns, 1);
    sender->may_grow = context_of(sender)->options.connections == 0 && !sender->allreduce->plan.measured &&
                       sender->round_trip_ns > NEAR_NS;
    if (sender->may_grow)
        open_streams(sender, MIN((size_t)(sender->round_trip_ns / ROUND_TRIP_PER_CONNECTION_NS),
                                 sender->unsent_bytes / BYTES_PER_CONNECTION_MIN));
}

static void consider_growing(struct sender *sender, size_t answered_bytes)
{
    int64_t now_ns = world_now_ns(context_of(sender)->world), trial_ns = now_ns - sender->trial_started_ns;
    sender->trial_bytes += answered_bytes;
    if (!sender->may_grow || trial_ns < TRIAL_ROUND_TRIPS * sender->round_trip_ns)
        return;
    double bytes_per_ns = (double)sender->trial_bytes / (double)trial_ns;
    sender->may_grow = bytes_per_ns > GAIN_MIN * sender->best_bytes_per_ns;
    sender->best_bytes_per_ns = bytes_per_ns;
    sender->trial_started_ns = now_ns;
    sender->trial_bytes = 0;
    mark_if(sender->may_grow, MARK_MORE_CONNECTIONS);
    if (sender->may_grow)
        open_streams(sender, MIN(2 * sender->connection_count, sender->unsent_bytes / BYTES_PER_CONNECTION_MIN));
}

// The reducer that answers last is blamed for the time since the one before it.
static void note_last_answer(struct sender *sender)
{
    struct allreduce *allreduce = sender->allreduce;
    size_t others = 0, unfinished = 0;
    for (size_t i = 0; i < allreduce->group->count; i++) {
        const struct sender *other = allreduce->members[i].sender;
        others += other && other != sender;
        unfinished += other && sender_progress(other) < 1;
    }
    if (others)
        monitor_blame(allreduce, sender->member, unfinished ? world_now_ns(context_of(sender)->world) : 0);
}

static void take_answer(struct outgoing_stream *outgoing, const Pb__AveragingData *fields, struct tensor tensor,
                        size_t message_bytes)
{
    struct sender *sender = outgoing->sender;
    struct allreduce *allreduce = sender->allreduce;
    struct sent_part sent = outgoing->parts.items[outgoing->answered++];
    outgoing->must_close |= sent.borrowed && !block_is_exclusive(sent.borrowed);
    block_release(sent.borrowed);
    outgoing->unanswered_bytes -= sent.count * encoded_bytes(sender, sent.index);
    if (fields->missing && fields->missing <= allreduce->group->count && !allreduce->plan.staging)
        group_lose(allreduce->group, fields->missing - 1, "the reducer %s went on without it",
                   peer_id_to_text(&reducer_of(sender)->peer).text);
    start_answer_job(outgoing, sent.index, (struct part_answer){tensor, fields->is_mean, sent.count - 1},
                     message_bytes);
    sender->answered += sent.count;
    if (sender->answered == sender->part_count)
        note_last_answer(sender);
    consider_growing(sender, message_bytes);
}

// The first one answers the greeting. Later ones are echoed, so that the reducer can tell that this peer is alive.
static void take_keepalive(struct outgoing_stream *outgoing)
{
    if (!outgoing->sender->round_trip_ns)
        take_round_trip(outgoing->sender);
    else
        averaging_show_life(context_of(outgoing->sender)->world, outgoing->stream);
}

static void drop_kept_messages(struct outgoing_stream *outgoing)
{
    outgoing->may_move = false;
    for (size_t i = 0; i < outgoing->parts.count; i++) {
        payload_release(outgoing->parts.items[i].message);
        outgoing->parts.items[i].message = NULL;
    }
}

static void on_message(void *context, struct payload *message)
{
    struct outgoing_stream *outgoing = context;
    struct sender *sender = outgoing->sender;
    if (outgoing->is_settled)
        return;
    struct allreduce *allreduce = sender->allreduce;
    struct arena arena = {0};
    struct tensor tensor;
    const Pb__AveragingData *fields = averaging_read_data(message, &tensor, &arena);
    allreduce->pending++;
    if (outgoing->answered == 0)
        drop_kept_messages(outgoing);
    monitor_hear(allreduce, sender->member);
    if (message->size == 0) {
        if (reducer_of(sender)->is_apiary)
            take_keepalive(outgoing);
    } else if (fields && fields->code == CODE_AVERAGED_PART && tensor.data &&
               outgoing->answered < outgoing->parts.count) {
        take_answer(outgoing, fields, tensor, message->size);
    } else {
        drop_refusing_reducer(sender, fields ? averaging_code_text(fields->code) : "it sent a malformed message");
        payload_release(tensor.data);
    }
    arena_free(&arena);
    send_parts(sender);
    allreduce_release(allreduce);
}

static void on_writable(void *context)
{
    struct outgoing_stream *outgoing = context;
    if (outgoing->is_settled)
        return;
    struct allreduce *allreduce = outgoing->sender->allreduce;
    allreduce->pending++;
    send_parts(outgoing->sender);
    allreduce_release(allreduce);
}

static void stream_free(struct outgoing_stream *outgoing)
{
    for (size_t i = outgoing->answered; i < outgoing->parts.count; i++)
        block_release(outgoing->parts.items[i].borrowed);
    drop_kept_messages(outgoing);
    free(outgoing->parts.items);
    free(outgoing);
}

static void connect_stream(struct outgoing_stream *outgoing, unsigned connection);

// A further connection may fail where the first works: on a full link, or at the reducer's limit. The reducer has seen
// none of its parts, so they go again over the first. They keep a stream of their own: answers come in order, and
// behind later parts they could wait for ever.
static void move_to_first_connection(struct outgoing_stream *outgoing)
{
    struct sender *sender = outgoing->sender;
    mark_reached(MARK_CONNECTION_GIVEN_UP);
    sender->may_grow = false;
    sender->has_moved = true;
    outgoing->is_closed = outgoing->is_settled = outgoing->is_greeted = outgoing->is_finished = false;
    connect_stream(outgoing, 0);
    for (size_t i = 0; i < outgoing->parts.count && !sender->is_lost; i++) {
        struct payload *message = outgoing->parts.items[i].message;
        if (world_send(context_of(sender)->world, outgoing->stream, payload_retain(message)) == SEND_FULL) {
            payload_release(message);
            sender_drop_reducer(sender, "a further connection to it failed");
        }
    }
    send_parts(sender);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct outgoing_stream *outgoing = context;
    struct sender *sender = outgoing->sender;
    bool was_settled = outgoing->is_settled;
    outgoing->is_closed = outgoing->is_settled = true;
    if (!sender)
        stream_free(outgoing);
    if (!sender || was_settled)
        return;
    if (outgoing->may_move && !sender->is_lost &&
        (outcome.failure == FAILURE_UNREACHABLE || outcome.failure == FAILURE_REFUSED))
        move_to_first_connection(outgoing);
    else if (!sender->is_lost && (outgoing->answered < outgoing->parts.count || !outgoing->is_finished))
        drop_refusing_reducer(sender, outcome.failure ? outcome.detail : "it ended before it had answered all parts");
    allreduce_release(sender->allreduce);
}

// A stream to an Apiary reducer starts with a greeting, a message without a part, whose answer gives the round trip.
// The monitor watches the reducer, so the streams need no timeout of their own.
static void connect_stream(struct outgoing_stream *outgoing, unsigned connection)
{
    static const struct stream_events EVENTS = {.message = on_message, .writable = on_writable, .closed = on_closed};
    struct sender *sender = outgoing->sender;
    const struct averaging_context *context = context_of(sender);
    struct stream_reader reader = {&EVENTS, outgoing, UNANSWERED_MAX_BYTES * outgoing->connections, NEVER_NS,
                                   connection};
    if (is_bundling(sender))
        reader.bundle = (struct stream_bundle){outgoing->connections, (uint32_t)context->options.part_bytes};
    outgoing->may_move = connection > 0;
    outgoing->stream = world_open(context->world, &reducer_of(sender)->peer, context->reduce_handler, &reader);
    sender->allreduce->pending++;
    if (reducer_of(sender)->is_apiary)
        world_send(context->world, outgoing->stream, write_message(outgoing, NULL));
}

static void open_streams(struct sender *sender, size_t wanted)
{
    struct allreduce_status *status = &sender->allreduce->status;
    while (sender->connection_count < MIN(wanted, CONNECTIONS_MAX) && !has_sent_all(sender) && !sender->is_lost) {
        struct outgoing_stream *outgoing = sender->streams[sender->stream_count++] = NEW(struct outgoing_stream);
        // The usual connection has a stream of its own, and the others are shared out evenly.
        size_t first = sender->connection_count, left = first ? MIN(wanted, CONNECTIONS_MAX) - first : 1;
        outgoing->sender = sender;
        outgoing->connections = (unsigned)divide_up(left, divide_up(left, sender->allreduce->bundles.side_by_side));
        sender->connection_count += outgoing->connections;
        connect_stream(outgoing, (unsigned)first);
    }
    status->most_connections = MAX(status->most_connections, (unsigned)sender->connection_count);
}

// It begins with what the plan asks for, or with what the step before has found.
static size_t first_connection_count(struct sender *sender)
{
    const struct allreduce *allreduce = sender->allreduce;
    const struct network_memory *network = &allreduce->context->network;
    if (!reducer_of(sender)->is_apiary)
        return 1;
    if (allreduce->context->options.connections)
        return allreduce->context->options.connections;
    if (allreduce->plan.measured)
        return step_plan_connections(allreduce->plan.measured, allreduce->group->own, sender->member);
    size_t count = 1;
    for (size_t i = 0; i < network->connections.count; i++) {
        const struct connection_count *known = &network->connections.items[i];
        if (peer_id_equal(&known->peer, &reducer_of(sender)->peer)) {
            count = known->count;
            sender->best_bytes_per_ns = known->bytes_per_ns;
        }
    }
    return MIN(count, sender->part_count / PARTS_PER_CONNECTION_MIN);
}

struct sender *sender_start(struct allreduce *allreduce, size_t member)
{
    struct sender *sender = NEW(struct sender);
    *sender = (struct sender){allreduce, member, first_part_of(allreduce, member), allreduce->plan.ends[member],
                              .opened_ns = world_now_ns(allreduce->context->world)};
    for (size_t part = sender->next_part; part < sender->end_part; part++)
        sender->unsent_bytes += encoded_bytes(sender, part);
    sender->part_count = sender->end_part - sender->next_part;
    open_streams(sender, MAX(MIN(first_connection_count(sender), sender->part_count), 1));
    send_parts(sender);
    return sender;
}

bool sender_is_waiting(const struct sender *sender)
{
    bool is_waiting = false;
    for (size_t i = 0; i < sender->stream_count; i++)
        is_waiting |= !sender->streams[i]->is_settled;
    // While this peer's own jobs hold the credit, nothing can come.
    return is_waiting && !sender->is_lost && !sender->answer_jobs;
}

double sender_progress(const struct sender *sender)
{
    return (double)sender->answered / (double)sender->part_count;
}

void sender_free(struct sender *sender)
{
    if (sender->stream_count > 1 && !sender->has_moved)
        *ARRAY_APPEND(context_of(sender)->network.connections) =
            (struct connection_count){reducer_of(sender)->peer, sender->connection_count, sender->best_bytes_per_ns};
    for (size_t i = 0; i < sender->stream_count; i++) {
        struct outgoing_stream *outgoing = sender->streams[i];
        outgoing->sender = NULL;
        if (outgoing->is_closed)
            stream_free(outgoing);
        else
            averaging_cancel_later(context_of(sender)->world, outgoing->stream);
    }
    payload_release(sender->encoded.data);
    payload_release(sender->refused);
    block_release(sender->borrowed);
    free(sender);
}

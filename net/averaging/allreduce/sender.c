// A sender sends this peer's parts to one reducer, and applies the answers. To an Apiary reducer it may use several
// connections, each with one stream, since one TCP window fills only a fraction of a long path.
#include "net/averaging/allreduce/internal.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// The most that may be unanswered on one stream to an Apiary reducer. It is more than a TCP window, and less than the
// stream's own window.
#define UNANSWERED_MAX_BYTES (6 * MIB)
// A stock reducer gives no sign of life while it waits for others.
#define STOCK_SILENCE_FACTOR 6
// Below this round trip, one window fills any link.
#define NEAR_NS (10 * NS_PER_MS)
// A sender starts with one connection for each 10 ms of the round trip. With common windows, that is about 2 Gbit/s.
#define ROUND_TRIP_PER_CONNECTION_NS (10 * NS_PER_MS)
// A connection that carried less would end within slow start.
#define BYTES_PER_CONNECTION_MIN (2 * MIB)
// After that, the connections double for as long as a trial of so many round trips raises the rate by this factor.
#define TRIAL_ROUND_TRIPS 12
#define GAIN_MIN 1.25

struct sent_part {
    uint32_t index;
    struct block *borrowed; // lends the part's own values until the answer has come; NULL if a copy was sent
};

struct outgoing_stream {
    struct sender *sender; // NULL once the all-reduce has ended; the stream then frees itself when it closes
    handle stream;
    ARRAY(struct sent_part) parts; // in the order sent, which is that of the answers
    size_t answered, unanswered_bytes;
    bool is_greeted, is_finished, is_settled, is_closed; // the all-reduce does not wait for a settled stream
    bool must_close; // the world may still read an answered part's values, so only closing settles this stream
};

struct sender {
    struct allreduce *allreduce;
    size_t member, next_part, end_part, unsent_bytes;
    struct outgoing_stream *streams[CONNECTIONS_MAX];
    size_t stream_count;
    struct job encoding;
    struct tensor encoded;   // next_part, ready to be sent
    struct payload *refused; // a message that the stream had no room for
    struct block *borrowed;  // the borrowed block inside `encoded` or `refused`, or NULL
    bool is_encoding, is_lost;

    int64_t opened_ns, round_trip_ns, trial_started_ns;
    size_t trial_bytes;
    double best_bytes_per_ns;
    bool may_grow;
};

struct addition {
    struct job job;
    struct sender *sender;
    handle stream;
    const struct part *part;
    struct tensor delta;
    size_t message_bytes;
    bool is_mean, added;
};

static struct averaging_context *context_of(const struct sender *sender)
{
    return sender->allreduce->context;
}

static bool goes_to_apiary(const struct sender *sender)
{
    return sender->allreduce->group->members[sender->member].is_apiary;
}

static size_t encoded_bytes(const struct sender *sender, size_t part)
{
    size_t count = context_of(sender)->tensors.parts.items[part].count;
    return codec_bytes(context_of(sender)->options.codec, count, count);
}

void sender_drop_reducer(struct sender *sender, const char *cause)
{
    mark_if(sender->streams[0]->answered, MARK_REDUCER_LOST);
    sender->is_lost = true;
    allreduce_lose(sender->allreduce, sender->member, "as a reducer, %s", cause);
    for (size_t i = 0; i < sender->stream_count; i++)
        world_cancel(context_of(sender)->world, sender->streams[i]->stream);
}

static struct payload *write_message(struct outgoing_stream *outgoing, const struct tensor *tensor)
{
    const struct sender *sender = outgoing->sender;
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.weight = sender->allreduce->weight;
    if (!outgoing->is_greeted) {
        fields.code = CODE_PART_FOR_AVERAGING;
        fields.group_id = proto_bytes(sender->allreduce->group->id);
        fields.is_apiary = goes_to_apiary(sender);
        fields.takes_mean = goes_to_apiary(sender) && takes_mean(&context_of(sender)->options);
    }
    if (tensor && goes_to_apiary(sender))
        fields.part = (uint32_t)(sender->next_part - first_part_of(sender->allreduce, sender->member)) + 1;
    outgoing->is_greeted = true;
    struct payload *message = averaging_write_data(&fields, tensor);
    sender->allreduce->group->members[sender->member].bytes_sent += message->size;
    return message;
}

// NULL if no stream has room. A stock reducer may hold all answers back until the end, so its one stream has no such
// limit.
static struct outgoing_stream *emptiest_stream(const struct sender *sender)
{
    struct outgoing_stream *best = sender->streams[0];
    for (size_t i = 1; i < sender->stream_count; i++)
        best = sender->streams[i]->unanswered_bytes < best->unanswered_bytes ? sender->streams[i] : best;
    // Until the round trip is known, the first stream must not take what others could have carried.
    size_t limit_bytes =
        sender->round_trip_ns || sender->stream_count > 1 ? UNANSWERED_MAX_BYTES : BYTES_PER_CONNECTION_MIN;
    return !goes_to_apiary(sender) || best->unanswered_bytes < limit_bytes ? best : NULL;
}

static void encode(struct job *job, struct device_queue *queue)
{
    struct sender *sender = CONTAINER_OF(job, struct sender, encoding);
    sender->encoded = part_encode(&context_of(sender)->tensors.parts.items[sender->next_part], queue,
                                  context_of(sender)->options.codec);
}

static void send_parts(struct sender *sender);

static void on_encoded(struct job *job, enum failure failure)
{
    struct sender *sender = CONTAINER_OF(job, struct sender, encoding);
    sender->is_encoding = false;
    if (!failure && !sender->encoded.data)
        sender_drop_reducer(sender, "it was sent too little, since this peer's device failed");
    else if (!failure)
        send_parts(sender);
    allreduce_release(sender->allreduce);
}

// Makes the next part ready to be sent. False if a job has to encode it first.
static bool have_next_part(struct sender *sender)
{
    const struct averaging_context *context = context_of(sender);
    const struct part *part = &context->tensors.parts.items[sender->next_part];
    if (!sender->encoded.data && context->options.codec == CODEC_NONE && !context->options.on_device) {
        // No copy is needed, since the values do not change until their answer comes.
        sender->encoded = part_borrow(part);
        sender->borrowed =
            payload_has_borrowed(sender->encoded.data) ? block_retain(sender->encoded.data->slices[0].block) : NULL;
    }
    if (sender->encoded.data)
        return true;
    double bytes = (double)(part->count * sizeof(float) + encoded_bytes(sender, sender->next_part));
    sender->encoding = (struct job){encode,
                                    on_encoded,
                                    "encode",
                                    .bytes = bytes,
                                    .codec = context->options.codec,
                                    .coded_bytes = (double)(part->count * sizeof(float))};
    sender->is_encoding = true;
    sender->allreduce->pending++;
    averaging_compute(context, &sender->encoding);
    return false;
}

// A stream to an Apiary reducer is finished only after its last answer has come. That tells the reducer that its
// answers have arrived, so it may leave the swarm as soon as its step is done.
static void finish_if_due(struct outgoing_stream *outgoing)
{
    struct sender *sender = outgoing->sender;
    bool is_answered = outgoing->answered == outgoing->parts.count;
    if (sender->next_part < sender->end_part || outgoing->is_settled || (goes_to_apiary(sender) && !is_answered))
        return;
    if (!outgoing->is_finished)
        world_finish(context_of(sender)->world, outgoing->stream);
    outgoing->is_finished = true;
    outgoing->is_settled = is_answered && !outgoing->must_close;
    sender->allreduce->pending -= outgoing->is_settled; // never to 0, since another stream or a job is still at work
}

static void send_parts(struct sender *sender)
{
    struct world *world = context_of(sender)->world;
    struct outgoing_stream *outgoing;
    while (!sender->is_lost && !sender->is_encoding && sender->next_part < sender->end_part &&
           (outgoing = emptiest_stream(sender))) {
        if (!sender->refused && !have_next_part(sender))
            return;
        struct payload *message = sender->refused ? sender->refused : write_message(outgoing, &sender->encoded);
        payload_release(sender->encoded.data);
        sender->encoded.data = NULL;
        sender->refused = world_send(world, outgoing->stream, message) == SEND_FULL ? message : NULL;
        if (sender->refused)
            return;
        outgoing->unanswered_bytes += encoded_bytes(sender, sender->next_part);
        sender->unsent_bytes -= encoded_bytes(sender, sender->next_part);
        *ARRAY_APPEND(outgoing->parts) = (struct sent_part){(uint32_t)sender->next_part++, sender->borrowed};
        sender->borrowed = NULL;
        for (size_t i = 0; sender->next_part == sender->end_part && i < sender->stream_count; i++)
            finish_if_due(sender->streams[i]);
    }
}

static void add_delta(struct job *job, struct device_queue *queue)
{
    struct addition *addition = CONTAINER_OF(job, struct addition, job);
    addition->added = addition->is_mean ? part_replace(addition->part, &addition->delta)
                                        : part_add(addition->part, queue, &addition->delta,
                                                   context_of(addition->sender)->options.alpha);
}

static void on_added(struct job *job, enum failure failure)
{
    struct addition *addition = CONTAINER_OF(job, struct addition, job);
    struct sender *sender = addition->sender;
    sender->allreduce->has_changed_values |= addition->added || addition->is_mean;
    if (!addition->added)
        sender_drop_reducer(sender, failure ? outcome_of(failure).detail
                                            : "it sent a delta of the wrong size, or one that is not finite");
    world_grant(context_of(sender)->world, addition->stream, addition->message_bytes);
    payload_release(addition->delta.data);
    free(addition);
    allreduce_release(sender->allreduce);
}

static void open_streams(struct sender *sender, size_t wanted);

static void take_round_trip(struct sender *sender)
{
    sender->trial_started_ns = world_now_ns(context_of(sender)->world);
    sender->round_trip_ns = MAX(sender->trial_started_ns - sender->opened_ns, 1);
    sender->may_grow = context_of(sender)->options.connections == 0 && sender->round_trip_ns > NEAR_NS;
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
        open_streams(sender, MIN(2 * sender->stream_count, sender->unsent_bytes / BYTES_PER_CONNECTION_MIN));
}

static void take_delta(struct outgoing_stream *outgoing, const Pb__AveragingData *fields, struct tensor delta,
                       size_t message_bytes)
{
    struct sender *sender = outgoing->sender;
    struct allreduce *allreduce = sender->allreduce;
    struct sent_part *sent = &outgoing->parts.items[outgoing->answered++];
    size_t index = sent->index;
    outgoing->must_close |= sent->borrowed && !block_is_exclusive(sent->borrowed);
    block_release(sent->borrowed);
    const struct part *part = &allreduce->context->tensors.parts.items[index];
    struct addition *addition = NEW(struct addition);
    *addition = (struct addition){
        {add_delta, on_added, "add delta",
         .bytes = (double)((fields->is_mean ? 1 : 2) * part->count * sizeof(float) + message_bytes),
         .codec = allreduce->context->options.codec, .coded_bytes = (double)(part->count * sizeof(float))},
        sender,
        outgoing->stream,
        part,
        delta,
        message_bytes,
        fields->is_mean};
    outgoing->unanswered_bytes -= encoded_bytes(sender, index);
    if (fields->missing && fields->missing <= allreduce->group->count)
        allreduce_lose(allreduce, fields->missing - 1, "the reducer %s went on without it",
                       peer_id_to_text(&allreduce->group->members[sender->member].peer).text);
    allreduce->pending++;
    averaging_compute(allreduce->context, &addition->job);
    consider_growing(sender, message_bytes);
    finish_if_due(outgoing);
}

// The first one answers the greeting. Later ones are echoed, so that the reducer can tell that this peer is alive.
static void take_sign_of_life(struct outgoing_stream *outgoing)
{
    if (!outgoing->sender->round_trip_ns)
        take_round_trip(outgoing->sender);
    else
        averaging_show_life(context_of(outgoing->sender)->world, outgoing->stream);
}

static void on_message(void *context, struct payload *message)
{
    struct outgoing_stream *outgoing = context;
    struct sender *sender = outgoing->sender;
    if (outgoing->is_settled)
        return;
    struct arena arena = {0};
    struct tensor delta;
    const Pb__AveragingData *fields = averaging_read_data(message, &delta, &arena);
    if (message->size == 0) {
        if (goes_to_apiary(sender))
            take_sign_of_life(outgoing);
    } else if (fields && fields->code == CODE_AVERAGED_PART && delta.data &&
               outgoing->answered < outgoing->parts.count &&
               (!fields->is_mean || takes_mean(&context_of(sender)->options))) {
        take_delta(outgoing, fields, delta, message->size);
    } else {
        sender_drop_reducer(sender, fields ? averaging_code_text(fields->code) : "it sent a malformed message");
        payload_release(delta.data);
    }
    arena_free(&arena);
    send_parts(sender);
}

static void on_writable(void *context)
{
    struct outgoing_stream *outgoing = context;
    if (!outgoing->is_settled)
        send_parts(outgoing->sender);
}

static void stream_free(struct outgoing_stream *outgoing)
{
    for (size_t i = outgoing->answered; i < outgoing->parts.count; i++)
        block_release(outgoing->parts.items[i].borrowed);
    free(outgoing->parts.items);
    free(outgoing);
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
    if (outgoing->answered < outgoing->parts.count || sender->next_part < sender->end_part)
        sender_drop_reducer(sender, outcome.failure == FAILURE_TIMEOUT ? "it fell silent"
                                    : outcome.failure                  ? outcome.detail
                                                                       : "it ended before it had answered all parts");
    allreduce_release(sender->allreduce);
}

// A stream to an Apiary reducer starts with a greeting, a message without a part, whose answer gives the round trip.
static void open_streams(struct sender *sender, size_t wanted)
{
    static const struct stream_events EVENTS = {.message = on_message, .writable = on_writable, .closed = on_closed};
    struct allreduce *allreduce = sender->allreduce;
    const struct averaging_context *context = allreduce->context;
    int64_t silence_ns = MIN(context->options.silence_ns, INT64_MAX / STOCK_SILENCE_FACTOR) *
                         (goes_to_apiary(sender) ? 1 : STOCK_SILENCE_FACTOR);
    while (sender->stream_count < MIN(wanted, CONNECTIONS_MAX) && sender->next_part < sender->end_part &&
           !sender->is_lost) {
        struct outgoing_stream *outgoing = sender->streams[sender->stream_count] = NEW(struct outgoing_stream);
        outgoing->sender = sender;
        outgoing->stream =
            world_open(context->world, &allreduce->group->members[sender->member].peer, context->reduce_handler,
                       &(struct stream_reader){&EVENTS, outgoing, UNANSWERED_MAX_BYTES, silence_ns,
                                               (unsigned)sender->stream_count++});
        allreduce->pending++;
        if (goes_to_apiary(sender))
            world_send(context->world, outgoing->stream, write_message(outgoing, NULL));
    }
    allreduce->report.most_connections = MAX(allreduce->report.most_connections, (unsigned)sender->stream_count);
}

struct sender *sender_start(struct allreduce *allreduce, size_t member)
{
    struct sender *sender = NEW(struct sender);
    *sender = (struct sender){allreduce, member, first_part_of(allreduce, member), allreduce->ends[member],
                              .opened_ns = world_now_ns(allreduce->context->world)};
    for (size_t part = sender->next_part; part < sender->end_part; part++)
        sender->unsent_bytes += encoded_bytes(sender, part);
    open_streams(sender,
                 goes_to_apiary(sender)
                     ? MAX(MIN(allreduce->context->options.connections, sender->end_part - sender->next_part), 1)
                     : 1);
    send_parts(sender);
    return sender;
}

void sender_free(struct sender *sender)
{
    for (size_t i = 0; i < sender->stream_count; i++) {
        sender->streams[i]->sender = NULL;
        if (sender->streams[i]->is_closed)
            stream_free(sender->streams[i]);
    }
    payload_release(sender->encoded.data);
    payload_release(sender->refused);
    block_release(sender->borrowed);
    free(sender);
}

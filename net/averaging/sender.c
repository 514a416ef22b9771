// A link sends this peer's parts to one reducer and adds the deltas that come back. To an Apiary reducer it may use
// several connections, each with a stream, since one TCP window fills only a fraction of a long path.
#include "net/averaging/allreduce.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// Unanswered, on one stream to an Apiary reducer: more than a TCP window, and less than a stream's.
#define LANE_BYTES (6 * MIB)
// A stock reducer gives no sign of life while it waits for others.
#define STOCK_SILENCE_FACTOR 6
// Below this round trip, one window fills any link.
#define NEAR_NS (10 * NS_PER_MS)
// At first there is a connection for each of these in the round trip: with common windows, about 2 Gbit/s in all.
#define ROUND_TRIP_PER_LANE_NS (10 * NS_PER_MS)
// A connection that carried less would end within slow start.
#define BYTES_PER_LANE_MIN (2 * MIB)
// After that they double while this many round trips show that much of a gain.
#define TRIAL_ROUND_TRIPS 12
#define GAIN_MIN 1.25

struct sent_part {
    uint32_t index;
    struct block *borrowed; // over the part's own values, until the answer has come; NULL if a copy was sent
};

struct lane_stream {
    struct link *link; // NULL once the all-reduce has ended; then it frees itself as it closes
    handle stream;
    ARRAY(struct sent_part) parts; // in the order sent, which is that of the answers
    size_t answered, unanswered_bytes;
    bool is_greeted, is_finished, is_settled, is_closed; // a settled one is no longer waited for
    bool must_close; // before it is settled, since the world may still read a part that has been answered
};

struct link {
    struct allreduce *allreduce;
    size_t member, next_part, end_part, unsent_bytes;
    struct lane_stream *lanes[CONNECTIONS_MAX];
    size_t lane_count;
    struct job encoding;
    struct tensor encoded;   // of next_part
    struct payload *refused; // for want of room
    struct block *borrowed;  // that those two refer to, or NULL
    bool is_encoding, is_lost;

    int64_t opened_ns, round_trip_ns, trial_started_ns;
    size_t trial_bytes;
    double best_bytes_per_ns;
    bool may_grow;
};

struct addition {
    struct job job;
    struct link *link;
    handle stream;
    const struct part *part;
    struct tensor delta;
    size_t message_bytes;
    bool is_mean, added;
};

static struct averager *averager_of(const struct link *link)
{
    return link->allreduce->averager;
}

static bool goes_to_apiary(const struct link *link)
{
    return link->allreduce->group->members[link->member].is_apiary;
}

static size_t encoded_bytes(const struct link *link, size_t part)
{
    size_t count = averager_of(link)->parts.items[part].count;
    return codec_bytes(averager_of(link)->options.codec, count, count);
}

void link_lose(struct link *link, const char *cause)
{
    mark_if(link->lanes[0]->answered, MARK_REDUCER_LOST);
    link->is_lost = true;
    allreduce_lose(link->allreduce, link->member, "as a reducer, %s", cause);
    for (size_t i = 0; i < link->lane_count; i++)
        world_cancel(averager_of(link)->world, link->lanes[i]->stream);
}

static struct payload *write_message(struct lane_stream *lane, const struct tensor *tensor)
{
    const struct link *link = lane->link;
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.weight = link->allreduce->weight;
    if (!lane->is_greeted) {
        fields.code = CODE_PART_FOR_AVERAGING;
        fields.group_id = proto_bytes(link->allreduce->group->id);
        fields.is_apiary = goes_to_apiary(link);
        fields.takes_mean = goes_to_apiary(link) && takes_mean(averager_of(link));
    }
    if (tensor && goes_to_apiary(link))
        fields.part = (uint32_t)(link->next_part - first_part_of(link->allreduce, link->member)) + 1;
    lane->is_greeted = true;
    struct payload *message = averaging_write_data(&fields, tensor);
    link->allreduce->group->members[link->member].bytes_sent += message->size;
    return message;
}

// NULL if none has room. A stock reducer may hold all answers back until the end, so its one stream has no such limit.
static struct lane_stream *emptiest_lane(const struct link *link)
{
    struct lane_stream *best = link->lanes[0];
    for (size_t i = 1; i < link->lane_count; i++)
        best = link->lanes[i]->unanswered_bytes < best->unanswered_bytes ? link->lanes[i] : best;
    // Until the round trip is known, the first stream must not take what others could have carried.
    size_t limit_bytes = link->round_trip_ns || link->lane_count > 1 ? LANE_BYTES : BYTES_PER_LANE_MIN;
    return !goes_to_apiary(link) || best->unanswered_bytes < limit_bytes ? best : NULL;
}

static void encode(struct job *job, struct device_queue *queue)
{
    struct link *link = CONTAINER_OF(job, struct link, encoding);
    link->encoded =
        part_encode(&averager_of(link)->parts.items[link->next_part], queue, averager_of(link)->options.codec);
}

static void pump(struct link *link);

static void on_encoded(struct job *job, enum failure failure)
{
    struct link *link = CONTAINER_OF(job, struct link, encoding);
    link->is_encoding = false;
    if (!failure && !link->encoded.data)
        link_lose(link, "it was sent too little, since this peer's device failed");
    else if (!failure)
        pump(link);
    allreduce_end_task(link->allreduce);
}

// False while it is being encoded.
static bool have_next_part(struct link *link)
{
    const struct averager *averager = averager_of(link);
    const struct part *part = &averager->parts.items[link->next_part];
    if (!link->encoded.data && averager->options.codec == CODEC_NONE && !averager->options.on_device) {
        // The values do not change until their delta comes.
        link->encoded = part_borrow(part);
        link->borrowed =
            payload_has_borrowed(link->encoded.data) ? block_retain(link->encoded.data->slices[0].block) : NULL;
    }
    if (link->encoded.data)
        return true;
    double bytes = (double)(part->count * sizeof(float) + encoded_bytes(link, link->next_part));
    link->encoding = (struct job){encode,
                                  on_encoded,
                                  "encode",
                                  .bytes = bytes,
                                  .codec = averager->options.codec,
                                  .coded_bytes = (double)(part->count * sizeof(float))};
    link->is_encoding = true;
    link->allreduce->tasks++;
    averager_compute(averager, &link->encoding);
    return false;
}

// An Apiary reducer gets the end only after its last answer has come, so it may leave the swarm as soon as it is done.
static void finish_if_due(struct lane_stream *lane)
{
    struct link *link = lane->link;
    bool is_answered = lane->answered == lane->parts.count;
    if (link->next_part < link->end_part || lane->is_settled || (goes_to_apiary(link) && !is_answered))
        return;
    if (!lane->is_finished)
        world_finish(averager_of(link)->world, lane->stream);
    lane->is_finished = true;
    lane->is_settled = is_answered && !lane->must_close;
    link->allreduce->tasks -= lane->is_settled; // never the last: another stream or a job is still at work
}

static void pump(struct link *link)
{
    struct world *world = averager_of(link)->world;
    struct lane_stream *lane;
    while (!link->is_lost && !link->is_encoding && link->next_part < link->end_part && (lane = emptiest_lane(link))) {
        if (!link->refused && !have_next_part(link))
            return;
        struct payload *message = link->refused ? link->refused : write_message(lane, &link->encoded);
        payload_release(link->encoded.data);
        link->encoded.data = NULL;
        link->refused = world_send(world, lane->stream, message) == SEND_FULL ? message : NULL;
        if (link->refused)
            return;
        lane->unanswered_bytes += encoded_bytes(link, link->next_part);
        link->unsent_bytes -= encoded_bytes(link, link->next_part);
        *ARRAY_APPEND(lane->parts) = (struct sent_part){(uint32_t)link->next_part++, link->borrowed};
        link->borrowed = NULL;
        for (size_t i = 0; link->next_part == link->end_part && i < link->lane_count; i++)
            finish_if_due(link->lanes[i]);
    }
}

static void add_delta(struct job *job, struct device_queue *queue)
{
    struct addition *addition = CONTAINER_OF(job, struct addition, job);
    addition->added = addition->is_mean ? part_replace(addition->part, &addition->delta)
                                        : part_add(addition->part, queue, &addition->delta,
                                                   averager_of(addition->link)->options.alpha);
}

static void on_added(struct job *job, enum failure failure)
{
    struct addition *addition = CONTAINER_OF(job, struct addition, job);
    struct link *link = addition->link;
    link->allreduce->has_changed |= addition->added || addition->is_mean;
    if (!addition->added)
        link_lose(link, failure ? outcome_of(failure).detail
                                : "it sent a delta of the wrong size, or one that is not finite");
    world_grant(averager_of(link)->world, addition->stream, addition->message_bytes);
    payload_release(addition->delta.data);
    free(addition);
    allreduce_end_task(link->allreduce);
}

static void open_lanes(struct link *link, size_t wanted);

static void take_round_trip(struct link *link)
{
    link->trial_started_ns = world_now_ns(averager_of(link)->world);
    link->round_trip_ns = MAX(link->trial_started_ns - link->opened_ns, 1);
    link->may_grow = averager_of(link)->options.connections == 0 && link->round_trip_ns > NEAR_NS;
    if (link->may_grow)
        open_lanes(
            link, MIN((size_t)(link->round_trip_ns / ROUND_TRIP_PER_LANE_NS), link->unsent_bytes / BYTES_PER_LANE_MIN));
}

static void consider_growing(struct link *link, size_t answered_bytes)
{
    int64_t now_ns = world_now_ns(averager_of(link)->world), trial_ns = now_ns - link->trial_started_ns;
    link->trial_bytes += answered_bytes;
    if (!link->may_grow || trial_ns < TRIAL_ROUND_TRIPS * link->round_trip_ns)
        return;
    double bytes_per_ns = (double)link->trial_bytes / (double)trial_ns;
    link->may_grow = bytes_per_ns > GAIN_MIN * link->best_bytes_per_ns;
    link->best_bytes_per_ns = bytes_per_ns;
    link->trial_started_ns = now_ns;
    link->trial_bytes = 0;
    mark_if(link->may_grow, MARK_MORE_CONNECTIONS);
    if (link->may_grow)
        open_lanes(link, MIN(2 * link->lane_count, link->unsent_bytes / BYTES_PER_LANE_MIN));
}

static void take_delta(struct lane_stream *lane, const Pb__AveragingData *fields, struct tensor delta,
                       size_t message_bytes)
{
    struct link *link = lane->link;
    struct allreduce *allreduce = link->allreduce;
    struct sent_part *sent = &lane->parts.items[lane->answered++];
    size_t index = sent->index;
    lane->must_close |= sent->borrowed && !block_is_exclusive(sent->borrowed);
    block_release(sent->borrowed);
    const struct part *part = &allreduce->averager->parts.items[index];
    struct addition *addition = NEW(struct addition);
    *addition = (struct addition){
        {add_delta, on_added, "add delta",
         .bytes = (double)((fields->is_mean ? 1 : 2) * part->count * sizeof(float) + message_bytes),
         .codec = allreduce->averager->options.codec, .coded_bytes = (double)(part->count * sizeof(float))},
        link,
        lane->stream,
        part,
        delta,
        message_bytes,
        fields->is_mean};
    lane->unanswered_bytes -= encoded_bytes(link, index);
    if (fields->missing && fields->missing <= allreduce->group->count)
        allreduce_lose(allreduce, fields->missing - 1, "the reducer %s went on without it",
                       peer_id_to_text(&allreduce->group->members[link->member].peer).text);
    allreduce->tasks++;
    averager_compute(allreduce->averager, &addition->job);
    consider_growing(link, message_bytes);
    finish_if_due(lane);
}

// The reducer, too, must tell a sender that waits from one that is dead.
static void take_sign_of_life(struct lane_stream *lane)
{
    if (!lane->link->round_trip_ns)
        take_round_trip(lane->link);
    else
        averaging_show_life(averager_of(lane->link)->world, lane->stream);
}

static void on_message(void *context, struct payload *message)
{
    struct lane_stream *lane = context;
    struct link *link = lane->link;
    if (lane->is_settled)
        return;
    struct arena arena = {0};
    struct tensor delta;
    const Pb__AveragingData *fields = averaging_read_data(message, &delta, &arena);
    if (message->size == 0) {
        if (goes_to_apiary(link))
            take_sign_of_life(lane);
    } else if (fields && fields->code == CODE_AVERAGED_PART && delta.data && lane->answered < lane->parts.count &&
               (!fields->is_mean || takes_mean(averager_of(link)))) {
        take_delta(lane, fields, delta, message->size);
    } else {
        link_lose(link, fields ? averaging_code_text(fields->code) : "it sent a malformed message");
        payload_release(delta.data);
    }
    arena_free(&arena);
    pump(link);
}

static void on_writable(void *context)
{
    struct lane_stream *lane = context;
    if (!lane->is_settled)
        pump(lane->link);
}

static void lane_free(struct lane_stream *lane)
{
    for (size_t i = lane->answered; i < lane->parts.count; i++)
        block_release(lane->parts.items[i].borrowed);
    free(lane->parts.items);
    free(lane);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct lane_stream *lane = context;
    struct link *link = lane->link;
    bool was_settled = lane->is_settled;
    lane->is_closed = lane->is_settled = true;
    if (!link)
        lane_free(lane);
    if (!link || was_settled)
        return;
    if (lane->answered < lane->parts.count || link->next_part < link->end_part)
        link_lose(link, outcome.failure == FAILURE_TIMEOUT ? "it fell silent"
                        : outcome.failure                  ? outcome.detail
                                                           : "it ended before it had answered all parts");
    allreduce_end_task(link->allreduce);
}

// To an Apiary reducer the greeting goes ahead alone, and the answer to it gives the round trip.
static void open_lanes(struct link *link, size_t wanted)
{
    static const struct stream_events EVENTS = {.message = on_message, .writable = on_writable, .closed = on_closed};
    struct allreduce *allreduce = link->allreduce;
    const struct averager *averager = allreduce->averager;
    int64_t silence_ns = MIN(averager->options.silence_ns, INT64_MAX / STOCK_SILENCE_FACTOR) *
                         (goes_to_apiary(link) ? 1 : STOCK_SILENCE_FACTOR);
    while (link->lane_count < MIN(wanted, CONNECTIONS_MAX) && link->next_part < link->end_part && !link->is_lost) {
        struct lane_stream *lane = link->lanes[link->lane_count] = NEW(struct lane_stream);
        lane->link = link;
        lane->stream =
            world_open(averager->world, &allreduce->group->members[link->member].peer, averager->reduce_name,
                       &(struct stream_reader){&EVENTS, lane, LANE_BYTES, silence_ns, (unsigned)link->lane_count++});
        allreduce->tasks++;
        if (goes_to_apiary(link))
            world_send(averager->world, lane->stream, write_message(lane, NULL));
    }
    allreduce->report.most_connections = MAX(allreduce->report.most_connections, (unsigned)link->lane_count);
}

struct link *link_start(struct allreduce *allreduce, size_t member)
{
    struct link *link = NEW(struct link);
    *link = (struct link){allreduce, member, first_part_of(allreduce, member), allreduce->ends[member],
                          .opened_ns = world_now_ns(allreduce->averager->world)};
    for (size_t part = link->next_part; part < link->end_part; part++)
        link->unsent_bytes += encoded_bytes(link, part);
    open_lanes(link, goes_to_apiary(link)
                         ? MAX(MIN(allreduce->averager->options.connections, link->end_part - link->next_part), 1)
                         : 1);
    pump(link);
    return link;
}

void link_free(struct link *link)
{
    for (size_t i = 0; i < link->lane_count; i++) {
        link->lanes[i]->link = NULL;
        if (link->lanes[i]->is_closed)
            lane_free(link->lanes[i]);
    }
    payload_release(link->encoded.data);
    payload_release(link->refused);
    block_release(link->borrowed);
    free(link);
}

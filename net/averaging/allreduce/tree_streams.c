// The streams between a member and its parents and children in a plan's trees. Credit is granted at once, since the
// plan's window already bounds what a member may send.
#include "net/averaging/allreduce/tree.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

#define CREDIT_BYTES (8 * MIB)

struct tree_stream {
    struct tree_streams *streams;
    size_t member;
    handle stream; // 0 once it has closed
    bool is_to_parent;
    bool may_move; // it is on a further connection, and nothing has come over that yet
    // The first `sent_count` have gone to the world. They are kept only while it may_move, and are NULL otherwise.
    ARRAY(struct payload *) messages;
    size_t sent_count;
    size_t unanswered_bytes;
};

struct neighbour {
    ARRAY(struct tree_stream *) streams; // closed ones too, which pieces may still point to
    size_t open_count, adopted_count;
};

struct tree_streams {
    struct allreduce *allreduce;
    struct neighbour *neighbours; // by member
    size_t waiting_bytes;
    bool is_cancelled;
};

static struct world *world_of(const struct tree_streams *streams)
{
    return streams->allreduce->context->world;
}

static struct group_member *member_of(const struct tree_stream *stream)
{
    return &stream->streams->allreduce->group->members[stream->member];
}

static void flush(struct tree_stream *stream)
{
    for (; stream->sent_count < stream->messages.count; stream->sent_count++) {
        struct payload **message = &stream->messages.items[stream->sent_count];
        if (world_send(world_of(stream->streams), stream->stream, payload_retain(*message)) == SEND_FULL) {
            payload_release(*message);
            return;
        }
        stream->streams->waiting_bytes -= stream->is_to_parent ? (*message)->size : 0;
        if (!stream->may_move) {
            payload_release(*message);
            *message = NULL;
        }
    }
    if (!stream->may_move)
        stream->sent_count = stream->messages.count = 0;
}

void tree_stream_send(struct tree_stream *stream, struct payload *message)
{
    member_of(stream)->bytes_sent += message->size;
    stream->streams->waiting_bytes += stream->is_to_parent ? message->size : 0;
    *ARRAY_APPEND(stream->messages) = message;
    flush(stream);
}

struct tree_stream *tree_streams_send_piece(struct tree_streams *streams, size_t parent, struct payload *message,
                                            size_t piece_bytes)
{
    const struct neighbour *neighbour = &streams->neighbours[parent];
    struct tree_stream *best = neighbour->streams.items[0];
    for (size_t i = 1; i < neighbour->streams.count && neighbour->streams.items[i]->is_to_parent; i++)
        if (neighbour->streams.items[i]->unanswered_bytes < best->unanswered_bytes)
            best = neighbour->streams.items[i];
    best->unanswered_bytes += piece_bytes;
    tree_stream_send(best, message);
    return best;
}

void tree_stream_note_answer(struct tree_stream *stream, size_t piece_bytes)
{
    stream->unanswered_bytes -= piece_bytes;
}

static void stay(struct tree_stream *stream)
{
    for (size_t i = 0; stream->may_move && i < stream->sent_count; i++) {
        payload_release(stream->messages.items[i]);
        stream->messages.items[i] = NULL;
    }
    stream->may_move = false;
}

static void complain(const struct tree_stream *stream, const char *cause)
{
    allreduce_lose(stream->streams->allreduce, stream->member,
                   stream->is_to_parent ? "as a reducer, " : "as a sender, ", cause);
}

static const char *take_message(struct tree_stream *stream, const Pb__AveragingData *fields, struct tensor tensor)
{
    struct tree_reducer *reducer = stream->streams->allreduce->tree;
    if (!fields)
        return "it sent a malformed message";
    if (!stream->is_to_parent)
        return tensor.data ? tree_take_piece(reducer, stream, stream->member, fields, tensor) : NULL;
    return fields->code == CODE_AVERAGED_PART && tensor.data ? tree_take_answer(reducer, stream->member, fields, tensor)
                                                             : averaging_code_text(fields->code);
}

static void on_message(void *context, struct payload *message)
{
    struct tree_stream *stream = context;
    struct tree_streams *streams = stream->streams;
    world_grant(world_of(streams), stream->stream, message->size);
    monitor_hear(streams->allreduce, stream->member);
    stay(stream);
    if (message->size == 0 || streams->is_cancelled)
        return;
    struct arena arena = {0};
    struct tensor tensor;
    const Pb__AveragingData *fields = averaging_read_data(message, &tensor, &arena);
    const char *fault = take_message(stream, fields, tensor);
    if (fault) {
        payload_release(tensor.data);
        complain(stream, fault);
        world_cancel(world_of(streams), stream->stream);
    }
    arena_free(&arena);
}

static void on_writable(void *context)
{
    struct tree_stream *stream = context;
    flush(stream);
    tree_release_pieces(stream->streams->allreduce->tree);
}

static void connect_stream(struct tree_stream *stream, unsigned connection)
{
    struct allreduce *allreduce = stream->streams->allreduce;
    stream->may_move = connection > 0;
    stream->stream = world_open(world_of(stream->streams), &member_of(stream)->peer, allreduce->context->reduce_handler,
                                &(struct stream_reader){&TREE_STREAM_EVENTS, stream, CREDIT_BYTES, NEVER_NS, connection,
                                                        .ends_by_cancel = true});
    Pb__AveragingData greeting = PB__AVERAGING_DATA__INIT;
    greeting.code = CODE_PART_FOR_AVERAGING;
    greeting.group_id = proto_bytes(allreduce->group->id);
    greeting.is_apiary = true;
    world_send(world_of(stream->streams), stream->stream, averaging_write_data(&greeting, NULL));
}

// A further connection may fail where the first works: on a full link, or at the parent's limit. The parent has seen
// none of its pieces.
static void move_to_first_connection(struct tree_stream *stream)
{
    mark_reached(MARK_CONNECTION_GIVEN_UP);
    for (; stream->sent_count > 0; stream->sent_count--)
        stream->streams->waiting_bytes += stream->messages.items[stream->sent_count - 1]->size;
    connect_stream(stream, 0);
    flush(stream);
}

// A member that owes nothing more may have had the verdict already. If it has died instead, the agreement notices.
static void on_closed(void *context, struct outcome outcome)
{
    struct tree_stream *stream = context;
    struct tree_streams *streams = stream->streams;
    if (stream->may_move && !streams->is_cancelled &&
        (outcome.failure == FAILURE_UNREACHABLE || outcome.failure == FAILURE_REFUSED)) {
        move_to_first_connection(stream);
        return;
    }
    stream->stream = 0;
    streams->neighbours[stream->member].open_count--;
    if (!streams->is_cancelled && tree_awaits(streams->allreduce->tree, stream->member))
        complain(stream, outcome.failure ? outcome.detail : "it ended early");
    allreduce_release(streams->allreduce);
}

const struct stream_events TREE_STREAM_EVENTS = {.message = on_message, .writable = on_writable, .closed = on_closed};

static struct tree_stream *add_stream(struct tree_streams *streams, size_t member, bool is_to_parent)
{
    struct tree_stream *stream = *ARRAY_APPEND(streams->neighbours[member].streams) = NEW(struct tree_stream);
    *stream = (struct tree_stream){streams, member, .is_to_parent = is_to_parent};
    streams->neighbours[member].open_count++;
    streams->allreduce->pending++;
    return stream;
}

// These come first among the member's streams, since none is adopted before the all-reduce has started.
void tree_streams_open(struct tree_streams *streams, size_t parent, unsigned count)
{
    struct allreduce_status *status = &streams->allreduce->status;
    for (unsigned connection = 0; connection < count; connection++)
        connect_stream(add_stream(streams, parent, true), connection);
    status->most_connections = MAX(status->most_connections, count);
}

struct tree_stream *tree_streams_adopt(struct tree_streams *streams, size_t child, handle stream)
{
    if (streams->is_cancelled || streams->neighbours[child].adopted_count++ >= 2 * CONNECTIONS_MAX)
        return NULL;
    struct tree_stream *adopted = add_stream(streams, child, false);
    adopted->stream = stream;
    world_grant(world_of(streams), stream, CREDIT_BYTES);
    return adopted;
}

size_t tree_streams_waiting_bytes(const struct tree_streams *streams)
{
    return streams->waiting_bytes;
}

bool tree_streams_are_open(const struct tree_streams *streams, size_t member)
{
    return streams->neighbours[member].open_count > 0;
}

static void visit_streams(struct tree_streams *streams, void (*visit)(struct tree_stream *stream))
{
    for (size_t member = 0; member < streams->allreduce->group->count; member++)
        for (size_t i = 0; i < streams->neighbours[member].streams.count; i++)
            visit(streams->neighbours[member].streams.items[i]);
}

static void send_keepalive(struct tree_stream *stream)
{
    averaging_show_life(world_of(stream->streams), stream->stream);
}

void tree_streams_send_keepalives(struct tree_streams *streams)
{
    visit_streams(streams, send_keepalive);
}

static void cancel(struct tree_stream *stream)
{
    world_cancel(world_of(stream->streams), stream->stream);
}

void tree_streams_cancel(struct tree_streams *streams)
{
    streams->is_cancelled = true;
    visit_streams(streams, cancel);
}

static void stream_free(struct tree_stream *stream)
{
    for (size_t i = 0; i < stream->messages.count; i++)
        payload_release(stream->messages.items[i]);
    free(stream->messages.items);
    free(stream);
}

struct tree_streams *tree_streams_create(struct allreduce *allreduce)
{
    struct tree_streams *streams = NEW(struct tree_streams);
    *streams = (struct tree_streams){allreduce, NEW_ARRAY(struct neighbour, allreduce->group->count)};
    return streams;
}

void tree_streams_free(struct tree_streams *streams)
{
    visit_streams(streams, stream_free);
    for (size_t member = 0; member < streams->allreduce->group->count; member++)
        free(streams->neighbours[member].streams.items);
    free(streams->neighbours);
    free(streams);
}

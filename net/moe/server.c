#include "net/moe/server.h"

#include "base/table.h"
#include "compute/expert_state.h"
#include "net/marks.h"
#include "net/moe/messages.h"

#include <stdlib.h>

#define DEFAULT_HELD_BYTES_LIMIT (1 * GIB)
#define UNARY_LIMIT_FACTOR 8
// One caller's streams take one of this many shares at most, so that it cannot keep the others out by stalling.
#define CALLER_SHARES 8
// What an admitted stream counts for until its first message has told its size.
#define PRESUMED_STREAM_BYTES (2 * MOE_CHUNK_BYTES)
#define REQUEST_MAX_BYTES (8 * GIB)
#define DRAINING "the server is shutting down"
#define IDLE_TIMEOUT_NS (60 * NS_PER_S)

struct served_expert {
    char *uid;
    struct batched_expert batched;
    uint64_t version;
};

// What the handlers of one direction are given.
struct entrance {
    struct expert_server *server;
    enum direction direction;
};

// A peer that has requests in hand.
struct caller {
    struct peer_id id;
    size_t requests, held_bytes;
    struct list unadmitted; // streams, in order of arrival
    struct list in_turn;
};

struct expert_server {
    struct world *world;
    struct expert_spec spec;
    struct served_expert *experts;
    size_t expert_count;
    struct table experts_by_uid;
    struct batcher batcher;
    size_t held_bytes, held_bytes_limit;
    size_t shared_bytes;    // what is held, but for no caller more than its share
    size_t submitted_bytes; // what has really arrived, as opposed to what streams have announced
    struct table callers;
    uint64_t table_seed;
    struct list turns; // callers with a stream that waits, and room in their share
    size_t requests;
    uint64_t refusals;
    bool is_draining;
    struct entrance entrances[2];

    struct job creation;
    struct error creation_error;
    bool (*restore)(void *context, size_t index, struct expert *expert, struct device_queue *queue,
                    struct error *error);
    server_ready_fn *ready;
    void *ready_context;
};

// One request, from its first byte until both the batcher and the network are done with it.
struct exchange {
    struct expert_server *server;
    struct caller *caller;
    struct served_expert *expert; // once it is submitted
    enum direction direction;
    struct batch_task task;
    struct list in_unadmitted;
    char uid[EXPERT_UID_MAX_BYTES];
    struct tensor_reader inputs;
    struct moe_sender sender;
    size_t held_bytes;
    bool streamed, stream_open, in_batcher;
};

static uint64_t hash_uid(const char *uid)
{
    return hash_bytes(0, span_of_text(uid));
}

static bool has_uid(const void *expert, const void *uid)
{
    return strcmp(((const struct served_expert *)expert)->uid, uid) == 0;
}

static struct served_expert *find_expert(struct expert_server *server, const char *uid, struct error *error)
{
    struct served_expert *expert = table_find(&server->experts_by_uid, hash_uid(uid), has_uid, uid);
    if (!expert)
        error_set(error, "this server has no expert \"%s\"", uid);
    return expert;
}

static bool has_id(const void *caller, const void *id)
{
    return peer_id_equal(&((const struct caller *)caller)->id, id);
}

static struct caller *caller_of(struct expert_server *server, const struct peer_id *id)
{
    uint64_t hash = peer_id_hash(server->table_seed, id);
    struct caller *caller = table_find(&server->callers, hash, has_id, id);
    if (!caller) {
        caller = NEW(struct caller);
        caller->id = *id;
        list_init(&caller->unadmitted);
        table_add(&server->callers, hash, caller);
    }
    return caller;
}

static size_t share_bytes(const struct expert_server *server)
{
    return divide_up(server->held_bytes_limit, CALLER_SHARES);
}

// Also gives the caller a turn, or takes it away.
static void set_held(struct exchange *exchange, size_t bytes)
{
    struct expert_server *server = exchange->server;
    struct caller *caller = exchange->caller;
    server->shared_bytes -= MIN(caller->held_bytes, share_bytes(server));
    server->held_bytes += bytes - exchange->held_bytes;
    caller->held_bytes += bytes - exchange->held_bytes;
    server->shared_bytes += MIN(caller->held_bytes, share_bytes(server));
    exchange->held_bytes = bytes;
    if (list_is_empty(&caller->unadmitted) || caller->held_bytes >= share_bytes(server))
        list_remove(&caller->in_turn);
    else if (!list_is_linked(&caller->in_turn))
        list_append(&server->turns, &caller->in_turn);
}

static void admit_waiting(struct expert_server *server)
{
    struct caller *caller;
    while (server->shared_bytes < server->held_bytes_limit &&
           (caller = LIST_POP(&server->turns, struct caller, in_turn))) {
        struct exchange *exchange = LIST_POP(&caller->unadmitted, struct exchange, in_unadmitted);
        set_held(exchange, PRESUMED_STREAM_BYTES);
        world_grant(server->world, exchange->task.request, MOE_CHUNK_BYTES);
    }
}

static void release_if_done(struct exchange *exchange)
{
    if (exchange->stream_open || exchange->in_batcher)
        return;
    struct expert_server *server = exchange->server;
    struct caller *caller = exchange->caller;
    server->submitted_bytes -= exchange->expert ? exchange->held_bytes : 0;
    set_held(exchange, 0);
    if (--caller->requests == 0) {
        table_remove(&server->callers, peer_id_hash(server->table_seed, &caller->id), caller);
        free(caller);
    }
    tensor_reader_clear(&exchange->inputs);
    tensor_list_clear(&exchange->task.work.outputs);
    server->requests--;
    free(exchange);
    admit_waiting(server);
}

static void refuse(struct expert_server *server, handle request, const char *reason)
{
    server->refusals += world_is_pending(server->world, request);
    world_refuse(server->world, request, reason);
}

static void on_computed(struct batch_task *task, const char *error)
{
    struct exchange *exchange = CONTAINER_OF(task, struct exchange, task);
    struct world *world = exchange->server->world;
    exchange->in_batcher = false;
    tensor_reader_clear(&exchange->inputs);
    exchange->expert->version += exchange->direction == BACKWARD && !error;
    if (error)
        refuse(exchange->server, task->request, error);
    else if (exchange->streamed)
        moe_sender_pump(&exchange->sender, world, task->request);
    else
        world_reply(world, task->request, moe_write(NULL, &task->work.outputs));
    release_if_done(exchange);
}

static struct exchange *begin_exchange(const struct entrance *entrance, const struct request *request)
{
    struct expert_server *server = entrance->server;
    struct exchange *exchange = NEW(struct exchange);
    exchange->server = server;
    exchange->direction = entrance->direction;
    exchange->caller = caller_of(server, request->from);
    exchange->caller->requests++;
    server->requests++;
    exchange->task = (struct batch_task){.request = request->id, .done = on_computed};
    exchange->sender.tensors = &exchange->task.work.outputs;
    // Room for a batch that is too large or of doubles, so that it is refused with its true fault.
    struct tensor_list largest = expert_schema(&server->spec, server->batcher.max_batch_rows);
    exchange->inputs.limit_bytes =
        MIN(8 * MIN(tensor_bytes(largest.items), REQUEST_MAX_BYTES) + MIB, REQUEST_MAX_BYTES);
    return exchange;
}

// What can be told from the descriptions alone, so that a stream is refused at its first message.
static bool check_request(struct exchange *exchange, bool complete, struct error *error)
{
    struct expert_server *server = exchange->server;
    const struct tensor_list *inputs = &exchange->inputs.list;
    if (!find_expert(server, exchange->uid, error) ||
        !expert_accepts(&server->spec, exchange->direction, inputs, complete, error))
        return false;
    return inputs->items[0].shape[0] <= server->batcher.max_batch_rows ||
           FAIL(error, "the request has %u rows, and max_batch_size is %zu", inputs->items[0].shape[0],
                server->batcher.max_batch_rows);
}

// True if the batcher has taken the exchange, which may then be gone already.
static bool submit(struct exchange *exchange, struct error *error)
{
    if (!check_request(exchange, true, error) || !tensor_reader_finish(&exchange->inputs, error))
        return false;
    set_held(exchange, tensor_list_bytes(&exchange->inputs.list));
    exchange->server->submitted_bytes += exchange->held_bytes;
    exchange->task.work.inputs = exchange->inputs.list; // borrowed
    exchange->expert = find_expert(exchange->server, exchange->uid, error);
    exchange->in_batcher = true;
    batcher_submit(&exchange->expert->batched, (enum work_kind)exchange->direction, &exchange->task);
    return true;
}

static bool has_room(const struct exchange *exchange, struct error *error)
{
    const struct expert_server *server = exchange->server;
    bool has_its_own = exchange->caller->held_bytes / UNARY_LIMIT_FACTOR >= share_bytes(server);
    if (!has_its_own && server->submitted_bytes / UNARY_LIMIT_FACTOR < server->held_bytes_limit)
        return true;
    mark_reached(MARK_OVERLOADED);
    return FAIL(error, "the server is overloaded: too many requests%s are waiting", has_its_own ? " of this peer" : "");
}

static void on_call(void *context, const struct request *request)
{
    struct expert_server *server = ((struct entrance *)context)->server;
    if (server->is_draining) {
        refuse(server, request->id, DRAINING);
        return;
    }
    struct exchange *exchange = begin_exchange(context, request);
    struct error error;
    if (!has_room(exchange, &error) || !moe_read(request->message, exchange->uid, &exchange->inputs, &error) ||
        !submit(exchange, &error)) {
        refuse(server, request->id, error.message);
        release_if_done(exchange);
    }
}

static void on_chunk(void *context, struct payload *message)
{
    struct exchange *exchange = context;
    struct expert_server *server = exchange->server;
    struct error error;
    if (!moe_read(message, exchange->uid[0] ? NULL : exchange->uid, &exchange->inputs, &error) ||
        !check_request(exchange, false, &error)) {
        refuse(server, exchange->task.request, error.message);
        return;
    }
    set_held(exchange, tensor_list_bytes(&exchange->inputs.list));
    world_grant(server->world, exchange->task.request, message->size);
    admit_waiting(server);
}

static void on_chunks_ended(void *context)
{
    struct exchange *exchange = context;
    struct error error;
    if (!submit(exchange, &error))
        refuse(exchange->server, exchange->task.request, error.message);
}

static void on_writable(void *context)
{
    struct exchange *exchange = context;
    moe_sender_pump(&exchange->sender, exchange->server->world, exchange->task.request);
}

static void on_stream_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct exchange *exchange = context;
    exchange->stream_open = false;
    list_remove(&exchange->in_unadmitted);
    release_if_done(exchange);
}

static void on_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_chunk, on_chunks_ended, on_writable, on_stream_closed};
    struct expert_server *server = ((struct entrance *)context)->server;
    if (server->is_draining) {
        refuse(server, request->id, DRAINING);
        return;
    }
    struct exchange *exchange = begin_exchange(context, request);
    exchange->streamed = exchange->stream_open = true;
    world_accept(server->world, request->id, &(struct stream_reader){&EVENTS, exchange, 0, IDLE_TIMEOUT_NS});
    list_append(&exchange->caller->unadmitted, &exchange->in_unadmitted);
    set_held(exchange, 0);
    admit_waiting(server);
    mark_if(list_is_linked(&exchange->in_unadmitted), MARK_STREAM_WAITS);
}

static void on_info(void *context, const struct request *request)
{
    struct expert_server *server = context;
    char uid[EXPERT_UID_MAX_BYTES];
    struct tensor_reader none = {0};
    struct error error;
    if (moe_read(request->message, uid, &none, &error) && find_expert(server, uid, &error))
        world_reply(server->world, request->id, moe_write_info(&server->spec));
    else
        refuse(server, request->id, error.message);
    tensor_reader_clear(&none);
}

static void create_experts(struct job *job, struct device_queue *queue)
{
    struct expert_server *server = CONTAINER_OF(job, struct expert_server, creation);
    for (struct served_expert *served = server->experts; served < server->experts + server->expert_count; served++) {
        struct expert_spec spec = server->spec;
        spec.seed = expert_seed(spec.seed, served->uid);
        struct expert *expert = served->batched.expert = expert_create(queue, &spec, &server->creation_error);
        if (!expert || (server->restore && !server->restore(server->ready_context, (size_t)(served - server->experts),
                                                            expert, queue, &server->creation_error))) {
            error_prefix(&server->creation_error, "cannot create %s", served->uid);
            return;
        }
    }
}

static void on_created(struct job *job, enum failure failure)
{
    struct expert_server *server = CONTAINER_OF(job, struct expert_server, creation);
    if (failure || server->creation_error.message[0]) {
        server->ready(server->ready_context, failure ? outcome_of(failure).detail : server->creation_error.message);
        return;
    }
    world_serve(server->world, MOE_INFO, HANDLER_CALL, on_info, server);
    world_serve(server->world, MOE_FORWARD, HANDLER_CALL, on_call, &server->entrances[FORWARD]);
    world_serve(server->world, MOE_FORWARD_STREAM, HANDLER_STREAM, on_stream, &server->entrances[FORWARD]);
    world_serve(server->world, MOE_BACKWARD, HANDLER_CALL, on_call, &server->entrances[BACKWARD]);
    world_serve(server->world, MOE_BACKWARD_STREAM, HANDLER_STREAM, on_stream, &server->entrances[BACKWARD]);
    server->ready(server->ready_context, NULL);
}

struct expert_server *expert_server_start(struct world *world, const struct expert_server_options *options,
                                          server_ready_fn *ready, void *context)
{
    struct expert_server *server = NEW(struct expert_server);
    server->world = world;
    server->spec = options->spec;
    server->batcher = (struct batcher){world, &server->spec, options->min_batch_rows, options->max_batch_rows};
    server->entrances[FORWARD] = (struct entrance){server, FORWARD};
    server->entrances[BACKWARD] = (struct entrance){server, BACKWARD};
    server->restore = options->restore;
    server->held_bytes_limit = options->held_bytes_limit ? options->held_bytes_limit : DEFAULT_HELD_BYTES_LIMIT;
    server->ready = ready;
    server->ready_context = context;
    server->table_seed = world_random(world, "callers").state;
    list_init(&server->turns);
    server->expert_count = options->expert_count;
    server->experts = NEW_ARRAY(struct served_expert, options->expert_count);
    for (size_t i = 0; i < options->expert_count; i++) {
        server->experts[i].uid = duplicate_text(options->uids[i]);
        batched_expert_init(&server->experts[i].batched, &server->batcher);
        table_add(&server->experts_by_uid, hash_uid(options->uids[i]), &server->experts[i]);
    }
    server->creation = (struct job){
        .run = create_experts,
        .done = on_created,
        .name = "create experts",
        .on_device = true,
        .bytes = (double)options->expert_count * (double)expert_parameter_bytes(&options->spec),
    };
    world_compute(world, &server->creation);
    return server;
}

struct server_status expert_server_status(const struct expert_server *server)
{
    return (struct server_status){batcher_counts(&server->batcher), server->refusals, server->requests,
                                  server->held_bytes};
}

uint64_t expert_server_version(const struct expert_server *server, size_t index)
{
    return server->experts[index].version;
}

struct snapshot {
    struct batch_task task;
    const struct expert *expert;
    struct tensor_file state;
    snapshot_fn *done;
    void *context;
};

static bool take_snapshot(struct batch_task *task, struct device_queue *queue, struct error *error)
{
    struct snapshot *snapshot = CONTAINER_OF(task, struct snapshot, task);
    return expert_export(snapshot->expert, queue, &snapshot->state, error);
}

static void on_snapshot_taken(struct batch_task *task, const char *error)
{
    struct snapshot *snapshot = CONTAINER_OF(task, struct snapshot, task);
    if (error)
        tensor_file_free(&snapshot->state);
    snapshot->done(snapshot->context, error ? NULL : &snapshot->state, error);
    free(snapshot);
}

void expert_server_snapshot(struct expert_server *server, size_t index, snapshot_fn *done, void *context)
{
    struct batched_expert *expert = &server->experts[index].batched;
    struct snapshot *snapshot = NEW(struct snapshot);
    *snapshot = (struct snapshot){
        {.visit = take_snapshot, .done = on_snapshot_taken}, expert->expert, .done = done, .context = context};
    batcher_submit(expert, WORK_VISIT, &snapshot->task);
}

void expert_server_drain(struct expert_server *server)
{
    server->is_draining = true;
}

void expert_server_free(struct expert_server *server)
{
    if (!server)
        return;
    for (size_t i = 0; i < server->expert_count; i++) {
        expert_destroy(server->experts[i].batched.expert);
        free(server->experts[i].uid);
    }
    table_free(&server->experts_by_uid);
    table_free(&server->callers);
    batcher_free(&server->batcher);
    free(server->experts);
    free(server);
}

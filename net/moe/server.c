#include "net/moe/server.h"

#include "base/keyed_hash.h"
#include "base/table.h"
#include "compute/expert_state.h"
#include "net/marks.h"
#include "net/moe/messages.h"

#include <stdlib.h>

#define DEFAULT_HELD_BYTES_LIMIT (1 * GIB)
#define UNARY_LIMIT_FACTOR 8
// One caller's streams may take only this fraction of the memory limit, so that a stalled caller cannot lock the others
// out.
#define CALLER_SHARES 8
// The size assumed for an admitted stream until its first message gives the real one.
#define PRESUMED_STREAM_BYTES (2 * MOE_CHUNK_BYTES)
#define REQUEST_MAX_BYTES (8 * GIB)
#define DRAINING "the server is shutting down"
#define IDLE_TIMEOUT_NS (60 * NS_PER_S)

struct served_expert {
    char *uid;
    struct batched_expert batched;
    uint64_t version;
};

// The context of the forward handlers, or of the backward ones.
struct handler_context {
    struct expert_server *server;
    enum direction direction;
};

// A peer that has requests in progress.
struct caller {
    struct peer_id id;
    size_t requests, held_bytes;
    struct list unadmitted; // streams, in order of arrival
    struct list in_admission_queue;
};

struct expert_server {
    struct world *world;
    struct expert_spec spec;
    struct served_expert *experts;
    size_t expert_count;
    struct table experts_by_uid;
    struct batcher batcher;
    size_t request_limit_bytes;
    size_t held_bytes, held_bytes_limit;
    size_t shared_bytes;    // like held_bytes, but each caller counts for at most its share
    size_t submitted_bytes; // bytes of complete requests, as opposed to sizes that streams have announced
    struct table callers;
    struct list admission_queue; // a round-robin queue of callers with a waiting stream and room in their share
    size_t requests;
    uint64_t refusals;
    bool is_draining;
    struct handler_context handlers[2];

    struct job creation;
    struct error creation_error;
    bool (*restore)(void *context, size_t index, struct expert *expert, struct device_queue *queue,
                    struct error *error);
    server_ready_fn *ready;
    void *ready_context;
};

// One request, from its first byte until both the batcher and the network are done with it.
struct served_request {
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
    uint64_t hash = keyed_hash(peer_id_span(id));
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

// Sets the bytes that the request counts for, and adds its caller to the admission queue or removes it.
static void set_held(struct served_request *served, size_t bytes)
{
    struct expert_server *server = served->server;
    struct caller *caller = served->caller;
    server->shared_bytes -= MIN(caller->held_bytes, share_bytes(server));
    server->held_bytes += bytes - served->held_bytes;
    caller->held_bytes += bytes - served->held_bytes;
    server->shared_bytes += MIN(caller->held_bytes, share_bytes(server));
    served->held_bytes = bytes;
    if (list_is_empty(&caller->unadmitted) || caller->held_bytes >= share_bytes(server))
        list_remove(&caller->in_admission_queue);
    else if (!list_is_linked(&caller->in_admission_queue))
        list_append(&server->admission_queue, &caller->in_admission_queue);
}

static void admit_waiting(struct expert_server *server)
{
    struct caller *caller;
    while (server->shared_bytes < server->held_bytes_limit &&
           (caller = LIST_POP(&server->admission_queue, struct caller, in_admission_queue))) {
        struct served_request *served = LIST_POP(&caller->unadmitted, struct served_request, in_unadmitted);
        set_held(served, PRESUMED_STREAM_BYTES);
        world_grant(server->world, served->task.request, MOE_CHUNK_BYTES);
    }
}

static void release_if_done(struct served_request *served)
{
    if (served->stream_open || served->in_batcher)
        return;
    struct expert_server *server = served->server;
    struct caller *caller = served->caller;
    server->submitted_bytes -= served->expert ? served->held_bytes : 0;
    set_held(served, 0);
    if (--caller->requests == 0) {
        table_remove(&server->callers, keyed_hash(peer_id_span(&caller->id)), caller);
        free(caller);
    }
    tensor_reader_clear(&served->inputs);
    tensor_list_clear(&served->task.work.outputs);
    server->requests--;
    free(served);
    admit_waiting(server);
}

static void refuse(struct expert_server *server, handle request, const char *reason)
{
    server->refusals += world_is_pending(server->world, request);
    world_refuse(server->world, request, reason);
}

static void on_computed(struct batch_task *task, const char *error)
{
    struct served_request *served = CONTAINER_OF(task, struct served_request, task);
    struct world *world = served->server->world;
    served->in_batcher = false;
    tensor_reader_clear(&served->inputs);
    served->expert->version += served->direction == BACKWARD && !error;
    if (error)
        refuse(served->server, task->request, error);
    else if (served->streamed)
        moe_sender_pump(&served->sender, world, task->request);
    else
        world_reply(world, task->request, moe_write(NULL, &task->work.outputs));
    release_if_done(served);
}

static struct served_request *begin_request(const struct handler_context *handler, const struct request *request)
{
    struct expert_server *server = handler->server;
    struct served_request *served = NEW(struct served_request);
    served->server = server;
    served->direction = handler->direction;
    served->caller = caller_of(server, request->from);
    served->caller->requests++;
    server->requests++;
    served->task = (struct batch_task){.request = request->id, .done = on_computed};
    served->sender.tensors = &served->task.work.outputs;
    served->inputs.limit_bytes = server->request_limit_bytes;
    return served;
}

// Checks only the uid and the tensors' descriptions, so that a bad stream is refused at its first message.
static bool check_request(struct served_request *served, bool complete, struct error *error)
{
    struct expert_server *server = served->server;
    const struct tensor_list *inputs = &served->inputs.list;
    const struct served_expert *expert = find_expert(server, served->uid, error);
    const struct expert_host *host = server->batcher.host;
    if (!expert ||
        !(host ? hosted_accepts(&host->signatures[expert->batched.index], served->direction, inputs, complete, error)
               : expert_accepts(&server->spec, served->direction, inputs, complete, error)))
        return false;
    return inputs->items[0].shape[0] <= expert->batched.max_batch_rows ||
           FAIL(error, "the request has %u rows, and max_batch_size is %zu", inputs->items[0].shape[0],
                expert->batched.max_batch_rows);
}

// True if the batcher has taken the request, which may then have been freed already.
static bool submit(struct served_request *served, struct error *error)
{
    if (!check_request(served, true, error) || !tensor_reader_finish(&served->inputs, error))
        return false;
    set_held(served, tensor_list_bytes(&served->inputs.list));
    served->server->submitted_bytes += served->held_bytes;
    served->task.work.inputs = served->inputs.list; // borrowed
    served->expert = find_expert(served->server, served->uid, error);
    served->in_batcher = true;
    batcher_submit(&served->expert->batched, (enum work_kind)served->direction, &served->task);
    return true;
}

static bool has_room(const struct served_request *served, struct error *error)
{
    const struct expert_server *server = served->server;
    bool has_its_own = served->caller->held_bytes / UNARY_LIMIT_FACTOR >= share_bytes(server);
    if (!has_its_own && server->submitted_bytes / UNARY_LIMIT_FACTOR < server->held_bytes_limit)
        return true;
    mark_reached(MARK_OVERLOADED);
    return FAIL(error, "the server is overloaded: too many requests%s are waiting", has_its_own ? " of this peer" : "");
}

static void on_call(void *context, const struct request *request)
{
    struct expert_server *server = ((struct handler_context *)context)->server;
    if (server->is_draining) {
        refuse(server, request->id, DRAINING);
        return;
    }
    struct served_request *served = begin_request(context, request);
    struct error error;
    if (!has_room(served, &error) || !moe_read(request->message, served->uid, &served->inputs, &error) ||
        !submit(served, &error)) {
        refuse(server, request->id, error.message);
        release_if_done(served);
    }
}

static void on_chunk(void *context, struct payload *message)
{
    struct served_request *served = context;
    struct expert_server *server = served->server;
    struct error error;
    if (!moe_read(message, served->uid[0] ? NULL : served->uid, &served->inputs, &error) ||
        !check_request(served, false, &error)) {
        refuse(server, served->task.request, error.message);
        return;
    }
    set_held(served, tensor_list_bytes(&served->inputs.list));
    world_grant(server->world, served->task.request, message->size);
    admit_waiting(server);
}

static void on_chunks_ended(void *context)
{
    struct served_request *served = context;
    struct error error;
    if (!submit(served, &error))
        refuse(served->server, served->task.request, error.message);
}

static void on_writable(void *context)
{
    struct served_request *served = context;
    moe_sender_pump(&served->sender, served->server->world, served->task.request);
}

static void on_stream_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct served_request *served = context;
    served->stream_open = false;
    list_remove(&served->in_unadmitted);
    release_if_done(served);
}

static void on_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_chunk, on_chunks_ended, on_writable, on_stream_closed};
    struct expert_server *server = ((struct handler_context *)context)->server;
    if (server->is_draining) {
        refuse(server, request->id, DRAINING);
        return;
    }
    struct served_request *served = begin_request(context, request);
    served->streamed = served->stream_open = true;
    world_accept(server->world, request->id, &(struct stream_reader){&EVENTS, served, 0, IDLE_TIMEOUT_NS});
    list_append(&served->caller->unadmitted, &served->in_unadmitted);
    set_held(served, 0);
    admit_waiting(server);
    mark_if(list_is_linked(&served->in_unadmitted), MARK_STREAM_WAITS);
}

static void on_info(void *context, const struct request *request)
{
    struct expert_server *server = context;
    char uid[EXPERT_UID_MAX_BYTES];
    struct tensor_reader none = {0};
    struct error error;
    const struct expert_host *host = server->batcher.host;
    const struct served_expert *expert =
        moe_read(request->message, uid, &none, &error) ? find_expert(server, uid, &error) : NULL;
    if (expert)
        world_reply(server->world, request->id,
                    host ? moe_write_hosted_info(&host->signatures[expert->batched.index])
                         : moe_write_info(&server->spec));
    else
        refuse(server, request->id, error.message);
    tensor_reader_clear(&none);
}

static void create_experts(struct job *job, struct device_queue *queue)
{
    struct expert_server *server = CONTAINER_OF(job, struct expert_server, creation);
    if (server->batcher.host)
        return;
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
    server->creation_error.message[0] = '\0'; // a restore may have got past a failure
}

static void on_created(struct job *job, enum failure failure)
{
    struct expert_server *server = CONTAINER_OF(job, struct expert_server, creation);
    if (failure || server->creation_error.message[0]) {
        server->ready(server->ready_context, failure ? outcome_of(failure).detail : server->creation_error.message);
        return;
    }
    world_serve(server->world, MOE_INFO, HANDLER_CALL, on_info, server);
    world_serve(server->world, MOE_FORWARD, HANDLER_CALL, on_call, &server->handlers[FORWARD]);
    world_serve(server->world, MOE_FORWARD_STREAM, HANDLER_STREAM, on_stream, &server->handlers[FORWARD]);
    world_serve(server->world, MOE_BACKWARD, HANDLER_CALL, on_call, &server->handlers[BACKWARD]);
    world_serve(server->world, MOE_BACKWARD_STREAM, HANDLER_STREAM, on_stream, &server->handlers[BACKWARD]);
    server->ready(server->ready_context, NULL);
}

static void add_expert(struct expert_server *server, const struct expert_server_options *options, size_t index)
{
    const struct expert_signature *signature = options->host ? &options->host->signatures[index] : NULL;
    struct served_expert *expert = &server->experts[index];
    expert->uid = duplicate_text(options->uids[index]);
    batched_expert_init(&expert->batched, &server->batcher, index,
                        signature ? signature->min_batch_rows : options->min_batch_rows,
                        signature ? signature->max_batch_rows : options->max_batch_rows);
    table_add(&server->experts_by_uid, hash_uid(expert->uid), expert);
    // The limit leaves room for a batch that has too many rows, is of doubles or has longer sequences, so that it is
    // not refused for its size.
    double row_bytes =
        signature ? (double)tensor_list_bytes(&signature->inputs) + (double)tensor_list_bytes(&signature->outputs)
                  : (double)tensor_bytes(expert_schema(&server->spec, 1).items);
    double limit_bytes = MIN(8 * row_bytes * (double)expert->batched.max_batch_rows + MIB, (double)REQUEST_MAX_BYTES);
    server->request_limit_bytes = MAX(server->request_limit_bytes, (size_t)limit_bytes);
}

struct expert_server *expert_server_start(struct world *world, const struct expert_server_options *options,
                                          server_ready_fn *ready, void *context)
{
    struct expert_server *server = NEW(struct expert_server);
    server->world = world;
    server->spec = options->spec;
    server->batcher = (struct batcher){world, &server->spec, options->host};
    server->handlers[FORWARD] = (struct handler_context){server, FORWARD};
    server->handlers[BACKWARD] = (struct handler_context){server, BACKWARD};
    server->restore = options->restore;
    server->held_bytes_limit = options->held_bytes_limit ? options->held_bytes_limit : DEFAULT_HELD_BYTES_LIMIT;
    server->ready = ready;
    server->ready_context = context;
    list_init(&server->admission_queue);
    server->expert_count = options->expert_count;
    server->experts = NEW_ARRAY(struct served_expert, options->expert_count);
    for (size_t i = 0; i < options->expert_count; i++)
        add_expert(server, options, i);
    server->creation = (struct job){
        .run = create_experts,
        .done = on_created,
        .name = "create experts",
        .on_device = !options->host,
        .bytes = options->host ? 0 : (double)options->expert_count * (double)expert_parameter_bytes(&options->spec),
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
        {.read_state = take_snapshot, .done = on_snapshot_taken}, expert->expert, .done = done, .context = context};
    batcher_submit(expert, WORK_SNAPSHOT, &snapshot->task);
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

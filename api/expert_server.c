// Implements the server of apiary_experts.h. A batch's job hands it to a thread that is in apiary_serve, and waits. A
// closed server stays attached to its peer until that stops, since requests may still refer to it.
#include "api/peer.h"
#include "base/json.h"
#include "base/machine.h"
#include "net/moe/announcer.h"

#include "net/moe/server.h"

#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_MAX_BATCH_SIZE 16384
#define BATCH_SIZE_MAX 40000000
#define DEFAULT_UPDATE_PERIOD_S 30
#define BATCHES_AT_ONCE_MAX 64
#define DRAIN_POLL_NS (10 * NS_PER_MS)

struct apiary_server {
    struct attachment attachment;
    apiary_peer *peer;
    struct expert_host host;
    struct arena arena; // of the uids and the signatures

    pthread_mutex_t lock; // guards the next two, and the state of each hand-off
    struct list waiting;
    bool has_stopped;
    pthread_cond_t has_batch, has_answer;

    // Only the peer's thread may use the rest.
    struct expert_server *inner;
    struct announcer announcer;
    apiary_task *creating, *declaring;
    const char *problem;
    int64_t drain_deadline_ns;
    bool is_declared, is_draining;
};

// It lives on the stack of the batch's job.
struct hand_off {
    apiary_batch given;
    struct list link;
    struct hosted_batch *batch;
    apiary_task *inputs; // holds their memory
    struct error *error;
    bool is_taken, is_done, is_answered;
};

static bool hand_off(struct expert_host *host, struct hosted_batch *batch, struct error *error)
{
    apiary_server *server = CONTAINER_OF(host, apiary_server, host);
    apiary_task *inputs = task_create();
    struct hand_off work = {
        {batch->expert, batch->direction == BACKWARD, task_keep_tensors(inputs, &batch->inputs), batch->inputs.count},
        .batch = batch,
        inputs,
        error};
    task_end(inputs, APIARY_DONE, NULL);
    error_set(error, "the server's function has given no answer");
    pthread_mutex_lock(&server->lock);
    list_append(&server->waiting, &work.link);
    pthread_cond_signal(&server->has_batch);
    while (!work.is_done && (work.is_taken || !server->has_stopped))
        pthread_cond_wait(&server->has_answer, &server->lock);
    list_remove(&work.link);
    pthread_mutex_unlock(&server->lock);
    apiary_release(inputs);
    return work.is_taken ? work.is_answered : FAIL(error, "the server has shut down");
}

bool apiary_serve(apiary_server *server, apiary_compute_fn *compute, void *context, double duration_s)
{
    int64_t deadline_ns = task_deadline_ns(duration_s);
    struct timespec deadline = {deadline_ns / NS_PER_S, deadline_ns % NS_PER_S};
    pthread_mutex_lock(&server->lock);
    do {
        if (!server->has_stopped && list_is_empty(&server->waiting))
            pthread_cond_timedwait(&server->has_batch, &server->lock, &deadline);
        struct hand_off *work = server->has_stopped ? NULL : LIST_POP(&server->waiting, struct hand_off, link);
        if (!work)
            continue;
        work->is_taken = true;
        pthread_mutex_unlock(&server->lock);
        compute(context, &work->given);
        pthread_mutex_lock(&server->lock);
        work->is_done = true;
        pthread_cond_broadcast(&server->has_answer);
    } while (!server->has_stopped && machine_monotonic_ns() < deadline_ns);
    bool goes_on = !server->has_stopped;
    pthread_mutex_unlock(&server->lock);
    return goes_on;
}

void apiary_batch_answer(apiary_batch *batch, const apiary_state_tensor *tensors, size_t count)
{
    struct hand_off *work = CONTAINER_OF(batch, struct hand_off, given);
    tensor_list_clear(&work->batch->outputs);
    work->is_answered = caller_tensors_copy_list(&work->batch->outputs, tensors, count, work->error) ||
                        FAIL_WITHIN(work->error, "the expert's results");
}

void apiary_batch_fail(apiary_batch *batch, const char *reason)
{
    struct hand_off *work = CONTAINER_OF(batch, struct hand_off, given);
    work->is_answered = FAIL(work->error, "%s", reason && *reason ? reason : "the expert has failed");
}

apiary_task *apiary_batch_keep(apiary_batch *batch)
{
    return task_retain(CONTAINER_OF(batch, struct hand_off, given)->inputs);
}

static bool read_schema(struct tensor_list *list, const apiary_schema_tensor *given, size_t count, struct error *error)
{
    for (const apiary_schema_tensor *each = given; each < given + count; each++) {
        struct tensor *tensor = &list->items[list->count++];
        int64_t shape[TENSOR_MAX_RANK] = {1};
        if (each->rank >= TENSOR_MAX_RANK || (each->rank && !each->shape))
            return FAIL(error, "a tensor needs its shape, of up to %d axes after the batch's", TENSOR_MAX_RANK - 1);
        for (size_t axis = 0; axis < each->rank; axis++)
            shape[axis + 1] = each->shape[axis];
        if (!caller_tensor_read_layout(tensor, &(apiary_state_tensor){NULL, shape, each->rank + 1, each->dtype},
                                       error) ||
            !caller_codec_read("compression", each->compression, &tensor->codec, error))
            return false;
        tensor->codec = tensor->dtype <= DTYPE_FLOAT64 ? tensor->codec : CODEC_NONE;
    }
    return true;
}

static bool read_expert(struct expert_signature *signature, const apiary_served_expert *given, struct arena *arena,
                        struct error *error)
{
    _Static_assert(APIARY_EXPERT_TENSORS_MAX == TENSOR_LIST_MAX, "a backward request has the inputs and the outputs");
    signature->info = arena_copy(arena, span_of_bytes(given->info));
    signature->min_batch_rows = MAX(given->min_batch_size, 1);
    signature->max_batch_rows = given->max_batch_size ? given->max_batch_size : DEFAULT_MAX_BATCH_SIZE;
    if (signature->min_batch_rows > signature->max_batch_rows || signature->max_batch_rows > BATCH_SIZE_MAX)
        return FAIL(error, "max_batch_size must be from min_batch_size to %d", BATCH_SIZE_MAX);
    if (given->input_count == 0 || given->output_count == 0 ||
        given->input_count + given->output_count > TENSOR_LIST_MAX)
        return FAIL(error, "it has %zu inputs and %zu outputs, and needs one of each, and %d at most in all",
                    given->input_count, given->output_count, TENSOR_LIST_MAX);
    return read_schema(&signature->inputs, given->inputs, given->input_count, error) &&
           read_schema(&signature->outputs, given->outputs, given->output_count, error);
}

static bool read_experts(apiary_server *server, const apiary_served_expert *experts, size_t count, struct error *error)
{
    struct expert_signature *signatures = ARENA_ARRAY(&server->arena, struct expert_signature, count);
    const char **uids = ARENA_ARRAY(&server->arena, const char *, count);
    json_t *seen = json_object();
    bool valid = count > 0 || FAIL(error, "a server needs an expert");
    for (size_t i = 0; valid && i < count; i++) {
        valid = caller_uid_check(experts[i].uid, error) &&
                (!json_object_get(seen, experts[i].uid) || FAIL(error, "%s is there twice", experts[i].uid)) &&
                (read_expert(&signatures[i], &experts[i], &server->arena, error) ||
                 FAIL_WITHIN(error, "%s", experts[i].uid));
        if (valid)
            json_object_set_new_nocheck(seen, uids[i] = arena_print(&server->arena, "%s", experts[i].uid), json_true());
    }
    json_decref(seen);
    server->host.signatures = signatures;
    server->announcer.uids = uids;
    server->announcer.count = count;
    return valid;
}

static bool read_options(apiary_server *server, const apiary_server_options *options, struct error *error)
{
    double period_s = options->update_period_s != 0 ? options->update_period_s : DEFAULT_UPDATE_PERIOD_S;
    if (!(period_s >= 0.01 && period_s <= 86400))
        return FAIL(error, "update_period must be from 0.01 s to a day");
    if (options->expiration_s != 0 && !(options->expiration_s > period_s && options->expiration_s < 1e9))
        return FAIL(error, "expiration must be longer than update_period, or the experts would vanish in between");
    server->announcer.period_ns = to_ns(period_s);
    server->announcer.lifetime_s = options->expiration_s;
    server->host.batches_at_once = (unsigned)MIN(MAX(options->batches_at_once, 1), BATCHES_AT_ONCE_MAX);
    return true;
}

static void end_serving(apiary_server *server)
{
    if (server->peer->server == server)
        server->peer->server = NULL;
    pthread_mutex_lock(&server->lock);
    server->has_stopped = true;
    pthread_cond_broadcast(&server->has_batch);
    pthread_cond_broadcast(&server->has_answer);
    pthread_mutex_unlock(&server->lock);
}

static void dismiss(struct attachment *attachment)
{
    end_serving(CONTAINER_OF(attachment, apiary_server, attachment));
}

static void destroy(struct attachment *attachment)
{
    apiary_server *server = CONTAINER_OF(attachment, apiary_server, attachment);
    expert_server_free(server->inner);
    pthread_mutex_destroy(&server->lock);
    pthread_cond_destroy(&server->has_batch);
    pthread_cond_destroy(&server->has_answer);
    arena_free(&server->arena);
    free(server);
}

struct server_call {
    apiary_server *server;
    apiary_task *task;
    size_t memory_limit_bytes;
    double grace_s;
    apiary_server_info info;
};

static void on_ready(void *context, const char *error)
{
    task_end(((apiary_server *)context)->creating, error ? APIARY_FAILED : APIARY_DONE, error);
}

static void create(void *context)
{
    const struct server_call *call = context;
    apiary_server *server = call->server;
    apiary_peer *peer = server->peer;
    const char *obstacle = peer->server ? "this peer has a server already" : peer_unready_reason(peer);
    if (!obstacle && peer->is_client_by_choice)
        obstacle = "a peer in client_mode cannot serve, since nobody could reach its experts";
    if (!obstacle)
        obstacle = announcer_obstacle(peer->self.nat);
    list_append(&peer->attachments, &server->attachment.link);
    if (obstacle) {
        on_ready(server, obstacle);
        return;
    }
    peer->server = server;
    server->announcer.dht = peer->self.dht;
    server->announcer.nat = peer->self.nat;
    server->inner = expert_server_start(dht_world(peer->self.dht),
                                        &(struct expert_server_options){server->announcer.uids, server->announcer.count,
                                                                        .held_bytes_limit = call->memory_limit_bytes,
                                                                        .host = &server->host},
                                        on_ready, server);
}

apiary_server *apiary_server_create(apiary_peer *peer, const apiary_server_options *options,
                                    const apiary_served_expert *experts, size_t count, apiary_error *error)
{
    apiary_server *server = NEW(apiary_server);
    apiary_server_options given;
    struct error cause;
    *server = (apiary_server){{dismiss, destroy}, peer, {.compute = hand_off}};
    pthread_mutex_init(&server->lock, NULL);
    condition_init(&server->has_batch);
    condition_init(&server->has_answer);
    list_init(&server->waiting);
    if (!options_read(&given, sizeof given, options, &cause) || !read_options(server, &given, &cause) ||
        !read_experts(server, experts, count, &cause)) {
        destroy(&server->attachment);
        return error_export(&cause, error);
    }
    apiary_task *creating = server->creating = task_create();
    peer_run(peer, create, &(struct server_call){server, .memory_limit_bytes = given.memory_limit});
    bool is_ready = apiary_wait(creating, APIARY_FOREVER) == APIARY_DONE || FAIL(&cause, "%s", creating->message);
    apiary_release(creating);
    return is_ready ? server : error_export(&cause, error);
}

static void on_declared(struct announcer *announcer, const char *problem)
{
    apiary_server *server = CONTAINER_OF(announcer, apiary_server, announcer);
    server->problem = problem;
    if (server->declaring)
        task_end(server->declaring, APIARY_DONE, problem);
    server->declaring = NULL;
}

static void declare(void *context)
{
    const struct server_call *call = context;
    apiary_server *server = call->server;
    if (server->is_declared || server->is_draining) {
        task_end(call->task, APIARY_INVALID, "the server declares its experts already, or has been stopped");
        return;
    }
    server->is_declared = true;
    server->declaring = call->task;
    server->announcer.declared = on_declared;
    announcer_start(&server->announcer);
}

apiary_task *apiary_server_declare(apiary_server *server)
{
    struct server_call call = {server, task_create()};
    peer_run(server->peer, declare, &call);
    return call.task;
}

static void drain(void *context, enum failure failure)
{
    apiary_server *server = context;
    if (failure)
        return;
    struct world *world = dht_world(server->announcer.dht);
    if (expert_server_status(server->inner).requests && world_now_ns(world) < server->drain_deadline_ns)
        world_after(world, DRAIN_POLL_NS, drain, server);
    else
        end_serving(server);
}

static void stop(void *context)
{
    const struct server_call *call = context;
    apiary_server *server = call->server;
    int64_t deadline_ns = world_now_ns(dht_world(server->announcer.dht)) + to_ns(MIN(call->grace_s, 1e9));
    server->drain_deadline_ns = server->is_draining ? MIN(server->drain_deadline_ns, deadline_ns) : deadline_ns;
    server->is_draining = server->announcer.is_stopped = true;
    expert_server_drain(server->inner);
    drain(server, FAILURE_NONE);
}

void apiary_server_stop(apiary_server *server, double grace_s)
{
    peer_run(server->peer, stop, &(struct server_call){server, .grace_s = grace_s > 0 ? grace_s : 0});
}

void apiary_server_close(apiary_server *server)
{
    if (server)
        apiary_server_stop(server, 0);
}

static void describe(void *context)
{
    struct server_call *call = context;
    struct server_status status = expert_server_status(call->server->inner);
    call->info = (apiary_server_info){.forward_batches = status.counts.batches[FORWARD],
                                      .forward_samples = status.counts.rows[FORWARD],
                                      .backward_batches = status.counts.batches[BACKWARD],
                                      .backward_samples = status.counts.rows[BACKWARD],
                                      .refusals = status.refusals,
                                      .requests = status.requests,
                                      .held_bytes = status.held_bytes,
                                      .busy_s = to_seconds(status.counts.busy_ns)};
    snprintf(call->info.problem, sizeof call->info.problem, "%s", call->server->problem ? call->server->problem : "");
}

void apiary_server_describe(apiary_server *server, apiary_server_info *info)
{
    struct server_call call = {server};
    peer_run(server->peer, describe, &call);
    call.info.size = MIN(info->size, sizeof call.info);
    memcpy(info, &call.info, call.info.size);
}

#include "net/moe/client.h"
#include "net/moe/messages.h"
#include "scenarios/workloads/reply_check.h"
#include "scenarios/workloads/throughput.h"

#include <stdlib.h>

// A request waits its turn behind those of all other clients.
#define REQUEST_TIMEOUT_NS (1800 * NS_PER_S)
#define GREETING_TIMEOUT_NS (60 * NS_PER_S)
#define PAUSE_AFTER_FAILURE_NS (100 * NS_PER_MS)
// Uniform values within this have a variance of 1.
#define INPUT_BOUND 1.7320508F

struct client {
    struct clientele *clientele;
    struct job fill;
    struct random random;
    struct tensor_list batch; // it outlasts a restart
    struct peer_id server;
    uint64_t requests;
    uint32_t expert;
    enum direction direction;
    int64_t request_started_ns;
    bool busy;     // with a job, a call or a pause
    bool greeted;  // in this life
    bool joined;   // the join phase waits for it no longer
    bool finished; // nor does the run
};

struct clientele {
    struct run *run;
    const struct throughput_params *params;
    struct client *clients; // client i is peer i + 1
    bool server_is_up, started;
    uint64_t joined, finished; // the lead's
    uint64_t samples, failed_requests, rows_checked_elsewhere;
    double serve_time_s; // until the last reply, on the clock of the process that got it
    struct samples durations_s;
    struct reply_check check;
    struct tensor ones; // the gradient that all clients send
    bool *is_trained;   // by expert: whether a backward request for it has left
};

static void proceed(struct client *client);

static uint32_t peer_number(const struct client *client)
{
    return (uint32_t)(client - client->clientele->clients) + 1;
}

static struct world *world_of(const struct client *client)
{
    return client->clientele->run->peers[peer_number(client)].world;
}

static void finish_if_all_have(struct clientele *clientele)
{
    if (clientele->run->phase == PHASE_SERVE && clientele->finished == clientele->params->num_clients)
        run_finish(clientele->run);
}

static void mark_finished(struct client *client)
{
    if (client->finished)
        return;
    client->finished = true;
    run_tell_lead(client->clientele->run, json_pack("{s:b}", "finished", true));
}

static void mark_joined(struct client *client)
{
    if (client->joined)
        return;
    client->joined = true;
    run_tell_lead(client->clientele->run, json_pack("{s:b}", "joined", true));
}

static void count_joined(struct clientele *clientele)
{
    const struct throughput_params *params = clientele->params;
    run_advance(clientele->run, 1);
    if (++clientele->joined < params->num_clients)
        return;
    run_begin_phase(clientele->run, PHASE_SERVE,
                    params->num_clients * params->num_batches_per_client * params->batch_size, "samples");
    run_tell_all(clientele->run, json_pack("{s:b}", "go", true));
    finish_if_all_have(clientele);
}

static void on_paused(void *context, enum failure failure)
{
    (void)failure;
    ((struct client *)context)->busy = false;
    proceed(context);
}

// Where no fault was asked for, a failed call is a defect, and fails the run.
static void on_failure(struct client *client, const char *what, struct outcome outcome)
{
    struct run *run = client->clientele->run;
    if (run->scenario->faults.count == 0 && !run->finished)
        run_fail(run, "peer %u cannot %s: %s", peer_number(client), what, outcome.detail);
    world_after(world_of(client), PAUSE_AFTER_FAILURE_NS, on_paused, client);
}

static void call_expert(struct client *client, enum direction direction);

// Clients in another process may have trained any expert.
static bool has_first_weights(const struct clientele *clientele, uint32_t expert)
{
    return !clientele->is_trained[expert] && !(clientele->params->backprop && clientele->run->env->rank_count > 2);
}

static void on_answer(void *context, struct outcome outcome, const struct tensor_list *outputs)
{
    struct client *client = context;
    struct clientele *clientele = client->clientele;
    struct error error;
    if (outcome.failure) {
        clientele->failed_requests++;
        on_failure(client, "call its expert", outcome);
        return;
    }
    if (!reply_has_form(client->expert, &client->batch, outputs, client->direction, &error))
        run_fail(clientele->run, "%s", error.message);
    else if (has_first_weights(clientele, client->expert))
        reply_check_offer(&clientele->check, client->expert, &client->batch, outputs->items);
    if (client->direction == FORWARD && clientele->params->backprop) {
        call_expert(client, BACKWARD);
        return;
    }
    int64_t now_ns = run_now_ns(clientele->run);
    clientele->serve_time_s = to_seconds(now_ns - clientele->run->phase_started_ns);
    clientele->samples += clientele->params->batch_size;
    samples_add(&clientele->durations_s, to_seconds(now_ns - client->request_started_ns));
    run_advance(clientele->run, clientele->params->batch_size);
    on_paused(client, FAILURE_NONE);
}

static void call_expert(struct client *client, enum direction direction)
{
    struct tensor_list inputs = client->batch;
    if (direction == BACKWARD)
        inputs.items[inputs.count++] = client->clientele->ones;
    client->clientele->is_trained[client->expert] |= direction == BACKWARD;
    client->direction = direction;
    expert_call(world_of(client),
                &(struct expert_call){&client->server, numbered_expert_uid(client->expert).text, direction, &inputs,
                                      tensor_list_bytes(&client->batch), REQUEST_TIMEOUT_NS, on_answer, client});
}

static void send_batch(struct client *client)
{
    client->requests++;
    client->expert = (uint32_t)random_below(&client->random, client->clientele->params->num_experts);
    client->request_started_ns = run_now_ns(client->clientele->run);
    call_expert(client, FORWARD);
}

static void on_greeted(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct client *client = context;
    client->greeted = !outcome.failure;
    if (outcome.failure) {
        on_failure(client, "reach the server", outcome);
        return;
    }
    client->busy = false;
    mark_joined(client);
    proceed(client);
}

// As a stock client does, and so that connecting is not timed.
static void greet(struct client *client)
{
    client->server = run_peer_introduce(client->clientele->run, peer_number(client), 0);
    world_call(world_of(client),
               &(struct call){.to = &client->server,
                              .name = MOE_INFO,
                              .request = moe_write(numbered_expert_uid(0).text, &(struct tensor_list){.count = 0}),
                              .timeout_ns = GREETING_TIMEOUT_NS,
                              .done = on_greeted,
                              .context = client});
}

// Gives the tensor its data: random values, or without `random` ones. A mask hides or drops a fifth. False if there is
// no room.
static bool fill_tensor(struct tensor *tensor, struct random *random, bool shadow)
{
    float probes[SHADOW_PROBES];
    struct block *block = shadow ? NULL : block_try_allocate(tensor_bytes(tensor));
    if (!shadow && !block)
        return false;
    size_t count = shadow ? SHADOW_PROBES : tensor_count(tensor);
    void *values = shadow ? (void *)probes : block->data;
    if (random && (shadow || tensor->dtype == DTYPE_FLOAT32))
        random_floats(random, values, count, INPUT_BOUND);
    for (size_t i = 0; !random && i < count; i++)
        ((float *)values)[i] = 1;
    for (size_t i = 0; random && !shadow && tensor->dtype == DTYPE_INT64 && i < count; i++)
        ((int64_t *)values)[i] = random_below(random, 5) > 0;
    for (size_t i = 0; random && !shadow && tensor->dtype == DTYPE_BOOL && i < count; i++)
        ((bool *)values)[i] = random_below(random, 5) == 0;
    tensor->data = payload_of_block(shadow ? block_shadow(tensor_bytes(tensor), probes) : block, tensor_bytes(tensor));
    return true;
}

static void fill_batch(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct client *client = CONTAINER_OF(job, struct client, fill);
    const struct run *run = client->clientele->run;
    struct random random = random_stream(run->scenario->seed, "batch", peer_number(client));
    struct tensor_list batch = expert_schema(&client->clientele->check.spec, client->clientele->params->batch_size);
    bool filled = true;
    for (size_t i = 0; i < batch.count; i++)
        filled = filled && fill_tensor(&batch.items[i], &random, run->env->shadow_payloads);
    if (filled)
        client->batch = batch;
    else
        tensor_list_clear(&batch);
}

static void on_filled(struct job *job, enum failure failure)
{
    struct client *client = CONTAINER_OF(job, struct client, fill);
    if (!failure && client->batch.count == 0)
        run_fail(client->clientele->run, "there is no memory for the batch of peer %u", peer_number(client));
    on_paused(client, failure);
}

static bool has_more_to_send(const struct client *client)
{
    struct run *run = client->clientele->run;
    const struct throughput_params *params = client->clientele->params;
    return client->requests < params->num_batches_per_client &&
           !(run->phase == PHASE_SERVE && to_seconds(run_now_ns(run) - run->phase_started_ns) >= params->duration_s);
}

static void proceed(struct client *client)
{
    struct clientele *clientele = client->clientele;
    if (client->busy || client->finished || clientele->run->finished ||
        !run_is_local(clientele->run, peer_number(client)))
        return;
    if (!has_more_to_send(client)) {
        mark_finished(client);
        return;
    }
    if (!run_peer_is_up(clientele->run, peer_number(client)) || !clientele->server_is_up ||
        (client->greeted && clientele->run->phase != PHASE_SERVE))
        return;
    client->busy = true;
    if (client->batch.count == 0)
        world_compute(world_of(client), &client->fill);
    else if (!client->greeted)
        greet(client);
    else
        send_batch(client);
}

void clientele_start(struct clientele *clientele, uint32_t peer)
{
    struct client *client = &clientele->clients[peer - 1];
    client->greeted = false;
    if (run_peer_start(clientele->run, peer, false))
        proceed(client);
}

struct clientele *clientele_begin(struct run *run)
{
    const struct throughput_params *params = run->scenario->params;
    struct clientele *clientele = NEW(struct clientele);
    *clientele =
        (struct clientele){.run = run, .params = params, .clients = NEW_ARRAY(struct client, params->num_clients)};
    double batch_bytes = (double)(params->batch_size * params->hid_dim * sizeof(float));
    for (size_t i = 0; i < params->num_clients; i++)
        clientele->clients[i] = (struct client){
            .clientele = clientele,
            .fill = {.run = fill_batch, .done = on_filled, .name = "fill", .bytes = batch_bytes},
            .random = random_stream(run->scenario->seed, "choice of experts", i),
        };
    struct expert_spec spec = throughput_expert_spec(run);
    reply_check_init(
        &clientele->check, &spec, run->env->precision,
        isnan(params->duration_s) && !params->backprop ? params->num_clients * params->num_batches_per_client : 0);
    clientele->is_trained = NEW_ARRAY(bool, params->num_experts);
    clientele->ones = expert_schema(&spec, params->batch_size).items[0];
    if (params->backprop && !fill_tensor(&clientele->ones, NULL, run->env->shadow_payloads))
        out_of_memory(tensor_bytes(&clientele->ones));
    return clientele;
}

static void hear_server(struct clientele *clientele, const json_t *note)
{
    clientele->server_is_up = json_is_true(json_object_get(note, "serving"));
    if (json_is_true(json_object_get(note, "for_good")))
        run_fail(clientele->run, "a fault has taken the server for good");
    for (uint32_t i = 0; i < clientele->params->num_clients && clientele->server_is_up && !clientele->run->finished;
         i++) {
        clientele->clients[i].greeted = false;
        if (clientele->started)
            proceed(&clientele->clients[i]);
        else if (run_is_local(clientele->run, i + 1))
            clientele_start(clientele, i + 1);
    }
    clientele->started |= clientele->server_is_up;
}

void clientele_hear(struct clientele *clientele, const json_t *note)
{
    if (json_object_get(note, "serving")) {
        hear_server(clientele, note);
    } else if (json_object_get(note, "joined")) {
        count_joined(clientele);
    } else if (json_object_get(note, "finished")) {
        clientele->finished++;
        finish_if_all_have(clientele);
    } else {
        for (size_t i = 0; i < clientele->params->num_clients; i++)
            proceed(&clientele->clients[i]);
    }
}

void clientele_lost(struct clientele *clientele, uint32_t peer, bool for_good)
{
    mark_joined(&clientele->clients[peer - 1]);
    if (for_good)
        mark_finished(&clientele->clients[peer - 1]);
}

void clientele_pool(struct clientele *clientele, struct pool_of_figures *pool)
{
    if (!run_is_lead(clientele->run))
        clientele->rows_checked_elsewhere = clientele->check.rows.count;
    pool_count(pool, &clientele->rows_checked_elsewhere);
    pool_count(pool, &clientele->samples);
    pool_count(pool, &clientele->failed_requests);
    pool_max(pool, &clientele->serve_time_s);
    pool_samples(pool, &clientele->durations_s);
}

void clientele_report(struct clientele *clientele)
{
    struct run *run = clientele->run;
    double serve_time_s = clientele->serve_time_s;
    run_set_metric(run, "samples", (double)clientele->samples);
    run_set_metric(run, "serve_time_s", serve_time_s);
    run_set_metric(run, "samples_per_s", ratio_of((double)clientele->samples, serve_time_s));
    run_set_metric(run, "failed_requests", (double)clientele->failed_requests);
    run_set_latencies(run, "request", &clientele->durations_s);
    bool checks = run->status == RUN_OK;
    struct error error;
    run_set_metric(run, "checked_replies",
                   checks ? (double)(clientele->check.rows.count + clientele->rows_checked_elsewhere) : 0);
    if (checks && !reply_check_verify(&clientele->check, &error))
        run_fail(run, "%s", error.message);
}

void clientele_end(struct clientele *clientele)
{
    for (size_t i = 0; i < clientele->params->num_clients; i++)
        tensor_list_clear(&clientele->clients[i].batch);
    samples_free(&clientele->durations_s);
    reply_check_free(&clientele->check);
    payload_release(clientele->ones.data);
    free(clientele->is_trained);
    free(clientele->clients);
    free(clientele);
}

// The client side of the throughput workload: each client sends batches to random experts and checks the replies.
#include "net/moe/client.h"
#include "net/moe/messages.h"
#include "scenarios/workloads/reply_check.h"
#include "scenarios/workloads/throughput.h"

#include <stdlib.h>

// The timeout is long because a request queues behind those of all other clients.
#define REQUEST_TIMEOUT_NS (1800 * NS_PER_S)
#define INFO_TIMEOUT_NS (60 * NS_PER_S)
#define PAUSE_AFTER_FAILURE_NS (100 * NS_PER_MS)
// Values drawn uniformly between minus and plus this bound have a variance of 1.
#define INPUT_BOUND 1.7320508F

struct client {
    struct client_side *client_side;
    struct job fill;
    struct random random;
    struct tensor_list batch; // kept across restarts
    struct peer_id server;
    uint64_t requests;
    uint32_t expert;
    enum direction direction;
    int64_t request_started_ns;
    bool busy;     // with a job, a call or a pause
    bool has_info; // the server has answered rpc_info since either one last started
    bool joined;   // the join phase no longer waits for it
    bool finished; // the run no longer waits for it
};

struct client_side {
    struct run *run;
    const struct throughput_params *params;
    struct client *clients; // client i is peer i + 1
    bool server_is_up, started;
    uint64_t joined, finished; // counted on rank 0 only
    uint64_t samples, failed_requests, rows_checked_elsewhere;
    double serve_time_s; // until the last reply, on the clock of the process that got it
    struct samples durations_s;
    struct reply_check check;
    struct tensor ones; // the gradient that all clients send
    bool *is_trained;   // by expert: whether a backward request has been sent to it
};

static void proceed(struct client *client);

static uint32_t peer_number(const struct client *client)
{
    return (uint32_t)(client - client->client_side->clients) + 1;
}

static struct world *world_of(const struct client *client)
{
    return client->client_side->run->peers[peer_number(client)].world;
}

static void finish_if_all_have(struct client_side *client_side)
{
    if (client_side->run->phase == PHASE_SERVE && client_side->finished == client_side->params->num_clients)
        run_finish(client_side->run);
}

static void mark_finished(struct client *client)
{
    if (client->finished)
        return;
    client->finished = true;
    run_send_to_rank_zero(client->client_side->run, json_pack("{s:b}", "finished", true));
}

static void mark_joined(struct client *client)
{
    if (client->joined)
        return;
    client->joined = true;
    run_send_to_rank_zero(client->client_side->run, json_pack("{s:b}", "joined", true));
}

static void count_joined(struct client_side *client_side)
{
    const struct throughput_params *params = client_side->params;
    run_advance(client_side->run, 1);
    if (++client_side->joined < params->num_clients)
        return;
    run_begin_phase(client_side->run, PHASE_SERVE,
                    params->num_clients * params->num_batches_per_client * params->batch_size, "samples");
    run_send_to_all(client_side->run, json_pack("{s:b}", "go", true));
    finish_if_all_have(client_side);
}

static void on_paused(void *context, enum failure failure)
{
    (void)failure;
    ((struct client *)context)->busy = false;
    proceed(context);
}

// In a scenario without faults, a failed call is a bug and fails the run.
static void on_failure(struct client *client, const char *what, struct outcome outcome)
{
    struct run *run = client->client_side->run;
    if (run->scenario->faults.count == 0 && !run->finished)
        run_fail(run, "peer %u cannot %s: %s", peer_number(client), what, outcome.detail);
    world_after(world_of(client), PAUSE_AFTER_FAILURE_NS, on_paused, client);
}

static void call_expert(struct client *client, enum direction direction);

// Clients in another process may have trained any expert.
static bool has_first_weights(const struct client_side *client_side, uint32_t expert)
{
    return !client_side->is_trained[expert] &&
           !(client_side->params->backprop && client_side->run->env->rank_count > 2);
}

static void on_answer(void *context, struct outcome outcome, const struct tensor_list *outputs)
{
    struct client *client = context;
    struct client_side *client_side = client->client_side;
    struct error error;
    if (outcome.failure) {
        client_side->failed_requests++;
        on_failure(client, "call its expert", outcome);
        return;
    }
    if (!reply_has_form(client->expert, &client->batch, outputs, client->direction, &error))
        run_fail(client_side->run, "%s", error.message);
    else if (has_first_weights(client_side, client->expert))
        reply_check_offer(&client_side->check, client->expert, &client->batch, outputs->items);
    if (client->direction == FORWARD && client_side->params->backprop) {
        call_expert(client, BACKWARD);
        return;
    }
    int64_t now_ns = run_now_ns(client_side->run);
    client_side->serve_time_s = to_seconds(now_ns - client_side->run->phase_started_ns);
    client_side->samples += client_side->params->batch_size;
    samples_add(&client_side->durations_s, to_seconds(now_ns - client->request_started_ns));
    run_advance(client_side->run, client_side->params->batch_size);
    on_paused(client, FAILURE_NONE);
}

static void call_expert(struct client *client, enum direction direction)
{
    struct tensor_list inputs = client->batch;
    if (direction == BACKWARD)
        inputs.items[inputs.count++] = client->client_side->ones;
    client->client_side->is_trained[client->expert] |= direction == BACKWARD;
    client->direction = direction;
    expert_call(world_of(client),
                &(struct expert_call){&client->server, numbered_expert_uid(client->expert).text, direction, &inputs,
                                      tensor_list_bytes(&client->batch), REQUEST_TIMEOUT_NS, on_answer, client});
}

static void send_batch(struct client *client)
{
    client->requests++;
    client->expert = (uint32_t)random_below(&client->random, client->client_side->params->num_experts);
    client->request_started_ns = run_now_ns(client->client_side->run);
    call_expert(client, FORWARD);
}

static void on_info(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct client *client = context;
    client->has_info = !outcome.failure;
    if (outcome.failure) {
        on_failure(client, "reach the server", outcome);
        return;
    }
    client->busy = false;
    mark_joined(client);
    proceed(client);
}

// Asks for the expert's info first, as a hivemind client does. This also keeps connection setup out of the timing.
static void request_info(struct client *client)
{
    client->server = run_peer_introduce(client->client_side->run, peer_number(client), 0);
    world_call(world_of(client),
               &(struct call){.to = &client->server,
                              .name = MOE_INFO,
                              .request = moe_write(numbered_expert_uid(0).text, &(struct tensor_list){.count = 0}),
                              .timeout_ns = INFO_TIMEOUT_NS,
                              .done = on_info,
                              .context = client});
}

// Fills the tensor with random values, or with ones if `random` is NULL. A mask hides or drops a fifth of its
// positions. Returns false if memory runs out.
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
    const struct run *run = client->client_side->run;
    struct random random = random_stream(run->scenario->seed, "batch", peer_number(client));
    struct tensor_list batch = expert_schema(&client->client_side->check.spec, client->client_side->params->batch_size);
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
        run_fail(client->client_side->run, "there is no memory for the batch of peer %u", peer_number(client));
    on_paused(client, failure);
}

static bool has_more_to_send(const struct client *client)
{
    struct run *run = client->client_side->run;
    const struct throughput_params *params = client->client_side->params;
    return client->requests < params->num_batches_per_client &&
           !(run->phase == PHASE_SERVE && to_seconds(run_now_ns(run) - run->phase_started_ns) >= params->duration_s);
}

static void proceed(struct client *client)
{
    struct client_side *client_side = client->client_side;
    if (client->busy || client->finished || client_side->run->finished ||
        !run_is_local(client_side->run, peer_number(client)))
        return;
    if (!has_more_to_send(client)) {
        mark_finished(client);
        return;
    }
    if (!run_peer_is_up(client_side->run, peer_number(client)) || !client_side->server_is_up ||
        (client->has_info && client_side->run->phase != PHASE_SERVE))
        return;
    client->busy = true;
    if (client->batch.count == 0)
        world_compute(world_of(client), &client->fill);
    else if (!client->has_info)
        request_info(client);
    else
        send_batch(client);
}

void client_side_start(struct client_side *client_side, uint32_t peer)
{
    struct client *client = &client_side->clients[peer - 1];
    client->has_info = false;
    if (run_peer_start(client_side->run, peer, false))
        proceed(client);
}

struct client_side *client_side_begin(struct run *run)
{
    const struct throughput_params *params = run->scenario->params;
    struct client_side *client_side = NEW(struct client_side);
    *client_side =
        (struct client_side){.run = run, .params = params, .clients = NEW_ARRAY(struct client, params->num_clients)};
    double batch_bytes = (double)(params->batch_size * params->hid_dim * sizeof(float));
    for (size_t i = 0; i < params->num_clients; i++)
        client_side->clients[i] = (struct client){
            .client_side = client_side,
            .fill = {.run = fill_batch, .done = on_filled, .name = "fill", .bytes = batch_bytes},
            .random = random_stream(run->scenario->seed, "choice of experts", i),
        };
    struct expert_spec spec = throughput_expert_spec(run);
    reply_check_init(
        &client_side->check, &spec, run->env->precision,
        isnan(params->duration_s) && !params->backprop ? params->num_clients * params->num_batches_per_client : 0);
    client_side->is_trained = NEW_ARRAY(bool, params->num_experts);
    client_side->ones = expert_schema(&spec, params->batch_size).items[0];
    if (params->backprop && !fill_tensor(&client_side->ones, NULL, run->env->shadow_payloads))
        out_of_memory(tensor_bytes(&client_side->ones));
    return client_side;
}

static void on_server_message(struct client_side *client_side, const json_t *message)
{
    client_side->server_is_up = json_is_true(json_object_get(message, "serving"));
    if (json_is_true(json_object_get(message, "for_good")))
        run_fail(client_side->run, "a fault has taken the server for good");
    for (uint32_t i = 0;
         i < client_side->params->num_clients && client_side->server_is_up && !client_side->run->finished; i++) {
        client_side->clients[i].has_info = false;
        if (client_side->started)
            proceed(&client_side->clients[i]);
        else if (run_is_local(client_side->run, i + 1))
            client_side_start(client_side, i + 1);
    }
    client_side->started |= client_side->server_is_up;
}

void client_side_on_message(struct client_side *client_side, const json_t *message)
{
    if (json_object_get(message, "serving")) {
        on_server_message(client_side, message);
    } else if (json_object_get(message, "joined")) {
        count_joined(client_side);
    } else if (json_object_get(message, "finished")) {
        client_side->finished++;
        finish_if_all_have(client_side);
    } else {
        for (size_t i = 0; i < client_side->params->num_clients; i++)
            proceed(&client_side->clients[i]);
    }
}

void client_side_lost(struct client_side *client_side, uint32_t peer, bool permanent)
{
    mark_joined(&client_side->clients[peer - 1]);
    if (permanent)
        mark_finished(&client_side->clients[peer - 1]);
}

void client_side_merge(struct client_side *client_side, struct stats_merge *merge)
{
    if (!run_is_rank_zero(client_side->run))
        client_side->rows_checked_elsewhere = client_side->check.rows.count;
    merge_count(merge, &client_side->rows_checked_elsewhere);
    merge_count(merge, &client_side->samples);
    merge_count(merge, &client_side->failed_requests);
    merge_max(merge, &client_side->serve_time_s);
    merge_samples(merge, &client_side->durations_s);
}

void client_side_report(struct client_side *client_side)
{
    struct run *run = client_side->run;
    double serve_time_s = client_side->serve_time_s;
    run_set_metric(run, "samples", (double)client_side->samples);
    run_set_metric(run, "serve_time_s", serve_time_s);
    run_set_metric(run, "samples_per_s", ratio_of((double)client_side->samples, serve_time_s));
    run_set_metric(run, "failed_requests", (double)client_side->failed_requests);
    run_set_latencies(run, "request", &client_side->durations_s);
    bool checks = run->status == RUN_OK;
    struct error error;
    run_set_metric(run, "checked_replies",
                   checks ? (double)(client_side->check.rows.count + client_side->rows_checked_elsewhere) : 0);
    if (checks && !reply_check_verify(&client_side->check, &error))
        run_fail(run, "%s", error.message);
}

void client_side_end(struct client_side *client_side)
{
    for (size_t i = 0; i < client_side->params->num_clients; i++)
        tensor_list_clear(&client_side->clients[i].batch);
    samples_free(&client_side->durations_s);
    reply_check_free(&client_side->check);
    payload_release(client_side->ones.data);
    free(client_side->is_trained);
    free(client_side->clients);
    free(client_side);
}

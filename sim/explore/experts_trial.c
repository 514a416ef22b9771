// The experts trial: half of the peers serve experts, and all peers look them up and call them with random inputs.
//
// The learning rate is so small that the experts still answer as with their initial weights. Only the last bias, which
// starts at 0, shows the updates: it is the sum of all gradients. Each request's gradient is one base-4 digit of that
// sum, so the weights reveal how often each update was applied.
#include "compute/expert_state.h"
#include "net/moe/announcer.h"
#include "net/moe/client.h"
#include "net/moe/server.h"
#include "sim/explore/trial.h"

#include <stdlib.h>

#define WIDTH 8
#define DIGITS 10
#define UPDATES_MAX (WIDTH * DIGITS)
#define LEARNING_RATE 0x1p-60
#define EXPERTS_PER_SERVER 2
#define ROWS_MAX 3
#define BATCH_ROWS_MAX 8
#define DECLARATION_PERIOD_NS (20 * NS_PER_S)
#define PROBE_TIMEOUT_S 60
#define TOLERANCE 1e-4

struct update_log {
    struct expert *expert; // owned by the server
    unsigned sent;
    bool is_acknowledged[UPDATES_MAX];
    uint8_t applied[UPDATES_MAX];
};

// One server, from its start until it stops.
struct server_instance {
    struct pending_op start;
    struct peer_id id;
    struct expert_server *server;
    struct announcer announcer;
    struct update_log update_logs[EXPERTS_PER_SERVER];
};

struct registry {
    size_t expert_count;
    const char **uids;
    struct expert **references;
    struct device *device;
    struct device_queue *queue;
    ARRAY(struct server_instance *) instances;
};

struct trial_request {
    struct pending_op op;
    size_t expert;
    enum direction direction;
    struct expert_task task;
    bool *is_acknowledged; // points into the update log; NULL for a forward call
};

static struct expert_spec spec_of(const struct trial *trial)
{
    return (struct expert_spec){EXPERT_FFN, WIDTH, trial->run->scenario->seed};
}

static void begin(struct trial *trial)
{
    struct registry *registry = trial->state = ARENA_ARRAY(&trial->arena, struct registry, 1);
    registry->expert_count = trial->params->num_peers / 2 * EXPERTS_PER_SERVER;
    registry->uids = ARENA_ARRAY(&trial->arena, const char *, registry->expert_count);
    registry->references = ARENA_ARRAY(&trial->arena, struct expert *, registry->expert_count);
    registry->queue = device_queue_open(registry->device = reference_device_open());
    for (size_t i = 0; i < registry->expert_count; i++) {
        struct expert_spec spec = spec_of(trial);
        struct error error;
        registry->uids[i] = arena_print(&trial->arena, "e.%zu.%zu", i / EXPERTS_PER_SERVER, i % EXPERTS_PER_SERVER);
        spec.seed = expert_seed(spec.seed, registry->uids[i]);
        registry->references[i] = expert_create(registry->queue, &spec, &error);
    }
}

// The servers are the odd peers. Peer 0 is exempt from faults, so faults can hit every server.
static struct trial_node *server_of(struct trial *trial, size_t expert)
{
    return &trial->nodes[expert / EXPERTS_PER_SERVER * 2 + 1];
}

static bool remember_expert(void *context, size_t index, struct expert *expert, struct device_queue *queue,
                            struct error *error)
{
    (void)queue;
    (void)error;
    ((struct server_instance *)context)->update_logs[index].expert = expert;
    return true;
}

static void on_declared(struct announcer *announcer, const char *problem)
{
    (void)announcer;
    (void)problem; // a failed declaration shows up in the probes
}

static void on_serving(void *context, const char *error)
{
    struct server_instance *instance = context;
    if (pending_op_complete(&instance->start) && !error)
        announcer_start(&instance->announcer);
}

static void start_server(struct trial_node *node)
{
    struct trial *trial = node->trial;
    struct registry *registry = trial->state;
    if (node->number % 2 == 0 || !run_peer_is_reachable(trial->run, node->number))
        return;
    struct expert_server_options options = {registry->uids + node->number / 2 * EXPERTS_PER_SERVER,
                                            EXPERTS_PER_SERVER,
                                            spec_of(trial),
                                            BATCH_ROWS_MAX,
                                            trial->params->min_batch_size,
                                            trial->params->held_bytes,
                                            remember_expert};
    options.spec.optimizer = (struct optimizer_spec){OPTIMIZER_SGD, LEARNING_RATE};
    struct server_instance *instance = node->state =
        PENDING_OP_BEGIN(node, struct server_instance, "the start of a server");
    *ARRAY_APPEND(registry->instances) = instance;
    instance->id = node->world->self;
    instance->announcer =
        (struct announcer){node->dht, options.uids, EXPERTS_PER_SERVER, DECLARATION_PERIOD_NS, .declared = on_declared};
    instance->server = expert_server_start(node->world, &options, on_serving, instance);
}

static void read_updates(struct registry *registry, struct update_log *update_log)
{
    struct tensor_file state = {0};
    struct error error;
    float bias[WIDTH] = {0};
    if (update_log->expert && expert_export(update_log->expert, registry->queue, &state, &error))
        payload_read(tensor_file_find(&state, "layer_norm.bias")->data, 0, bias, sizeof bias);
    for (size_t update = 0; update < UPDATES_MAX; update++) {
        double sum = fmin(fabs(bias[update % WIDTH] / LEARNING_RATE), UINT32_MAX);
        update_log->applied[update] = (uint32_t)sum >> 2 * (update / WIDTH) & 3;
    }
    tensor_file_free(&state);
}

static void stop_server(struct trial_node *node)
{
    struct server_instance *instance = node->state;
    if (!instance)
        return;
    for (size_t i = 0; i < EXPERTS_PER_SERVER; i++)
        read_updates(node->trial->state, &instance->update_logs[i]);
    struct server_status status = expert_server_status(instance->server);
    if (status.requests || status.held_bytes)
        violate(node->trial->run, INVARIANT_NO_LEAK, "peer %u has stopped, and still counts %zu requests and %zu bytes",
                node->number, status.requests, status.held_bytes);
    expert_server_free(instance->server);
}

static bool is_close(const struct tensor *got, const struct tensor *expected)
{
    float a[ROWS_MAX * WIDTH], b[ROWS_MAX * WIDTH], largest = 1, error = 0;
    if (!tensors_have_same_shape(got, expected) || got->data->size != expected->data->size)
        return false;
    payload_read(got->data, 0, a, got->data->size);
    payload_read(expected->data, 0, b, got->data->size);
    for (size_t i = 0; i < tensor_count(got); i++) {
        largest = MAX(largest, fabsf(b[i]));
        error = isnan(a[i] - b[i]) ? INFINITY : fmaxf(error, fabsf(a[i] - b[i]));
    }
    return isfinite(error) && error <= TOLERANCE * largest;
}

static void check_reply(struct trial_request *request, const struct tensor_list *outputs)
{
    struct trial *trial = request->op.node->trial;
    struct registry *registry = trial->state;
    struct error error;
    if (!expert_run(registry->references[request->expert], registry->queue, request->direction,
                    &(struct expert_task *){&request->task}, 1, 0, &error) ||
        outputs->count != 1 || !is_close(outputs->items, request->task.outputs.items))
        violate(trial->run, INVARIANT_OWN_REPLY, "peer %u got a reply of %s that is not the answer to its request",
                request->op.node->number, registry->uids[request->expert]);
    if (request->is_acknowledged)
        *request->is_acknowledged = true;
    tensor_list_clear(&request->task.outputs);
}

static void on_reply(void *context, struct outcome outcome, const struct tensor_list *outputs)
{
    struct trial_request *request = context;
    struct trial *trial = request->op.node->trial;
    bool is_up = pending_op_complete(&request->op);
    if (outputs)
        check_reply(request, outputs);
    else if (is_up && trial->is_probing)
        violate(trial->run, INVARIANT_RECOVERS, "peer %u cannot call %s: %s", request->op.node->number,
                ((struct registry *)trial->state)->uids[request->expert], outcome.detail);
    tensor_list_clear(&request->task.inputs);
}

static void add_input(struct trial_request *request, const float *values, size_t rows)
{
    request->task.inputs.items[request->task.inputs.count++] =
        tensor_matrix(rows, WIDTH, payload_copy_of(span_of(values, rows * WIDTH * sizeof *values)));
}

static void call(struct trial_node *node, size_t expert, struct server_instance *instance)
{
    struct trial *trial = node->trial;
    struct update_log *update_log = &instance->update_logs[expert % EXPERTS_PER_SERVER];
    struct trial_request *request = PENDING_OP_BEGIN(node, struct trial_request, "a call of an expert");
    float inputs[ROWS_MAX * WIDTH], gradient[ROWS_MAX * WIDTH] = {0};
    size_t rows = 1 + random_below(&trial->random, ROWS_MAX);
    random_floats(&trial->random, inputs, rows * WIDTH, 1);
    request->expert = expert;
    request->direction = update_log->sent < UPDATES_MAX && trial_chance(trial, 0.5) ? BACKWARD : FORWARD;
    add_input(request, inputs, rows);
    if (request->direction == BACKWARD) {
        gradient[update_log->sent % WIDTH] = (float)(1U << 2 * (update_log->sent / WIDTH));
        request->is_acknowledged = &update_log->is_acknowledged[update_log->sent++];
        add_input(request, gradient, rows);
    }
    double timeout_s = trial->is_probing ? PROBE_TIMEOUT_S : MIN(random_exponential(&trial->random, 4), 30);
    expert_call(node->world, &(struct expert_call){&instance->id, ((struct registry *)trial->state)->uids[expert],
                                                   request->direction, &request->task.inputs, MIB, to_ns(timeout_s),
                                                   on_reply, request});
}

static void on_found(void *context, const struct peer_id *servers, size_t count)
{
    (void)count;
    struct trial_request *search = context;
    struct trial_node *node = search->op.node;
    struct trial *trial = node->trial;
    const struct registry *registry = trial->state;
    struct server_instance *instance = NULL;
    if (!pending_op_complete(&search->op))
        return;
    for (size_t i = 0; i < registry->instances.count; i++)
        if (peer_id_equal(&registry->instances.items[i]->id, servers))
            instance = registry->instances.items[i];
    if (servers->size && (!instance || instance->start.node != server_of(trial, search->expert)))
        violate(trial->run, INVARIANT_ONLY_STORED, "peer %u found %s on a peer that never served it", node->number,
                registry->uids[search->expert]);
    else if (!instance && trial->is_probing)
        violate(trial->run, INVARIANT_RECOVERS, "peer %u cannot find %s", node->number, registry->uids[search->expert]);
    else
        for (uint64_t calls = trial->is_probing ? 1 : 1 + random_below(&trial->random, 4); instance && calls > 0;
             calls--)
            call(node, search->expert, instance);
}

static void find_and_call(struct trial_node *node, size_t expert)
{
    struct trial_request *search = PENDING_OP_BEGIN(node, struct trial_request, "a search for an expert");
    search->expert = expert;
    experts_find(node->dht, ((struct registry *)node->trial->state)->uids + expert, 1, on_found, search);
}

static void start_operation(struct trial_node *node)
{
    find_and_call(node, random_below(&node->trial->random, ((struct registry *)node->trial->state)->expert_count));
}

static bool probe(struct trial *trial, unsigned expert)
{
    if (expert == ((struct registry *)trial->state)->expert_count)
        return false;
    struct trial_node *server = server_of(trial, expert), *caller = trial_pick_node(trial);
    if (trial_node_is_ready(server) && server->state)
        find_and_call(caller == server ? trial->nodes : caller, expert);
    return true;
}

static void check_updates(const struct server_instance *instance, const struct update_log *update_log)
{
    for (unsigned update = 0; update < UPDATES_MAX; update++)
        if (update_log->applied[update] > (update < update_log->sent) ||
            update_log->applied[update] < update_log->is_acknowledged[update])
            violate(NULL, INVARIANT_APPLIED_ONCE, "on peer %u, an update that was %s has been applied %u times",
                    instance->start.node->number,
                    update_log->is_acknowledged[update] ? "acknowledged" : "not acknowledged",
                    update_log->applied[update]);
}

static void end(struct trial *trial)
{
    struct registry *registry = trial->state;
    for (size_t i = 0; i < registry->instances.count; i++)
        for (size_t expert = 0; expert < EXPERTS_PER_SERVER; expert++)
            check_updates(registry->instances.items[i], &registry->instances.items[i]->update_logs[expert]);
    for (size_t i = 0; i < registry->expert_count; i++)
        expert_destroy(registry->references[i]);
    device_queue_close(registry->queue);
    device_close(registry->device);
    free(registry->instances.items);
}

const struct trial_hooks EXPERTS_HOOKS = {begin, start_server, start_operation, probe, stop_server, end};

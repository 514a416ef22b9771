// Half of the peers serve experts, and all look them up and call them, each time with other inputs.
//
// The experts learn so slowly that their answers stay those of their first weights. Only the last bias, which starts at
// 0, shows the steps: it is the sum of all gradients. Each request's gradient is one digit of it, in base 4, so the
// weights themselves tell how often each update was applied.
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

struct ledger {
    struct expert *expert; // the server's own
    unsigned sent;
    bool is_acknowledged[UPDATES_MAX];
    uint8_t applied[UPDATES_MAX];
};

// One life of a server.
struct service {
    struct ticket start;
    struct peer_id id;
    struct expert_server *server;
    struct announcer announcer;
    struct ledger ledgers[EXPERTS_PER_SERVER];
};

struct market {
    size_t expert_count;
    const char **uids;
    struct expert **references;
    struct device *device;
    struct device_queue *queue;
    ARRAY(struct service *) services;
};

struct order {
    struct ticket ticket;
    size_t expert;
    enum direction direction;
    struct expert_task task;
    bool *is_acknowledged; // for an update
};

static struct expert_spec spec_of(const struct trial *trial)
{
    return (struct expert_spec){EXPERT_FFN, WIDTH, trial->run->scenario->seed};
}

static void begin(struct trial *trial)
{
    struct market *market = trial->own = ARENA_ARRAY(&trial->arena, struct market, 1);
    market->expert_count = trial->params->num_peers / 2 * EXPERTS_PER_SERVER;
    market->uids = ARENA_ARRAY(&trial->arena, const char *, market->expert_count);
    market->references = ARENA_ARRAY(&trial->arena, struct expert *, market->expert_count);
    market->queue = device_queue_open(market->device = reference_device_open());
    for (size_t i = 0; i < market->expert_count; i++) {
        struct expert_spec spec = spec_of(trial);
        struct error error;
        market->uids[i] = arena_print(&trial->arena, "e.%zu.%zu", i / EXPERTS_PER_SERVER, i % EXPERTS_PER_SERVER);
        spec.seed = expert_seed(spec.seed, market->uids[i]);
        market->references[i] = expert_create(market->queue, &spec, &error);
    }
}

// Servers are the odd peers, so that faults can strike all of them.
static struct player *server_of(struct trial *trial, size_t expert)
{
    return &trial->players[expert / EXPERTS_PER_SERVER * 2 + 1];
}

static bool note_expert(void *context, size_t index, struct expert *expert, struct device_queue *queue,
                        struct error *error)
{
    (void)queue;
    (void)error;
    ((struct service *)context)->ledgers[index].expert = expert;
    return true;
}

static void on_declared(struct announcer *announcer, const char *problem)
{
    (void)announcer;
    (void)problem; // the probes find out
}

static void on_serving(void *context, const char *error)
{
    struct service *service = context;
    if (ticket_close(&service->start) && !error)
        announcer_start(&service->announcer);
}

static void start_server(struct player *player)
{
    struct trial *trial = player->trial;
    struct market *market = trial->own;
    if (player->number % 2 == 0 || !run_peer_is_reachable(trial->run, player->number))
        return;
    struct expert_server_options options = {market->uids + player->number / 2 * EXPERTS_PER_SERVER,
                                            EXPERTS_PER_SERVER,
                                            spec_of(trial),
                                            BATCH_ROWS_MAX,
                                            trial->params->min_batch_size,
                                            trial->params->held_bytes,
                                            note_expert};
    options.spec.optimizer = (struct optimizer_spec){OPTIMIZER_SGD, LEARNING_RATE};
    struct service *service = player->own = TICKET_OPEN(player, struct service, "the start of a server");
    *ARRAY_APPEND(market->services) = service;
    service->id = player->world->self;
    service->announcer = (struct announcer){player->dht, options.uids, EXPERTS_PER_SERVER, DECLARATION_PERIOD_NS,
                                            .declared = on_declared};
    service->server = expert_server_start(player->world, &options, on_serving, service);
}

static void read_updates(struct market *market, struct ledger *ledger)
{
    struct tensor_file state = {0};
    struct error error;
    float bias[WIDTH] = {0};
    if (ledger->expert && expert_export(ledger->expert, market->queue, &state, &error))
        payload_read(tensor_file_find(&state, "layer_norm.bias")->data, 0, bias, sizeof bias);
    for (size_t update = 0; update < UPDATES_MAX; update++) {
        double sum = fmin(fabs(bias[update % WIDTH] / LEARNING_RATE), UINT32_MAX);
        ledger->applied[update] = (uint32_t)sum >> 2 * (update / WIDTH) & 3;
    }
    tensor_file_free(&state);
}

static void stop_server(struct player *player)
{
    struct service *service = player->own;
    if (!service)
        return;
    for (size_t i = 0; i < EXPERTS_PER_SERVER; i++)
        read_updates(player->trial->own, &service->ledgers[i]);
    struct server_status status = expert_server_status(service->server);
    if (status.requests || status.held_bytes)
        violate(player->trial->run, INVARIANT_NO_LEAK,
                "peer %u has stopped, and still counts %zu requests and %zu bytes", player->number, status.requests,
                status.held_bytes);
    expert_server_free(service->server);
}

static bool is_close(const struct tensor *got, const struct tensor *expected)
{
    float a[ROWS_MAX * WIDTH], b[ROWS_MAX * WIDTH], largest = 1, error = 0;
    if (!tensors_have_one_shape(got, expected) || got->data->size != expected->data->size)
        return false;
    payload_read(got->data, 0, a, got->data->size);
    payload_read(expected->data, 0, b, got->data->size);
    for (size_t i = 0; i < tensor_count(got); i++) {
        largest = MAX(largest, fabsf(b[i]));
        error = fabsf(a[i] - b[i]) <= error ? error : fabsf(a[i] - b[i]);
    }
    return error <= TOLERANCE * largest;
}

static void check_reply(struct order *order, const struct tensor_list *outputs)
{
    struct trial *trial = order->ticket.player->trial;
    struct market *market = trial->own;
    struct error error;
    if (!expert_run(market->references[order->expert], market->queue, order->direction,
                    &(struct expert_task *){&order->task}, 1, 0, &error) ||
        outputs->count != 1 || !is_close(outputs->items, order->task.outputs.items))
        violate(trial->run, INVARIANT_OWN_REPLY, "peer %u got a reply of %s that is not the answer to its request",
                order->ticket.player->number, market->uids[order->expert]);
    if (order->is_acknowledged)
        *order->is_acknowledged = true;
    tensor_list_clear(&order->task.outputs);
}

static void on_reply(void *context, struct outcome outcome, const struct tensor_list *outputs)
{
    struct order *order = context;
    struct trial *trial = order->ticket.player->trial;
    bool is_up = ticket_close(&order->ticket);
    if (outputs)
        check_reply(order, outputs);
    else if (is_up && trial->is_probing)
        violate(trial->run, INVARIANT_RECOVERS, "peer %u cannot call %s: %s", order->ticket.player->number,
                ((struct market *)trial->own)->uids[order->expert], outcome.detail);
    tensor_list_clear(&order->task.inputs);
}

static void add_input(struct order *order, const float *values, size_t rows)
{
    order->task.inputs.items[order->task.inputs.count++] =
        tensor_matrix(rows, WIDTH, payload_copy_of(span_of(values, rows * WIDTH * sizeof *values)));
}

static void call(struct player *player, size_t expert, struct service *service)
{
    struct trial *trial = player->trial;
    struct ledger *ledger = &service->ledgers[expert % EXPERTS_PER_SERVER];
    struct order *order = TICKET_OPEN(player, struct order, "a call of an expert");
    float inputs[ROWS_MAX * WIDTH], gradient[ROWS_MAX * WIDTH] = {0};
    size_t rows = 1 + random_below(&trial->random, ROWS_MAX);
    random_floats(&trial->random, inputs, rows * WIDTH, 1);
    order->expert = expert;
    order->direction = ledger->sent < UPDATES_MAX && trial_chance(trial, 0.5) ? BACKWARD : FORWARD;
    add_input(order, inputs, rows);
    if (order->direction == BACKWARD) {
        gradient[ledger->sent % WIDTH] = (float)(1U << 2 * (ledger->sent / WIDTH));
        order->is_acknowledged = &ledger->is_acknowledged[ledger->sent++];
        add_input(order, gradient, rows);
    }
    double timeout_s = trial->is_probing ? PROBE_TIMEOUT_S : MIN(random_exponential(&trial->random, 4), 30);
    expert_call(player->world,
                &(struct expert_call){&service->id, ((struct market *)trial->own)->uids[expert], order->direction,
                                      &order->task.inputs, MIB, to_ns(timeout_s), on_reply, order});
}

static void on_found(void *context, const struct peer_id *servers, size_t count)
{
    (void)count;
    struct order *search = context;
    struct player *player = search->ticket.player;
    struct trial *trial = player->trial;
    const struct market *market = trial->own;
    struct service *service = NULL;
    if (!ticket_close(&search->ticket))
        return;
    for (size_t i = 0; i < market->services.count; i++)
        if (peer_id_equal(&market->services.items[i]->id, servers))
            service = market->services.items[i];
    if (servers->size && (!service || service->start.player != server_of(trial, search->expert)))
        violate(trial->run, INVARIANT_ONLY_STORED, "peer %u found %s on a peer that never served it", player->number,
                market->uids[search->expert]);
    else if (!service && trial->is_probing)
        violate(trial->run, INVARIANT_RECOVERS, "peer %u cannot find %s", player->number, market->uids[search->expert]);
    else
        for (uint64_t calls = trial->is_probing ? 1 : 1 + random_below(&trial->random, 4); service && calls > 0;
             calls--)
            call(player, search->expert, service);
}

static void find_and_call(struct player *player, size_t expert)
{
    struct order *search = TICKET_OPEN(player, struct order, "a search for an expert");
    search->expert = expert;
    experts_find(player->dht, ((struct market *)player->trial->own)->uids + expert, 1, on_found, search);
}

static void act(struct player *player)
{
    find_and_call(player, random_below(&player->trial->random, ((struct market *)player->trial->own)->expert_count));
}

static bool probe(struct trial *trial, unsigned expert)
{
    if (expert == ((struct market *)trial->own)->expert_count)
        return false;
    struct player *server = server_of(trial, expert), *caller = trial_pick_player(trial);
    if (player_is_ready(server) && server->own)
        find_and_call(caller == server ? trial->players : caller, expert);
    return true;
}

static void check_updates(const struct service *service, const struct ledger *ledger)
{
    for (unsigned update = 0; update < UPDATES_MAX; update++)
        if (ledger->applied[update] > (update < ledger->sent) ||
            ledger->applied[update] < ledger->is_acknowledged[update])
            violate(NULL, INVARIANT_APPLIED_ONCE, "on peer %u, an update that was %s has been applied %u times",
                    service->start.player->number,
                    ledger->is_acknowledged[update] ? "acknowledged" : "not acknowledged", ledger->applied[update]);
}

static void end(struct trial *trial)
{
    struct market *market = trial->own;
    for (size_t i = 0; i < market->services.count; i++)
        for (size_t expert = 0; expert < EXPERTS_PER_SERVER; expert++)
            check_updates(market->services.items[i], &market->services.items[i]->ledgers[expert]);
    for (size_t i = 0; i < market->expert_count; i++)
        expert_destroy(market->references[i]);
    device_queue_close(market->queue);
    device_close(market->device);
    free(market->services.items);
}

const struct trial_rules EXPERTS_RULES = {begin, start_server, act, probe, stop_server, end};

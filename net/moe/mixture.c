#include "net/moe/mixture.h"

#include "base/table.h"
#include "net/marks.h"
#include "net/moe/fan_out.h"

#include <math.h>
#include <stdlib.h>

// The rows of a pass that are routed to one expert, and the call that carries them.
struct expert_share {
    struct found_expert expert;
    struct buffer uid;
    ARRAY(size_t) routes, rows; // each route, and its row
    struct fan_call call;
    bool answered; // in the latest direction, forward or backward
};

struct mixture {
    struct world *world;
    struct mixture_options options;
    struct beam_searcher *searcher;
    struct gate gate;
    struct mixture_counts counts;

    struct gate_pass pass;
    ARRAY(struct expert_share *) shares;
    enum direction direction;
    bool trains;
    size_t rows;
    float *given; // the inputs, and later the gradient with respect to the outputs
    float *input_gradient;
    double balancing_weight;
    size_t *answers; // the number of answers for each row
    int64_t deadline_ns, search_started_ns;
    ARRAY(struct fan_call *) calls; // of the shares that take part in this direction
    struct fan_out fan_out;
    struct job job;
    void (*then)(struct mixture *mixture); // called when the job is done
    struct error last_failure;
    mixture_done_fn *done;
    void *context;
};

struct mixture *mixture_create(struct dht *dht, const struct mixture_options *options)
{
    struct mixture *mixture = NEW(struct mixture);
    *mixture =
        (struct mixture){dht_world(dht), *options, beam_searcher_create(dht, options->prefix, &options->gate.grid)};
    gate_init(&mixture->gate, &options->gate);
    return mixture;
}

static void forget_pass(struct mixture *mixture)
{
    for (size_t i = 0; i < mixture->shares.count; i++) {
        tensor_list_clear(&mixture->shares.items[i]->call.request);
        tensor_list_clear(&mixture->shares.items[i]->call.reply);
        free(mixture->shares.items[i]->routes.items);
        free(mixture->shares.items[i]->rows.items);
        buffer_free(&mixture->shares.items[i]->uid);
        free(mixture->shares.items[i]);
    }
    mixture->shares.count = 0;
    gate_pass_free(&mixture->pass);
    free(mixture->given);
    free(mixture->input_gradient);
    free(mixture->answers);
}

void mixture_free(struct mixture *mixture)
{
    forget_pass(mixture);
    free(mixture->shares.items);
    free(mixture->calls.items);
    gate_free(&mixture->gate);
    beam_searcher_free(mixture->searcher);
    free(mixture);
}

static size_t width_of(const struct mixture *mixture)
{
    return mixture->options.gate.width;
}

static size_t least_answers(const struct mixture *mixture)
{
    return mixture->direction == FORWARD ? mixture->options.k_min : mixture->options.backward_k_min;
}

static void on_job_done(struct job *job, enum failure failure)
{
    struct mixture *mixture = CONTAINER_OF(job, struct mixture, job);
    if (failure)
        mixture->done(mixture->context, NULL, outcome_of(failure).detail);
    else
        mixture->then(mixture);
}

static void compute(struct mixture *mixture, const char *name, void (*run)(struct job *job, struct device_queue *queue),
                    void (*then)(struct mixture *mixture))
{
    double floats = (double)(mixture->rows * MAX(width_of(mixture), mixture->options.shadow_width));
    mixture->job =
        (struct job){run, on_job_done, name, .flops = 2 * floats * (double)grid_scores(&mixture->options.gate.grid),
                     .bytes = 2 * floats * (double)mixture->options.k_best * sizeof(float)};
    mixture->then = then;
    world_compute(mixture->world, &mixture->job);
}

// Returns the values of a reply that has the right shape, or NULL.
static struct payload *decode_reply(const struct mixture *mixture, const struct tensor *reply)
{
    struct error ignored;
    if (!mixture->options.shadow_width)
        return tensor_decode(reply, &ignored);
    const float *probes = payload_probes(reply->data);
    return probes && reply->data->slices[0].block->probe_rows == reply->shape[0]
               ? payload_copy_of(span_of(probes, (size_t)reply->shape[0] * SHADOW_PROBES * sizeof *probes))
               : NULL;
}

// False if the reply is not a finite matrix of the right shape.
static bool take_reply(struct mixture *mixture, const struct expert_share *share)
{
    size_t width = width_of(mixture), count = share->routes.count * width;
    struct payload *decoded = tensors_have_same_shape(share->call.reply.items, share->call.request.items)
                                  ? decode_reply(mixture, share->call.reply.items)
                                  : NULL;
    float *values = NEW_ARRAY(float, count);
    bool valid = decoded != NULL;
    if (decoded)
        payload_read(decoded, 0, values, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        valid &= isfinite(values[i]) != 0;
    for (size_t i = 0; valid && i < count; i++) {
        size_t route = share->routes.items[i / width];
        if (mixture->direction == FORWARD)
            mixture->pass.answers[route * width + i % width] = values[i];
        else
            mixture->input_gradient[mixture->pass.routes[route].row * width + i % width] += values[i];
    }
    payload_release(decoded);
    free(values);
    return valid;
}

static void combine(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct mixture *mixture = CONTAINER_OF(job, struct mixture, job);
    memset(mixture->answers, 0, mixture->rows * sizeof *mixture->answers);
    for (size_t i = 0; i < mixture->shares.count; i++) {
        struct expert_share *share = mixture->shares.items[i];
        share->answered = share->call.reply.count && take_reply(mixture, share);
        if (share->call.reply.count && !share->answered)
            error_set(&mixture->last_failure, "an answer had a wrong shape, a NaN or an infinity");
        for (size_t j = 0; share->answered && j < share->routes.count; j++) {
            mixture->pass.routes[share->routes.items[j]].answered = true;
            mixture->answers[mixture->pass.routes[share->routes.items[j]].row]++;
        }
    }
    if (mixture->direction == FORWARD)
        gate_combine(&mixture->gate, &mixture->pass, mixture->trains);
}

static void conclude(struct mixture *mixture)
{
    size_t rows_short = 0;
    for (size_t i = 0; i < mixture->shares.count; i++) {
        struct expert_share *share = mixture->shares.items[i];
        mixture->counts.calls += share->call.operation != 0;
        mixture->counts.failed_calls += share->call.operation && !share->answered;
        if (share->call.operation && !share->answered)
            beam_searcher_exclude(mixture->searcher, &share->expert.cell);
        tensor_list_clear(&share->call.reply);
        share->call.operation = 0;
    }
    for (size_t row = 0; row < mixture->rows; row++)
        rows_short += mixture->answers[row] < least_answers(mixture);
    mark_if(rows_short, MARK_ROWS_SHORT);
    struct error error;
    error_set(&error, "%zu of %zu rows had fewer than %zu answers: %s", rows_short, mixture->rows,
              least_answers(mixture), mixture->last_failure.message);
    const float *result = mixture->direction == FORWARD ? mixture->pass.outputs : mixture->input_gradient;
    mixture->done(mixture->context, rows_short ? NULL : result, rows_short ? error.message : NULL);
}

static void on_called(struct fan_out *fan_out)
{
    struct mixture *mixture = CONTAINER_OF(fan_out, struct mixture, fan_out);
    if (fan_out->last_failure)
        mixture->last_failure = *fan_out->last_failure;
    compute(mixture, "combine", combine, conclude);
}

static void call_experts(struct mixture *mixture)
{
    mixture->calls.count = 0;
    for (size_t i = 0; i < mixture->shares.count; i++) {
        struct expert_share *share = mixture->shares.items[i];
        if (share->call.request.count != (mixture->direction == FORWARD ? 1 : 2))
            continue;
        share->call.reply_limit_bytes = 4 * tensor_count(share->call.request.items) * sizeof(float) + MIB;
        share->call.samples = share->rows.items;
        share->call.sample_count = share->rows.count;
        *ARRAY_APPEND(mixture->calls) = &share->call;
    }
    mixture->fan_out = (struct fan_out){.world = mixture->world,
                                        .direction = mixture->direction,
                                        .calls = mixture->calls.items,
                                        .call_count = mixture->calls.count,
                                        .sample_count = mixture->rows,
                                        .least_answers = least_answers(mixture),
                                        .deadline_ns = mixture->deadline_ns,
                                        .grace_ns = mixture->options.timeout_after_k_min_ns,
                                        .call_timeout_ns = NEVER_NS,
                                        .done = on_called};
    fan_out_start(&mixture->fan_out);
}

// Appends the expert's rows of `given` to its request as one tensor. With `weighs`, each row is multiplied by its
// route's weight.
static void add_rows(struct mixture *mixture, struct expert_share *share, bool weighs)
{
    size_t width = width_of(mixture);
    uint8_t *bytes;
    struct tensor tensor = tensor_matrix(share->routes.count, width,
                                         payload_allocate(share->routes.count * width * sizeof(float), &bytes));
    float *values = (float *)(void *)bytes;
    for (size_t i = 0; i < share->routes.count; i++) {
        const struct route *route = &mixture->pass.routes[share->routes.items[i]];
        for (size_t j = 0; j < width; j++)
            values[i * width + j] = (float)(mixture->given[route->row * width + j] * (weighs ? route->weight : 1));
    }
    if (mixture->options.shadow_width) {
        struct payload *probes = tensor.data;
        tensor.shape[1] = (uint32_t)mixture->options.shadow_width;
        tensor.codec = mixture->options.codec;
        tensor.data = payload_of_block(block_shadow_of_rows(tensor_bytes(&tensor), values, share->routes.count),
                                       tensor_bytes(&tensor));
        payload_release(probes);
    } else {
        tensor_encode(&tensor, mixture->options.codec); // if memory is short, it is sent uncompressed
    }
    share->call.request.items[share->call.request.count++] = tensor;
}

static void pack_inputs(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct mixture *mixture = CONTAINER_OF(job, struct mixture, job);
    for (size_t i = 0; i < mixture->shares.count; i++)
        add_rows(mixture, mixture->shares.items[i], false);
}

static bool is_for_cell(const void *share, const void *cell)
{
    return grid_cells_equal(&((const struct expert_share *)share)->expert.cell, cell);
}

static struct expert_share *add_share(struct mixture *mixture, const struct found_expert *expert)
{
    struct expert_share *share = *ARRAY_APPEND(mixture->shares) = NEW(struct expert_share);
    share->expert = *expert;
    beam_searcher_name(mixture->searcher, &expert->cell, mixture->options.gate.grid.axes, &share->uid);
    share->call.server = expert->server;
    share->call.uid = buffer_text(&share->uid);
    return share;
}

static void on_searched(void *context, const struct found_expert *experts, const size_t *counts)
{
    struct mixture *mixture = context;
    struct gate_pass *pass = &mixture->pass;
    struct table shares = {0};
    size_t k_best = mixture->options.k_best;
    mixture->counts.last_search_ns = world_now_ns(mixture->world) - mixture->search_started_ns;
    pass->routes = NEW_ARRAY(struct route, pass->rows * k_best);
    pass->answers = NEW_ARRAY(float, pass->rows *k_best *width_of(mixture));
    for (size_t place = 0; place < pass->rows * k_best; place++) {
        const struct found_expert *expert = &experts[place];
        if (place % k_best >= counts[place / k_best])
            continue;
        uint64_t hash = hash_bytes(0, span_of(&expert->cell, sizeof expert->cell));
        struct expert_share *share = table_find(&shares, hash, is_for_cell, &expert->cell);
        if (!share) {
            share = add_share(mixture, expert);
            table_add(&shares, hash, share);
        }
        *ARRAY_APPEND(share->routes) = pass->route_count;
        *ARRAY_APPEND(share->rows) = place / k_best;
        pass->routes[pass->route_count++] = (struct route){place / k_best, expert->cell};
    }
    table_free(&shares);
    compute(mixture, "pack", pack_inputs, call_experts);
}

static void score(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct mixture *mixture = CONTAINER_OF(job, struct mixture, job);
    gate_score(&mixture->gate, &mixture->pass, mixture->given, mixture->rows, mixture->trains);
}

static void search(struct mixture *mixture)
{
    mixture->search_started_ns = world_now_ns(mixture->world);
    beam_search(mixture->searcher, mixture->pass.scores, mixture->rows, mixture->options.k_best, mixture->options.k_min,
                MAX(mixture->deadline_ns - mixture->search_started_ns, 0) / 2, on_searched, mixture);
}

static void begin(struct mixture *mixture, enum direction direction, mixture_done_fn *done, void *context)
{
    mixture->direction = direction;
    mixture->deadline_ns = world_now_ns(mixture->world) + MIN(mixture->options.timeout_ns, INT64_MAX / 2);
    mixture->done = done;
    mixture->context = context;
    error_set(&mixture->last_failure, "too few experts were found");
}

void mixture_forward(struct mixture *mixture, const float *inputs, size_t rows, bool trains, mixture_done_fn *done,
                     void *context)
{
    float *copy = duplicate(inputs, rows * width_of(mixture) * sizeof *inputs);
    forget_pass(mixture);
    begin(mixture, FORWARD, done, context);
    mixture->trains = trains;
    mixture->rows = rows;
    mixture->given = copy;
    mixture->input_gradient = NEW_ARRAY(float, rows *width_of(mixture));
    mixture->answers = NEW_ARRAY(size_t, rows);
    compute(mixture, "gate", score, search);
}

static void pack_gradients(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct mixture *mixture = CONTAINER_OF(job, struct mixture, job);
    gate_backward(&mixture->gate, &mixture->pass, mixture->given, mixture->balancing_weight, mixture->input_gradient);
    for (size_t i = 0; i < mixture->shares.count; i++)
        if (mixture->shares.items[i]->answered)
            add_rows(mixture, mixture->shares.items[i], true);
}

void mixture_backward(struct mixture *mixture, const float *output_gradient, double balancing_weight,
                      mixture_done_fn *done, void *context)
{
    begin(mixture, BACKWARD, done, context);
    memcpy(mixture->given, output_gradient, mixture->rows * width_of(mixture) * sizeof *output_gradient);
    mixture->balancing_weight = balancing_weight;
    compute(mixture, "gate backward", pack_gradients, call_experts);
}

struct gate *mixture_gate(struct mixture *mixture)
{
    return &mixture->gate;
}

const struct gate_pass *mixture_last_pass(const struct mixture *mixture)
{
    return &mixture->pass;
}

struct mixture_counts mixture_counts(const struct mixture *mixture)
{
    return mixture->counts;
}

#include "scenarios/workloads/trainer.h"

#include <stdlib.h>

#define CLUSTERS 16
#define CENTRE_BOUND 1.5F
#define SPREAD_BOUND 1.0F
// The target depends on this many directions of the input, so that a cluster's function is small.
#define FACTORS 4
#define HELD_OUT_ROWS 512
#define PAUSE_AFTER_FAILURE_NS (200 * NS_PER_MS)
// This many failures take a minute, or more with timeouts. By then the swarm is unlikely to recover.
#define FAILURES_IN_A_ROW_MAX 300

struct trainer {
    struct world *world;
    const struct trainer_params *params;
    struct mixture *mixture;
    uint64_t seed;
    struct random random;
    float *centres, *readers, *writers; // by cluster: [width], [FACTORS, width] and [FACTORS, width]
    float *inputs, *targets;
    uint64_t steps_left, failures_in_a_row;
    int64_t step_began_ns;
    double *measured; // which loss is being measured
    struct trainer_stats stats;
    const struct trainer_events *events;
    void *context;
};

bool trainer_params_prepare(struct trainer_params *params, const char **faulty_key, struct error *error)
{
    bool is_switch = params->layer == 1;
    params->k_best = params->k_best == UNSET_COUNT ? (is_switch ? 1 : 4) : params->k_best;
    params->k_min = params->k_min == UNSET_COUNT ? !is_switch : params->k_min;
    params->backward_k_min = params->backward_k_min == UNSET_COUNT ? !is_switch : params->backward_k_min;
    *faulty_key = "grid_size";
    if (!grid_parse(&params->grid, params->grid_size, error))
        return false;
    *faulty_key = params->k_min > params->k_best ? "k_min" : "backward_k_min";
    return MAX(params->k_min, params->backward_k_min) <= params->k_best ||
           FAIL(error, "%s cannot be above k_best, which is %u", *faulty_key, (unsigned)params->k_best);
}

static size_t width_of(const struct trainer_params *params)
{
    return params->takes_shadows ? SHADOW_PROBES : params->hid_dim;
}

// A stand-in's loss says little, and is not worth the time that so many rows take to simulate.
static size_t held_out_rows(const struct trainer_params *params)
{
    return params->takes_shadows ? MIN(params->batch_size, HELD_OUT_ROWS) : HELD_OUT_ROWS;
}

static float *draw(struct random *random, size_t count, float bound)
{
    float *values = NEW_ARRAY(float, count);
    random_floats(random, values, count, bound);
    return values;
}

struct trainer *trainer_create(struct dht *dht, const char *prefix, const struct trainer_params *params, uint64_t seed,
                               uint64_t number, const struct trainer_events *events, void *context)
{
    struct mixture_options options = {
        prefix,
        {params->grid, width_of(params), params->layer == 1, params->jitter_eps, params->grid_dropout, 0.9, seed},
        params->k_best,
        params->k_min,
        params->backward_k_min,
        to_ns(params->timeout_s),
        to_ns(params->timeout_after_k_min_s),
        (enum codec)params->compression,
        params->takes_shadows ? params->hid_dim : 0};
    size_t width = width_of(params), rows = MAX(params->batch_size, HELD_OUT_ROWS);
    struct random task = random_stream(seed, "task", 0);
    struct trainer *trainer = NEW(struct trainer);
    *trainer = (struct trainer){dht_world(dht),
                                params,
                                mixture_create(dht, &options),
                                seed,
                                random_stream(seed, "batches", number),
                                .inputs = NEW_ARRAY(float, rows *width),
                                .targets = NEW_ARRAY(float, rows *width),
                                .stats = {NAN, NAN},
                                .events = events,
                                .context = context};
    trainer->centres = draw(&task, CLUSTERS * width, CENTRE_BOUND);
    trainer->readers = draw(&task, CLUSTERS * FACTORS * width, (float)(3 / sqrt((double)width)));
    trainer->writers = draw(&task, CLUSTERS * (FACTORS + 1) * width, 1);
    return trainer;
}

void trainer_free(struct trainer *trainer)
{
    mixture_free(trainer->mixture);
    float *arrays[] = {trainer->centres, trainer->readers, trainer->writers, trainer->inputs, trainer->targets};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    free(trainer);
}

// An ffn ends in a LayerNorm, so targets are normalized too.
static void normalize(float *values, size_t width)
{
    double mean = 0, squares = 0;
    for (size_t i = 0; i < width; i++)
        mean += values[i] / (double)width;
    for (size_t i = 0; i < width; i++)
        squares += (values[i] - mean) * (values[i] - mean) / (double)width;
    for (size_t i = 0; i < width; i++)
        values[i] = (float)((values[i] - mean) / sqrt(squares + 1e-12));
}

static void draw_example(const struct trainer *trainer, struct random *random, float *input, float *target)
{
    size_t width = width_of(trainer->params), cluster = random_below(random, CLUSTERS);
    const float *readers = trainer->readers + cluster * FACTORS * width,
                *writers = trainer->writers + cluster * (FACTORS + 1) * width;
    random_floats(random, input, width, SPREAD_BOUND);
    for (size_t i = 0; i < width; i++)
        target[i] = 2 * writers[FACTORS * width + i];
    for (size_t factor = 0; factor < FACTORS; factor++) {
        float amount = 0;
        for (size_t i = 0; i < width; i++)
            amount += readers[factor * width + i] * input[i];
        for (size_t i = 0; i < width; i++)
            target[i] += amount * writers[factor * width + i];
    }
    normalize(target, width);
    for (size_t i = 0; i < width; i++) {
        input[i] += trainer->centres[cluster * width + i];
        target[i] += trainer->params->layer == 1 ? input[i] : 0; // a Switch layer adds its input to its output
    }
}

static void on_forward(void *context, const float *outputs, const char *error);

static void proceed(void *context, enum failure failure)
{
    struct trainer *trainer = context;
    if (failure) {
        trainer->events->done(trainer->context, outcome_of(failure).detail);
        return;
    }
    bool trains = trainer->steps_left > 0;
    size_t width = width_of(trainer->params),
           rows = trains ? trainer->params->batch_size : held_out_rows(trainer->params);
    struct random held_out = random_stream(trainer->seed, "held-out data", 0);
    for (size_t row = 0; row < rows; row++)
        draw_example(trainer, trains ? &trainer->random : &held_out, trainer->inputs + row * width,
                     trainer->targets + row * width);
    mixture_forward(trainer->mixture, trainer->inputs, rows, trains, on_forward, trainer);
}

// A step that fails is tried again with a new batch.
static void on_failure(struct trainer *trainer, const char *error)
{
    trainer->stats.failed_steps += trainer->steps_left > 0;
    // A trainer that has never had an answer probably asks for the wrong experts, so it gives up sooner.
    bool had_answers = trainer->stats.steps || !isnan(trainer->stats.initial_loss);
    if (++trainer->failures_in_a_row > (had_answers ? FAILURES_IN_A_ROW_MAX : FAILURES_IN_A_ROW_MAX / 20))
        trainer->events->done(trainer->context, error);
    else
        world_after(trainer->world, PAUSE_AFTER_FAILURE_NS, proceed, trainer);
}

static void on_backward(void *context, const float *input_gradient, const char *error)
{
    (void)input_gradient;
    struct trainer *trainer = context;
    if (trainer->params->train_gate)
        gate_step(mixture_gate(trainer->mixture), trainer->params->gate_learning_rate);
    if (error) {
        on_failure(trainer, error);
        return;
    }
    trainer->failures_in_a_row = 0;
    trainer->steps_left--;
    trainer->stats.steps++;
    trainer->stats.last_step_ns = world_now_ns(trainer->world) - trainer->step_began_ns;
    trainer->step_began_ns = world_now_ns(trainer->world);
    if (trainer->events->stepped)
        trainer->events->stepped(trainer->context);
    proceed(trainer, FAILURE_NONE);
}

// The loss is the mean squared error.
static void on_forward(void *context, const float *outputs, const char *error)
{
    struct trainer *trainer = context;
    if (error) {
        on_failure(trainer, error);
        return;
    }
    size_t count = mixture_last_pass(trainer->mixture)->rows * width_of(trainer->params);
    double loss = 0;
    float *gradient = trainer->targets;
    for (size_t i = 0; i < count; i++) {
        double difference = outputs[i] - trainer->targets[i];
        loss += difference * difference / (double)count;
        gradient[i] = (float)(2 * difference / (double)count);
    }
    // The statistics take a NaN for a loss that has yet to be measured.
    if (!isfinite(loss)) {
        trainer->events->done(trainer->context, "its loss is a NaN or an infinity; try a lower learning rate");
        return;
    }
    if (trainer->steps_left > 0) {
        mixture_backward(trainer->mixture, gradient, trainer->params->balancing_weight, on_backward, trainer);
        return;
    }
    *trainer->measured = loss;
    trainer->failures_in_a_row = 0;
    trainer->events->done(trainer->context, NULL);
}

void trainer_measure(struct trainer *trainer)
{
    trainer->measured = &trainer->stats.initial_loss;
    proceed(trainer, FAILURE_NONE);
}

void trainer_train(struct trainer *trainer, uint64_t steps)
{
    trainer->measured = &trainer->stats.final_loss;
    trainer->steps_left = steps;
    trainer->step_began_ns = world_now_ns(trainer->world);
    proceed(trainer, FAILURE_NONE);
}

struct trainer_stats trainer_stats(const struct trainer *trainer)
{
    struct trainer_stats stats = trainer->stats;
    stats.counts = mixture_counts(trainer->mixture);
    return stats;
}

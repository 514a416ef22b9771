#include "compute/optimizer.h"

#include "base/exact_math.h"
#include "base/memory.h"
#include "compute/experts/class.h"

#include <math.h>
#include <stdlib.h>

static double schedule_factor(const struct optimizer_spec *optimizer, double step)
{
    double warmup = (double)optimizer->warmup_steps, total = (double)optimizer->training_steps;
    if (total == 0)
        return 1;
    return step < warmup ? step / warmup : MAX(0, (total - step) / MAX(1, total - warmup));
}

struct update optimizer_update_at(const struct optimizer_spec *optimizer, uint64_t step)
{
    bool is_adam = optimizer->kind == OPTIMIZER_ADAM;
    double rate = optimizer->learning_rate > 0 ? optimizer->learning_rate
                  : is_adam                    ? 1e-3
                                               : 1e-2,
           count = (double)step + 1;
    rate *= schedule_factor(optimizer, (double)step);
    return (struct update){.gradient_scale = 1,
                           .rate = (float)(is_adam ? rate / (1 - exact_exp(count * exact_log(ADAM_BETA1))) : rate),
                           .root_correction = (float)(1 / sqrt(1 - exact_exp(count * exact_log(ADAM_BETA2)))),
                           .is_first = step == 0};
}

size_t optimizer_scratch_floats(const struct expert_spec *spec)
{
    return class_of(spec)->parameter_count * SQUARE_SUM_PARTS;
}

static bool measure_norm(const struct expert *expert, struct device_queue *queue, const float *gradients,
                         float *scratch, double *norm, struct error *error)
{
    const struct expert_spec *spec = &expert->spec;
    size_t count = optimizer_scratch_floats(spec);
    float *parts = NEW_ARRAY(float, count);
    for (size_t i = 0; i < class_of(spec)->parameter_count; i++)
        queue->device->ops->square_sum(queue, &(struct square_sum){scratch + i * SQUARE_SUM_PARTS,
                                                                   gradients + parameter_offset(spec, i),
                                                                   parameter_floats(spec, i)});
    queue->device->ops->download(queue, parts, scratch, count * sizeof *parts);
    bool measured = queue->device->ops->finish(queue, error);
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += parts[i];
    *norm = sqrt(squares);
    free(parts);
    return measured;
}

bool optimizer_step(struct expert *expert, struct device_queue *queue, const float *gradients, float *scratch,
                    struct error *error)
{
    const struct expert_spec *spec = &expert->spec;
    double norm;
    if (!measure_norm(expert, queue, gradients, scratch, &norm, error))
        return false;
    // One caller's NaN must not ruin the expert for all.
    if (!isfinite(norm)) {
        expert->skipped_steps++;
        return true;
    }
    struct update update = optimizer_update_at(&spec->optimizer, expert->steps);
    size_t bytes = expert_parameter_bytes(spec);
    update.is_first = !expert->moments;
    if (spec->optimizer.clip_norm > 0)
        update.gradient_scale = (float)MIN(1, spec->optimizer.clip_norm / (norm + 1e-6));
    if (spec->optimizer.kind == OPTIMIZER_ADAM && !expert->moments &&
        !(expert->moments = device_allocate(queue->device, 2 * bytes, error)))
        return false;
    for (size_t i = 0; i < class_of(spec)->parameter_count; i++) {
        size_t offset = parameter_offset(spec, i);
        update.weights = expert->weights + offset;
        update.gradients = gradients + offset;
        update.count = parameter_floats(spec, i);
        if (spec->optimizer.kind == OPTIMIZER_ADAM) {
            update.first_moments = expert->moments + offset;
            update.second_moments = update.first_moments + bytes / sizeof(float);
        }
        queue->device->ops->update(queue, &update);
    }
    expert->steps++;
    expert->is_damaged = !queue->device->ops->finish(queue, error);
    return !expert->is_damaged;
}

#include "base/log.h"
#include "compute/half.h"
#include "tests/devices/trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MARGIN_BYTE 0x3c

static size_t value_bytes(enum contents contents)
{
    return contents == CONTENTS_FLOATS ? sizeof(float) : contents == CONTENTS_HALVES ? sizeof(uint16_t) : 1;
}

void *trial_result(struct trial *trial, enum contents contents, size_t bytes)
{
    struct compared_array *array = ARRAY_APPEND(trial->arrays);
    *array = (struct compared_array){contents, allocate_zeroed(bytes, 1), .bytes = bytes};
    return array->host;
}

void *trial_upload(struct trial *trial, enum contents contents, const void *values, size_t count)
{
    size_t margin_bytes = trial->margin * value_bytes(contents), bytes = count * value_bytes(contents);
    uint8_t *host = trial_result(trial, contents, bytes + 2 * margin_bytes);
    struct compared_array *array = &trial->arrays.items[trial->arrays.count - 1];
    memset(host, MARGIN_BYTE, array->bytes);
    memcpy(host + margin_bytes, values, bytes);
    if (!(array->on_device = device_allocate(trial->queue->device, array->bytes, &trial->error)))
        exit(log_exit(EXIT_FAILED, &trial->error));
    trial->ops->upload(trial->queue, array->on_device, host, array->bytes);
    memset(host, 0, array->bytes); // the device may not rely on it
    return array->on_device + margin_bytes;
}

float *trial_floats(struct trial *trial, size_t count, float low, float high)
{
    float *values = NEW_ARRAY(float, count);
    random_floats(&trial->random, values, count, (high - low) / 2);
    for (size_t i = 0; i < count; i++)
        values[i] += (low + high) / 2;
    float *on_device = trial_upload(trial, CONTENTS_FLOATS, values, count);
    free(values);
    return on_device;
}

float *trial_unset(struct trial *trial, size_t count)
{
    return trial_floats(trial, count, NAN, NAN);
}

static void run_trial(struct trial *trial, const struct suite_case *each, struct device_queue *queue)
{
    trial->queue = queue;
    trial->ops = queue->device->ops;
    each->run(trial);
    struct compared_array *arrays = trial->arrays.items;
    for (size_t i = 0; i < trial->arrays.count; i++)
        if (arrays[i].on_device)
            trial->ops->download(queue, arrays[i].host, arrays[i].on_device, arrays[i].bytes);
    trial->has_failed |= !trial->ops->finish(queue, &trial->error);
    for (size_t i = 0; i < trial->arrays.count; i++)
        device_release(queue->device, arrays[i].on_device, arrays[i].bytes);
}

static void trial_free(struct trial *trial)
{
    for (size_t i = 0; i < trial->arrays.count; i++)
        free(trial->arrays.items[i].host);
    free(trial->arrays.items);
}

static float value_at(const struct compared_array *array, size_t index)
{
    float value = array->host[index];
    if (array->contents == CONTENTS_FLOATS)
        memcpy(&value, array->host + index * sizeof value, sizeof value);
    else if (array->contents == CONTENTS_HALVES)
        halves_to_floats(&value, array->host + index * sizeof(uint16_t), 1);
    return value;
}

// A NaN agrees only with a NaN.
static bool agree(const struct compared_array *got, const struct compared_array *expected, double tolerance,
                  struct error *error)
{
    if (got->bytes != expected->bytes)
        return FAIL(error, "it has %zu bytes, and the reference's %zu", got->bytes, expected->bytes);
    if (memcmp(got->host, expected->host, got->bytes) == 0)
        return true;
    size_t count = got->bytes / value_bytes(got->contents);
    double scale = 1;
    for (size_t i = 0; i < count; i++)
        scale = isfinite(value_at(expected, i)) ? fmax(scale, fabsf(value_at(expected, i))) : scale;
    for (size_t i = 0; i < count; i++) {
        float a = value_at(got, i), b = value_at(expected, i);
        bool is_same = (isnan(a) && isnan(b)) || (a == b && !signbit(a) == !signbit(b));
        if (!is_same && !(tolerance > 0 && fabsf(a - b) <= tolerance * scale))
            return FAIL(error, "value %zu is %.9g, and the reference gives %.9g", i, a, b);
    }
    return true;
}

static bool try_both(const struct suite_case *each, struct trial trial, struct device_queue *tested,
                     struct device_queue *reference, struct error *error)
{
    double tolerance = MAX(each->tolerance, precision_tolerance(tested->device->precision));
    struct trial expected = trial;
    run_trial(&expected, each, reference);
    run_trial(&trial, each, tested);
    bool passed = !trial.has_failed && !expected.has_failed;
    if (!passed)
        *error = trial.has_failed ? trial.error : expected.error;
    for (size_t i = 0; passed && i < expected.arrays.count; i++)
        passed = agree(&trial.arrays.items[i], &expected.arrays.items[i], tolerance, error) ||
                 FAIL_WITHIN(error, "array %zu", i);
    trial_free(&trial);
    trial_free(&expected);
    return passed || FAIL_WITHIN(error, "%zu by %zu, variant %u, margin %zu", trial.rows, trial.width, trial.variant,
                                 trial.margin);
}

// Without a margin an overrun is caught by the sanitizer, and with one it shows on hardware too.
static void run_case(const struct suite_case *each, struct device_queue *tested, struct device_queue *reference,
                     const struct suite_options *options)
{
    static const size_t MARGINS[] = {0, 1, 64};
    size_t margins = each->ignores_margin ? 1 : COUNT_OF(MARGINS) - options->is_quick, trials = 0;
    struct error error;
    bool passed = true;
    for (const struct shape *shape = each->shapes; shape->rows; shape++)
        for (size_t i = 0; passed && i < each->variants * margins && !(shape->is_large && options->is_quick); i++)
            passed = try_both(each,
                              (struct trial){.rows = shape->rows,
                                             .width = shape->width,
                                             .variant = (unsigned)(i / margins),
                                             .margin = MARGINS[i % margins],
                                             .random = random_stream(1, each->name, trials++)},
                              tested, reference, &error);
    if (trials)
        options->report(options->context, each->name, trials, passed ? NULL : error.message);
}

void suite_run(struct device *device, const struct suite_options *options)
{
    static const struct suite_case *const LISTS[] = {OPERATION_CASES, EXPERT_CASES};
    struct device *reference_device = reference_device_open();
    struct device_queue *tested = device_queue_open(device), *reference = device_queue_open(reference_device);
    reference_device->block_rows = device->block_rows; // each block draws its own dropout
    for (size_t i = 0; i < COUNT_OF(LISTS); i++)
        for (const struct suite_case *each = LISTS[i]; each->name; each++)
            if ((!options->only || strstr(each->name, options->only)) &&
                (each->multiplies || device->precision == PRECISION_FP32))
                run_case(each, tested, reference, options);
    device_queue_close(tested);
    device_queue_close(reference);
    device_close(reference_device);
}

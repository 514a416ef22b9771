#include "compute/outer_step.h"

#include "base/checksum.h"
#include "base/exact_math.h"
#include "base/hash.h"
#include "compute/scratch.h"

#include <math.h>

// A message has this many entries at most, in 28 KiB. Those of 256 peers then fit one answer.
#define MESSAGE_ENTRIES 16384

static size_t bytes_of(struct outer_range range)
{
    return range.count * sizeof(float);
}

static void read_model(const struct scratch *scratch, struct outer_range range, float *values)
{
    scratch->ops->convert(range.queue, &(struct convert){range.tensor->model, values, range.first, range.count});
}

static void combine(const struct scratch *scratch, size_t count, float *output, float first_factor, const float *first,
                    float second_factor, const float *second)
{
    scratch->ops->combine(scratch->queue, &(struct combine){output, first, second, count, first_factor, second_factor});
}

bool outer_clear(struct outer_range range, float *one, float *other, struct error *error)
{
    struct scratch host, target;
    if (!one && !other)
        return true;
    if (!scratch_open(&host, NULL, bytes_of(range), error))
        return false;
    memset(host.bytes, 0, bytes_of(range));
    bool is_open = scratch_open(&target, range.queue, 0, error);
    if (is_open && one)
        target.ops->upload(range.queue, one + range.first, host.bytes, bytes_of(range));
    if (is_open && other)
        target.ops->upload(range.queue, other + range.first, host.bytes, bytes_of(range));
    scratch_close(&host, error);
    return is_open && scratch_close(&target, error);
}

bool outer_copy(struct outer_range range, float *array, float *host, bool to_host, struct error *error)
{
    struct scratch scratch;
    if (!scratch_open(&scratch, array == range.tensor->residues ? NULL : range.queue, 0, error))
        return false;
    if (to_host)
        scratch.ops->download(scratch.queue, host, array + range.first, bytes_of(range));
    else
        scratch.ops->upload(scratch.queue, array + range.first, host, bytes_of(range));
    return scratch_close(&scratch, error);
}

static bool add_to_digest(struct outer_range range, uint64_t *digest, struct error *error)
{
    struct scratch host;
    if (!scratch_open(&host, NULL, bytes_of(range), error))
        return false;
    bool is_read = outer_copy(range, range.tensor->weights, scratch_floats(&host), true, error);
    if (is_read) {
        struct payload *values = payload_of_slice((struct slice){host.block, 0, bytes_of(range)});
        *digest = hash_combine(*digest, read_big_endian(checksum_of(values).bytes, sizeof *digest));
        payload_release(values);
    }
    return scratch_close(&host, error) && is_read;
}

bool outer_read_model(struct outer_range range, uint64_t *digest, struct error *error)
{
    struct scratch scratch;
    if (!scratch_open(&scratch, range.queue, 0, error))
        return false;
    read_model(&scratch, range, range.tensor->weights + range.first);
    return scratch_close(&scratch, error) && add_to_digest(range, digest, error) &&
           outer_clear(range, range.tensor->momenta, range.tensor->second_moments, error);
}

bool outer_write_model(struct outer_range range, float mixing, struct error *error)
{
    struct scratch scratch;
    if (!scratch_open(&scratch, range.queue, mixing > 0 ? bytes_of(range) : 0, error))
        return false;
    float *weights = range.tensor->weights + range.first, *values = mixing > 0 ? scratch_floats(&scratch) : weights;
    if (mixing > 0) {
        read_model(&scratch, range, values);
        combine(&scratch, range.count, values, mixing, values, 1 - mixing, weights);
    }
    scratch.ops->convert(range.queue, &(struct convert){range.tensor->model, values, range.first, range.count, true});
    return scratch_close(&scratch, error);
}

bool outer_forget(struct outer_range range, struct error *error)
{
    if (range.tensor->residues)
        memset(range.tensor->residues + range.first, 0, bytes_of(range));
    return outer_clear(range, range.tensor->errors, NULL, error);
}

bool outer_take_deltas(struct outer_range range, float residue_factor, struct error *error)
{
    const struct outer_tensor *tensor = range.tensor;
    struct scratch scratch;
    if (!scratch_open(&scratch, range.queue, tensor->residues && range.queue ? bytes_of(range) : 0, error))
        return false;
    float *deltas = tensor->deltas + range.first;
    read_model(&scratch, range, deltas);
    combine(&scratch, range.count, deltas, 1, tensor->weights + range.first, -1, deltas);
    if (tensor->residues && range.queue)
        scratch.ops->upload(range.queue, scratch.bytes, tensor->residues + range.first, bytes_of(range));
    if (tensor->residues)
        combine(&scratch, range.count, deltas, 1, deltas, residue_factor,
                range.queue ? scratch_floats(&scratch) : tensor->residues + range.first);
    return scratch_close(&scratch, error);
}

bool outer_add_to_errors(struct outer_range range, float decay, float factor, struct error *error)
{
    struct scratch scratch;
    if (!scratch_open(&scratch, range.queue, bytes_of(range), error))
        return false;
    float *deltas = scratch_floats(&scratch), *errors = range.tensor->errors + range.first;
    read_model(&scratch, range, deltas);
    combine(&scratch, range.count, deltas, 1, range.tensor->weights + range.first, -1, deltas);
    combine(&scratch, range.count, errors, decay, errors, factor, deltas);
    return scratch_close(&scratch, error);
}

static double bias_correction(double beta, uint64_t step)
{
    return 1 - exact_exp((double)step * exact_log(beta));
}

static void queue_step(const struct scratch *scratch, struct outer_range range, const struct outer_rule *rule)
{
    const struct outer_tensor *tensor = range.tensor;
    float *gradients = scratch_floats(scratch), *weights = tensor->weights + range.first;
    if (tensor->second_moments) {
        scratch->ops->update(range.queue,
                             &(struct update){weights, tensor->momenta + range.first,
                                              tensor->second_moments + range.first, gradients, range.count, 1,
                                              (float)(rule->rate / bias_correction(ADAM_BETA1, rule->step)),
                                              (float)(1 / sqrt(bias_correction(ADAM_BETA2, rule->step)))});
        return;
    }
    if (tensor->momenta) {
        float *momenta = tensor->momenta + range.first;
        combine(scratch, range.count, momenta, rule->momentum, momenta, 1, gradients);
        combine(scratch, range.count, gradients, 1, gradients, rule->momentum, momenta);
    }
    combine(scratch, range.count, weights, 1, weights, -rule->rate, gradients);
}

bool outer_descend(struct outer_range range, const struct outer_rule *rule, const struct tensor *mean,
                   struct error *error)
{
    struct scratch scratch;
    struct payload *values = tensor_decode(mean, error);
    bool is_open = values && scratch_open(&scratch, range.queue, bytes_of(range), error);
    if (is_open && range.queue)
        device_queue_upload_payload(range.queue, scratch.bytes, values);
    else if (is_open)
        payload_read(values, 0, scratch.bytes, bytes_of(range));
    if (is_open)
        queue_step(&scratch, range, rule);
    payload_release(values);
    return is_open && scratch_close(&scratch, error);
}

size_t outer_message_count(const struct chunks *all)
{
    return divide_up(all->count, MESSAGE_ENTRIES / all->k);
}

struct chunks outer_message_chunks(const struct chunks *all, size_t message)
{
    struct chunks chunks = *all;
    chunks.first = message * (MESSAGE_ENTRIES / all->k);
    chunks.count = MIN(all->count - chunks.first, MESSAGE_ENTRIES / all->k);
    return chunks;
}

// The arrays of struct top_k and struct scatter, in scratch space.
struct entries {
    struct scratch scratch;
    float *values;
    uint16_t *indices;
    uint8_t *codes; // with room for a whole message, too
    size_t bytes;   // of the values and the indices
};

static bool entries_open(struct entries *entries, const struct chunks *chunks, struct device_queue *queue,
                         struct error *error)
{
    size_t count = chunks->count * chunks->k;
    entries->bytes = count * (sizeof *entries->values + sizeof *entries->indices);
    if (!scratch_open(&entries->scratch, queue, entries->bytes + MAX(count, sparse_message_bytes(chunks)), error))
        return false;
    entries->values = scratch_floats(&entries->scratch);
    entries->indices = (uint16_t *)(void *)(entries->values + count);
    entries->codes = entries->scratch.bytes + entries->bytes;
    return true;
}

static bool select_top(const float *values, const struct chunks *chunks, struct device_queue *queue,
                       struct entries *host, struct error *error)
{
    struct entries own = *host;
    if (queue && !entries_open(&own, chunks, queue, error))
        return false;
    own.scratch.ops->top_k(queue, &(struct top_k){*chunks, values, own.indices, own.values});
    if (queue)
        own.scratch.ops->download(queue, host->values, own.values, own.bytes);
    return !queue || scratch_close(&own.scratch, error);
}

bool outer_compress(const struct outer_tensor *tensor, const struct chunks *all, struct device_queue *queue,
                    uint8_t *messages, struct error *error)
{
    struct entries host;
    if (!entries_open(&host, all, NULL, error))
        return false;
    float levels[SPARSE_LEVELS];
    bool is_selected = select_top(tensor->errors, all, queue, &host, error);
    if (is_selected)
        sparse_quantize(all, host.values, levels, host.codes);
    for (size_t message = 0; is_selected && message < outer_message_count(all); message++) {
        struct chunks chunks = outer_message_chunks(all, message);
        size_t entry = chunks.first * chunks.k;
        sparse_write(messages, &chunks, levels, host.indices + entry, host.codes + entry);
        messages += sparse_message_bytes(&chunks);
    }
    return scratch_close(&host.scratch, error) && is_selected;
}

bool outer_add_message(float *array, const struct chunks *chunks, const struct payload *messages, size_t offset,
                       float factor, struct device_queue *queue, struct error *error)
{
    struct entries host;
    if (!entries_open(&host, chunks, NULL, error))
        return false;
    payload_read(messages, offset, host.codes, sparse_message_bytes(chunks));
    sparse_read(host.codes, chunks, host.indices, host.values);
    struct entries own = host;
    bool is_open = !queue || entries_open(&own, chunks, queue, error);
    if (is_open && queue)
        own.scratch.ops->upload(queue, own.values, host.values, own.bytes);
    if (is_open)
        own.scratch.ops->scatter(queue, &(struct scatter){*chunks, array, own.indices, own.values, factor});
    return scratch_close(&host.scratch, error) && is_open && (!queue || scratch_close(&own.scratch, error));
}

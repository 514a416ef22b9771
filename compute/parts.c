#include "compute/parts.h"

#include "base/memory.h"
#include "compute/device.h"
#include "compute/device_parts.h"
#include "compute/host_parts.h"

#include <stdlib.h>

bool parts_are_finite(const struct part *parts, size_t count, struct device_queue *queue)
{
    if (count && parts->device)
        return device_parts_are_finite(parts, count, queue);
    bool holds = true;
    for (size_t i = 0; i < count; i++)
        holds &= floats_are_finite(part_values(&parts[i]), part_value_count(&parts[i]));
    return holds;
}

static size_t bytes_in(const struct part *parts, size_t count)
{
    return parts[count - 1].bytes.offset + parts[count - 1].bytes.size - parts->bytes.offset;
}

bool parts_read(const struct part *parts, size_t count, struct device_queue *queue, void *host, struct error *error)
{
    if (!parts->device) {
        memcpy(host, part_values(parts), bytes_in(parts, count));
        return true;
    }
    queue->device->ops->download(queue, host, part_values(parts), bytes_in(parts, count));
    return queue->device->ops->finish(queue, error);
}

bool parts_write(const struct part *parts, size_t count, struct device_queue *queue, const struct payload *values,
                 struct error *error)
{
    if (!parts->device) {
        payload_read(values, 0, part_values(parts), bytes_in(parts, count));
        return true;
    }
    device_queue_upload_payload(queue, part_values(parts), values);
    return queue->device->ops->finish(queue, error);
}

// The source has no data unless the tensor fits the part. The caller releases the data.
static struct source open_source(const struct part *part, const struct tensor *tensor)
{
    const float *probes = tensor->data && part->shadow ? payload_probes(tensor->data) : NULL;
    if (!tensor->data || tensor->dtype > DTYPE_FLOAT64 || tensor_count(tensor) != part->count ||
        (part->shadow && !probes))
        return (struct source){0};
    struct error ignored;
    struct source source = {.is_half = !probes && tensor->codec == CODEC_FLOAT16};
    source.data = probes           ? payload_copy_of(span_of(probes, part->bytes.size))
                  : source.is_half ? payload_retain(tensor->data)
                                   : tensor_decode(tensor, &ignored);
    return source;
}

// A shadow's probes go through the codec and back.
static struct tensor encode(const struct part *part, const float *values, enum codec codec)
{
    struct tensor tensor = {DTYPE_FLOAT32, 1, {(uint32_t)part->count}, .codec = codec};
    size_t count = part_value_count(part);
    uint8_t *bytes;
    tensor.data = payload_allocate(codec_bytes(codec, count, count), &bytes);
    codec_encode(codec, bytes, values, count, count);
    if (!part->shadow)
        return tensor;
    float probes[SHADOW_PROBES];
    codec_decode(codec, probes, bytes, count, count);
    payload_release(tensor.data);
    tensor.data = payload_of_block(block_shadow(tensor_bytes(&tensor), probes), tensor_bytes(&tensor));
    return tensor;
}

// The codecs other than float16 look at the values as a whole, and run on the host.
static struct tensor encode_from_device(const struct part *part, struct device_queue *queue, enum codec codec)
{
    bool as_halves = codec == CODEC_FLOAT16;
    uint8_t *bytes;
    struct payload *fetched = device_queue_allocate_payload(queue, part->bytes.size / (as_halves ? 2 : 1), &bytes);
    bool is_fetched = device_part_fetch(part, queue, fetched->slices[0], as_halves);
    if (is_fetched && (as_halves || codec == CODEC_NONE))
        return (struct tensor){DTYPE_FLOAT32, 1, {(uint32_t)part->count}, fetched, codec};
    struct tensor encoded = is_fetched ? encode(part, (const float *)(void *)bytes, codec) : (struct tensor){0};
    payload_release(fetched);
    return encoded;
}

struct tensor part_encode(const struct part *part, struct device_queue *queue, enum codec codec)
{
    return part->device ? encode_from_device(part, queue, codec) : encode(part, part_values(part), codec);
}

struct tensor part_borrow(const struct part *part)
{
    if (part->shadow || part->count == 0)
        return encode(part, part_values(part), CODEC_NONE);
    return (struct tensor){
        DTYPE_FLOAT32, 1, {(uint32_t)part->count}, payload_of_block(block_borrow(part_values(part)), part->bytes.size)};
}

bool part_add(const struct part *part, struct device_queue *queue, const struct tensor *delta, float factor)
{
    struct source source = open_source(part, delta);
    bool is_added = source.data && (part->device ? source_is_finite(&source, part_value_count(part)) &&
                                                       device_part_add(part, queue, &source, factor)
                                                 : host_part_add(part, &source, factor));
    payload_release(source.data);
    return is_added;
}

static struct source source_of(const struct part *part, const struct contribution *contribution)
{
    return contribution->is_own ? (struct source){payload_of_slice(part->bytes)}
                                : open_source(part, &contribution->tensor);
}

static struct term open_term(const struct part *part, const struct device_queue *queue,
                             const struct contribution *contribution)
{
    struct term term = {source_of(part, contribution)};
    if (term.source.data && !contribution->is_own)
        term.delta = device_queue_allocate_payload(queue, part_value_count(part) * source_value_bytes(&term.source),
                                                   &term.delta_bytes);
    return term;
}

static void close_term(const struct part *part, const struct term *term, struct contribution *contribution)
{
    struct tensor *tensor = &contribution->tensor;
    contribution->is_bad = tensor->data && !term->source.data;
    payload_release(tensor->data);
    payload_release(term->source.data);
    *tensor = (struct tensor){DTYPE_FLOAT32, 1, {(uint32_t)part->count}, term->delta, tensor->codec};
    if (!term->delta || (!part->shadow && (term->source.is_half || !tensor->codec)))
        return;
    *tensor = encode(part, (const float *)(void *)term->delta_bytes, tensor->codec);
    payload_release(term->delta);
}

static void leave_out(struct term *term)
{
    payload_release(term->source.data);
    payload_release(term->delta);
    *term = (struct term){0};
}

// Turns the weights into shares of the mean. False if the total weight is 0.
static bool set_shares(struct term *terms, const struct contribution *contributions, size_t count)
{
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += terms[i].source.data ? contributions[i].weight : 0;
    for (size_t i = 0; i < count; i++)
        terms[i].share = total > 0 ? (float)(contributions[i].weight / total) : 0;
    return total > 0;
}

// The slow path, which checks each term for NaNs before it counts.
static void reduce_finite_terms(const struct part *part, struct device_queue *queue, struct term *terms,
                                const struct contribution *contributions, size_t count, float factor)
{
    for (size_t i = 0; i < count; i++)
        if (terms[i].delta && !source_is_finite(&terms[i].source, part_value_count(part)))
            leave_out(&terms[i]);
    bool moves = set_shares(terms, contributions, count);
    if (!part->device)
        host_part_reduce(part, terms, count, moves, factor, false);
    else if (!device_part_reduce(part, queue, terms, count, moves, factor))
        for (size_t i = 0; i < count; i++)
            leave_out(&terms[i]);
}

void part_reduce(const struct part *part, struct device_queue *queue, struct contribution *contributions, size_t count,
                 float factor)
{
    struct term *terms = NEW_ARRAY(struct term, count);
    for (size_t i = 0; i < count; i++)
        terms[i] = open_term(part, queue, &contributions[i]);
    // All terms are finite as a rule, so the host tries that first.
    if (part->device || !host_part_reduce(part, terms, count, set_shares(terms, contributions, count), factor, true))
        reduce_finite_terms(part, queue, terms, contributions, count, factor);
    for (size_t i = 0; i < count; i++)
        close_term(part, &terms[i], &contributions[i]);
    free(terms);
}

bool part_reduce_to_mean(const struct part *part, struct contribution *contributions, size_t count)
{
    struct term *terms = NEW_ARRAY(struct term, count);
    bool is_sound = true;
    for (size_t i = 0; i < count; i++) {
        terms[i].source = source_of(part, &contributions[i]);
        is_sound &= terms[i].source.data || !contributions[i].tensor.data;
    }
    uint8_t *bytes;
    struct tensor mean = {DTYPE_FLOAT32, 1, {(uint32_t)part->count}, payload_allocate(part->bytes.size, &bytes)};
    is_sound = is_sound && set_shares(terms, contributions, count) &&
               host_part_mean(part, terms, count, (float *)(void *)bytes);
    if (is_sound)
        host_part_replace(part, &(struct source){mean.data});
    if (is_sound && part->shadow) {
        payload_release(mean.data);
        mean = encode(part, part_values(part), CODEC_NONE);
    }
    for (size_t i = 0; i < count; i++) {
        payload_release(terms[i].source.data);
        if (is_sound && contributions[i].tensor.data) {
            payload_release(contributions[i].tensor.data);
            contributions[i].tensor = mean;
            payload_retain(mean.data);
        }
    }
    payload_release(mean.data);
    free(terms);
    return is_sound;
}

bool part_replace(const struct part *part, const struct tensor *mean)
{
    struct source source = open_source(part, mean);
    bool is_sound = source.data && host_part_replace(part, &source);
    payload_release(source.data);
    return is_sound;
}

#include "compute/parts.h"

#include "base/memory.h"
#include "compute/device.h"
#include "compute/device_parts.h"
#include "compute/gathered_parts.h"
#include "compute/host_parts.h"
#include "compute/host_training.h"
#include "compute/view_parts.h"

#include <stdlib.h>

// The bits of 32,768 as a half. Two values below that in size have a difference that still fits a half.
#define HALF_LARGE 0x7800
// The bits of 65,504, the largest half.
#define HALF_LARGEST 0x7bff

static bool open_view(const struct part *part, struct device_queue *queue, struct part *plain)
{
    struct error error;
    return view_part_open(part, queue, true, plain, &error) || part_note_failure(part, &error);
}

static bool is_finite_on_host(const struct part *part, struct device_queue *queue)
{
    if (!part->is_view)
        return part->is_blank || floats_are_finite(part_values(part), part_is_gathered(part) ? GATHERED_HEAD_VALUES
                                                                                             : part_value_count(part));
    struct part plain;
    bool is_finite = open_view(part, queue, &plain) && floats_are_finite(part_values(&plain), plain.count);
    block_release(plain.bytes.block);
    return is_finite;
}

bool parts_are_finite(const struct part *parts, size_t count, struct device_queue *queue)
{
    bool holds = true;
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && parts[end].device && !parts[end].is_view)
            end++;
        holds &= end > first ? device_parts_are_finite(parts + first, end - first, queue)
                             : is_finite_on_host(&parts[end++], queue);
    }
    return holds;
}

static size_t bytes_in(const struct part *parts, size_t count)
{
    return parts[count - 1].bytes.offset + parts[count - 1].bytes.size - parts->bytes.offset;
}

static struct part joined(const struct part *parts, size_t count)
{
    struct part whole = *parts;
    whole.bytes.size = bytes_in(parts, count);
    whole.count = part_value_count(&whole);
    return whole;
}

bool parts_read(const struct part *parts, size_t count, struct device_queue *queue, void *host, struct error *error)
{
    if (parts->is_view) {
        struct part whole = joined(parts, count);
        return view_part_read(&whole, queue, host, error);
    }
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
    if (parts->is_view) {
        struct part whole = joined(parts, count), plain;
        bool is_written = view_part_open(&whole, queue, false, &plain, error) &&
                          parts_write(&plain, 1, NULL, values, error) &&
                          view_part_write(&whole, queue, part_values(&plain), error);
        block_release(plain.bytes.block);
        return is_written;
    }
    if (!parts->device) {
        payload_read(values, 0, part_values(parts), bytes_in(parts, count));
        return true;
    }
    device_queue_upload_payload(queue, part_values(parts), values);
    return queue->device->ops->finish(queue, error);
}

// The source has no data unless the tensor fits the part. The caller releases the data.
static struct source open_source(const struct part *part, const struct tensor *tensor, bool keeps_halves)
{
    const float *probes = tensor->data && part->shadow ? payload_probes(tensor->data) : NULL;
    if (!tensor->data || tensor->dtype > DTYPE_FLOAT64 || tensor_count(tensor) != part->count ||
        (part->shadow && !probes))
        return (struct source){0};
    struct error ignored;
    struct source source = {.is_half = keeps_halves && !probes && tensor->codec == CODEC_FLOAT16};
    source.data = probes           ? payload_copy_of(span_of(probes, part->bytes.size))
                  : source.is_half ? payload_retain(tensor->data)
                                   : tensor_decode(tensor, &ignored);
    return source;
}

static bool keeps_residues(const struct part *part)
{
    return part->traits && part->traits->residues && !part->shadow;
}

static void write_residues(const struct part *part, const float *values, const uint8_t *bytes, enum codec codec)
{
    float *residues = part->traits->residues + part->first, scale = part->residue_scale ? part->residue_scale : 1;
    codec_decode(codec, residues, bytes, part->count, part->count);
    host_combine(NULL, &(struct combine){residues, values, residues, part->count, scale, -scale});
}

// A shadow's probes go through the codec and back.
static struct tensor encode(const struct part *part, const float *values, enum codec codec)
{
    struct tensor tensor = {DTYPE_FLOAT32, 1, {(uint32_t)part->count}, .codec = codec};
    size_t count = part_value_count(part);
    uint8_t *bytes;
    tensor.data = payload_allocate(codec_bytes(codec, count, count), &bytes);
    codec_encode(codec, bytes, values, count, count);
    if (codec == CODEC_FLOAT16 && halves_reach(tensor.data, HALF_LARGE)) {
        payload_release(tensor.data);
        return encode(part, values, CODEC_NONE);
    }
    if (keeps_residues(part))
        write_residues(part, values, bytes, codec);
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
    bool as_halves = codec == CODEC_FLOAT16 && !keeps_residues(part);
    uint8_t *bytes;
    struct payload *fetched = device_queue_allocate_payload(queue, part->bytes.size / (as_halves ? 2 : 1), &bytes);
    bool is_fetched = device_part_fetch(part, queue, fetched->slices[0], as_halves);
    if (is_fetched && as_halves && halves_reach(fetched, HALF_LARGE)) {
        payload_release(fetched);
        return encode_from_device(part, queue, CODEC_NONE);
    }
    if (is_fetched && (as_halves || codec == CODEC_NONE))
        return (struct tensor){DTYPE_FLOAT32, 1, {(uint32_t)part->count}, fetched, codec};
    struct tensor encoded = is_fetched ? encode(part, (const float *)(void *)bytes, codec) : (struct tensor){0};
    payload_release(fetched);
    return encoded;
}

struct tensor part_encode(const struct part *part, struct device_queue *queue)
{
    if (!part->is_view)
        return part->device ? encode_from_device(part, queue, part->codec)
                            : encode(part, part_values(part), part->codec);
    struct part plain;
    struct tensor encoded = open_view(part, queue, &plain) ? part_encode_partial(&plain) : (struct tensor){0};
    block_release(plain.bytes.block);
    return encoded;
}

struct tensor part_borrow(const struct part *part)
{
    if (part->shadow || part->count == 0)
        return encode(part, part_values(part), CODEC_NONE);
    return (struct tensor){
        DTYPE_FLOAT32, 1, {(uint32_t)part->count}, payload_of_block(block_borrow(part_values(part)), part->bytes.size)};
}

bool tensor_may_be_clamped(const struct tensor *tensor)
{
    return tensor->data && tensor->codec == CODEC_FLOAT16 && !payload_probes(tensor->data) &&
           halves_reach(tensor->data, HALF_LARGEST);
}

static struct term *open_terms(const struct part *part, const struct contribution *contributions, size_t count,
                               bool keeps_halves)
{
    struct term *terms = NEW_ARRAY(struct term, count);
    for (size_t i = 0; i < count; i++)
        terms[i] = contributions[i].is_own ? (struct term){{payload_of_slice(part->bytes)}, .is_own = true}
                                           : (struct term){open_source(part, &contributions[i].tensor, keeps_halves)};
    return terms;
}

static void leave_out(struct term *term)
{
    payload_release(term->source.data);
    payload_release(term->delta);
    *term = (struct term){0};
}

static void free_terms(struct term *terms, size_t count)
{
    for (size_t i = 0; i < count; i++)
        leave_out(&terms[i]);
    free(terms);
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

// False if it has left a term out.
static bool leave_out_non_finite(const struct part *part, struct term *terms, size_t count)
{
    bool are_finite = true;
    for (struct term *term = terms; term < terms + count; term++) {
        if (term->source.data && !term->is_own && !source_is_finite(&term->source, part_value_count(part))) {
            leave_out(term);
            are_finite = false;
        }
    }
    return are_finite;
}

static struct term *compute_deltas(const struct part *part, struct device_queue *queue,
                                   const struct contribution *contributions, size_t count, bool keeps_halves)
{
    struct term *terms = open_terms(part, contributions, count, keeps_halves);
    for (struct term *term = terms; term < terms + count; term++)
        if (term->source.data)
            term->delta = device_queue_allocate_payload(
                queue, part_value_count(part) * source_value_bytes(&term->source), &term->delta_bytes);
    // All terms are finite as a rule, so the host tries that first.
    if (!part->device && host_part_deltas(part, terms, count, set_shares(terms, contributions, count), true))
        return terms;
    leave_out_non_finite(part, terms, count);
    bool moves = set_shares(terms, contributions, count);
    if (!part->device)
        host_part_deltas(part, terms, count, moves, false);
    else if (!device_part_deltas(part, queue, terms, count, moves))
        for (size_t i = 0; i < count; i++)
            leave_out(&terms[i]);
    return terms;
}

static bool has_clamped_delta(const struct term *terms, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (terms[i].source.is_half && halves_reach(terms[i].delta, HALF_LARGEST))
            return true;
    return false;
}

// `codec` is the one that the contribution came in.
static struct tensor answer_of(const struct part *part, const struct term *term, enum codec codec)
{
    struct tensor delta = {DTYPE_FLOAT32, 1, {(uint32_t)part->count}, .codec = codec};
    if (term->delta && (part->shadow || !(term->source.is_half || codec == CODEC_NONE)))
        return encode(part, (const float *)(void *)term->delta_bytes, codec);
    delta.data = term->delta ? payload_retain(term->delta) : NULL;
    return delta;
}

void part_reduce_to_deltas(const struct part *part, struct device_queue *queue, struct contribution *contributions,
                           size_t count)
{
    if (part_is_gathered(part)) {
        gathered_part_join(part, contributions, count);
        return;
    }
    if (part->is_view) {
        struct part plain;
        if (open_view(part, queue, &plain))
            part_reduce_to_deltas(&plain, NULL, contributions, count);
        for (size_t i = 0; !plain.bytes.block && i < count; i++) {
            payload_release(contributions[i].tensor.data);
            contributions[i].tensor.data = NULL;
        }
        block_release(plain.bytes.block);
        return;
    }
    struct term *terms = compute_deltas(part, queue, contributions, count, true);
    if (has_clamped_delta(terms, count)) {
        free_terms(terms, count);
        terms = compute_deltas(part, queue, contributions, count, false);
    }
    for (size_t i = 0; i < count; i++) {
        struct tensor *tensor = &contributions[i].tensor;
        contributions[i].is_bad = tensor->data && !terms[i].source.data;
        payload_release(tensor->data);
        *tensor = answer_of(part, &terms[i], contributions[i].is_own ? CODEC_NONE : tensor->codec);
    }
    free_terms(terms, count);
}

// The mean is the `delta` of that term, which the caller releases also after a failure.
static bool compute_mean(const struct part *part, struct device_queue *queue, const struct contribution *contributions,
                         struct term *terms, size_t count, struct term *mean)
{
    bool is_sound = true;
    for (size_t i = 0; i < count; i++)
        is_sound &= terms[i].source.data || !contributions[i].tensor.data;
    mean->delta = device_queue_allocate_payload(queue, part->bytes.size, &mean->delta_bytes);
    return is_sound && set_shares(terms, contributions, count) &&
           (part->device ? leave_out_non_finite(part, terms, count) &&
                               device_part_mean(part, queue, terms, count, mean->delta->slices[0])
                         : host_part_mean(part, terms, count, (float *)(void *)mean->delta_bytes));
}

static float residue_scale_of(const struct contribution *contributions, size_t count)
{
    double total = 0, own = 0;
    for (size_t i = 0; i < count; i++) {
        total += contributions[i].weight;
        own += contributions[i].is_own ? contributions[i].weight : 0;
    }
    return own > 0 ? (float)(total / own) : 0;
}

bool part_reduce_to_mean(const struct part *part, struct device_queue *queue, struct contribution *contributions,
                         size_t count)
{
    if (part_is_gathered(part))
        return false;
    if (part->is_view) {
        struct part plain;
        bool is_reduced = open_view(part, queue, &plain) && part_reduce_to_mean(&plain, NULL, contributions, count);
        block_release(plain.bytes.block);
        return is_reduced;
    }
    struct part scaled = *part;
    scaled.residue_scale = residue_scale_of(contributions, count);
    struct term *terms = open_terms(part, contributions, count, true), mean = {0};
    bool is_sound = compute_mean(part, queue, contributions, terms, count, &mean);
    struct tensor answer = is_sound ? answer_of(&scaled, &mean, part->codec) : (struct tensor){0};
    for (size_t i = 0; is_sound && i < count; i++) {
        if (terms[i].source.data) {
            payload_release(contributions[i].tensor.data);
            contributions[i].tensor = answer;
            payload_retain(answer.data);
        }
    }
    payload_release(answer.data);
    leave_out(&mean);
    free_terms(terms, count);
    return is_sound;
}

bool part_reduce_to_partial(const struct part *part, struct device_queue *queue, struct contribution *contributions,
                            size_t count, struct part *partial)
{
    if (part->is_view) {
        struct part plain;
        bool is_reduced =
            open_view(part, queue, &plain) && part_reduce_to_partial(&plain, NULL, contributions, count, partial);
        block_release(plain.bytes.block);
        return is_reduced;
    }
    struct term *terms = open_terms(part, contributions, count, true), mean = {0};
    bool has_weight = set_shares(terms, contributions, count);
    for (size_t i = 0; !has_weight && i < count; i++)
        contributions[i].weight = 1;
    bool is_sound = compute_mean(part, queue, contributions, terms, count, &mean);
    if (is_sound) {
        *partial = (struct part){part->count,           mean.delta->slices[0],
                                 part->shadow,          .first = part->first,
                                 .codec = part->codec,  .residue_scale = residue_scale_of(contributions, count),
                                 .traits = part->traits};
        block_retain(partial->bytes.block);
    } else {
        leave_out_non_finite(part, terms, count);
    }
    for (size_t i = 0; i < count; i++)
        contributions[i].is_bad = contributions[i].tensor.data && !terms[i].source.data;
    leave_out(&mean);
    free_terms(terms, count);
    return is_sound;
}

static struct tensor share_partial(const struct part *partial)
{
    return partial->shadow
               ? encode(partial, part_values(partial), CODEC_NONE)
               : (struct tensor){DTYPE_FLOAT32, 1, {(uint32_t)partial->count}, payload_of_slice(partial->bytes)};
}

struct tensor part_encode_partial(const struct part *partial)
{
    return partial->codec == CODEC_NONE ? share_partial(partial) : part_encode(partial, NULL);
}

void part_reduce_towards(const struct part *part, struct device_queue *queue, struct contribution *contributions,
                         size_t count, const struct part *partial)
{
    for (size_t i = 0; i < count; i++)
        contributions[i].weight = 0;
    contributions[count] = (struct contribution){share_partial(partial), 1};
    part_reduce_to_deltas(part, queue, contributions, count + 1);
    payload_release(contributions[count].tensor.data);
}

bool part_accepts(const struct part *part, const struct part_answer *answer)
{
    if (part_is_gathered(part))
        return gathered_part_accepts(part, &answer->tensor);
    struct source source = open_source(part, &answer->tensor, true);
    bool accepts = source.data && source_is_finite(&source, part_value_count(part));
    payload_release(source.data);
    return accepts;
}

static bool apply_source(const struct part *part, struct device_queue *queue, const struct source *source, bool is_mean,
                         float share)
{
    if (!part->device && (!is_mean || share == 1))
        return is_mean ? host_part_replace(part, source) : host_part_add(part, source, share);
    if (!source_is_finite(source, part_value_count(part)))
        return false;
    if (part->device)
        return is_mean ? device_part_approach(part, queue, source, share) : device_part_add(part, queue, source, share);
    host_part_approach(part, source, share);
    return true;
}

bool part_apply(const struct part *part, struct device_queue *queue, const struct part_answer *answer, float share)
{
    if (part->is_blank)
        return part_accepts(part, answer);
    if (part->is_view) {
        struct part plain;
        struct error error;
        bool is_applied =
            open_view(part, queue, &plain) && part_apply(&plain, NULL, answer, share) &&
            (view_part_write(part, queue, part_values(&plain), &error) || part_note_failure(part, &error));
        block_release(plain.bytes.block);
        return is_applied;
    }
    struct source source = open_source(part, &answer->tensor, !(part->device && answer->is_mean));
    bool is_applied = source.data && apply_source(part, queue, &source, answer->is_mean, share);
    payload_release(source.data);
    for (size_t i = 1; i <= part->joined; i++)
        memcpy(part_values(part) + i * SHADOW_PROBES, part_values(part), SHADOW_PROBES * sizeof(float));
    return is_applied;
}

size_t parts_count_joinable(const struct part *parts, size_t most)
{
    size_t count = 1;
    while (count < most && parts->shadow && !parts->traits && parts[count].tensor == parts->tensor &&
           parts[count].count == parts->count)
        count++;
    return count;
}

struct part parts_join(const struct part *parts, size_t count)
{
    struct part whole = *parts;
    whole.count *= count;
    whole.joined = (unsigned)count - 1;
    return whole;
}

struct tensor shadow_resize(const struct tensor *tensor, size_t count)
{
    struct tensor resized = *tensor;
    const float *probes = payload_probes(tensor->data);
    size_t bytes = codec_bytes(tensor->codec, count, count);
    resized.rank = 1;
    resized.shape[0] = (uint32_t)count;
    resized.data = probes ? payload_of_block(block_shadow(bytes, probes), bytes) : NULL;
    return resized;
}

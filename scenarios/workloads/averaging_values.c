#include "scenarios/workloads/averaging_values.h"

#include "base/exact_math.h"
#include "net/wire/pack.h"

#include <stdlib.h>

#define TENSORS_PER_LAYER 13
// A dimension has 32 bits, so a larger flat model is split into several tensors.
#define FLAT_TENSOR_MAX ((uint64_t)1 << 31)
#define NORMAL_BITS 16
#define DRAWS_PER_WORD (64 / NORMAL_BITS)
#define PIECE_VALUES 4096
// In a larger group, a value after a partial step is only checked to lie within the range of the members' values.
#define SUBSET_MEMBERS_MAX 12
#define GPU_ALIGNMENT_BYTES 256
#define DIGESTED_PARTS_MAX 256
#define DIGESTED_VALUES_MAX 64
// An 8-bit codec gives all values in a tail one level, and so errs there by as much as the values differ. A few values
// in a hundred lie that far out, so more than half of a sample do in fewer than one of 10^9 steps. A shadow's probes
// are encoded by themselves, and are too few to have tails.
#define TAIL_TOLERANCE 4
#define TAIL_VALUES_MAX (SAMPLED_INDICES / 2)
#define TAIL_PROBES_MAX (SAMPLED_INDICES / 4)
// An error above these is not mainly a codec's rounding.
#define ROUNDING_32BIT_MAX 1e-5
#define ROUNDING_16BIT_MAX 0.01
#define ROUNDING_8BIT_MAX 1.5
// The largest rounding error over the largest normal variate of the same mean square, as measured with real bytes.
#define ROUNDING_TAIL 1.75
#define ROUNDING_PROBES_MIN 64
#define ROUNDING_VALUES_MIN 1e4

static bool is_8bit(enum codec codec)
{
    return codec > CODEC_FLOAT16;
}

size_t model_value_count(const struct averaging_params *params)
{
    return params->num_parameters != UNSET_COUNT
               ? params->num_parameters
               : params->num_layers * (12 * params->hid_size * params->hid_size + 19 * params->hid_size);
}

static void add_layer(struct model *model, uint32_t h)
{
    const uint32_t shapes[TENSORS_PER_LAYER][4] = {{h, 3 * h}, {3 * h}, {3 * h},      {h, h}, {h}, {h}, {h, 4 * h},
                                                   {4 * h},    {4 * h}, {2, h, h, 2}, {h},    {h}, {h}};
    for (size_t i = 0; i < TENSORS_PER_LAYER; i++) {
        struct tensor *tensor = ARRAY_APPEND(model->tensors);
        *tensor = (struct tensor){0};
        for (; tensor->rank < COUNT_OF(shapes[i]) && shapes[i][tensor->rank]; tensor->rank++)
            tensor->shape[tensor->rank] = shapes[i][tensor->rank];
    }
}

// Marsaglia's polar method. Each value is stored together with its negative, so that the mean is exactly 0.
static float *draw_normals(uint64_t seed)
{
    float *normals = NEW_ARRAY(float, 1 << NORMAL_BITS);
    struct random random = random_stream(seed, "normals", 0);
    for (size_t count = 0; count < 1 << NORMAL_BITS;) {
        double x = 2 * random_fraction(&random) - 1, y = 2 * random_fraction(&random) - 1, square = x * x + y * y;
        if (square == 0 || square >= 1)
            continue;
        normals[count] = (float)(x * sqrt(-2 * exact_log(square) / square));
        normals[count + 1] = -normals[count];
        count += 2;
    }
    return normals;
}

static bool is_auxiliary(const struct model *model, uint64_t peer)
{
    return topology_group_of(&model->run->scenario->topology, (uint32_t)peer)->auxiliary;
}

void model_init(struct model *model, struct run *run)
{
    const struct averaging_params *params = run->scenario->params;
    *model = (struct model){.normals = draw_normals(run->scenario->seed),
                            .seed = run->scenario->seed,
                            .peer_count = params->num_peers,
                            .is_layered = params->num_parameters == UNSET_COUNT,
                            .shadow = run->env->shadow_payloads,
                            .queue = run->env->gpu ? device_queue_open(run->env->gpu) : NULL,
                            .run = run};
    for (uint64_t peer = 0; peer < model->peer_count; peer++)
        model->holder_count += !is_auxiliary(model, peer);
    for (size_t layer = 0; model->is_layered && layer < params->num_layers; layer++)
        add_layer(model, (uint32_t)params->hid_size);
    for (uint64_t first = 0; !model->is_layered && first < params->num_parameters; first += FLAT_TENSOR_MAX)
        *ARRAY_APPEND(model->tensors) =
            (struct tensor){.rank = 1, .shape = {(uint32_t)MIN(params->num_parameters - first, FLAT_TENSOR_MAX)}};
}

void model_free(struct model *model)
{
    if (model->queue)
        device_queue_close(model->queue);
    free(model->tensors.items);
    free(model->normals);
}

// Returns the constant that fills the tensor, or NAN if its values are random.
static float constant_of(const struct model *model, size_t tensor)
{
    size_t place = model->is_layered ? tensor % TENSORS_PER_LAYER : 0;
    return place == 4 || place == 8 ? 1 : place == 5 ? 0 : NAN;
}

// Any range of initial values can be regenerated, so the checks need no copy of them.
static void generate(const struct model *model, uint64_t peer, size_t tensor, size_t first, float *values, size_t count)
{
    float constant = constant_of(model, tensor);
    uint64_t key = hash_combine(hash_combine(model->seed, peer), tensor), word = 0;
    for (size_t i = 0; i < count; i++) {
        size_t draw = (first + i) % DRAWS_PER_WORD;
        if (i == 0 || draw == 0)
            word = hash_word(key + (first + i) / DRAWS_PER_WORD);
        values[i] = isnan(constant) ? model->normals[(uint16_t)(word >> draw * NORMAL_BITS)] : constant;
    }
}

// Every part of a shadow tensor uses the tensor's first values as its probes.
static size_t first_value_of(const struct part *part)
{
    return part->shadow ? 0 : part->first;
}

// A peer's tensors share one GPU allocation. Pass the number of tensors to get the size of that allocation.
static size_t offset_on_gpu(const struct model *model, size_t tensor)
{
    size_t bytes = 0;
    for (size_t i = 0; i < tensor; i++)
        bytes += round_up(tensor_bytes(&model->tensors.items[i]), GPU_ALIGNMENT_BYTES);
    return bytes;
}

static bool allocate_tensors(const struct model *model, struct tensor *tensors)
{
    struct error error;
    uint8_t *on_gpu = NULL;
    if (model->queue &&
        !(on_gpu = device_allocate(model->queue->device, offset_on_gpu(model, model->tensors.count), &error))) {
        run_fail(model->run, "%s", error.message);
        return false;
    }
    bool fits = true;
    for (size_t i = 0; i < model->tensors.count && !model->shadow; i++) {
        struct block *block =
            on_gpu ? block_borrow(on_gpu + offset_on_gpu(model, i)) : block_try_allocate(tensor_bytes(&tensors[i]));
        tensors[i].data = block ? payload_of_block(block, tensor_bytes(&tensors[i])) : NULL;
        fits &= block != NULL;
    }
    return fits;
}

static void set_first_values(const struct model *model, uint32_t peer, const struct part *part)
{
    uint8_t *bytes;
    struct payload *for_gpu = model->queue ? payload_allocate(part->bytes.size, &bytes) : NULL;
    generate(model, peer, part->tensor, first_value_of(part), for_gpu ? (float *)(void *)bytes : part_values(part),
             part_value_count(part));
    struct error error;
    if (for_gpu && !parts_write(part, 1, model->queue, for_gpu, &error))
        run_fail(model->run, "%s", error.message);
    payload_release(for_gpu);
}

static const struct part *sampled_part(const struct model *model, const struct averager *averager, size_t index)
{
    size_t count;
    const struct part *part = averager_parts(averager, &count);
    part += index * count / SAMPLED_INDICES;
    while (!isnan(constant_of(model, part->tensor)))
        part++;
    return part;
}

struct averager *model_start_averager(struct model *model, uint32_t peer, struct dht *dht,
                                      const struct averager_options *options)
{
    struct tensor *tensors = duplicate(model->tensors.items, model->tensors.count * sizeof *tensors);
    struct averager_options placed = *options;
    placed.on_device = model->queue && !options->has_no_values;
    for (size_t i = 0; options->has_no_values && !model->shadow && i < model->tensors.count; i++)
        tensors[i].data = payload_copy_of((struct span){0});
    struct averager *averager = options->has_no_values || allocate_tensors(model, tensors)
                                    ? averager_create(dht, &placed, tensors, model->tensors.count)
                                    : NULL;
    for (size_t i = 0; i < model->tensors.count; i++)
        payload_release(tensors[i].data);
    free(tensors);
    size_t count = 0;
    const struct part *parts = averager ? averager_parts(averager, &count) : NULL;
    for (size_t i = 0; i < count && !options->has_no_values; i++)
        set_first_values(model, peer, &parts[i]);
    for (size_t i = 0; averager && i < SAMPLED_INDICES; i++)
        model->sampled_codecs[i] = sampled_part(model, averager, i)->codec;
    return averager;
}

void model_free_averager(const struct model *model, struct averager *averager)
{
    size_t count;
    if (averager && model->queue && averager_parts(averager, &count)->device)
        device_release(model->queue->device, part_values(averager_parts(averager, &count)),
                       offset_on_gpu(model, model->tensors.count));
    averager_free(averager);
}

// Returns a pointer to the values. Values on a GPU are first copied to `scratch`.
static const float *read_values(const struct model *model, const struct part *part, size_t first, size_t count,
                                float *scratch)
{
    if (!part->device)
        return part_values(part) + first;
    struct error error;
    struct part piece = *part;
    piece.bytes.offset += first * sizeof(float);
    piece.bytes.size = count * sizeof(float);
    if (!parts_read(&piece, 1, model->queue, scratch, &error)) {
        memset(scratch, 0, piece.bytes.size);
        run_fail(model->run, "%s", error.message);
    }
    return scratch;
}

struct value_sample model_sample(const struct model *model, uint32_t peer, const struct averager *averager)
{
    struct value_sample value_sample = {peer};
    for (size_t i = 0; i < SAMPLED_INDICES; i++) {
        const struct part *part = sampled_part(model, averager, i);
        float copy;
        value_sample.values[i] = *read_values(model, part, i % part_value_count(part), 1, &copy);
    }
    return value_sample;
}

uint64_t model_digest(const struct model *model, const struct averager *averager)
{
    size_t count;
    const struct part *parts = averager_parts(averager, &count);
    uint64_t digest = 0;
    for (size_t i = 0, digested = MIN(count, DIGESTED_PARTS_MAX); i < digested; i++) {
        const struct part *part = &parts[i * count / digested];
        float copy[DIGESTED_VALUES_MAX];
        size_t values = MIN(part_value_count(part), DIGESTED_VALUES_MAX);
        digest = hash_bytes(digest, span_of(read_values(model, part, 0, values, copy), values * sizeof(float)));
    }
    return digest;
}

static void mean_of_first_values(const struct model *model, size_t tensor, size_t first, double *mean, size_t count)
{
    float values[PIECE_VALUES];
    memset(mean, 0, count * sizeof *mean);
    for (uint64_t peer = 0; peer < model->peer_count; peer++) {
        if (is_auxiliary(model, peer))
            continue;
        generate(model, peer, tensor, first, values, count);
        for (size_t i = 0; i < count; i++)
            mean[i] += values[i];
    }
    for (size_t i = 0; i < count; i++)
        mean[i] /= (double)model->holder_count;
}

// The distances of the values from the mean of all peers' initial values.
struct distances {
    double largest, squares;
    double count; // of those in `squares`, which leaves out constant tensors
};

static void add_distances(struct distances *distances, const float *values, const double *means, size_t count,
                          bool is_random)
{
    double largest = distances->largest, squares = 0;
    for (size_t i = 0; i < count; i++) {
        double distance = fabs(values[i] - means[i]);
        largest = MAX(distance, largest);
        squares += distance * distance;
    }
    // A NaN is lost in a maximum, but not in a sum.
    distances->largest = isfinite(squares) ? largest : INFINITY;
    distances->squares += is_random ? squares : 0;
    distances->count += is_random ? (double)count : 0;
}

// What averaging has left of the peers' differences is normally distributed, so its mean square among the probes tells
// its largest size among all values. Rounding grows with a value's size, so it has a longer tail, and takes more probes
// to tell. It cannot be told under a codec that adapts to the values, which the probes are too few to stand for.
static double estimate_for_shadows(const struct model *model, const struct part *parts, size_t count,
                                   struct distances distances)
{
    double values = 0;
    size_t probes = 0;
    enum codec coarsest = CODEC_NONE;
    for (const struct part *part = parts; part < parts + count; part++) {
        values += (double)part->count;
        probes += part->first == 0 && isnan(constant_of(model, part->tensor)) ? SHADOW_PROBES : 0;
        coarsest = MAX(coarsest, part->codec);
    }
    double estimate = sqrt(2 * exact_log(values + 1) * ratio_of(distances.squares, distances.count));
    double rounding = coarsest == CODEC_NONE ? ROUNDING_32BIT_MAX
                      : is_8bit(coarsest)    ? ROUNDING_8BIT_MAX
                                             : ROUNDING_16BIT_MAX;
    if (fmax(estimate, distances.largest) > rounding)
        return fmax(estimate, distances.largest);
    bool rounds_alike = coarsest == CODEC_NONE || coarsest == CODEC_FLOAT16;
    return rounds_alike && probes >= ROUNDING_PROBES_MIN && values >= ROUNDING_VALUES_MIN ? ROUNDING_TAIL * estimate
                                                                                          : NAN;
}

double model_max_error(const struct model *model, const struct averager *const *averagers, size_t count)
{
    size_t part_count = 0, any = 0;
    while (any < count && !averagers[any])
        any++;
    if (any == count)
        return NAN;
    const struct part *parts = averager_parts(averagers[any], &part_count);
    struct distances distances = {0};
    double mean[PIECE_VALUES];
    for (size_t index = 0; index < part_count; index++) {
        for (size_t offset = 0; offset < part_value_count(&parts[index]); offset += PIECE_VALUES) {
            size_t piece = MIN(part_value_count(&parts[index]) - offset, PIECE_VALUES);
            mean_of_first_values(model, parts[index].tensor, first_value_of(&parts[index]) + offset, mean, piece);
            for (size_t peer = any; peer < count; peer++) {
                if (!averagers[peer])
                    continue;
                float copy[PIECE_VALUES];
                const struct part *part = &averager_parts(averagers[peer], &part_count)[index];
                add_distances(&distances, read_values(model, part, offset, piece, copy), mean, piece,
                              isnan(constant_of(model, part->tensor)));
            }
        }
    }
    return model->shadow ? estimate_for_shadows(model, parts, part_count, distances) : distances.largest;
}

bool value_sample_read(struct value_sample *value_sample, struct span user_data)
{
    msgpack_unpacked bytes;
    if (!unpack_value(&bytes, user_data))
        return false;
    bool valid = bytes.data.type == MSGPACK_OBJECT_BIN && bytes.data.via.bin.size == sizeof *value_sample;
    if (valid)
        memcpy(value_sample, bytes.data.via.bin.ptr, sizeof *value_sample);
    msgpack_unpacked_destroy(&bytes);
    return valid;
}

// The members whose values may be in a step's result.
struct contributors {
    struct value_sample *samples;
    size_t count;
    double scale; // the root mean square of all members' sampled values
};

static bool read_contributors(struct contributors *contributors, const struct step_report *report, bool with_lost,
                              struct error *error)
{
    *contributors = (struct contributors){NEW_ARRAY(struct value_sample, report->member_count)};
    double squares = 0;
    for (size_t i = 0; i < report->member_count; i++) {
        struct value_sample *sample = &contributors->samples[contributors->count];
        if (!value_sample_read(sample, report->members[i].user_data))
            return FAIL(error, "the data that member %zu gathered did not arrive as they were sent", i);
        for (size_t index = 0; index < SAMPLED_INDICES; index++)
            squares += (double)sample->values[index] * sample->values[index];
        contributors->count += !report->members[i].is_stale && report->members[i].mode != MODE_AUX &&
                               (with_lost || !report->members[i].loss);
    }
    contributors->scale = sqrt(ratio_of(squares, (double)report->member_count * SAMPLED_INDICES));
    return true;
}

// Lossy codecs round to a share of the values' size, which shrinks as the peers agree. Under an 8-bit codec, this holds
// only outside the tails.
static double tolerance_of(enum codec codec, const struct contributors *contributors, size_t index)
{
    if (codec == CODEC_NONE)
        return 1e-5;
    if (is_8bit(codec))
        return 1e-3 + 0.08 * contributors->scale;
    double largest = 0;
    for (size_t i = 0; i < contributors->count; i++)
        largest = fmax(largest, fabsf(contributors->samples[i].values[index]));
    return 1e-5 + 8e-3 * contributors->scale + 2e-3 * largest;
}

static bool is_a_mean(const struct contributors *contributors, size_t index, double value, bool of_all,
                      double tolerance)
{
    const struct value_sample *members = contributors->samples;
    size_t count = contributors->count;
    double sum = 0, least = INFINITY, most = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        sum += members[i].values[index];
        least = MIN(least, members[i].values[index]);
        most = MAX(most, members[i].values[index]);
    }
    if (of_all)
        return fabs(value - sum / (double)count) <= tolerance;
    if (count > SUBSET_MEMBERS_MAX)
        return value >= least - tolerance && value <= most + tolerance;
    for (unsigned subset = 1; subset < 1U << count; subset++) {
        sum = 0;
        for (size_t i = 0; i < count; i++)
            sum += subset >> i & 1 ? members[i].values[index] : 0;
        if (fabs(value - sum / __builtin_popcount(subset)) <= tolerance)
            return true;
    }
    return false;
}

bool model_check_step(const struct model *model, const struct value_sample *before, const struct value_sample *after,
                      const struct step_report *report, struct error *error)
{
    static const char *const STATUSES[] = {[STEP_FULL] = "full", [STEP_PARTIAL] = "partial", [STEP_FAILED] = "failed"};
    bool is_exact = report->status == STEP_FULL || report->guarantee != GUARANTEE_NONE;
    struct contributors contributors;
    bool holds = read_contributors(&contributors, report, !is_exact, error);
    bool has_mean = report->status != STEP_FAILED && contributors.count > 0;
    // Each hop of a tree encodes the values once more.
    double hops = MAX(report->hops, 1);
    size_t in_tails = 0, in_tails_max = model->shadow ? TAIL_PROBES_MAX : TAIL_VALUES_MAX;
    for (size_t i = 0; holds && i < SAMPLED_INDICES; i++) {
        enum codec codec = model->sampled_codecs[i];
        float value = after->values[i];
        if ((!(is_exact && has_mean) && value == before->values[i]) ||
            (has_mean && is_a_mean(&contributors, i, value, is_exact, hops * tolerance_of(codec, &contributors, i))))
            continue;
        holds = (has_mean && is_8bit(codec) && ++in_tails <= in_tails_max &&
                 is_a_mean(&contributors, i, value, is_exact, TAIL_TOLERANCE)) ||
                FAIL(error, "a %s step turned %.7g into %.7g, which is %s the %zu members that count in it",
                     STATUSES[report->status], before->values[i], value,
                     is_exact ? "not the mean of" : "no mean of some of", contributors.count);
    }
    free(contributors.samples);
    return holds;
}

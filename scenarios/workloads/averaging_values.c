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

void model_init(struct model *model, struct run *run)
{
    const struct averaging_params *params = run->scenario->params;
    *model = (struct model){.normals = draw_normals(run->scenario->seed),
                            .seed = run->scenario->seed,
                            .peer_count = params->num_peers,
                            .is_layered = params->num_parameters == UNSET_COUNT,
                            .shadow = run->env->shadow_payloads,
                            .codec = (enum codec)params->compression,
                            .queue = run->env->gpu ? device_queue_open(run->env->gpu) : NULL,
                            .run = run};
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

struct averager *model_start_averager(const struct model *model, uint32_t peer, struct dht *dht,
                                      const struct averager_options *options)
{
    struct tensor *tensors = duplicate(model->tensors.items, model->tensors.count * sizeof *tensors);
    struct averager_options placed = *options;
    placed.on_device = model->queue != NULL;
    struct averager *averager =
        allocate_tensors(model, tensors) ? averager_create(dht, &placed, tensors, model->tensors.count) : NULL;
    for (size_t i = 0; i < model->tensors.count; i++)
        payload_release(tensors[i].data);
    free(tensors);
    size_t count = 0;
    const struct part *parts = averager ? averager_parts(averager, &count) : NULL;
    for (size_t i = 0; i < count; i++)
        set_first_values(model, peer, &parts[i]);
    return averager;
}

void model_free_averager(const struct model *model, struct averager *averager)
{
    size_t count;
    if (averager && model->queue)
        device_release(model->queue->device, part_values(averager_parts(averager, &count)),
                       offset_on_gpu(model, model->tensors.count));
    averager_free(averager);
}

// Returns a pointer to the values. Values on a GPU are first copied to `scratch`.
static const float *read_values(const struct model *model, const struct part *part, size_t first, size_t count,
                                float *scratch)
{
    if (!model->queue)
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
    size_t count;
    const struct part *parts = averager_parts(averager, &count);
    for (size_t i = 0; i < SAMPLED_INDICES; i++) {
        const struct part *part = &parts[i * count / SAMPLED_INDICES];
        while (!isnan(constant_of(model, part->tensor)))
            part++;
        float copy;
        value_sample.values[i] = *read_values(model, part, i % MIN(part_value_count(part), SHADOW_PROBES), 1, &copy);
    }
    return value_sample;
}

static void mean_of_first_values(const struct model *model, size_t tensor, size_t first, double *mean, size_t count)
{
    float values[PIECE_VALUES];
    memset(mean, 0, count * sizeof *mean);
    for (uint64_t peer = 0; peer < model->peer_count; peer++) {
        generate(model, peer, tensor, first, values, count);
        for (size_t i = 0; i < count; i++)
            mean[i] += values[i];
    }
    for (size_t i = 0; i < count; i++)
        mean[i] /= (double)model->peer_count;
}

double model_max_error(const struct model *model, const struct averager *const *averagers, size_t count)
{
    size_t part_count = 0, any = 0;
    while (any < count && !averagers[any])
        any++;
    const struct part *parts = any < count ? averager_parts(averagers[any], &part_count) : NULL;
    double largest = parts ? 0 : NAN, mean[PIECE_VALUES];
    for (size_t index = 0; index < part_count; index++) {
        for (size_t offset = 0; offset < part_value_count(&parts[index]); offset += PIECE_VALUES) {
            size_t piece = MIN(part_value_count(&parts[index]) - offset, PIECE_VALUES);
            mean_of_first_values(model, parts[index].tensor, first_value_of(&parts[index]) + offset, mean, piece);
            for (size_t peer = any; peer < count; peer++) {
                float copy[PIECE_VALUES];
                const float *values =
                    averagers[peer]
                        ? read_values(model, &averager_parts(averagers[peer], &part_count)[index], offset, piece, copy)
                        : NULL;
                for (size_t i = 0; values && i < piece; i++)
                    largest = MAX(fabs(values[i] - mean[i]), largest);
            }
        }
    }
    return largest;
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

// The tolerances assume standard normal values. In the tails, the 8-bit codecs err by as much as the values differ.
static double tolerance_of(enum codec codec)
{
    return codec == CODEC_NONE ? 1e-5 : codec <= CODEC_FLOAT16 ? 1e-2 : 4;
}

static bool is_a_mean(const struct value_sample *members, size_t count, size_t sample_index, double value, bool of_all,
                      double tolerance)
{
    double sum = 0, least = INFINITY, most = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        sum += members[i].values[sample_index];
        least = MIN(least, members[i].values[sample_index]);
        most = MAX(most, members[i].values[sample_index]);
    }
    if (of_all)
        return fabs(value - sum / (double)count) <= tolerance;
    if (count > SUBSET_MEMBERS_MAX)
        return value >= least - tolerance && value <= most + tolerance;
    for (unsigned subset = 1; subset < 1U << count; subset++) {
        sum = 0;
        for (size_t i = 0; i < count; i++)
            sum += subset >> i & 1 ? members[i].values[sample_index] : 0;
        if (fabs(value - sum / __builtin_popcount(subset)) <= tolerance)
            return true;
    }
    return false;
}

bool model_check_step(const struct model *model, const struct value_sample *before, const struct value_sample *after,
                      const struct step_report *report, struct error *error)
{
    struct value_sample *members = NEW_ARRAY(struct value_sample, report->member_count);
    bool holds = true;
    size_t count = 0;
    for (size_t i = 0; holds && i < report->member_count; i++) {
        holds = value_sample_read(&members[count], report->members[i].user_data) ||
                FAIL(error, "the data that member %zu gathered did not arrive as they were sent", i);
        count += !report->members[i].is_stale; // a stale member has the weight 0
    }
    for (size_t i = 0; holds && i < SAMPLED_INDICES; i++) {
        bool is_full = report->status == STEP_FULL;
        holds = (!is_full && after->values[i] == before->values[i]) ||
                (report->status != STEP_FAILED &&
                 is_a_mean(members, count, i, after->values[i], is_full, tolerance_of(model->codec))) ||
                FAIL(error, "a %s step turned %.7g into %.7g, which is no mean of %s its %zu members",
                     is_full                          ? "full"
                     : report->status == STEP_PARTIAL ? "partial"
                                                      : "failed",
                     before->values[i], after->values[i], is_full ? "all" : "some of", report->member_count);
    }
    free(members);
    return holds;
}

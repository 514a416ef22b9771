#include "compute/host_training.h"

#include "compute/half.h"
#include "compute/tensor.h"
#include "compute/vectorize.h"

// The elements of a view with strides are packed this many at a time.
#define PIECE_VALUES 1024
#define MAGNITUDE_BITS 31

VECTORIZED static void widen(float *restrict values, const uint8_t *restrict bytes, enum element element, size_t count)
{
    if (element == ELEMENT_FLOAT32)
        memcpy(values, bytes, count * sizeof *values);
    else if (element == ELEMENT_FLOAT16)
        halves_to_floats(values, bytes, count);
    for (size_t i = 0; element == ELEMENT_BFLOAT16 && i < count; i++) {
        uint16_t upper;
        memcpy(&upper, bytes + i * sizeof upper, sizeof upper);
        memcpy(values + i, &(uint32_t){(uint32_t)upper << 16}, sizeof *values);
    }
    for (size_t i = 0; element == ELEMENT_FLOAT64 && i < count; i++) {
        double value;
        memcpy(&value, bytes + i * sizeof value, sizeof value);
        values[i] = (float)value;
    }
}

VECTORIZED static void narrow(uint8_t *restrict bytes, const float *restrict values, enum element element, size_t count)
{
    if (element == ELEMENT_FLOAT32)
        memcpy(bytes, values, count * sizeof *values);
    else if (element == ELEMENT_FLOAT16)
        halves_from_floats(bytes, values, count);
    else if (element == ELEMENT_BFLOAT16)
        bfloats_from_floats(bytes, values, count);
    for (size_t i = 0; element == ELEMENT_FLOAT64 && i < count; i++)
        memcpy(bytes + i * sizeof(double), &(double){values[i]}, sizeof(double));
}

static inline void copy_element(uint8_t *to, const uint8_t *from, size_t size)
{
    if (size == 2)
        memcpy(to, from, 2);
    else if (size == 4)
        memcpy(to, from, 4);
    else
        memcpy(to, from, 8);
}

// Copies elements between a view with strides and packed memory.
static void copy_strided(const struct view *view, size_t first, size_t count, uint8_t *packed, bool writes_view)
{
    size_t size = dtype_bytes((enum dtype)view->element), positions[VIEW_MAX_RANK], place = 0;
    for (unsigned axis = 0; axis < view->rank; first /= view->shape[axis++]) {
        positions[axis] = first % view->shape[axis];
        place += positions[axis] * view->strides[axis];
    }
    for (size_t i = 0; i < count; i++, packed += size) {
        uint8_t *element = (uint8_t *)view->data + place * size;
        copy_element(writes_view ? element : packed, writes_view ? packed : element, size);
        for (unsigned axis = 0; axis < view->rank; axis++) {
            place += view->strides[axis];
            if (++positions[axis] < view->shape[axis])
                break;
            place -= positions[axis] * view->strides[axis];
            positions[axis] = 0;
        }
    }
}

void host_convert(struct device_queue *queue, const struct convert *operation)
{
    (void)queue;
    const struct view *view = &operation->view;
    uint8_t packed[PIECE_VALUES * sizeof(double)];
    for (size_t done = 0, count; (count = MIN(operation->count - done, view->rank ? PIECE_VALUES : SIZE_MAX));
         done += count) {
        size_t first = operation->first + done;
        uint8_t *bytes = view->rank ? packed : (uint8_t *)view->data + first * dtype_bytes((enum dtype)view->element);
        if (operation->writes_view)
            narrow(bytes, operation->values + done, view->element, count);
        if (view->rank)
            copy_strided(view, first, count, packed, operation->writes_view);
        if (!operation->writes_view)
            widen(operation->values + done, bytes, view->element, count);
    }
}

// A block is computed whole before it is stored, so that the compiler need not care whether the arrays are the same.
VECTORIZED static void combine(struct combine pass)
{
    size_t i = 0;
    for (float block[SUM_LANES]; i + SUM_LANES <= pass.count; i += SUM_LANES) {
        for (size_t lane = 0; lane < SUM_LANES; lane++)
            block[lane] = pass.first_factor * pass.first[i + lane] + pass.second_factor * pass.second[i + lane];
        memcpy(pass.output + i, block, sizeof block);
    }
    for (; i < pass.count; i++)
        pass.output[i] = pass.first_factor * pass.first[i] + pass.second_factor * pass.second[i];
}

void host_combine(struct device_queue *queue, const struct combine *operation)
{
    (void)queue;
    combine(*operation);
}

// Without their signs, floats sort as their bits do.
VECTORIZED static void read_magnitudes(int32_t *restrict keys, const float *restrict values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        keys[i] = bits & INT32_MAX;
    }
}

VECTORIZED static unsigned count_above(const int32_t *keys, size_t count, int32_t limit)
{
    unsigned above = 0;
    for (size_t i = 0; i < count; i++)
        above += keys[i] > limit;
    return above;
}

static int32_t kth_largest(const int32_t *keys, size_t count, unsigned k)
{
    int32_t found = 0;
    for (int bit = MAGNITUDE_BITS - 1; bit >= 0; bit--)
        if (count_above(keys, count, (found | 1 << bit) - 1) >= k)
            found |= 1 << bit;
    return found;
}

// The keys are dealt into 2k groups. At least k of them reach the k-th largest of the groups' maxima, and as a rule not
// many more.
VECTORIZED static int32_t floor_of_top(const int32_t *restrict keys, size_t count, unsigned k)
{
    int32_t maxima[CHUNK_VALUES];
    size_t groups = MIN(2 * (size_t)k, count);
    memcpy(maxima, keys, groups * sizeof *keys);
    for (size_t first = groups; first + groups <= count; first += groups)
        for (size_t i = 0; i < groups; i++)
            maxima[i] = MAX(maxima[i], keys[first + i]);
    return kth_largest(maxima, groups, k);
}

static void keep_top(const struct top_k *operation, size_t number)
{
    const struct chunks *chunks = &operation->chunks;
    struct chunk chunk = chunk_at(chunks, number);
    unsigned k = MIN(chunks->k, chunk.size), candidate_count = 0;
    int32_t keys[CHUNK_VALUES];
    uint16_t candidates[CHUNK_VALUES];
    keys[0] = 0; // no chunk is empty, which the compiler cannot know
    for (unsigned first = 0; first < chunk.size; first += chunk.width)
        read_magnitudes(keys + first, operation->values + chunk_place(chunks, chunk, first), chunk.width);
    int32_t floor = floor_of_top(keys, chunk.size, k);
    for (unsigned i = 0; i < chunk.size; i++) {
        if (keys[i] >= floor) {
            candidates[candidate_count] = (uint16_t)i;
            keys[candidate_count++] = keys[i];
        }
    }
    int32_t least = kth_largest(keys, candidate_count, k);
    unsigned spare_ties = k - count_above(keys, candidate_count, least);
    for (size_t i = 0, entry = number * chunks->k; i < candidate_count; i++) {
        if (keys[i] < least || (keys[i] == least && spare_ties == 0))
            continue;
        spare_ties -= keys[i] == least;
        operation->indices[entry] = candidates[i];
        operation->kept[entry++] = operation->values[chunk_place(chunks, chunk, candidates[i])];
    }
}

void host_top_k(struct device_queue *queue, const struct top_k *operation)
{
    (void)queue;
    for (size_t number = 0; number < operation->chunks.count; number++)
        keep_top(operation, number);
}

void host_scatter(struct device_queue *queue, const struct scatter *operation)
{
    (void)queue;
    const struct chunks *chunks = &operation->chunks;
    for (size_t number = 0; number < chunks->count; number++) {
        struct chunk chunk = chunk_at(chunks, number);
        for (size_t entry = number * chunks->k, end = entry + MIN(chunks->k, chunk.size); entry < end; entry++)
            if (operation->indices[entry] < chunk.size)
                operation->values[chunk_place(chunks, chunk, operation->indices[entry])] +=
                    operation->factor * operation->addends[entry];
    }
}

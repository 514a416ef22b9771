// Averaging's arithmetic on a device, which must give the bits that the host gives.
#include "base/random.h"
#include "compute/parts.h"
#include "tests/support/emulated_gpu.h"

#include <math.h>

#define MEMBERS 5
#define OWN 1
#define NOT_FINITE 3

static struct error error;

// Its data lie in two slices that cut a value in half, as they may when they come from the network.
static struct tensor random_tensor(size_t count, enum codec codec, uint64_t seed, bool is_finite)
{
    uint8_t *bytes;
    struct tensor tensor = {DTYPE_FLOAT32, 1, {(uint32_t)count}, payload_allocate(count * sizeof(float), &bytes)};
    random_floats(&(struct random){seed}, (float *)(void *)bytes, count, 3);
    if (!is_finite) // at the end, the host has changed the part by the time it finds that
        memcpy(bytes + (codec % 2 ? 0 : count - 1) * sizeof(float), &(float){NAN}, sizeof(float));
    cr_assert(tensor_encode(&tensor, is_finite ? codec : CODEC_NONE));
    struct payload *whole = tensor.data;
    struct slice all = whole->slices[0];
    tensor.data = payload_with_slices(2, whole->size);
    tensor.data->slices[0] = (struct slice){block_retain(all.block), all.offset, 1};
    tensor.data->slices[1] = (struct slice){block_retain(all.block), all.offset + 1, all.size - 1};
    payload_release(whole);
    return tensor;
}

static void append_tensor(struct buffer *results, struct tensor tensor)
{
    buffer_print(results, "[%d]", tensor.data != NULL);
    if (tensor.data)
        buffer_append(results, payload_flatten(tensor.data, &test_arena));
    payload_release(tensor.data);
}

static bool is_finite_with(const struct part *part, struct device_queue *queue, const float *values)
{
    struct payload *payload = payload_copy_of(span_of(values, part->bytes.size));
    cr_assert(parts_write(part, 1, queue, payload, &error), "%s", error.message);
    payload_release(payload);
    return parts_are_finite(part, 1, queue);
}

// All that a part goes through in a step. Member 0 is silent.
static void go_through_step(const struct part *part, struct device_queue *queue, double weight, struct buffer *results)
{
    float *values = ARENA_ARRAY(&test_arena, float, part->count);
    random_floats(&(struct random){99}, values, part->count, 3);
    cr_assert(is_finite_with(part, queue, values));
    append_tensor(results, part_encode(part, queue));
    for (int is_mean = 0; is_mean <= 1; is_mean++) {
        struct contribution contributions[MEMBERS] = {0};
        for (size_t i = 1; i < MEMBERS; i++)
            contributions[i] = (struct contribution){
                i == OWN ? (struct tensor){0} : random_tensor(part->count, part->codec, i, is_mean || i != NOT_FINITE),
                weight * (double)i, i == OWN};
        if (is_mean)
            cr_expect_eq(part_reduce_to_mean(part, queue, contributions, MEMBERS), weight > 0);
        else
            part_reduce_to_deltas(part, queue, contributions, MEMBERS);
        for (size_t i = 0; i < MEMBERS; i++) {
            cr_expect_eq(contributions[i].is_bad, !is_mean && i == NOT_FINITE);
            if (weight > 0)
                append_tensor(results, contributions[i].tensor);
            else
                payload_release(contributions[i].tensor.data); // zeros, of either sign
        }
    }
    for (unsigned i = 0; i < 8; i++) {
        bool is_finite = i & 1;
        struct part_answer answer = {random_tensor(part->count, part->codec, 7 + i, is_finite), i & 2};
        cr_expect_eq(part_accepts(part, &answer), is_finite);
        cr_expect_eq(part_apply(part, queue, &answer, i & 4 ? 0.7F : 1), is_finite);
        payload_release(answer.tensor.data);
    }
    cr_assert(parts_read(part, 1, queue, values, &error));
    buffer_append(results, span_of(values, part->bytes.size));
    values[part->count - 1] = INFINITY;
    cr_assert(!is_finite_with(part, queue, values));
}

static void check_against_host(struct device *device)
{
    static const size_t COUNTS[] = {4, 1023, 2052};
    struct device_queue *queue = device_queue_open(device);
    struct part_device state = {0};
    for (size_t i = 0; i < COUNT_OF(COUNTS) * CODEC_COUNT * 2; i++) {
        size_t count = COUNTS[i % COUNT_OF(COUNTS)], offset = i % 4 == 3 ? sizeof(float) : 0;
        size_t bytes = count * sizeof(float);
        enum codec codec = (enum codec)(i / COUNT_OF(COUNTS) % CODEC_COUNT);
        double weight = i < COUNT_OF(COUNTS) * CODEC_COUNT ? 0.3 : 0;
        struct block on_host = {1, .data = ARENA_ARRAY(&test_arena, uint8_t, bytes)};
        struct block on_device = {1, .data = device_allocate(device, offset + bytes, &error)};
        struct buffer expected = {0}, got = {0};
        go_through_step(&(struct part){count, {&on_host, 0, bytes}, .codec = codec}, NULL, weight, &expected);
        go_through_step(&(struct part){count, {&on_device, offset, bytes}, .device = &state, codec}, queue, weight,
                        &got);
        cr_expect(span_equal(buffer_span(&got), buffer_span(&expected)), "%zu values, codec %d", count, codec);
        cr_assert_not(state.has_failed, "%s", state.failure.message);
        device_release(device, on_device.data, offset + bytes);
        buffer_free(&expected);
        buffer_free(&got);
    }
    device_queue_close(queue);
    device_close(device);
}

Test(parts, a_mean_replaces_a_part_only_if_all_is_finite)
{
    enum {
        COUNT = 2052
    };
    float values[COUNT] = {0};
    struct part part = {COUNT, {&(struct block){1, .data = (uint8_t *)values}, 0, sizeof values}};
    for (int is_finite = 0; is_finite <= 1; is_finite++) {
        struct contribution contributions[] = {{.weight = 0, .is_own = true},
                                               {random_tensor(COUNT, CODEC_NONE, 1, is_finite), 2}};
        struct buffer sent = {0};
        memset(values, 0, sizeof values);
        buffer_append(&sent, payload_flatten(contributions[1].tensor.data, &test_arena));
        cr_assert_eq(part_reduce_to_mean(&part, NULL, contributions, 2), is_finite);
        cr_assert(values[0] == 0 && (contributions[0].tensor.data != NULL) == is_finite);
        payload_release(contributions[0].tensor.data);
        cr_assert(span_equal(payload_flatten(contributions[1].tensor.data, &test_arena), buffer_span(&sent)));
        cr_assert_eq(part_apply(&part, NULL, &(struct part_answer){contributions[1].tensor, true}, 1), is_finite);
        cr_assert(is_finite ? span_equal(span_of(values, sizeof values), buffer_span(&sent))
                            : floats_are_finite(values, COUNT));
        payload_release(contributions[1].tensor.data);
        buffer_free(&sent);
    }
}

Test(parts, a_value_that_is_not_finite_is_found_at_every_place)
{
    float values[131] = {0}, copy[COUNT_OF(values)] = {0};
    struct part part = {COUNT_OF(copy), {&(struct block){1, .data = (uint8_t *)copy}, 0, sizeof copy}};
    for (size_t i = 0; i < COUNT_OF(values); values[i++] = 0) {
        values[i] = i % 2 ? NAN : -INFINITY;
        struct contribution both[] = {
            {.weight = 1, .is_own = true},
            {{DTYPE_FLOAT32, 1, {COUNT_OF(values)}, payload_copy_of(span_of(values, sizeof values))}}};
        struct part_answer mean = {both[1].tensor, true}, delta = {both[1].tensor};
        cr_assert(!floats_are_finite(values, COUNT_OF(values)) && !part_accepts(&part, &mean) &&
                      !part_apply(&part, NULL, &mean, 1) && !part_apply(&part, NULL, &mean, 0.5F) &&
                      !part_apply(&part, NULL, &delta, 1) && !part_reduce_to_mean(&part, NULL, both, 2),
                  "value %zu", i);
        part_reduce_to_deltas(&part, NULL, both, 2);
        cr_assert(both[1].is_bad && floats_are_finite(copy, COUNT_OF(copy)), "value %zu", i);
        payload_release(both[0].tensor.data);
    }
}

Test(parts, an_emulated_gpu_gives_the_hosts_bits_with_every_codec)
{
    check_against_host(emulated_gpu_open());
}

Test(parts, a_gpu_gives_the_hosts_bits_with_every_codec)
{
    check_against_host(hardware_gpu_open());
}

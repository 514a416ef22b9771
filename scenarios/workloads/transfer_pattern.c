#include "scenarios/workloads/transfer_pattern.h"

#include <stdlib.h>

#define WORD_BYTES sizeof(uint64_t)
#define STAMP_PARTS 3
#define WORDS_AT_ONCE 512
// Device memory is filled and checked through a host buffer of this size.
#define WINDOW_BYTES (4 * MIB)
#define SEED_BYTES (64 * KIB)
// A core fills this many bytes in the time that it takes to hand the job to another thread.
#define BRIEF_FILL_BYTES (1 * MIB)

// `offset` is a multiple of WORD_BYTES.
static void write_pattern(uint8_t *bytes, uint64_t serial, size_t offset, size_t size)
{
    const uint64_t step = 0x9e3779b97f4a7c15;
    uint64_t word = hash_word(serial + 1) + offset / WORD_BYTES * step;
    size_t done = 0;
    for (; done + WORD_BYTES <= size; done += WORD_BYTES, word += step)
        memcpy(bytes + done, &word, WORD_BYTES);
    memcpy(bytes + done, &word, size - done);
}

static bool check_pattern(struct pattern_job *pattern_job, const uint8_t *bytes, size_t offset, size_t size)
{
    uint8_t expected[WORDS_AT_ONCE * WORD_BYTES];
    for (size_t done = 0; done < size; done += sizeof expected) {
        size_t step = MIN(size - done, sizeof expected), wrong = 0;
        write_pattern(expected, pattern_job->serial, offset + done, step);
        if (memcmp(expected, bytes + done, step) == 0)
            continue;
        while (wrong < step - 1 && expected[wrong] == bytes[done + wrong])
            wrong++;
        return FAIL(&pattern_job->error, "byte %zu of %zu is not what was sent", offset + done + wrong,
                    pattern_job->region->size);
    }
    return true;
}

struct stamp {
    size_t offsets[STAMP_PARTS], sizes[STAMP_PARTS];
    uint8_t bytes[STAMP_PARTS][2 * WORD_BYTES];
};

static struct stamp stamp_of(size_t size)
{
    struct stamp stamp = {.offsets = {0, size / 2, size - MIN(size, WORD_BYTES)}};
    for (size_t i = 0; i < STAMP_PARTS; i++) {
        size_t end = MIN(stamp.offsets[i] + WORD_BYTES, size);
        stamp.offsets[i] -= stamp.offsets[i] % WORD_BYTES;
        stamp.sizes[i] = end - stamp.offsets[i];
    }
    return stamp;
}

static void put(struct region *region, struct device_queue *queue, size_t offset, const uint8_t *bytes, size_t size)
{
    if (queue)
        queue->device->ops->upload(queue, region->device_memory + offset, bytes, size);
    else
        memcpy(region->block->data + offset, bytes, size);
}

static bool finish(struct pattern_job *pattern_job, struct device_queue *queue)
{
    return !queue || queue->device->ops->finish(queue, &pattern_job->error);
}

static void fill_every_byte(struct pattern_job *pattern_job, struct device_queue *queue)
{
    struct region *region = pattern_job->region;
    if (!queue) {
        write_pattern(region->block->data, pattern_job->serial, 0, region->size);
        return;
    }
    uint8_t *window = allocate(MIN(region->size, WINDOW_BYTES));
    for (size_t offset = 0; offset < region->size; offset += WINDOW_BYTES) {
        size_t size = MIN(region->size - offset, WINDOW_BYTES);
        write_pattern(window, pattern_job->serial, offset, size);
        put(region, queue, offset, window, size);
    }
    free(window);
}

// On a device, it uploads a few ones and doubles them by copying until the region is full.
static void fill_with_ones(struct region *region, struct device_queue *queue)
{
    if (!queue) {
        memset(region->block->data, 1, region->size);
        return;
    }
    uint8_t ones[SEED_BYTES];
    size_t filled = MIN(region->size, sizeof ones);
    put(region, queue, 0, memset(ones, 1, filled), filled);
    for (; filled < region->size; filled *= 2)
        queue->device->ops->copy(queue, region->device_memory + filled, region->device_memory,
                                 MIN(filled, region->size - filled));
}

static void write_probes(float probes[SHADOW_PROBES], uint64_t serial)
{
    random_floats(&(struct random){serial}, probes, SHADOW_PROBES, 1);
}

static void run_fill(struct job *job, struct device_queue *queue)
{
    struct pattern_job *pattern_job = CONTAINER_OF(job, struct pattern_job, job);
    struct region *region = pattern_job->region;
    if (region->memory.contents == TENSOR_CONTENTS_SHADOW) {
        float probes[SHADOW_PROBES];
        write_probes(probes, pattern_job->serial);
        tensor_memory_adopt(&region->memory, block_shadow(region->size, probes));
    } else if (pattern_job->every_byte) {
        fill_every_byte(pattern_job, queue);
    } else {
        fill_with_ones(region, queue);
        struct stamp stamp = stamp_of(region->size);
        for (size_t i = 0; i < STAMP_PARTS; i++) {
            write_pattern(stamp.bytes[i], pattern_job->serial, stamp.offsets[i], stamp.sizes[i]);
            put(region, queue, stamp.offsets[i], stamp.bytes[i], stamp.sizes[i]);
        }
    }
    pattern_job->succeeded = finish(pattern_job, queue);
}

static bool check_every_byte(struct pattern_job *pattern_job, struct device_queue *queue)
{
    const struct region *region = pattern_job->region;
    if (!queue)
        return check_pattern(pattern_job, region->block->data, 0, region->size);
    uint8_t *window = allocate(MIN(region->size, WINDOW_BYTES));
    bool intact = true;
    for (size_t offset = 0; intact && offset < region->size; offset += WINDOW_BYTES) {
        size_t size = MIN(region->size - offset, WINDOW_BYTES);
        queue->device->ops->download(queue, window, region->device_memory + offset, size);
        intact = finish(pattern_job, queue) && check_pattern(pattern_job, window, offset, size);
    }
    free(window);
    return intact;
}

static bool check_and_wipe_stamp(struct pattern_job *pattern_job, struct device_queue *queue)
{
    static const uint8_t ZEROS[2 * WORD_BYTES];
    struct region *region = pattern_job->region;
    struct stamp stamp = stamp_of(region->size);
    for (size_t i = 0; i < STAMP_PARTS; i++) {
        if (queue)
            queue->device->ops->download(queue, stamp.bytes[i], region->device_memory + stamp.offsets[i],
                                         stamp.sizes[i]);
        else
            memcpy(stamp.bytes[i], region->block->data + stamp.offsets[i], stamp.sizes[i]);
    }
    for (size_t i = 0; i < STAMP_PARTS && region->pool; i++)
        put(region, queue, stamp.offsets[i], ZEROS, stamp.sizes[i]);
    bool intact = finish(pattern_job, queue);
    for (size_t i = 0; i < STAMP_PARTS && intact; i++)
        intact = check_pattern(pattern_job, stamp.bytes[i], stamp.offsets[i], stamp.sizes[i]);
    return intact;
}

static bool check_probes(struct pattern_job *pattern_job)
{
    float probes[SHADOW_PROBES];
    write_probes(probes, pattern_job->serial);
    for (size_t i = 0; i < SHADOW_PROBES; i++)
        if (probes[i] != pattern_job->region->memory.block->probes[i])
            return FAIL(&pattern_job->error, "the shadow is not the one that was sent");
    return true;
}

static void run_check(struct job *job, struct device_queue *queue)
{
    struct pattern_job *pattern_job = CONTAINER_OF(job, struct pattern_job, job);
    pattern_job->succeeded = pattern_job->region->memory.contents == TENSOR_CONTENTS_SHADOW
                                 ? check_probes(pattern_job)
                                 : (!pattern_job->every_byte || check_every_byte(pattern_job, queue)) &&
                                       check_and_wipe_stamp(pattern_job, queue);
}

static void on_done(struct job *job, enum failure failure)
{
    struct pattern_job *pattern_job = CONTAINER_OF(job, struct pattern_job, job);
    pattern_job->done(pattern_job, failure                  ? outcome_of(failure).detail
                                   : pattern_job->succeeded ? NULL
                                                            : pattern_job->error.message);
}

static void start(struct world *world, struct pattern_job *pattern_job,
                  void (*run)(struct job *, struct device_queue *), const char *name, size_t bytes)
{
    bool on_device = pattern_job->region->on_device;
    pattern_job->job = (struct job){.run = run,
                                    .done = on_done,
                                    .name = name,
                                    .on_device = on_device,
                                    .is_brief = !on_device && bytes <= BRIEF_FILL_BYTES,
                                    .bytes = (double)bytes};
    world_compute(world, &pattern_job->job);
}

void pattern_fill(struct world *world, struct pattern_job *pattern_job)
{
    start(world, pattern_job, run_fill, "fill", pattern_job->region->size);
}

void pattern_check(struct world *world, struct pattern_job *pattern_job)
{
    start(world, pattern_job, run_check, "check", pattern_job->every_byte ? pattern_job->region->size : 0);
}

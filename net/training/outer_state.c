#include "net/training/outer_state.h"

#include "compute/device.h"

#include <stdlib.h>

// Keeps every array fit for a device's wide loads.
#define ALIGNMENT_BYTES 256

// Deals out memory. A first pass without any only counts it.
struct layout {
    uint8_t *base;
    size_t size;
};

static void *take(struct layout *layout, size_t bytes)
{
    size_t offset = layout->size;
    layout->size += round_up(bytes, ALIGNMENT_BYTES);
    return layout->base ? layout->base + offset : NULL;
}

static size_t message_bytes_of(const struct outer_entry *entry, size_t message)
{
    struct chunks chunks = outer_message_chunks(&entry->chunks, message);
    return sparse_message_bytes(&chunks);
}

static bool has_momenta(const struct outer_state *state, const struct outer_entry *entry)
{
    const struct diloco_options *options = state->options;
    return entry->is_trained && !entry->is_sparse && !entry->given.is_buffer &&
           (options->outer_momentum > 0 || options->takes_adam);
}

static bool has_second_moments(const struct outer_state *state, const struct outer_entry *entry)
{
    return has_momenta(state, entry) && state->options->takes_adam;
}

// While training waits, the pseudo-gradients are computed as they are sent, and need no memory.
static bool has_deltas(const struct outer_state *state, const struct outer_entry *entry)
{
    return !entry->is_sparse && (state->options->delay_steps > 0 || entry->codec != CODEC_NONE);
}

static void lay_out_entry(const struct outer_state *state, struct outer_entry *entry, struct layout *arrays,
                          struct layout *host)
{
    struct outer_tensor *tensor = &entry->tensor;
    size_t bytes = entry->count * sizeof(float), message_bytes = 0;
    if (!entry->is_trained) {
        entry->host_bytes = take(host, tensor_bytes(&entry->given.layout));
        return;
    }
    tensor->weights = take(arrays, bytes);
    tensor->momenta = has_momenta(state, entry) ? take(arrays, bytes) : NULL;
    tensor->second_moments = has_second_moments(state, entry) ? take(arrays, bytes) : NULL;
    tensor->errors = entry->is_sparse ? take(arrays, bytes) : NULL;
    tensor->residues = entry->codec != CODEC_NONE ? take(host, bytes) : NULL;
    for (size_t message = 0; entry->is_sparse && message < outer_message_count(&entry->chunks); message++)
        message_bytes += message_bytes_of(entry, message);
    entry->host_bytes = take(host, message_bytes);
}

// One fragment travels at a time, so all share the memory for their pseudo-gradients.
static void lay_out(struct outer_state *state, struct layout *arrays, struct layout *host)
{
    for (size_t i = 0; i < state->entry_count; i++)
        if (!state->entries[i].given.is_shadow)
            lay_out_entry(state, &state->entries[i], arrays, host);
    struct layout *deltas = NEW_ARRAY(struct layout, state->options->fragment_count);
    size_t end = arrays->size;
    for (size_t i = 0; i < state->options->fragment_count; i++)
        deltas[i] = *arrays;
    for (struct outer_entry *entry = state->entries; entry < state->entries + state->entry_count; entry++) {
        if (!entry->is_trained || entry->given.is_shadow || !has_deltas(state, entry))
            continue;
        entry->tensor.deltas = take(&deltas[entry->given.fragment], entry->count * sizeof(float));
        end = MAX(end, deltas[entry->given.fragment].size);
    }
    arrays->size = end;
    free(deltas);
}

static bool allocate_memory(struct outer_state *state, struct error *error)
{
    struct device *device = state->options->device;
    struct layout arrays = {0}, host = {0};
    lay_out(state, &arrays, &host);
    state->array_bytes = MAX(arrays.size, ALIGNMENT_BYTES);
    state->host_memory = block_try_map(MAX(host.size, 1));
    state->array_memory = device ? NULL : block_try_map(state->array_bytes);
    if (!state->host_memory || (!device && !state->array_memory))
        return FAIL(error, "there is no memory for the outer optimizer's %s",
                    unit_format(UNIT_BYTES, (double)(host.size + (device ? 0 : arrays.size))).text);
    state->arrays = device ? device_allocate(device, state->array_bytes, error) : state->array_memory->data;
    if (!state->arrays)
        return FAIL_WITHIN(error, "the outer optimizer");
    lay_out(state, &(struct layout){state->arrays}, &(struct layout){state->host_memory->data});
    return true;
}

// `data` is NULL for a shadow.
static struct tensor tensor_over(struct tensor layout, void *data)
{
    layout.data = data ? payload_of_block(block_borrow(data), tensor_bytes(&layout)) : NULL;
    return layout;
}

static struct tensor floats_like(const struct outer_entry *entry, float *data)
{
    struct tensor layout = entry->given.layout;
    layout.dtype = DTYPE_FLOAT32;
    return tensor_over(layout, data);
}

static void share(struct outer_state *state, const struct outer_entry *entry, float *array)
{
    *ARRAY_APPEND(state->shared) = floats_like(entry, array);
    *ARRAY_APPEND(state->shared_fragments) = entry->given.fragment;
}

static void list_shared(struct outer_state *state)
{
    for (const struct outer_entry *entry = state->entries; entry < state->entries + state->entry_count; entry++) {
        if (entry->is_trained)
            share(state, entry, entry->tensor.weights);
        else
            *ARRAY_APPEND(state->carried) = tensor_over(entry->given.layout, entry->host_bytes);
        if (has_momenta(state, entry))
            share(state, entry, entry->tensor.momenta);
        if (has_second_moments(state, entry))
            share(state, entry, entry->tensor.second_moments);
    }
}

struct set_plan {
    ARRAY(struct tensor) tensors;
    ARRAY(struct part_traits) traits;
    ARRAY(enum codec) codecs;
};

static void add_exchanged(struct fragment *fragment, struct set_plan *plan, struct exchanged_tensor exchanged,
                          struct tensor tensor, struct part_traits traits)
{
    *ARRAY_APPEND(fragment->tensors) = exchanged;
    *ARRAY_APPEND(plan->tensors) = tensor;
    *ARRAY_APPEND(plan->traits) = traits;
    *ARRAY_APPEND(plan->codecs) = exchanged.entry->codec;
}

static void add_entry(struct fragment *fragment, struct set_plan *plan, const struct outer_entry *entry)
{
    const struct outer_tensor *tensor = &entry->tensor;
    if (!entry->is_sparse) {
        struct part_traits traits = tensor->deltas || entry->given.is_shadow
                                        ? (struct part_traits){.residues = tensor->residues}
                                        : (struct part_traits){tensor->model, tensor->weights};
        add_exchanged(fragment, plan, (struct exchanged_tensor){entry},
                      floats_like(entry, tensor->deltas ? tensor->deltas : tensor->weights), traits);
        return;
    }
    for (size_t message = 0, offset = 0; message < outer_message_count(&entry->chunks); message++) {
        size_t bytes = message_bytes_of(entry, message);
        struct tensor words = {DTYPE_FLOAT32, 1, {(uint32_t)(bytes / sizeof(float))}};
        add_exchanged(fragment, plan, (struct exchanged_tensor){entry, message},
                      tensor_over(words, entry->given.is_shadow ? NULL : entry->host_bytes + offset),
                      (struct part_traits){.is_gathered = true});
        offset += bytes;
    }
}

static bool init_fragment(struct outer_state *state, unsigned index, struct error *error)
{
    const struct diloco_options *options = state->options;
    struct fragment *fragment = &state->fragments[index];
    struct set_plan plan = {0};
    for (const struct outer_entry *entry = state->entries; entry < state->entries + state->entry_count; entry++)
        if (entry->is_trained && entry->given.fragment == index && entry->count > 0)
            add_entry(fragment, &plan, entry);
    if (plan.tensors.count)
        tensor_set_init(&fragment->set, plan.tensors.items, plan.tensors.count,
                        (struct part_layout){options->averager.part_bytes, options->averager.codec, plan.codecs.items,
                                             .traits = plan.traits.items},
                        options->device != NULL);
    fragment->weight = 1;
    for (size_t i = 0; i < plan.tensors.count; i++)
        payload_release(plan.tensors.items[i].data);
    free(plan.tensors.items);
    free(plan.traits.items);
    free(plan.codecs.items);
    return fragment->tensors.count ||
           FAIL(error, "fragment %u of %u has no values; take fewer fragments", index, options->fragment_count);
}

static struct outer_entry entry_of(const struct diloco_options *options, const struct model_tensor *given)
{
    struct outer_entry entry = {
        *given, {given->view}, tensor_count(&given->layout), .is_trained = given->layout.dtype <= DTYPE_FLOAT64};
    bool is_compressed = entry.is_trained && !given->is_buffer;
    bool is_spared =
        options->averager.codec > CODEC_FLOAT16 && entry.count <= SMALL_TENSOR_VALUES && !options->compresses_small;
    entry.is_sparse = is_compressed && options->top_k;
    entry.codec = is_compressed && !entry.is_sparse && !is_spared ? options->averager.codec : CODEC_NONE;
    entry.chunks = sparse_chunks_of(&given->layout, options->top_k);
    return entry;
}

bool outer_state_init(struct outer_state *state, struct world *world, const struct diloco_options *options,
                      const struct model_tensor *tensors, size_t count, struct error *error)
{
    *state = (struct outer_state){world, options, NEW_ARRAY(struct outer_entry, count), count,
                                  .fragments = NEW_ARRAY(struct fragment, options->fragment_count)};
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].fragment >= options->fragment_count)
            return FAIL(error, "tensor %zu is in fragment %u, and there are %u", i, tensors[i].fragment,
                        options->fragment_count);
        state->entries[i] = entry_of(options, &tensors[i]);
        state->entries[i].first_value = state->value_count;
        state->value_count += state->entries[i].is_trained && !tensors[i].is_shadow ? state->entries[i].count : 0;
    }
    if (!allocate_memory(state, error))
        return false;
    list_shared(state);
    for (unsigned i = 0; i < options->fragment_count; i++)
        if (!init_fragment(state, i, error))
            return false;
    return true;
}

float *outer_entry_array(const struct outer_entry *entry, enum outer_array array)
{
    const struct outer_tensor *tensor = &entry->tensor;
    return array == OUTER_WEIGHTS   ? tensor->weights
           : array == OUTER_MOMENTA ? tensor->momenta
           : tensor->errors         ? tensor->errors
                                    : tensor->residues;
}

void outer_state_release_memory(struct outer_state *state)
{
    if (state->options->device && state->arrays)
        device_release(state->options->device, state->arrays, state->array_bytes);
    block_release(state->array_memory);
    block_release(state->host_memory);
    state->array_memory = state->host_memory = NULL;
    state->arrays = NULL;
}

void outer_state_free(struct outer_state *state)
{
    outer_state_release_memory(state);
    for (unsigned i = 0; i < state->options->fragment_count; i++) {
        tensor_set_free(&state->fragments[i].set);
        free(state->fragments[i].tensors.items);
    }
    for (size_t i = 0; i < state->shared.count; i++)
        payload_release(state->shared.items[i].data);
    for (size_t i = 0; i < state->carried.count; i++)
        payload_release(state->carried.items[i].data);
    free(state->shared.items);
    free(state->shared_fragments.items);
    free(state->carried.items);
    free(state->fragments);
    free(state->entries);
}

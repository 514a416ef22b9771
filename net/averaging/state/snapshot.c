#include "net/averaging/state/snapshot.h"

#include "net/wire/proto.h"
#include "net/wire/state.pb-c.h"

#include <stdlib.h>

// A state is cut into about this many pieces, so that many sources can share it evenly.
#define PIECES_WANTED 512
#define PIECE_MIN_BYTES (16 * KIB)
#define PIECE_USUAL_BYTES (2 * MIB)
#define PIECE_MAX_BYTES (4 * MIB)
#define MANIFEST_MAX_BYTES (STREAM_MESSAGE_MAX_BYTES - 128 * KIB)

void local_state_add_averaged(struct local_state *state, const struct averaging_context *context)
{
    state->averaged_count = context->tensors.tensor_count;
    for (size_t i = 0; i < state->averaged_count; i++) {
        *ARRAY_APPEND(state->tensors) = context->tensors.tensors[i];
        state->tensors.items[i].data = NULL;
    }
}

void local_state_add(struct local_state *state, const struct tensor *tensors, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        *ARRAY_APPEND(state->tensors) = tensors[i];
        if (tensors[i].data)
            payload_retain(tensors[i].data);
    }
}

struct local_state local_state_share(const struct local_state *state)
{
    struct local_state copy = {.averaged_count = state->averaged_count};
    local_state_add(&copy, state->tensors.items, state->tensors.count);
    buffer_append(&copy.metadata, buffer_span(&state->metadata));
    return copy;
}

void local_state_clear(struct local_state *state)
{
    for (size_t i = 0; i < state->tensors.count; i++)
        payload_release(state->tensors.items[i].data);
    free(state->tensors.items);
    buffer_free(&state->metadata);
    *state = (struct local_state){0};
}

static struct snapshot *create(size_t tensor_count, size_t averaged_count, struct span metadata)
{
    struct snapshot *snapshot = NEW(struct snapshot);
    *snapshot = (struct snapshot){1, .tensor_count = tensor_count, .averaged_count = averaged_count};
    snapshot->tensors = ARENA_ARRAY(&snapshot->arena, struct tensor, tensor_count);
    snapshot->first_pieces = ARENA_ARRAY(&snapshot->arena, size_t, tensor_count + 1);
    snapshot->metadata = arena_copy(&snapshot->arena, metadata);
    return snapshot;
}

// False if that makes too many pieces.
static bool cut(struct snapshot *snapshot, const size_t *piece_bytes)
{
    size_t count = 0;
    for (size_t i = 0; i < snapshot->tensor_count; i++) {
        size_t bytes = tensor_bytes(&snapshot->tensors[i]);
        if (bytes / piece_bytes[i] > PIECES_MAX || (count += divide_up(bytes, piece_bytes[i])) > PIECES_MAX)
            return false;
        snapshot->first_pieces[i + 1] = count;
        snapshot->missing_bytes += bytes;
    }
    snapshot->pieces = ARENA_ARRAY(&snapshot->arena, struct piece, count);
    snapshot->data = ARENA_ARRAY(&snapshot->arena, struct payload *, count);
    snapshot->held = ARENA_ARRAY(&snapshot->arena, uint32_t, count);
    for (size_t i = 0; i < snapshot->tensor_count; i++)
        for (size_t offset = 0, bytes = tensor_bytes(&snapshot->tensors[i]); offset < bytes; offset += piece_bytes[i])
            snapshot->pieces[snapshot->piece_count++] = (struct piece){i, offset, MIN(piece_bytes[i], bytes - offset)};
    return true;
}

// The pieces of an averaged tensor keep to the borders of its parts where they can.
static size_t choose_piece_bytes(size_t part_bytes, size_t state_bytes)
{
    size_t bytes = part_bytes, most = MIN(MAX(state_bytes / PIECES_WANTED, PIECE_MIN_BYTES), PIECE_USUAL_BYTES);
    while (bytes > most && bytes % (2 * sizeof(float)) == 0)
        bytes /= 2;
    bytes = bytes == 0 || bytes > PIECE_MAX_BYTES ? PIECE_USUAL_BYTES : bytes;
    while (state_bytes / bytes > PIECES_MAX / 2 && 2 * bytes <= PIECE_MAX_BYTES)
        bytes *= 2;
    return bytes;
}

struct snapshot *snapshot_plan(const struct local_state *state, const struct averaging_context *context,
                               struct error *error)
{
    struct snapshot *snapshot = create(state->tensors.count, state->averaged_count, buffer_span(&state->metadata));
    size_t *piece_bytes = ARENA_ARRAY(&snapshot->arena, size_t, state->tensors.count), state_bytes = 0;
    for (size_t i = 0; i < state->tensors.count; i++)
        state_bytes += tensor_bytes(&state->tensors.items[i]);
    for (size_t i = 0; i < state->tensors.count; i++) {
        snapshot->tensors[i] = state->tensors.items[i];
        snapshot->tensors[i].data = NULL;
        size_t part_values = i < state->averaged_count ? tensor_set_part_values(&context->tensors, i) : SIZE_MAX;
        bool has_borders = part_values < tensor_count(&snapshot->tensors[i]);
        piece_bytes[i] = choose_piece_bytes(has_borders ? part_values * sizeof(float) : MIB, state_bytes);
    }
    if (state->tensors.count <= STATE_TENSORS_MAX && cut(snapshot, piece_bytes))
        return snapshot;
    error_set(error, "its state has more than %d tensors or %d pieces", STATE_TENSORS_MAX, PIECES_MAX);
    snapshot_release(snapshot);
    return NULL;
}

bool snapshot_seal(struct snapshot *snapshot, struct error *error)
{
    struct arena arena = {0};
    Pb__StateManifest manifest = PB__STATE_MANIFEST__INIT;
    manifest.averaged_count = (uint32_t)snapshot->averaged_count;
    manifest.metadata = proto_bytes(snapshot->metadata);
    manifest.tensors = ARENA_ARRAY(&arena, Pb__StateTensor *, manifest.n_tensors = snapshot->tensor_count);
    for (size_t i = 0; i < snapshot->tensor_count; i++) {
        struct tensor *tensor = &snapshot->tensors[i];
        Pb__StateTensor *fields = manifest.tensors[i] = ARENA_ARRAY(&arena, Pb__StateTensor, 1);
        pb__state_tensor__init(fields);
        fields->dtype = tensor->dtype;
        fields->n_size = tensor->rank;
        fields->size = tensor->shape;
        fields->codec = tensor->codec;
        fields->is_wide = tensor->is_wide;
        bool has_several = snapshot->first_pieces[i + 1] > snapshot->first_pieces[i] + 1;
        fields->piece_bytes =
            (uint32_t)(has_several ? snapshot->pieces[snapshot->first_pieces[i]].size : PIECE_MAX_BYTES);
    }
    struct checksum *checksums = ARENA_ARRAY(&arena, struct checksum, snapshot->piece_count);
    for (size_t i = 0; i < snapshot->piece_count; i++)
        checksums[i] = snapshot->pieces[i].checksum;
    manifest.checksums = proto_bytes(span_of(checksums, snapshot->piece_count * sizeof *checksums));
    snapshot->manifest = proto_pack(&manifest.base);
    snapshot->digest = checksum_of(snapshot->manifest);
    arena_free(&arena);
    return snapshot->manifest->size <= MANIFEST_MAX_BYTES ||
           FAIL(error, "the metadata and the list of its state's tensors take more than %zu bytes",
                (size_t)MANIFEST_MAX_BYTES);
}

static bool read_tensor(struct tensor *tensor, const Pb__StateTensor *fields)
{
    if (fields->dtype >= DTYPE_COUNT || fields->codec >= CODEC_COUNT || fields->n_size > TENSOR_MAX_RANK ||
        (fields->codec && fields->dtype > DTYPE_FLOAT64) ||
        (fields->is_wide && (fields->dtype != DTYPE_BFLOAT16 || fields->codec)) || fields->piece_bytes == 0 ||
        fields->piece_bytes > PIECE_MAX_BYTES || fields->piece_bytes % sizeof(float))
        return false;
    *tensor = (struct tensor){(enum dtype)fields->dtype, (unsigned)fields->n_size, .codec = (enum codec)fields->codec,
                              .is_wide = fields->is_wide};
    for (unsigned axis = 0; axis < tensor->rank; axis++)
        tensor->shape[axis] = fields->size[axis];
    return true;
}

struct snapshot *snapshot_read(struct payload *manifest)
{
    struct arena arena = {0};
    const Pb__StateManifest *fields = proto_unpack_payload(&pb__state_manifest__descriptor, manifest, &arena);
    bool is_valid = fields && fields->n_tensors <= STATE_TENSORS_MAX && fields->averaged_count <= fields->n_tensors;
    struct snapshot *snapshot =
        is_valid ? create(fields->n_tensors, fields->averaged_count, proto_span(fields->metadata)) : NULL;
    size_t *piece_bytes = ARENA_ARRAY(&arena, size_t, is_valid ? fields->n_tensors : 0);
    for (size_t i = 0; is_valid && i < fields->n_tensors; i++) {
        is_valid = read_tensor(&snapshot->tensors[i], fields->tensors[i]);
        piece_bytes[i] = fields->tensors[i]->piece_bytes;
    }
    if (is_valid && cut(snapshot, piece_bytes) && fields->checksums.len == snapshot->piece_count * CHECKSUM_BYTES) {
        for (size_t i = 0; i < snapshot->piece_count; i++)
            memcpy(snapshot->pieces[i].checksum.bytes, fields->checksums.data + i * CHECKSUM_BYTES, CHECKSUM_BYTES);
        snapshot->manifest = payload_retain(manifest);
        snapshot->digest = checksum_of(manifest);
    } else {
        snapshot_release(snapshot);
        snapshot = NULL;
    }
    arena_free(&arena);
    return snapshot;
}

struct snapshot *snapshot_retain(struct snapshot *snapshot)
{
    snapshot->references++;
    return snapshot;
}

void snapshot_release(struct snapshot *snapshot)
{
    if (!snapshot || --snapshot->references > 0)
        return;
    for (size_t i = 0; i < snapshot->piece_count; i++)
        payload_release(snapshot->data[i]);
    payload_release(snapshot->manifest);
    arena_free(&snapshot->arena);
    free(snapshot);
}

void snapshot_put(struct snapshot *snapshot, size_t piece, struct payload *data)
{
    snapshot->data[piece] = data;
    snapshot->held[snapshot->held_count++] = (uint32_t)piece;
    snapshot->missing_bytes -= data->size;
}

void snapshot_reuse(struct snapshot *snapshot, const struct snapshot *other)
{
    for (size_t tensor = 0; tensor < MIN(snapshot->tensor_count, other->tensor_count); tensor++) {
        size_t own = snapshot->first_pieces[tensor], theirs = other->first_pieces[tensor];
        for (; own < snapshot->first_pieces[tensor + 1] && theirs < other->first_pieces[tensor + 1]; own++, theirs++)
            if (!snapshot->data[own] && other->data[theirs] &&
                snapshot->pieces[own].size == other->pieces[theirs].size &&
                checksum_equal(&snapshot->pieces[own].checksum, &other->pieces[theirs].checksum))
                snapshot_put(snapshot, own, payload_retain(other->data[theirs]));
    }
}

struct tensor snapshot_tensor(const struct snapshot *snapshot, size_t index)
{
    struct tensor tensor = snapshot->tensors[index];
    size_t first = snapshot->first_pieces[index];
    tensor.data = payload_join(snapshot->data + first, snapshot->first_pieces[index + 1] - first);
    return tensor;
}

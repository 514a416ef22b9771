// A snapshot: one state that no longer changes, as tensors that are cut into pieces with a checksum each. Its manifest
// is all of it but the pieces' bytes. Peers with the same bits write the same manifest, whose checksum is its digest.
#pragma once

#include "base/checksum.h"
#include "net/averaging/context.h"

#define PIECES_MAX 262144
#define STATE_TENSORS_MAX 65536

// A state that lies in this peer's memory.
struct local_state {
    ARRAY(struct tensor) tensors; // one without data stands for the averaged tensor of that index
    size_t averaged_count;        // of the first tensors; 0 if the owner has not said which they are
    struct buffer metadata;       // the owner's msgpack, or empty
};

struct piece {
    size_t tensor, offset, size; // in bytes of the tensor as it travels
    struct checksum checksum;
};

struct snapshot {
    unsigned references;
    struct tensor *tensors; // without data
    size_t *first_pieces;   // of each tensor, followed by the count of pieces
    size_t tensor_count, averaged_count;
    struct span metadata;
    struct piece *pieces;
    struct payload **data; // by piece; NULL while it is missing
    size_t piece_count, missing_bytes;
    uint32_t *held; // the pieces that it has, in the order in which they came
    size_t held_count;
    struct payload *manifest; // NULL until it is sealed
    struct checksum digest;
    struct arena arena;
};

// Adds the averaged tensors, as the first.
void local_state_add_averaged(struct local_state *state, const struct averaging_context *context);
// Retains the tensors' data.
void local_state_add(struct local_state *state, const struct tensor *tensors, size_t count);
struct local_state local_state_share(const struct local_state *state);
void local_state_clear(struct local_state *state);

// Lays out a snapshot that has no pieces yet. NULL if the state is too large.
struct snapshot *snapshot_plan(const struct local_state *state, const struct averaging_context *context,
                               struct error *error);
// Writes the manifest, once all checksums are set. False if it is too large for one message.
bool snapshot_seal(struct snapshot *snapshot, struct error *error);
// Gives a sealed snapshot without pieces, or NULL if the manifest is malformed.
struct snapshot *snapshot_read(struct payload *manifest);
struct snapshot *snapshot_retain(struct snapshot *snapshot);
void snapshot_release(struct snapshot *snapshot);

// Takes over the reference to a missing piece's data.
void snapshot_put(struct snapshot *snapshot, size_t piece, struct payload *data);
// Takes the missing pieces that the other has at the same place.
void snapshot_reuse(struct snapshot *snapshot, const struct snapshot *other);
// One tensor of a complete snapshot, with data that the caller releases.
struct tensor snapshot_tensor(const struct snapshot *snapshot, size_t index);

static inline bool snapshot_is_complete(const struct snapshot *snapshot)
{
    return snapshot->held_count == snapshot->piece_count;
}

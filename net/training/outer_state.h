// A DiLoCo peer's tensors: their memory, what travels of each fragment, and the jobs that pass over them. It is private
// to this folder. As with compute/tensor_set.h, only its two files know where the tensors are, or that they are
// shadows.
#pragma once

#include "compute/outer_step.h"
#include "net/training/diloco.h"

struct outer_entry {
    struct model_tensor given;
    struct outer_tensor tensor;
    size_t count, first_value; // the second among all trained tensors' values
    enum codec codec;
    bool is_trained, is_sparse;
    struct chunks chunks;
    uint8_t *host_bytes; // its messages if it is sparse, or the copy of it that downloads give if it is carried
};

// What one of the tensors that travel stands for.
struct exchanged_tensor {
    const struct outer_entry *entry;
    size_t message;
};

struct fragment {
    struct tensor_set set;
    ARRAY(struct exchanged_tensor) tensors;
    double weight; // in its last sync, to which its residues are scaled
};

struct outer_state {
    struct world *world;
    const struct diloco_options *options;
    struct outer_entry *entries;
    size_t entry_count, value_count;
    struct fragment *fragments;
    struct block *host_memory, *array_memory; // the second is NULL on a device
    uint8_t *arrays;
    size_t array_bytes;
    ARRAY(struct tensor) shared; // the weights and momenta, which an averager retains
    ARRAY(size_t) shared_fragments;
    ARRAY(struct tensor) carried;
};

enum pass_kind {
    PASS_READ_MODEL,  // makes it the first weights
    PASS_CAPTURE,     // takes a fragment's pseudo-gradients, and copies the carried tensors
    PASS_WITHDRAW,    // undoes that, as far as a later capture would count them twice
    PASS_MERGE,       // mixes a fragment's weights into the model
    PASS_WRITE_MODEL, // overwrites all of it, and forgets the errors
    PASS_SAVE,
    PASS_LOAD,
};

struct pass {
    enum pass_kind kind;
    unsigned fragment;
    uint64_t revision;
    double weight;                        // for PASS_CAPTURE
    struct diloco_checkpoint *checkpoint; // for the last two
    // `error` is NULL after success. The digest is that of the weights, after PASS_READ_MODEL.
    void (*done)(void *owner, uint64_t digest, const char *error);
    void *owner;
};

// The options must outlive the state, which must not move. Call outer_state_free after a failure too.
bool outer_state_init(struct outer_state *state, struct world *world, const struct diloco_options *options,
                      const struct model_tensor *tensors, size_t count, struct error *error);
// No job may touch the tensors any more.
void outer_state_release_memory(struct outer_state *state);
void outer_state_free(struct outer_state *state);
// NULL if the entry has no such array.
float *outer_entry_array(const struct outer_entry *entry, enum outer_array array);

// passes.c
void outer_state_pass(struct outer_state *state, const struct pass *pass);
// These two are those of struct exchange, for the fragment's sync that leads to that revision.
bool outer_state_apply(const struct outer_state *state, unsigned fragment, uint64_t revision, const struct part *part,
                       const struct part_answer *answer, const struct group_member *members, size_t member_count,
                       struct device_queue *queue);
double outer_state_applied_bytes(const struct outer_state *state, unsigned fragment, const struct part *part,
                                 size_t member_count);
// `parts` are those of the shared tensors, and the digest is the new state's.
void outer_state_end_sync(const struct outer_state *state, unsigned fragment, const struct part *parts, size_t count,
                          uint64_t digest);

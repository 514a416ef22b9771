// The arithmetic of DiLoCo and its successors, on one tensor. Call it only in jobs. `queue` is NULL for the host's
// memory, and else a queue of the device that holds the tensor. Each function returns false if that device fails or
// memory runs out.
#pragma once

#include "compute/sparse.h"

struct device_queue;

// The arrays are float32, and lie where the model does. One that the algorithm does not need is NULL.
struct outer_tensor {
    struct view model;
    float *weights; // as of the last outer step, and the same on all peers
    float *momenta, *second_moments;
    float *deltas;   // the pseudo-gradient: the weights minus the model
    float *errors;   // SparseLoCo: what has not been sent yet
    float *residues; // on the host: what a lossy codec has lost (struct part_traits)
};

// Adam if the tensor has second moments, Nesterov's momentum if it has only momenta, and else plain descent.
struct outer_rule {
    float rate, momentum;
    uint64_t step; // 1 for the first
};

// A run of a tensor's values. It should fit the cache, since most functions pass over it several times.
struct outer_range {
    const struct outer_tensor *tensor;
    size_t first, count;
    struct device_queue *queue;
};

// weights = model, with momenta of 0. Adds a hash of the range to `digest`.
bool outer_read_model(struct outer_range range, uint64_t *digest, struct error *error);
// model = mixing * model + (1 - mixing) * weights
bool outer_write_model(struct outer_range range, float mixing, struct error *error);
// Sets two of its arrays to 0. Either may be NULL.
bool outer_clear(struct outer_range range, float *one, float *other, struct error *error);
// Sets the errors and the residues to 0.
bool outer_forget(struct outer_range range, struct error *error);
// deltas = weights - model + residue_factor * residues
bool outer_take_deltas(struct outer_range range, float residue_factor, struct error *error);
// errors = decay * errors + factor * (weights - model)
bool outer_add_to_errors(struct outer_range range, float decay, float factor, struct error *error);
// Takes an outer step with the group's mean pseudo-gradient, which must have the range's size.
bool outer_descend(struct outer_range range, const struct outer_rule *rule, const struct tensor *mean,
                   struct error *error);
// Copies one of the tensor's arrays to or from the host's memory, where `host` stands for the range's first value.
bool outer_copy(struct outer_range range, float *array, float *host, bool to_host, struct error *error);

// The chunks of one of a tensor's messages, each of which has as many as fit a part.
struct chunks outer_message_chunks(const struct chunks *all, size_t message);
size_t outer_message_count(const struct chunks *all);
// Writes the messages with the largest errors, one after the other.
bool outer_compress(const struct outer_tensor *tensor, const struct chunks *all, struct device_queue *queue,
                    uint8_t *messages, struct error *error);
// array += factor * the message at that offset of the payload
bool outer_add_message(float *array, const struct chunks *chunks, const struct payload *messages, size_t offset,
                       float factor, struct device_queue *queue, struct error *error);

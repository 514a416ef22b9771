// The gating function of a mixture of experts, computed on the host, in a fixed order: hivemind's
// RemoteMixtureOfExperts and its Switch variant.
#pragma once

#include "base/error.h"
#include "base/random.h"
#include "compute/expert.h"

#define GRID_MAX_AXES 6

struct expert_grid {
    size_t axes;
    uint32_t sizes[GRID_MAX_AXES];
};

struct grid_cell {
    uint32_t at[GRID_MAX_AXES];
};

// Parses a grid such as "4x4" or "4,4".
bool grid_parse(struct expert_grid *grid, const char *text, struct error *error);
// Returns the number of the gate's outputs: one score for each index of each axis.
size_t grid_scores(const struct expert_grid *grid);
size_t grid_cells(const struct expert_grid *grid);

static inline bool grid_cells_equal(const struct grid_cell *a, const struct grid_cell *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

struct gate_spec {
    struct expert_grid grid;
    size_t width; // of the inputs and outputs
    bool is_switch;
    double jitter, grid_keep_rate,
        utilization_memory; // Switch only: hivemind's jitter_eps, grid_dropout and utilization_alpha
    uint64_t seed;
};

struct gate {
    struct gate_spec spec;
    // Each is the matrix [scores, width] and then the bias [scores].
    float *weights, *gradients, *first_moments, *second_moments;
    float *utilization; // [scores]
    uint64_t steps;
    struct random random;
};

// One expert that was chosen for one row.
struct route {
    size_t row;
    struct grid_cell cell;
    bool answered;
    double weight;
};

// One batch. Arrays of rows are row-major, `width` wide.
struct gate_pass {
    size_t rows;
    float *inputs;
    float *noise;                  // the gate's input was multiplied by 1 + noise; NULL without jitter
    float *scores, *probabilities; // [rows, scores]; the second is the Switch's softmax along each axis
    struct route *routes;          // in order of their rows
    size_t route_count;
    float *answers; // a row for each route: the expert's output
    float *outputs;
    double balancing_loss;
};

void gate_init(struct gate *gate, const struct gate_spec *spec);
void gate_free(struct gate *gate);
// Copies the inputs, and sets the scores. Jitter and dropout apply only if `trains` is set.
void gate_score(struct gate *gate, struct gate_pass *pass, const float *inputs, size_t rows, bool trains);
// Call it once the routes have their answers. It sets the weights, the outputs and the balancing loss. Rows without an
// answer give zeros, or in a Switch their input.
void gate_combine(struct gate *gate, struct gate_pass *pass, bool trains);
// Adds to the gate's gradients, and sets the part of the inputs' gradient that does not go through an expert. An
// expert's own output gradient is its route's weight times the row's. `balancing_weight` is the balancing loss's factor
// in the total loss.
void gate_backward(struct gate *gate, const struct gate_pass *pass, const float *output_gradient,
                   double balancing_weight, float *input_gradient);
// Takes one step of Adam, and clears the gradients.
void gate_step(struct gate *gate, double learning_rate);
void gate_pass_free(struct gate_pass *pass);

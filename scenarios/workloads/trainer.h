// Fits a small synthetic task through a mixture layer. Inputs lie in clusters, and each cluster has a target function
// of its own, so the experts must learn the functions and the gate must learn to tell the clusters apart.
#pragma once

#include "base/samples.h"
#include "net/moe/mixture.h"
#include "scenarios/loader/fields.h"

// The settings that the mixture workload's parameters and the flags of `real train` have in common.
struct trainer_params {
    const char *grid_size;
    uint64_t hid_dim, num_steps, batch_size, k_best, k_min, backward_k_min;
    double timeout_s, timeout_after_k_min_s, gate_learning_rate, balancing_weight, jitter_eps, grid_dropout;
    int layer, compression;
    bool train_gate;
    struct expert_grid grid; // from grid_size
    bool takes_shadows;      // it trains a stand-in that is SHADOW_PROBES wide, at the cost of hid_dim
};

// The fields of these settings, for a struct P that holds them in a field named `trainer`.
#define TRAINER_FIELDS(P)                                                                                              \
    {TYPED_FIELD("grid_size", FIELD_TEXT, P, trainer.grid_size), .fallback = "4x4", .help = "the grid of experts"},    \
        {COUNT_FIELD("hid_dim", P, trainer.hid_dim), .fallback = "16", .least = 2, .most = 65536,                      \
         .help = "hidden size of an expert"},                                                                          \
        {COUNT_FIELD("num_steps", P, trainer.num_steps), .fallback = "600", .least = 1, .most = 1e9,                   \
         .help = "steps that each trainer takes"},                                                                     \
        {COUNT_FIELD("batch_size", P, trainer.batch_size), .fallback = "64", .least = 1, .most = 1e6,                  \
         .help = "rows in one step"},                                                                                  \
        {TYPED_FIELD("layer", FIELD_CHOICE, P, trainer.layer), .choices = "mixture|switch", .fallback = "mixture",     \
         .help = "mixture or switch"},                                                                                 \
        {COUNT_FIELD("k_best", P, trainer.k_best), .least = 1, .most = 1000,                                           \
         .help = "experts for each row; default 4, and 1 for a switch"},                                               \
        {COUNT_FIELD("k_min", P, trainer.k_min), .most = 1000,                                                         \
         .help = "answers that each row needs; default 1, and 0 for a switch"},                                        \
        {COUNT_FIELD("backward_k_min", P, trainer.backward_k_min), .most = 1000,                                       \
         .help = "the same for the backward pass"},                                                                    \
        {QUANTITY_FIELD("timeout", P, trainer.timeout_s, UNIT_SECONDS), .fallback = "10 s", .least = 1e-6,             \
         .help = "of one pass, with its search"},                                                                      \
        {QUANTITY_FIELD("timeout_after_k_min", P, trainer.timeout_after_k_min_s, UNIT_SECONDS), .fallback = "1 s",     \
         .endless = true, .help = "how much longer to wait once every row has enough answers"},                        \
        {TYPED_FIELD("compression", FIELD_CHOICE, P, trainer.compression), .choices = CODEC_NAMES, .fallback = "none", \
         .help = "none, float16, meanstd_16bit, uniform_8bit, quantile_8bit or blockwise_8bit"},                       \
        {TYPED_FIELD("train_gate", FIELD_BOOL, P, trainer.train_gate), .fallback = "true",                             \
         .help = "false freezes the gate"},                                                                            \
        {QUANTITY_FIELD("gate_learning_rate", P, trainer.gate_learning_rate, UNIT_NUMBER), .fallback = "0.003",        \
         .least = 1e-9, .help = "of the gate's Adam"},                                                                 \
        {QUANTITY_FIELD("balancing_weight", P, trainer.balancing_weight, UNIT_NUMBER), .fallback = "0.01",             \
         .help = "switch: weight of the balancing loss"},                                                              \
        {QUANTITY_FIELD("jitter_eps", P, trainer.jitter_eps, UNIT_FRACTION), .fallback = "0.01",                       \
         .help = "switch: noise on the gate's input"},                                                                 \
    {                                                                                                                  \
        QUANTITY_FIELD("grid_dropout", P, trainer.grid_dropout, UNIT_FRACTION),                                        \
            .fallback = "1", .help = "switch: share of the grid's indices that is kept"                                \
    }

// Fills in the defaults that depend on the layer, and validates the parameters.
bool trainer_params_prepare(struct trainer_params *params, const char **faulty_key, struct error *error);

struct trainer_events {
    void (*stepped)(void *context); // optional
    // `error` is NULL if the trainer has taken all its steps. This is also called when the peer stops.
    void (*done)(void *context, const char *error);
};

struct trainer_stats {
    double initial_loss, final_loss; // on held-out data; NAN until measured
    uint64_t steps, failed_steps;
    int64_t last_step_ns; // with its failed tries
    struct mixture_counts counts;
};

// Trainers with the same seed share the task and their gates' initial weights. `number` gives each its own batches.
struct trainer *trainer_create(struct dht *dht, const char *prefix, const struct trainer_params *params, uint64_t seed,
                               uint64_t number, const struct trainer_events *events, void *context);
// Measures the initial loss, then calls `done`.
void trainer_measure(struct trainer *trainer);
// Takes the steps, measures the final loss, then calls `done`.
void trainer_train(struct trainer *trainer, uint64_t steps);
struct trainer_stats trainer_stats(const struct trainer *trainer);
// Call it only after the peer has stopped.
void trainer_free(struct trainer *trainer);

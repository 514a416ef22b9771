// The averaging workload's parameters, and the interface between its files.
#pragma once

#include "net/averaging/averager.h"
#include "scenarios/runner/run.h"

enum {
    PHASE_JOIN,
    PHASE_AVERAGE
};

struct averaging_params {
    uint64_t num_peers, target_group_size, num_rounds, hid_size, num_layers, num_parameters;
    const char *initial_group_bits, *connections_per_peer, *atomic, *plan;
    bool tag_rounds, overlap;
    int compression;
    double averaging_expiration_s, min_matchmaking_time_s, round_timeout_s, request_timeout_s, silence_timeout_s;
    double allreduce_timeout_s, spawn_dtime_s, compute_time_s, compute_jitter_s, duration_s, sit_out_probability;
    unsigned connections; // 0 for auto
    int atomicity;        // `atomic`, as an enum atomic_setting
    int planning;         // `plan`, as an enum planning_setting
};

// The fields that the training workload has too, for a struct P that holds the parameters under `path`.
// NOLINTBEGIN(bugprone-macro-parentheses): `path` is a part of a member's name
#define AVERAGER_FIELDS(P, path)                                                                                       \
    {QUANTITY_FIELD("averaging_expiration", P, path averaging_expiration_s, UNIT_SECONDS), .fallback = "15 s",         \
     .least = 1e-3, .most = 86400, .help = "how long a leader waits for a full group"},                                \
        {QUANTITY_FIELD("min_matchmaking_time", P, path min_matchmaking_time_s, UNIT_SECONDS), .least = 1e-3,          \
         .most = 86400, .help = "another name for averaging_expiration"},                                              \
        {QUANTITY_FIELD("request_timeout", P, path request_timeout_s, UNIT_SECONDS), .fallback = "3 s", .least = 1e-3, \
         .most = 86400, .help = "how long a peer waits for a leader's answer"},                                        \
        {QUANTITY_FIELD("silence_timeout", P, path silence_timeout_s, UNIT_SECONDS), .fallback = "10 s",               \
         .least = 0.01, .most = 86400, .help = "a member is dropped when nothing has moved for this long"},            \
        {QUANTITY_FIELD("allreduce_timeout", P, path allreduce_timeout_s, UNIT_SECONDS), .least = 1e-3,                \
         .help = "after this long, a group goes on without its slowest member"},                                       \
        {TYPED_FIELD("atomic", FIELD_TEXT, P, path atomic),                                                            \
         .help = "whether a step is all or nothing: auto, true or false"},                                             \
        {TYPED_FIELD("plan", FIELD_TEXT, P, path plan), .help = "auto, flat, or trees along the measured network"},    \
        {QUANTITY_FIELD("spawn_dtime", P, path spawn_dtime_s, UNIT_SECONDS), .fallback = "0.1 s",                      \
         .help = "pause between the peers' starts"},                                                                   \
        {TYPED_FIELD("compression", FIELD_CHOICE, P, path compression), .choices = CODEC_NAMES, .fallback = "float16", \
         .help = "none, float16, meanstd_16bit, uniform_8bit, quantile_8bit or blockwise_8bit"},                       \
    {                                                                                                                  \
        TYPED_FIELD("connections_per_peer", FIELD_TEXT, P, path connections_per_peer),                                 \
            .fallback = "auto", .help = "connections between two peers: auto, or 1 to 64"                              \
    }
// NOLINTEND(bugprone-macro-parentheses)

// Under `stock = true`. The silence is the next_chunk_timeout that hivemind's Optimizer sets.
#define STOCK_AVERAGER_PARAMS                                                                                          \
    {"connections_per_peer", "1", true}, {"plan", "flat", true},                                                       \
    {                                                                                                                  \
        "silence_timeout", "15 s"                                                                                      \
    }

// These two validate those fields, and put them into an averager's options.
bool averaging_prepare_options(struct averaging_params *params, const char **faulty_key, struct error *error);
void averaging_set_options(struct averager_options *options, const struct averaging_params *params);

// The workload's callbacks, defined in averaging_peers.c.
void *averaging_begin(struct run *run);
void averaging_start_peer(void *state, uint32_t peer);
void averaging_peer_lost(void *state, uint32_t peer, bool permanent);
void averaging_peer_stopped(void *state, uint32_t peer);
void averaging_on_message(void *state, const json_t *message);
void averaging_merge(void *state, struct stats_merge *merge);
void averaging_report(void *state);
void averaging_end(void *state);

// Writes the group bits of the peer's first matchmaking key.
void averaging_initial_bits(const struct averaging_params *params, uint32_t peer, char bits[GROUP_BITS_MAX + 1]);

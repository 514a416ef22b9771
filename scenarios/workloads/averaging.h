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

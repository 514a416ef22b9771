// The flags and config file of `real server`: those of hivemind-server, and those of its predecessor.
#pragma once

#include "cli/real/loop_peer.h"
#include "cli/real/server/config_file.h"
#include "compute/cpu/device_open.h"
#include "net/moe/server.h"
#include "net/moe/uid_choice.h"
#include "scenarios/loader/fields.h"

struct server_settings {
    uint64_t num_experts, expert_offset, hidden_dim, min_batch_size, max_batch_size, num_handlers, seed,
        keep_checkpoints;
    uint64_t num_warmup_steps, num_training_steps, port, network_port, root_port, metrics_port;
    double update_period_s, expiration_s, stats_report_interval_s, learning_rate, clip_grad_norm, memory_limit_bytes;
    const char *expert_pattern, *expert_prefix, *checkpoint_dir, *weights, *device, *precision, *host, *metrics_host;
    int expert_cls, optimizer, scheduler, compression;
    bool no_optimizer, no_network, help;
    ARRAY(const char *) expert_uids;

    struct device_choice device_choice;
    struct uid_rule uid_rule;
    struct expert_server_options options; // without the uids
    struct config_file config;
};

// Also fills in the flags of `loop_peer`. Call server_settings_free after a failure too.
bool server_settings_read(struct server_settings *settings, struct loop_peer *loop_peer, char **arguments,
                          struct error *error);
void server_settings_print_help(void);
void server_settings_free(struct server_settings *settings);

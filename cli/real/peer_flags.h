// The flags of the commands that join a live swarm, and what those print once they have.
#pragma once

#include "api/apiary.h"
#include "base/arguments.h"
#include "base/buffer.h"

#define PEER_FLAGS                                                                                                     \
    "initial_peers|host_maddrs|announce_maddrs|identity_path|security|client_mode|join_timeout|wait_timeout|no_relay|" \
    "allow_peers|max_queued_bytes|io_threads|use_ipfs|use_auto_relay|increase_file_limit"

extern const char PEER_FLAGS_HELP[];

// All zeros is the defaults.
struct peer_flags {
    apiary_peer_options options; // but for the lists
    struct buffer initial_peers, host_maddrs, announce_maddrs;
};

bool peer_flags_take(const struct arguments *arguments);
// For a flag that peer_flags_take.
bool peer_flags_read(struct peer_flags *flags, struct arguments *arguments, struct error *error);
// Takes the value of --io_threads.
bool io_threads_flag_read(struct arguments *arguments, uint64_t *wanted, struct error *error);
// Completes the options. False if the flags do not fit together.
bool peer_flags_finish(struct peer_flags *flags, struct error *error);
void peer_flags_free(struct peer_flags *flags);

// "ready" and its addresses on standard output, for scripts; how to join on standard error, for people.
void peer_announce(const apiary_peer_info *info, bool outside_dht);
// A line about the refusals since `*reported`, if there were any.
void peer_report_refusals(const apiary_peer_info *info, size_t *reported);

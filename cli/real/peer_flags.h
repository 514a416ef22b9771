// The flags of the commands that join a live swarm (--initial_peers and so on), and their messages after joining.
#pragma once

#include "api/apiary.h"
#include "base/arguments.h"
#include "base/buffer.h"
#include "cli/real/nat_flags.h"

#define PEER_FLAGS                                                                                                     \
    "initial_peers|host_maddrs|announce_maddrs|identity_path|security|client_mode|join_timeout|wait_timeout|"          \
    "allow_peers|max_queued_bytes|io_threads|use_ipfs|increase_file_limit|trusted_relays|" NAT_FLAGS

extern const char PEER_FLAGS_HELP[];

// Zero-initialize it for the defaults.
struct peer_flags {
    apiary_peer_options options; // peer_flags_finish fills in its address lists, from the buffers below
    struct buffer initial_peers, host_maddrs, announce_maddrs, trusted_relays;
    bool has_operands; // the command takes words of its own, which may follow a list of addresses
};

bool is_peer_flag(const struct arguments *arguments);
// Reads the current flag, for which is_peer_flag must be true.
bool peer_flags_read(struct peer_flags *flags, struct arguments *arguments, struct error *error);
// Reads the value of --io_threads.
bool io_threads_flag_read(struct arguments *arguments, uint64_t *wanted, struct error *error);
// Completes `options` after the last flag. Fails if the flags contradict each other.
bool peer_flags_finish(struct peer_flags *flags, struct error *error);
void peer_flags_free(struct peer_flags *flags);

// Prints "ready" and the peer's addresses on standard output, for scripts, and how to join on standard error, for
// people.
void peer_print_ready(const apiary_peer_info *info, bool outside_dht);
// Logs a warning if there were refusals since the count in `*reported`, and updates that count.
void peer_report_refusals(const apiary_peer_info *info, size_t *reported);

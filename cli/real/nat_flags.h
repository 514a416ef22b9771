// The flags for NAT traversal, which are among the peer's flags (peer_flags.h).
#pragma once

#include "api/apiary.h"
#include "base/arguments.h"

// --trusted_relays is read with the other lists of addresses.
#define NAT_FLAGS                                                                                                      \
    "use_auto_relay|no_relay|no_auto_nat|no_listen|nat_port_map|force_reachability|relay_service|relay_max_"           \
    "reservations|"                                                                                                    \
    "relay_max_circuits|relay_max_bytes|relay_max_time|relay_max_rate"

#define NAT_FLAGS_HELP                                                                                                 \
    "  --use_auto_relay             behind NAT, serve through relays and punched holes\n"                              \
    "  --trusted_relays ADDRESS...  the relays to ask first; it implies --use_auto_relay\n"                            \
    "  --no_relay                   never dial a peer through its relay\n"                                             \
    "  --no_auto_nat                neither punch holes, nor test for others whether they can be dialed\n"             \
    "  --no_listen                  open no port; relays still work\n"                                                 \
    "  --nat_port_map               ask the router to forward the port, by NAT-PMP or UPnP\n"                          \
    "  --force_reachability WHICH   public or private, in place of finding out\n"                                      \
    "  --relay_service              be a relay for others, within these limits, which may be \"unlimited\":\n"         \
    "  --relay_max_reservations N   hidden peers (256)\n"                                                              \
    "  --relay_max_circuits N       circuits at a time (2048)\n"                                                       \
    "  --relay_max_bytes SIZE       of one circuit, each way (16 GiB)\n"                                               \
    "  --relay_max_time TIME        of one circuit (1 h)\n"                                                            \
    "  --relay_max_rate RATE        of all circuits together (unlimited)\n"

// Reads the current flag, which must be one of NAT_FLAGS.
bool nat_flags_read(apiary_peer_options *options, struct arguments *arguments, struct error *error);

// A scenario's network topology: [network], [[hosts]], [[links]] and the host profiles. docs/model.md explains how the
// simulator uses them.
#pragma once

#include "base/arena.h"
#include "base/memory.h"
#include "compute/codec.h"

#include <stdbool.h>
#include <stdint.h>

// The speeds and fixed costs of one host.
struct host_profile {
    uint64_t cores;
    uint64_t io_threads;                                     // or IO_THREADS_AUTO
    double message_s, stream_s, handshake_s, dht_bits_per_s; // on the first I/O thread, which runs the protocols
    double io_bits_per_s, socket_bits_per_s;                 // per I/O thread, with and without encryption
    double loopback_rtt_s;
    double core_flops, memory_bits_per_s, matrix_bits_per_s;
    double codec_bits_per_s[CODEC_COUNT]; // bits of float32 per second on one core
    uint64_t devices;                     // if 0, all cores together act as one device
    double device_flops, device_bits_per_s, staging_bits_per_s, staging_s;
    double job_s, dispatch_s;
};

// The network path between two hosts.
struct path_spec {
    double rtt_s, jitter_s, loss;
};

struct network_spec {
    struct path_spec path;
    double uplink_bits_per_s, downlink_bits_per_s;
    double tcp_window_bytes;
    double queue_delay_s;
    double price_per_gb; // between different regions; NAN if unset
};

#define NAT_NAMES "none|cone|symmetric"

enum nat_kind {
    NAT_NONE,
    NAT_CONE,      // an inside port has one outside port, whatever the destination
    NAT_SYMMETRIC, // it has another for each destination
};

struct host_group {
    const char *name, *region_name;
    uint64_t count;
    double share;
    double uplink_bits_per_s, downlink_bits_per_s;
    bool reachable;
    int nat;              // an enum nat_kind
    double nat_timeout_s; // how long its NAT keeps a mapping that is not used
    bool relay;
    double clock_offset_s;
    double compute_time_s;    // overrides the workload's compute_time; NAN if unset
    bool auxiliary;           // in that workload, its peers only reduce
    double stated_bits_per_s; // the bandwidth that they state to their groups; NAN if unset
    double price_per_hour;    // of one machine; NAN if unset
    struct host_profile profile;
    bool has_own_uplink, has_own_downlink;
    uint32_t first_peer, region;
};

struct link_spec {
    uint32_t regions[2];
    struct path_spec path;
    double bits_per_s; // infinite if it sets no limit
    // The most that one host in regions[i] can send to one host in the other; NAN if there is no such limit.
    double pair_bits_per_s[2];
    double price_per_gb; // NAN if unset
    bool has_own_rtt;
};

struct topology {
    struct network_spec network;
    ARRAY(struct host_group) groups; // in peer order; the last is unnamed and holds the remaining peers
    ARRAY(const char *) regions;     // the first is the default region
    ARRAY(struct link_spec) links;
    bool traverses_nat; // some group has a NAT or is a relay
};

// Returns NULL if the two regions have only the network's defaults between them.
const struct link_spec *topology_find_link(const struct topology *topology, uint32_t a, uint32_t b);
// Returns NAN if traffic between the two regions has no price.
double topology_price_per_gb(const struct topology *topology, uint32_t a, uint32_t b);
// What metrics and messages call a group: its name, else its position, and "rest" for the last. The arena owns the
// text.
const char *topology_group_label(const struct topology *topology, size_t index, struct arena *arena);

static inline const struct host_group *topology_group_of(const struct topology *topology, uint32_t peer)
{
    const struct host_group *group = topology->groups.items;
    while (peer >= group->first_peer + group->count)
        group++;
    return group;
}

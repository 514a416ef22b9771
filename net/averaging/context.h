// What matchmaking, the all-reduce and state transfer may all see of their averager: its peer, options and tensors.
// Each of them keeps its own state to itself.
#pragma once

#include "compute/tensor_set.h"
#include "net/averaging/averager.h"

// How many connections the latest flat all-reduce has needed to one reducer, and what they carried.
struct connection_count {
    struct peer_id peer;
    size_t count;
    double bytes_per_ns;
};

// What an averager knows of its network between steps (planning/planning.h).
struct network_memory {
    struct network_map *map;                    // NULL before the first survey
    struct peer_id *peers;                      // the map's members
    int64_t allreduce_ns;                       // of its latest step, without a survey
    int64_t next_survey_ns;                     // no survey should begin before this time
    ARRAY(struct connection_count) connections; // only those above 1
};

struct averaging_context {
    struct dht *dht;
    struct world *world;
    struct averager_options options;
    struct tensor_set tensors;
    struct tensor_set *exchanged; // what travels in the latest step: `tensors`, unless it has an exchange
    struct random random;
    // How often members are watched, which also paces the keepalives. It suits the group's shortest silence_ns.
    int64_t check_period_ns;
    bool has_group_bits; // so its groups change from step to step
    bool has_leader;     // this peer has asked a leader, so a group may have formed that it has yet to hear of
    // The protocol names of hivemind's rpc_join_group, rpc_aggregate_part and rpc_download_state under this prefix,
    // and of Apiary's own handlers.
    const char *join_handler, *reduce_handler, *download_handler;
    const char *probe_handler, *vote_handler, *verdict_handler, *offer_handler, *pieces_handler;
    const char *ping_handler, *filler_handler;
    struct network_memory network;
    struct arena arena; // for what lives as long as the averager
};

// The arguments are those of averager_create. The context must not move afterwards.
void averaging_context_init(struct averaging_context *context, struct dht *dht, const struct averager_options *options,
                            const struct tensor *tensors, size_t count);
void averaging_context_free(struct averaging_context *context);

// Starts a job that touches the tensors, on the device if they are there.
static inline void averaging_compute(const struct averaging_context *context, struct job *job)
{
    job->on_device = context->options.on_device;
    world_compute(context->world, job);
}

// The DHT key PREFIX.NAME.
struct dht_id averaging_key(const struct averaging_context *context, const char *name);
// Stores a record, and ignores whether that succeeds.
void averaging_store(const struct averaging_context *context, struct dht_record record);
// Records about peers have the peer's id as their subkey. These two write and read such a subkey.
void pack_own_subkey(const struct averaging_context *context, struct buffer *subkey);
bool read_peer_subkey(struct span subkey, struct peer_id *peer);

// hivemind's DecentralizedAverager: finds a group through the DHT, and averages tensors with it, in place.
//
// It does one thing at a time, a step or a download. Callbacks follow the contract of net/world.h. The protocols are
// described in matchmaking/matchmaking.h, allreduce/allreduce.h, state/donor.h and state/download.h.
#pragma once

#include "compute/parts.h"
#include "net/averaging/allreduce/shares.h"
#include "net/averaging/matchmaking/keys.h"
#include "net/dht/dht.h"

// These values are sent on the wire: do not renumber.
enum averager_mode {
    MODE_NODE,
    MODE_CLIENT, // cannot be dialed, so it neither leads nor reduces
    MODE_AUX,    // reduces, and has the weight 0
};

#define CONNECTIONS_MAX 64
#define GROUP_MEMBERS_MAX 4096

struct averager_options {
    const char *prefix;     // copied; without dots
    const char *class_name; // part of the handlers' names; a stock subclass such as GradientAverager has its own
    bool requires_grad;     // part of the schema hash; stock peers that average parameters directly set it
    size_t target_group_size, min_group_size; // a target of 0 means no limit
    const char *initial_group_bits;
    bool tags_rounds; // only peers in the same round meet; stock peers do not know this
    enum averager_mode mode;
    double bandwidth; // in any unit that the swarm shares; NAN if it is not stated
    enum codec codec, state_codec;
    size_t part_bytes;
    float alpha;
    unsigned connections; // to each Apiary reducer; with 0, the sender chooses
    bool shares_state;
    // The tensors' bytes are in the memory of the world's device, and only its jobs touch them. The owner's own work on
    // them must be done before a step or download begins; when either calls back, the device is done with them.
    bool on_device;
    int64_t matchmaking_ns, request_timeout_ns;
    int64_t silence_ns; // a member is dropped when nothing has moved for this long, however slow its link
};

struct group_member {
    struct peer_id peer;
    double bandwidth;
    enum averager_mode mode;
    bool is_apiary;        // false also where a stock leader did not pass that on
    struct span user_data; // msgpack
    uint64_t bytes_sent;   // by this peer to that member, in the all-reduce
    const char *loss;      // why it was lost, or NULL
};

enum step_status {
    STEP_FULL,
    STEP_PARTIAL, // each value is untouched, or a mean of some of the members
    STEP_FAILED,  // no value has changed
};

// A report, and all that it points to, is valid only during the callback.
struct step_report {
    enum step_status status;
    const char *cause; // NULL for a full step
    const struct group_member *members;
    size_t member_count; // 0 if no group was found
    int64_t matchmaking_ns, allreduce_ns;
    unsigned most_connections; // to one reducer
};

struct step_request {
    double weight;
    struct span user_data; // msgpack for the other members, or empty for nil; it is copied
    int64_t timeout_ns;    // for finding a group
    bool only_follows;     // it joins the next group that others begin, and begins none
    void (*done)(void *context, const struct step_report *report);
    void *context;
};

// hivemind's defaults.
struct averager_options averager_default_options(const char *prefix);
// Reads a number, or "auto" as 0.
bool averager_parse_connections(const char *text, unsigned *connections, struct error *error);
// The tensors are float32, and as tensor_set_init (compute/tensor_set.h) describes them.
struct averager *averager_create(struct dht *dht, const struct averager_options *options, const struct tensor *tensors,
                                 size_t count);
// Call it after the peer has stopped.
void averager_free(struct averager *averager);

void averager_step(struct averager *averager, const struct step_request *request);
// Lets others download this peer's state. Without this call, that begins with its first step.
void averager_share_state(struct averager *averager);
// Takes the tensors and the round from a donor, all or nothing. `error` is NULL after success.
void averager_download(struct averager *averager, void (*done)(void *context, const char *error), void *context);

// Ends the step or download that is under way, soon.
void averager_cancel(struct averager *averager);
// Locks the tensors of an idle averager for their owner. From `locked`, which may run at once, until averager_unlock,
// no other peer's download reads them.
void averager_lock(struct averager *averager, void (*locked)(void *context), void *context);
void averager_unlock(struct averager *averager);
// Takes a locked averager out of the swarm for good. It never touches its tensors again.
void averager_retire(struct averager *averager);

struct averager_status {
    bool is_reducing;      // a step has found its group, and is averaging with it
    unsigned upload_count; // of other peers' downloads from this one
};

struct averager_status averager_status(const struct averager *averager);
// Gives its tensors as parts, through which the owner may read and set the values.
const struct part *averager_parts(const struct averager *averager, size_t *count);
// The round counts the steps that found a group. Where rounds are tagged, it also jumps to a swarm that is ahead.
uint64_t averager_round(const struct averager *averager);
void averager_skip_round(struct averager *averager);

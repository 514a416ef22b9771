// hivemind's DecentralizedAverager: finds a group through the DHT, and averages tensors with it, in place.
//
// It does one thing at a time, a step or a download. Callbacks follow the contract of net/world.h. The protocols are
// described in matchmaking/matchmaking.h, allreduce/allreduce.h, agreement/agreement.h, state/donor.h and
// state/download.h.
#pragma once

#include "compute/tensor_set.h"
#include "net/averaging/allreduce/shares.h"
#include "net/averaging/matchmaking/keys.h"
#include "net/dht/dht.h"

// These values are sent on the wire: do not renumber.
enum averager_mode {
    MODE_NODE,
    MODE_CLIENT, // cannot be dialed, so it neither leads nor reduces
    MODE_AUX,    // reduces, and has the weight 0
};

// Whether a step is all or nothing. These values are sent on the wire: do not renumber.
#define ATOMIC_NAMES "auto|true|false"
enum atomic_setting {
    ATOMIC_AUTO,     // whenever every member can. Survivors too few for a verdict go on among themselves
    ATOMIC_REQUIRED, // it joins only groups that can, and all get the same bits under every codec
    ATOMIC_OFF,      // answers are applied as they come, which needs no staging memory
};

// How a group's all-reduce is laid out (planning/planning.h).
#define PLANNING_NAMES "auto|flat|trees"
enum planning_setting {
    PLANNING_AUTO,  // it measures the network where that pays, and takes trees where they are faster
    PLANNING_FLAT,  // hivemind's scheme, with shares by the stated bandwidths. One such member decides for its group
    PLANNING_TREES, // it measures and takes trees in every group that can
};

// A larger weight could overflow a stock reducer's float32 sums.
#define WEIGHT_MAX 1e30
#define CONNECTIONS_MAX 64
#define GROUP_MEMBERS_MAX 4096

// Whether an all-reduce of shadows may send runs of parts as one (allreduce/bundles.h). All members must allow it.
enum bundling {
    BUNDLING_OFF,
    BUNDLING_ANY_PATHS,
    BUNDLING_SHORT_PATHS, // no round trip in the swarm is long enough for TCP's window to matter
};

struct averager_options {
    const char *prefix;     // copied; without dots
    const char *class_name; // part of the handlers' names; a stock subclass such as GradientAverager has its own
    bool requires_grad;     // part of the schema hash; stock peers that average parameters directly set it
    size_t target_group_size, min_group_size; // a target of 0 means no limit
    const char *initial_group_bits;
    bool tags_rounds; // only peers in the same round meet; stock peers do not know this
    // All peers under the prefix make one group, which waits until the step's timeout for each that is alive and not
    // behind. It needs no target size, bits or tagged rounds, and min_group_size may be 1.
    bool keeps_one_group;
    enum averager_mode mode;
    double bandwidth; // in any unit that the swarm shares; NAN if it is not stated
    enum codec codec, state_codec;
    const enum codec *tensor_codecs;  // NULL, or a codec for each tensor in place of `codec`
    const struct part_traits *traits; // NULL, or one for each tensor; they are copied
    size_t part_bytes;
    enum bundling bundling;
    enum atomic_setting atomic;
    enum planning_setting planning;
    // For MODE_AUX: the tensors give only their shapes, and it takes no result. It cannot give or download a state.
    bool has_no_values;
    float alpha;
    unsigned connections; // to each Apiary reducer; with 0, the sender chooses
    bool shares_state;
    // For comparisons: a short group waits out matchmaking_ns, and a download takes one stream from one donor.
    bool acts_as_stock;
    // The tensors' bytes are in the memory of the world's device, and only its jobs touch them. The owner's own work on
    // them must be done before a step or download begins; when either calls back, the device is done with them.
    bool on_device;
    int64_t matchmaking_ns, request_timeout_ns;
    int64_t silence_ns;           // a member is dropped when nothing has moved for this long, however slow its link
    int64_t allreduce_timeout_ns; // after this long, a group goes on without its slowest member; 0 means never
};

// What a member has told its group. It is all zeros for a stock or a released member, and under such a leader.
struct member_info {
    bool is_known;
    enum atomic_setting atomic;
    double weight;
    uint64_t revision;    // how many rounds its state has been through
    bool guards_revision; // it has tagged rounds or insists on atomic steps, so old states must not be averaged in
    uint64_t layout_hash, part_bytes;
    enum codec codec;
    bool is_uncompressed, takes_whole_mean;
    int64_t silence_ns;
    unsigned planner_version; // 0 if it keeps to the flat scheme
    bool insists_on_trees, has_no_values;
    int64_t allreduce_ns;    // of its latest step, or 0
    int64_t survey_pause_ns; // how long it would rather go without a survey
    uint64_t state_digest;   // these two are those of its exchange, or 0
    double state_priority;
};

struct group_member {
    struct peer_id peer;
    double bandwidth;
    enum averager_mode mode;
    bool is_apiary;        // false also where a stock leader did not pass that on
    struct span user_data; // msgpack
    uint64_t bytes_sent;   // by this peer to that member, in the all-reduce
    const char *loss;      // why it was lost, or NULL
    struct member_info info;
    uint64_t rounds_behind; // how much older its state is than the newest member's; 0 unless the group guards that
    bool is_stale;          // its state is so old that it had the weight 0, and only received the mean
};

enum step_status {
    STEP_FULL,
    STEP_PARTIAL, // a member was lost; enum step_guarantee says what the values are
    STEP_FAILED,  // no value has changed
};

enum step_guarantee {
    // The step was not atomic. After a loss, each value is untouched or a mean of some members, and survivors may
    // differ.
    GUARANTEE_NONE,
    // All survivors were told the same, and hold the mean of exactly the members that were not lost. Each keeps its
    // own rounding residue from a lossy codec, or its own share of the way under an averaging_alpha.
    GUARANTEE_ATOMIC,
    GUARANTEE_SAME_BITS, // and they hold it bit for bit
};

// A report, and all that it points to, is valid only during the callback.
struct step_report {
    enum step_status status;
    const char *cause; // NULL for a full step
    const struct group_member *members;
    size_t member_count; // 0 if no group was found
    int64_t matchmaking_ns, allreduce_ns;
    unsigned most_connections; // to one reducer
    enum step_guarantee guarantee;
    unsigned retries;                   // all-reduces that were abandoned after a loss
    const struct group_member *slowest; // a member that held the group up, or NULL
    bool must_download;                 // others may have a result that this peer lacks
    const char *plan;  // how the all-reduce was laid out and what limited it, in a line; NULL if there was none
    unsigned hops;     // how often a value was encoded on its way to its mean, at most
    int64_t survey_ns; // the part of allreduce_ns in which the group measured its network
};

// For an owner whose steps send something other than the averager's tensors, and work the result into those. It needs
// ATOMIC_REQUIRED. Members whose digest is not that of the member with the highest priority are lost.
struct exchange {
    struct tensor_set *tensors;
    uint64_t state_digest; // never 0
    double state_priority;
    // Takes the answer for one part, or a piece of one, in a job. Jobs for different parts run side by side.
    bool (*apply)(void *context, const struct part *part, const struct part_answer *answer,
                  const struct group_member *members, size_t member_count, struct device_queue *queue);
    // What that costs a simulated host, beyond taking the answer.
    double (*applied_bytes)(void *context, const struct part *part, size_t member_count);
    // All of a result has been applied, and the tensors are still locked. `id` is the same on all members.
    void (*applied)(void *context, struct span id, size_t member_count);
};

struct step_request {
    double weight;
    struct span user_data; // msgpack for the other members, or empty for nil; it is copied
    int64_t timeout_ns;    // for finding a group
    bool only_follows;     // it joins the next group that others begin, and begins none
    void (*done)(void *context, const struct step_report *report);
    void *context;
    const struct exchange *exchange; // NULL, or it lasts until `done`; its callbacks get the same context
    // The tensors and the weight are not looked at before averager_trigger, for which a group waits `timeout_ns` at
    // most.
    bool awaits_trigger;
    bool forbids_retries;  // it fails where the group goes on without a lost member
    int64_t least_wait_ns; // its first wait for a full group lasts this long at least
    // Without a target size: the group forms as soon as it has so many members with values, and nobody else is known to
    // be coming. With 0, it forms early only if it keeps one group and has had one before, or after a loss.
    size_t enough_members;
    bool gives_up_alone; // where it keeps one group, it fails after one wait in which too few are expected
};

struct download_source {
    struct peer_id peer;
    uint64_t bytes; // that it has sent; 0 if it had the state, and nothing was needed of it
};

// A report, and all that it points to, is valid only during the callback.
struct download_report {
    const char *error; // NULL after success. Otherwise nothing has changed, and only the next field counts
    bool is_newest;    // it has failed only because no donor that answered has a newer state
    bool has_revision; // a stock donor may not say which it has given
    uint64_t revision;
    uint64_t rounds_behind; // how much further the donors were when it ended
    unsigned passes;        // how many revisions it has taken, one after the other
    const struct download_source *sources;
    size_t source_count;
    uint64_t reused_bytes; // of pieces that it held already
    // Both are 0 unless its link cannot keep up. Then they are its rate, and that at which the swarm's state changes.
    double bytes_per_s, needed_bytes_per_s;

    struct span metadata;         // msgpack, or empty
    const struct tensor *tensors; // all of the state's, decoded. Those that are now the averaged tensors have no data
    size_t tensor_count;
    size_t written_count; // of the first tensors, which have gone into this peer's own: none, the averaged ones, or all
};

struct download_request {
    void (*done)(void *context, const struct download_report *report);
    void *context;
    bool allows_older; // it takes the donors' best state even if this peer's own is newer
    // It also takes a state that is not laid out like its own, as an averager with a state of its owner's always does.
    bool takes_any_state;
    // If set, this says which donors' states it takes, by their priority and whatever this peer's revision is.
    bool (*wants)(void *context, double priority);
};

static inline size_t averager_least_members(const struct averager_options *options)
{
    return MAX(options->min_group_size, options->keeps_one_group ? 1 : 2);
}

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
// Lets a step that awaits its trigger go on. The tensors must not be locked.
void averager_trigger(struct averager *averager, double weight);
// Where it keeps one group: the others wait for this peer although it is behind, or no longer do.
void averager_ask_to_wait(struct averager *averager, bool asks);
// For an idle averager whose owner has restored the state.
void averager_set_revision(struct averager *averager, uint64_t revision);
// For an idle averager. The bits must have passed group_bits_check.
void averager_set_group_bits(struct averager *averager, const char *bits);
// Lets others download this peer's state. Without this call, that begins with its first step.
void averager_share_state(struct averager *averager);
// Takes the newest state and its round from the donors, all or nothing, and goes on to newer ones until it is level.
// After a step that said must_download, it takes only a newer state than its own; if nobody has one, its error says
// that it goes on with that.
void averager_download(struct averager *averager, const struct download_request *request);
void averager_allow_sharing(struct averager *averager, bool is_allowed);
// Among donors of one revision, downloads take the highest priority. Stock peers look at nothing else. NAN unsets it.
void averager_set_priority(struct averager *averager, double priority);
// Makes msgpack metadata, which is copied, and further tensors a part of the state. Each tensor's data is one slice of
// a borrowed block on the host, which a download of a state with the same shapes and types overwrites. Call it while
// the averager is locked, or before it shares its state.
void averager_set_state(struct averager *averager, struct span metadata, const struct tensor *tensors, size_t count);
// From now on `ask` is called whenever a download needs the state, once for all that come together. It must not call
// the averager. The owner answers later, with averager_give_state or averager_withhold_state.
void averager_ask_for_state(struct averager *averager, void (*ask)(void *context), void *context);
// The whole state, in place of the averaged tensors. The tensors' data is retained, and must never change.
void averager_give_state(struct averager *averager, struct span metadata, const struct tensor *tensors, size_t count);
void averager_withhold_state(struct averager *averager, const char *reason);

// Ends the step or download that is under way, soon.
void averager_cancel(struct averager *averager);
// Locks the tensors for their owner, while the averager is idle or awaits a trigger. From `locked`, which may run at
// once, until averager_unlock, no other peer's download reads them.
void averager_lock(struct averager *averager, void (*locked)(void *context), void *context);
void averager_unlock(struct averager *averager);
// Keeps steps and downloads from writing the tensors, from `locked` until averager_unlock_reading. It may be called at
// any time, but by one reader at a time.
void averager_lock_reading(struct averager *averager, void (*locked)(void *context), void *context);
// It also withdraws a request that has not been granted.
void averager_unlock_reading(struct averager *averager);
// Takes a locked averager out of the swarm for good. It never touches its tensors again.
void averager_retire(struct averager *averager);

struct averager_status {
    bool is_reducing;      // a step has found its group, and is averaging with it
    uint64_t revision;     // how many rounds its state has been through
    unsigned upload_count; // of other peers' downloads from this one
    double encoded_bytes;  // of its tensors, as they travel in a step
    bool has_group;        // a step has found its group, and may still await its trigger
    // Others wait for it: members of its group have begun to send, or where it keeps one group, peers search for it.
    bool is_awaited;
    bool is_behind; // where it keeps one group: a peer that can be dialed has said that it has a later revision
};

struct averager_status averager_status(const struct averager *averager);
// Gives its tensors as parts, through which the owner may read and set the values.
const struct part *averager_parts(const struct averager *averager, size_t *count);
// The round counts the steps that found a group. Where rounds are tagged, it also jumps to a swarm that is ahead.
uint64_t averager_round(const struct averager *averager);
// A text of '0' and '1', which a step changes.
const char *averager_group_bits(const struct averager *averager);
// Sits the next round out.
void averager_skip_round(struct averager *averager);

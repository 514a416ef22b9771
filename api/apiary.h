// libapiary: run a peer of a hivemind swarm, with its DHT, averaging and DiLoCo, inside your own program.
// docs/library.md is the manual, and examples/average.c a whole program.
//
// The usual order is apiary_peer_start, apiary_join, apiary_averager_create, apiary_step as often as you like,
// apiary_averager_close and apiary_peer_stop.
//
// - A peer runs threads of its own. The library prints nothing, and leaves signals and their handlers alone.
// - A forked child cannot use its parent's peers, and does not keep their ports and connections open.
// - Any thread may call any function, but do not use an object once you have begun to stop, close or release it.
// - A function that waits for the network returns a task at once, never NULL. Call apiary_wait for the outcome, and
//   then apiary_release.
// - Each options struct starts with its own size, so that later versions can add fields. Initialize it as in `{.size =
//   sizeof options}`. A field that is 0 or NULL takes its default.
// - The library copies its arguments, except for the data of averaged and further tensors. Times are in seconds.
#ifndef APIARY_H
#define APIARY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct apiary_peer apiary_peer;
typedef struct apiary_averager apiary_averager;
typedef struct apiary_diloco apiary_diloco;
typedef struct apiary_task apiary_task;

typedef struct apiary_bytes {
    const void *data;
    size_t size;
} apiary_bytes;

// A function that returns NULL writes the reason here. Pass NULL if you do not need it.
typedef struct apiary_error {
    char message[640];
} apiary_error;

const char *apiary_version(void);

// Tasks

typedef enum apiary_status {
    // The task is still running.
    APIARY_PENDING,
    // It has succeeded.
    APIARY_DONE,
    // An averaging step lost a member. If it was atomic (apiary_step_describe), the tensors hold the mean of exactly
    // the members that were not lost. If not, each value is either untouched or a mean over some of the members.
    APIARY_PARTIAL,
    // It has failed, and nothing has changed.
    APIARY_FAILED,
    // The arguments were wrong or the call came at the wrong time, so nothing was tried.
    APIARY_INVALID,
} apiary_status;

#define APIARY_FOREVER (-1.0)

// Waits until the task ends, and returns its status. Returns APIARY_PENDING if the timeout passes first. A timeout of 0
// only polls, and APIARY_FOREVER waits without limit.
apiary_status apiary_wait(apiary_task *task, double timeout_s);
// Returns why the task failed, or a warning, or "" if there is nothing to say or the task is still running. This text,
// and a task's entries and members, stay valid until the task is released.
const char *apiary_message(const apiary_task *task);
// Returns the bytes that an ended task has made, where its function says so, and else none.
apiary_bytes apiary_result(const apiary_task *task);
// Frees the task. You may do so at any time, also after its peer has stopped. It does not cancel the work.
void apiary_release(apiary_task *task);

// Peers

// Each list of addresses is one string of multiaddrs, separated by spaces or commas. An address that cannot be used,
// such as one for QUIC, is skipped unless nothing else is left, and the message of apiary_join names it. It also warns
// of a list that is empty and not NULL.
typedef struct apiary_peer_options {
    size_t size;
    // The peers to join through, each /ip4/HOST/tcp/PORT/p2p/ID or HOST:PORT. With none, the peer starts a new swarm.
    const char *initial_peers;
    // Where to listen. The default, /ip4/127.0.0.1/tcp/0, can be reached only from this machine.
    const char *host_maddrs;
    // The addresses to give other peers in place of those that it listens on.
    const char *announce_maddrs;
    // A key file that keeps the peer's id across restarts. It is created if missing. By default the id is new.
    const char *identity_path;
    // Do not listen, and only dial other peers. This needs initial_peers.
    bool client_mode;
    // Skip encryption with peers that allow that too.
    bool allow_plaintext;
    // Sign the records whose subkey contains apiary_peer_info.owner, so that nobody else can write them. This needs
    // identity_path.
    bool signs_records;
    // How long apiary_join keeps trying the initial peers. The default is 30.
    double join_timeout_s;
    // How long to wait for one answer from another DHT node. The default is 5.
    double wait_timeout_s;
    // The path of a file of peer ids. If it is set, the peer talks to no others.
    const char *allow_peers;
    // The most memory to hold for other peers' unfinished requests and unread answers. The default is 2 GiB.
    size_t max_queued_bytes;
    // Threads for sockets and encryption, 256 at most. The default is one for each usable core, up to 16.
    size_t io_threads;

    // The rest is for peers behind NAT, and for their relays. docs/nat.md explains it.

    // Unless strangers can dial this peer, reserve at two relays and serve through them.
    bool use_auto_relay;
    // Open no port. Unlike client_mode, it still serves if it has a relay.
    bool no_listen;
    // Ask the router to forward the port, by NAT-PMP or UPnP. apiary_peer_start then takes up to a few seconds.
    bool nat_port_map;
    // hivemind's use_relay=False: never dial a peer through its relay.
    bool no_relay;
    // hivemind's auto_nat=False: neither test for others whether they can be dialed, nor punch holes.
    bool no_auto_nat;
    // Be a relay for others.
    bool relay_service;
    // The relays to ask first, each /ip4/HOST/tcp/PORT/p2p/ID. Naming any implies use_auto_relay.
    const char *trusted_relays;
    // "public" or "private". By default the peer finds out.
    const char *force_reachability;
    // A relay's limits on hidden peers (256) and on circuits at a time (2048).
    size_t relay_max_reservations, relay_max_circuits;
    // Its limits on one circuit's bytes each way (16 GiB) and time (3600), and on the rate of all together (none).
    // INFINITY is no limit.
    double relay_max_bytes, relay_max_time_s, relay_max_bits_per_s;
} apiary_peer_options;

typedef struct apiary_peer_info {
    size_t size;
    // The peer's id, its addresses separated by spaces, and the owner tag for signs_records. These strings live as long
    // as the peer. The addresses follow those of the host's interfaces, so a later call may give others.
    const char *id, *addresses, *owner;
    bool is_client; // it is a client, by choice or because nobody can reach it
    size_t known_peers, silent_peers, connections;
    size_t stored_keys, stored_bytes, cached_keys;
    size_t refusals;          // how often it has refused a peer that was not allowed or past a limit
    char last_refusal[128];   // which peer it last refused, and why
    size_t io_threads;        // the most that it uses; they start when bulk data needs them
    const char *reachability; // without a relay: "public", "private" or "unknown". The string is static
    size_t relays;            // through which it is reached
    size_t relayed_connections, punched_connections; // among `connections`
    size_t relay_reservations, relay_circuits;       // that it holds for others, as a relay
    uint64_t relay_bytes;                            // that it has passed on for them
    char reached[384];                               // all of that in words, with the state of nat_port_map
} apiary_peer_info;

// Starts a peer, which listens at once. Returns NULL on failure. `options` may be NULL. If there are initial peers,
// apiary_join must succeed before the peer can store, get or average.
apiary_peer *apiary_peer_start(const apiary_peer_options *options, apiary_error *error);
// Joins the swarm through the initial peers.
apiary_task *apiary_join(apiary_peer *peer);
// Fills in `info`. Set info->size to sizeof *info first.
void apiary_peer_describe(apiary_peer *peer, apiary_peer_info *info);
// Ends the peer's tasks, closes its averagers and outer optimizers, and frees it. You must still release the tasks.
void apiary_peer_stop(apiary_peer *peer);

// The DHT

// One value of a key. Stock hivemind peers read both the subkey and the value as msgpack. The subkey must be one
// msgpack value, or empty for a key that has a single value.
typedef struct apiary_entry {
    apiary_bytes subkey, value;
    double expiration_s; // Unix time
} apiary_entry;

// Stores a value until `expiration_s`, a Unix time. If the swarm refuses it, the task fails and its message says why.
apiary_task *apiary_store(apiary_peer *peer, const char *key, apiary_bytes subkey, apiary_bytes value,
                          double expiration_s);
// Looks a key up. With `latest` it searches for the newest value, and without it accepts the first copy that has not
// expired. If the key has no value, the task still ends as APIARY_DONE, with no entries.
apiary_task *apiary_get(apiary_peer *peer, const char *key, bool latest);
// These two take a key that is no text: a byte string as it is, or any other value as msgpack.
apiary_task *apiary_store_by_bytes(apiary_peer *peer, apiary_bytes key, apiary_bytes subkey, apiary_bytes value,
                                   double expiration_s);
apiary_task *apiary_get_by_bytes(apiary_peer *peer, apiary_bytes key, bool latest);
// Returns an entry that an ended apiary_get has found, or NULL if `index` is past the last.
const apiary_entry *apiary_entry_at(const apiary_task *get, size_t index);

// Does what signs_records does, from now on. Unless the peer's identity is an RSA key, it signs with a new one, which
// lasts as long as the peer. apiary_peer_describe then gives the owner tag.
bool apiary_sign_records(apiary_peer *peer, apiary_error *error);

// hivemind's RecordValidatorBase. It sees each record that comes from another peer or that this one stores, after the
// signatures of owners have been checked and removed. Its functions run on the peer's thread, so they must be quick,
// and must not call the library. `key` is the 20 bytes of the key's id.
typedef struct apiary_validator {
    size_t size;
    bool (*validate)(void *context, apiary_bytes key, const apiary_entry *record);
    // Optional, both or neither. `sign` gives what to store in place of the value, which must stay valid until its
    // next call. `strip` returns how many of the first bytes are the value itself.
    void (*sign)(void *context, apiary_bytes key, const apiary_entry *record, apiary_bytes *stored);
    size_t (*strip)(void *context, apiary_bytes key, const apiary_entry *record);
    void *context;
} apiary_validator;

// Replaces the peer's validator. `validator` may be NULL.
bool apiary_set_validator(apiary_peer *peer, const apiary_validator *validator, apiary_error *error);

// Averaging

// Contiguous float32 values in your own memory. They are averaged in place, so `data` must stay valid until the
// averager is closed.
typedef struct apiary_tensor {
    void *data;
    const int64_t *shape;
    size_t rank;
} apiary_tensor;

// A tensor of any type, in the host's memory. Its elements are contiguous, row-major and little-endian.
typedef struct apiary_state_tensor {
    void *data;
    const int64_t *shape;
    size_t rank; // 8 at most
    // PyTorch's name: "float32", "float16", "bfloat16", "float64", "int8" to "int64", "uint8" to "uint64", "bool",
    // "complex64", "complex128", "float8_e4m3fn" or "float8_e5m2".
    const char *dtype;
} apiary_state_tensor;

// Values in your own memory, of any type and in any dense layout. On the host they need no alignment.
typedef struct apiary_typed_tensor {
    void *data;
    const int64_t *shape;
    size_t rank;
    const char *dtype;      // as above
    const int64_t *strides; // in elements; NULL for contiguous and row-major
} apiary_typed_tensor;

// What other peers download besides the averaged tensors (apiary_set_state), or in their place (apiary_give_state).
typedef struct apiary_state {
    size_t size;
    apiary_bytes metadata; // optional: one msgpack value of at most 2 MiB
    const apiary_state_tensor *tensors;
    size_t tensor_count;
} apiary_state;

// Whether steps are all or nothing: members stage the result, agree whether to apply it, and after a loss try again
// without the lost.
typedef enum apiary_atomic {
    // Whenever every member can. Survivors that are too few for a verdict go on among themselves, and are told so.
    APIARY_ATOMIC_AUTO,
    // Always, with the same bits under every codec. The peer joins only groups that can do that.
    APIARY_ATOMIC_TRUE,
    // Never, as in hivemind. This needs no memory for staging.
    APIARY_ATOMIC_FALSE,
} apiary_atomic;

// Where hivemind's DecentralizedAverager has the same option, the meaning and the default are hivemind's.
typedef struct apiary_averager_options {
    size_t size;
    const char *prefix; // required; peers with the same prefix average together
    size_t target_group_size, min_group_size;
    const char *initial_group_bits;
    // The codecs for averaging and for state downloads: "none", "float16", "meanstd_16bit", "uniform_8bit",
    // "quantile_8bit" or "blockwise_8bit". Under an 8-bit `compression`, tensors of up to 16,384 values travel
    // uncompressed, unless compression_threshold is set.
    const char *compression, *state_compression;
    size_t part_size_bytes;
    size_t connections_per_peer; // by default, as many as make it faster
    double bandwidth;            // in any unit that all peers use; it counts until the group has measured its network
    double averaging_alpha;
    double min_matchmaking_time_s, request_timeout_s;
    double silence_timeout_s; // drop a member when no data has moved for this long; the default is 10
    bool auxiliary;           // help to compute the mean, without contributing values
    bool withholds_state;     // do not let other peers download the tensors
    bool tags_rounds;         // group only with peers in the same round; stock peers cannot do this
    bool requires_grad;       // set it to average with stock peers that average parameters directly
    const char *class_name;   // set it to average with a stock subclass, such as "GradientAverager"
    // Where all the tensors are: "cpu" (the default), or a GPU such as "cuda:1". One peer can use only one GPU. Your
    // own GPU work on the tensors must be finished, as after cudaDeviceSynchronize, before a step, a download and
    // apiary_unlock.
    const char *device;
    apiary_atomic atomic;
    bool owns_no_parts; // hivemind's bandwidth of 0: contribute values, and leave the reducing to the others
    bool keeps_values;  // hivemind's averaging_alpha of 0: contribute values, and take nothing of the mean
    // After this long in an all-reduce, the group goes on without its slowest member. By default it waits for as long
    // as data moves.
    double allreduce_timeout_s;
    // hivemind's SizeAdaptiveCompression: tensors of fewer values than the threshold get small_compression, by default
    // "none", and the others `compression`.
    size_t compression_threshold;
    const char *small_compression;
    // hivemind's PerTensorCompression: one codec for each tensor, in place of `compression` and the two fields above.
    const char *const *tensor_compressions;
    // As apiary_set_state, but from the start, so that no peer can download the averaged tensors alone.
    const apiary_state *further_state;
    // Other peers get only what apiary_give_state gives; see apiary_await_state_request.
    bool gives_state_on_request;
    // "auto" (the default) measures the network where that pays, and reduces along trees where those are faster. "flat"
    // keeps the whole group to hivemind's scheme, and "trees" takes trees in every group that can.
    const char *plan;
    // For an auxiliary peer: only the tensors' shapes count, and their `data` may be NULL. It takes no result.
    bool has_no_values;
    bool client_mode; // neither lead nor reduce nor share, although the peer can be dialed
} apiary_averager_options;

typedef struct apiary_step_options {
    size_t size;
    apiary_bytes gather; // optional: one msgpack value, which every member of the group receives
    bool only_follows;   // only join a group that others begin; for a peer that has come late
    double timeout_s;    // how long to look for a group; by default there is no limit
    // Find a group now, and average only after apiary_trigger. Until then you may write the tensors, under apiary_lock.
    // A group waits for the trigger for timeout_s at most.
    bool awaits_trigger;
    bool forbids_retries; // fail if a member is lost, where the others of an atomic step try again
    double least_wait_s;  // wait this long for a full group at first, if that is more than min_matchmaking_time_s
    // Without a target_group_size: form the group as soon as so many members with a weight have come, and no other peer
    // is known to be on its way.
    size_t enough_members;
} apiary_step_options;

// One member of a step's group, with the `gather` value that it gave.
typedef struct apiary_member {
    const char *id;
    apiary_bytes gather;
    const char *loss; // why the member was lost during the step, or NULL
    // How many rounds older its state is than the newest member's. It is 0 unless a member has set tags_rounds or
    // APIARY_ATOMIC_TRUE.
    uint64_t rounds_behind;
    bool is_stale; // its state was so old that it had the weight 0, and only received the mean
} apiary_member;

// What a step promises of its result. Each includes the one before it.
typedef enum apiary_guarantee {
    // The step failed, or was not atomic. After a loss, survivors may hold different values, and name different losses.
    APIARY_GUARANTEE_NONE,
    // All survivors were told the same, and hold the mean of exactly the members that were not lost. Each keeps its own
    // rounding residue from a lossy codec, or its own share of the way under an averaging_alpha.
    APIARY_GUARANTEE_ATOMIC,
    // All survivors hold the same bits.
    APIARY_GUARANTEE_SAME_BITS,
} apiary_guarantee;

typedef struct apiary_step_info {
    size_t size;
    apiary_guarantee guarantee;
    // Other members may hold a result that this peer lacks, so call apiary_download before the next step. A step that
    // is APIARY_PARTIAL says so when its survivors were too few for a verdict.
    bool must_download;
    size_t retries;               // how many all-reduces were abandoned after a loss
    const apiary_member *slowest; // a member that held the group up, or NULL; it lives as long as the task
    // How the all-reduce was laid out and what limited it, in a line for people, or ""; it lives as long as the task.
    const char *plan;
    double allreduce_s, survey_s; // the time after the group had formed, and the part of it spent measuring the network
} apiary_step_info;

// Creates an averager over `count` tensors, which must not overlap. Returns NULL on failure.
apiary_averager *apiary_averager_create(apiary_peer *peer, const apiary_averager_options *options,
                                        const apiary_tensor *tensors, size_t count, apiary_error *error);
// The same for tensors of the types "float32", "float16", "bfloat16" and "float64". They are averaged, and travel, as
// float32 in row-major order, so each member may have its own types and layouts.
apiary_averager *apiary_averager_create_typed(apiary_peer *peer, const apiary_averager_options *options,
                                              const apiary_typed_tensor *tensors, size_t count, apiary_error *error);
// Cancels any step or download, and closes the averager. When this returns, you may free the tensors.
void apiary_averager_close(apiary_averager *averager);

// An averager runs one step, download or lock at a time. Starting another meanwhile gives APIARY_INVALID. Do not touch
// the tensors while a step or a download is running.

// Finds a group, and replaces the tensors with its weighted mean. `options` may be NULL.
apiary_task *apiary_step(apiary_averager *averager, double weight, const apiary_step_options *options);
// Lets a step that awaits its trigger go on, with this weight; if the tensors are locked, once they are unlocked.
void apiary_trigger(apiary_averager *averager, double weight);
// Replaces the tensors and the round with the newest that other peers offer, all or nothing (hivemind's
// load_state_from_peers). It takes no state that is older than its own, and after a step that said must_download only a
// newer one. If nobody has one, it fails with the message that this peer goes on from its last committed state, which
// is safe to do.
apiary_task *apiary_download(apiary_averager *averager);
// Locks the tensors so that you can write them: from the end of this task until apiary_unlock, no other peer's download
// reads them.
apiary_task *apiary_lock(apiary_averager *averager);
void apiary_unlock(apiary_averager *averager);
// Asks the running step or download to end soon. Wait for its task to know that it has.
void apiary_cancel(apiary_averager *averager);

// Fills in `info` for an ended step, also a failed one, and with zeros for any other task. Set info->size to sizeof
// *info first.
void apiary_step_describe(const apiary_task *step, apiary_step_info *info);
// Returns a member of an ended step's group, or NULL if `index` is past the last.
const apiary_member *apiary_member_at(const apiary_task *step, size_t index);
// Returns how many steps have found a group. After a download, the count continues from the other peer's.
uint64_t apiary_round(apiary_averager *averager);
// Returns how many rounds the state has been through. A download takes the donors' revision along with their state.
uint64_t apiary_revision(apiary_averager *averager);
// Writes the bits that choose this peer's next group, as a text of '0' and '1'.
void apiary_group_bits(apiary_averager *averager, char bits[65]);

// Sets those bits, while no step or download is running.
bool apiary_set_group_bits(apiary_averager *averager, const char *bits, apiary_error *error);

// How far the running step is.
typedef struct apiary_averager_info {
    size_t size;
    bool has_group;
    bool is_awaited;  // Apiary members of that group have begun to send
    bool is_reducing; // it has taken the tensors
} apiary_averager_info;

// Fills in `info`. Set info->size to sizeof *info first.
void apiary_averager_describe(apiary_averager *averager, apiary_averager_info *info);

// Downloads

typedef struct apiary_download_options {
    size_t size;
    bool allows_older; // take the donors' best state even if this peer's own is newer
    // Also take a state that is not laid out like the averaged tensors, such as a stock optimizer's. An averager with
    // further state, or one that gives its state on request, always does.
    bool takes_any_state;
    double timeout_s; // cancel the download after this long; by default there is no limit
} apiary_download_options;

// After a failure, only `is_newest` and `has_timed_out` can be set.
typedef struct apiary_download_info {
    size_t size;
    bool is_newest;         // it has failed only because no donor that answered has a newer state
    bool has_timed_out;     // it has failed because timeout_s has passed
    bool has_revision;      // a stock donor may not say which revision it has given
    uint64_t revision;      // 0 is the state of a peer that has never averaged
    uint64_t round;         // this peer's, afterwards
    uint64_t rounds_behind; // how much further the donors were when it ended
    uint64_t reused_bytes;  // that this peer held already, and so were not sent
    // Both are 0 unless the link cannot keep up. Then they are its rate, and that at which the swarm's state changes.
    double bytes_per_s, needed_bytes_per_s;
    apiary_bytes metadata; // the donor's msgpack, or empty; it lives as long as the task
    size_t tensor_count;
    // How many of the first tensors have gone into this peer's own: none, the averaged ones, or those and the further
    // ones. Each of the two sets is written only if all of it fits.
    size_t written_count;
} apiary_download_info;

typedef struct apiary_donor {
    const char *id;
    uint64_t bytes; // that it has sent; 0 if it had the state, and nothing was needed of it
} apiary_donor;

// Like apiary_download. `options` may be NULL.
apiary_task *apiary_download_with(apiary_averager *averager, const apiary_download_options *options);
// Fills in `info` for an ended download, and with zeros for any other task. Set info->size to sizeof *info first.
void apiary_download_describe(const apiary_task *download, apiary_download_info *info);
// Returns a donor of an ended download, or NULL if `index` is past the last.
const apiary_donor *apiary_donor_at(const apiary_task *download, size_t index);
// Returns the type and shape of a downloaded tensor, or NULL if `index` is past the last. Its `data` is NULL.
const apiary_state_tensor *apiary_tensor_at(const apiary_task *download, size_t index);
// Copies out a downloaded tensor, from written_count on. `size` must be that of its elements. The task holds these
// tensors' memory until it is released.
bool apiary_tensor_read(const apiary_task *download, size_t index, void *destination, size_t size, apiary_error *error);

// Sharing the state. These may be called during a step or a download too.

// Begins or ends sharing; see withholds_state. Clients and auxiliary peers never share.
void apiary_allow_sharing(apiary_averager *averager, bool is_allowed);
// Among donors of one revision, downloads take the highest priority. Stock peers look at nothing else, and are shown
// the revision while no priority is set. NAN unsets it.
void apiary_set_priority(apiary_averager *averager, double priority);
// Makes metadata and further tensors a part of the state, in place of any earlier ones. Call it under apiary_lock, and
// write these tensors only under that lock. Their memory is borrowed until the next call, or until the averager is
// closed. A download of a state with the same types and shapes overwrites them, and the metadata. `state` may be NULL.
bool apiary_set_state(apiary_averager *averager, const apiary_state *state, apiary_error *error);

// With gives_state_on_request: the task is done when a download wants the state, once for all that come together.
// Answer with one of the next two functions, and then call this again. It fails when the averager is closed.
apiary_task *apiary_await_state_request(apiary_averager *averager);
// Answers with the whole state, which it copies on the calling thread. After a failure, the download is refused.
bool apiary_give_state(apiary_averager *averager, const apiary_state *state, apiary_error *error);
// Refuses the download, whose peer is told the reason.
void apiary_withhold_state(apiary_averager *averager, const char *reason);
// From the end of this task until apiary_unlock_reading, steps, downloads and apiary_lock wait before they write the
// tensors. There can be one reader at a time.
apiary_task *apiary_lock_reading(apiary_averager *averager);
// If the lock has not been granted yet, its task fails.
void apiary_unlock_reading(apiary_averager *averager);

// DiLoCo: an outer optimizer around your own training steps. docs/training.md is its manual.

typedef struct apiary_model_tensor {
    apiary_typed_tensor tensor; // unless it has one of the four types that are averaged, it only travels to joiners
    size_t fragment;
    bool is_buffer; // it becomes the group's mean, with no outer rate, momentum or compression
} apiary_model_tensor;

typedef struct apiary_diloco_options {
    size_t size;
    const char *run_id;              // required; without dots
    uint64_t sync_every;             // local steps in a round; the default is 500
    double outer_lr, outer_momentum; // the defaults are 0.7 and 0.9
    bool has_no_momentum;            // an outer_momentum of 0
    size_t fragments;                // that take turns within a round; the default is 1
    uint64_t delay_steps;            // local steps that go on while a fragment travels
    double mixing;                   // the share of its own values that the model keeps after a sync
    const char *compression;         // a codec, as for an averager, or "sparse" for SparseLoCo
    size_t top_k;                    // under "sparse", of each 4,096 values; the default is 64
    double error_decay;              // under "sparse"; the default is 0.95
    size_t min_group_size;           // the default is 2, and 1 lets a peer take outer steps alone
    size_t target_group_size;        // the first sync begins at once with so many; no peer is ever left out for it
    // How long a sync waits for slower peers. By default it is twice the time of a round's local steps, and a
    // minute at least.
    double timeout_s;
    // The rest are as for an averager.
    double min_matchmaking_time_s, request_timeout_s, silence_timeout_s, allreduce_timeout_s, bandwidth;
    const char *plan, *device;
    bool client_mode;
} apiary_diloco_options;

// What the task of an outer optimizer has done. One that is APIARY_FAILED means that nothing more will work.
typedef enum apiary_outcome {
    APIARY_OUTCOME_NOTHING,
    APIARY_OUTCOME_SYNCED,     // an outer step; the message names any members that were lost
    APIARY_OUTCOME_DOWNLOADED, // the model now has the weights of other peers, and its local steps are lost
    APIARY_OUTCOME_MISSED,     // a sync or a download has failed, as the message says; go on training
} apiary_outcome;

// The scalars of a checkpoint.
typedef struct apiary_diloco_progress {
    uint64_t revision; // the outer steps so far, one for each fragment of each round
    uint64_t digest;   // peers with the same one hold the same outer weights, bit for bit
    double priority;
    uint64_t run_steps; // the local steps of a peer that has been there from the start
    uint64_t own_steps, steps_since_sync, steps_since_download;
    apiary_outcome pending; // of a sync that has yet to be worked into the model
} apiary_diloco_progress;

typedef struct apiary_diloco_info {
    size_t size;
    apiary_outcome outcome;
    apiary_diloco_progress progress; // afterwards
    size_t fragment, member_count;
    uint64_t bytes_sent;
    double matchmaking_s, allreduce_s, download_s;
    size_t value_count;           // of the tensors that are averaged
    bool has_momenta, has_errors; // whether a checkpoint needs those arrays
} apiary_diloco_info;

// Each array is NULL, or has value_count floats in the host's memory: the tensors in their order, each row-major.
typedef struct apiary_diloco_arrays {
    float *weights, *momenta, *errors;
} apiary_diloco_arrays;

// The tensors must not overlap, and are borrowed until it is closed. Returns NULL on failure.
apiary_diloco *apiary_diloco_create(apiary_peer *peer, const apiary_diloco_options *options,
                                    const apiary_model_tensor *tensors, size_t count, apiary_error *error);
// Ends its task, leaves the run and frees its memory.
void apiary_diloco_close(apiary_diloco *diloco);

// It runs one of these five tasks at a time. Leave the model alone, and finish your GPU work on it, until that has
// ended.

// Call it first. It takes the model as the first weights, and then the run's state if there is one.
apiary_task *apiary_diloco_start(apiary_diloco *diloco);
// Call it after each local step. Unless a sync is due, the task has ended when it returns.
apiary_task *apiary_diloco_step(apiary_diloco *diloco);
// Waits for a sync that is under way, and works it into the model ahead of its time.
apiary_task *apiary_diloco_finish_sync(apiary_diloco *diloco);
// Waits for a sync that is under way, and fills the arrays. The progress is in the task's info.
apiary_task *apiary_diloco_save(apiary_diloco *diloco, const apiary_diloco_arrays *arrays);
// Takes what was saved as its state, and leaves the model as it is. The arrays must last until the task has ended.
apiary_task *apiary_diloco_load(apiary_diloco *diloco, const apiary_diloco_progress *progress,
                                const apiary_diloco_arrays *arrays);

// Whether the next apiary_diloco_step will touch the model, so that you need to finish your GPU work only then. If it
// says no, that step will not.
bool apiary_diloco_is_due(apiary_diloco *diloco);
// Asks a sync or a download that is under way to end soon.
void apiary_diloco_cancel(apiary_diloco *diloco);
// Fills in `info` for one of its tasks that has ended. Set info->size to sizeof *info first.
void apiary_diloco_describe(const apiary_task *task, apiary_diloco_info *info);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif

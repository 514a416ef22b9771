// libapiary: a peer of a hivemind swarm, with its DHT and decentralized averaging. docs/library.md is the manual.
//
// - A peer runs threads of its own. The library prints nothing, and leaves signals and their handlers alone.
// - Any thread may call any function, but nothing may be used once it is being stopped, closed or released.
// - Work that waits for the network gives a task, never NULL. Wait for it, and then release it.
// - Options start with their own size, so that they can grow. Zero is always the default.
// - Arguments are copied, except for an averager's tensors. Times are in seconds.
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
typedef struct apiary_task apiary_task;

typedef struct apiary_bytes {
    const void *data;
    size_t size;
} apiary_bytes;

// Why a function gave NULL. Pass NULL for it if you do not care.
typedef struct apiary_error {
    char message[640];
} apiary_error;

const char *apiary_version(void);

// Tasks

typedef enum apiary_status {
    APIARY_PENDING,
    APIARY_DONE,
    APIARY_PARTIAL, // a step that lost a member: each value is untouched, or a mean of some of the members
    APIARY_FAILED,  // nothing has changed
    APIARY_INVALID, // the call was wrong, and nothing was tried
} apiary_status;

#define APIARY_FOREVER (-1.0)

// Gives APIARY_PENDING if the time runs out first. With 0 it only looks.
apiary_status apiary_wait(apiary_task *task, double timeout_s);
// Of a task that has ended: the cause, a warning, or "". What a task gives out lives until it is released.
const char *apiary_message(const apiary_task *task);
// At any time, also after its peer has stopped. The work itself goes on.
void apiary_release(apiary_task *task);

// Peers

// A list of addresses is multiaddrs, with spaces or commas between them.
typedef struct apiary_peer_options {
    size_t size;
    const char *initial_peers;   // each /ip4/HOST/tcp/PORT/p2p/ID or HOST:PORT; with none it starts a swarm
    const char *host_maddrs;     // where to listen; /ip4/127.0.0.1/tcp/0
    const char *announce_maddrs; // what to tell others instead
    const char *identity_path;   // a file that keeps the peer's id, created if need be
    bool client_mode;            // it only dials
    bool allow_plaintext;        // no encryption with peers that allow that too
    bool signs_records;          // those whose subkey holds its `owner`; this needs an identity_path
    double join_timeout_s;       // how long to keep trying the initial peers
    double wait_timeout_s;       // for one answer; 5
    const char *allow_peers;     // a file of peer ids: it talks to no others
    size_t max_queued_bytes;     // what it holds of unfinished requests and unread answers; 2 GiB
    size_t io_threads;           // for sockets and encryption, 256 at most; one for each core that it may use, up to 16
} apiary_peer_options;

typedef struct apiary_peer_info {
    size_t size;
    const char *id, *addresses, *owner; // they live as long as the peer; the addresses have spaces between them
    bool is_client;                     // by choice, or because nobody can reach it
    size_t known_peers, silent_peers, connections;
    size_t stored_keys, stored_bytes, cached_keys;
    size_t refusals;        // of peers that are not allowed, or past a limit
    char last_refusal[128]; // whom, and why
    size_t io_threads;      // the most that it uses; they start as bulk data needs them
} apiary_peer_info;

// It listens at once. With initial peers, apiary_join must succeed before it stores, gets or averages.
apiary_peer *apiary_peer_start(const apiary_peer_options *options, apiary_error *error);
apiary_task *apiary_join(apiary_peer *peer);
// Set info->size first.
void apiary_peer_describe(apiary_peer *peer, apiary_peer_info *info);
// Ends its tasks, and closes its averagers.
void apiary_peer_stop(apiary_peer *peer);

// The DHT

// Stock peers read both as msgpack. The subkey must be one msgpack value, or empty for a key with a single value.
typedef struct apiary_entry {
    apiary_bytes subkey, value;
    double expiration_s; // Unix time
} apiary_entry;

apiary_task *apiary_store(apiary_peer *peer, const char *key, apiary_bytes subkey, apiary_bytes value,
                          double expiration_s);
// Without `latest`, the first live copy will do. A key without a value is done, with no entries.
apiary_task *apiary_get(apiary_peer *peer, const char *key, bool latest);
// NULL past the last.
const apiary_entry *apiary_entry_at(const apiary_task *get, size_t index);

// Averaging

// Contiguous float32 values, which must stay in place until the averager is closed.
typedef struct apiary_tensor {
    void *data;
    const int64_t *shape;
    size_t rank;
} apiary_tensor;

// The names and defaults are hivemind's.
typedef struct apiary_averager_options {
    size_t size;
    const char *prefix; // required: peers with the same one average together
    size_t target_group_size, min_group_size;
    const char *initial_group_bits;
    // none, float16, meanstd_16bit, uniform_8bit, quantile_8bit or blockwise_8bit
    const char *compression, *state_compression;
    size_t part_size_bytes;
    size_t connections_per_peer; // by default, as many as help
    double bandwidth;            // in any unit that the swarm shares
    double averaging_alpha;
    double min_matchmaking_time_s, request_timeout_s;
    double silence_timeout_s; // a member is dropped when nothing has moved for so long; 10
    bool auxiliary;           // it helps to reduce, and its own values do not count
    bool withholds_state;
    bool tags_rounds;       // only peers in the same round meet; not with stock peers
    bool requires_grad;     // to meet stock peers that average parameters directly
    const char *class_name; // to meet a stock subclass, such as GradientAverager
    // Where all the tensors are: "cpu", or a GPU such as "cuda:1". One peer uses one GPU. Your own work on them must be
    // done, as after cudaDeviceSynchronize, before a step, a download and apiary_unlock.
    const char *device;
} apiary_averager_options;

typedef struct apiary_step_options {
    size_t size;
    apiary_bytes gather; // one msgpack value, which all members get
    bool only_follows;   // join the next group that others begin, as a peer should that has come late
    double timeout_s;    // for finding a group; none
} apiary_step_options;

typedef struct apiary_member {
    const char *id;
    apiary_bytes gather;
    const char *loss; // why it was lost, or NULL
} apiary_member;

apiary_averager *apiary_averager_create(apiary_peer *peer, const apiary_averager_options *options,
                                        const apiary_tensor *tensors, size_t count, apiary_error *error);
// Cancels what it is doing. When it returns, the tensors may be freed.
void apiary_averager_close(apiary_averager *averager);

// An averager does one of these three at a time. Leave the tensors alone until a step or a download has ended.

// Finds a group, and replaces the tensors with its weighted mean. `options` may be NULL.
apiary_task *apiary_step(apiary_averager *averager, double weight, const apiary_step_options *options);
// Replaces the tensors and the round with another peer's, all or nothing.
apiary_task *apiary_download(apiary_averager *averager);
// Once that is done, and until apiary_unlock, no download by another peer reads the tensors.
apiary_task *apiary_lock(apiary_averager *averager);
void apiary_unlock(apiary_averager *averager);
// Makes a step or a download end soon.
void apiary_cancel(apiary_averager *averager);

// Of a step's group; NULL past the last.
const apiary_member *apiary_member_at(const apiary_task *step, size_t index);
// How many steps have found a group, those before a download included.
uint64_t apiary_round(apiary_averager *averager);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif

// The transfer workload, Ray's benchmark of tensor transports: peer 1 sends and measures the time, and peer 0 receives.
// In `real` they are in different processes. A round tests one transport at one size.
#pragma once

#include "net/transfer/flow.h"
#include "net/transfer/transfer.h"
#include "scenarios/runner/run.h"

#define RECEIVER_PEER 0
#define SENDER_PEER 1
#define TRANSFER_SIZES_MAX 32
#define LATENCY_TRANSFERS 10

#define TRANSFER_TESTS                                                                                                 \
    "throughput_new_send_per_recv|throughput_same_send_per_recv|latency_test|raw_latency|raw_throughput"
enum transfer_test {
    TEST_NEW,
    TEST_SAME,
    TEST_LATENCY,
    TEST_RAW_LATENCY,
    TEST_RAW_THROUGHPUT,
    TEST_COUNT,
};

struct transfer_size {
    char label[24];
    size_t bytes;
    uint64_t transfers;
    unsigned depth; // how many regions each peer holds
};

struct transfer_params {
    const char *size_names, *transport_names, *test_names;
    bool enable_10gb, enable_torch_bench, enable_nixl;
    int on_device;
    uint64_t num_transfers;
    double in_flight_bytes, timeout_s;

    struct transfer_size sizes[TRANSFER_SIZES_MAX];
    size_t size_count;
    unsigned tests, transports; // a bit for each
    unsigned named_transports;  // transports requested by name; it is an error if one cannot run
};

extern const struct field TRANSFER_PARAMS[];
bool transfer_params_prepare(void *params, uint32_t *peer_count, const char **faulty_key, struct error *error);
bool transfer_is_on_device(const struct transfer_params *params, enum tensor_transport_kind kind);

// The sender calls this to start a round. The request has one byte for the transport and one for the size.
#define ROUND_HANDLER "TransferBenchmark.rpc_round"
// The request is a serial number, a byte that says whether to check every byte, and a tensor reference. The reply is
// empty.
#define TAKE_HANDLER "TransferBenchmark.rpc_take"
#define SERIAL_BYTES 8
// A stream that starts with a serial number, then carries one flow after another. Each invitation from the receiver
// also acknowledges the previous flow.
#define RAW_HANDLER "TransferBenchmark.rpc_raw"
// A stream of heartbeats, so that each peer notices the other's death whatever else it is waiting for.
#define HEARTBEAT_HANDLER "TransferBenchmark.rpc_watch"

// The state that both the sender and the receiver keep.
struct transfer_peer {
    struct run *run;
    const struct transfer_params *params;
    uint32_t peer;
    struct world *world; // NULL once it has stopped
    struct transfer_node *node;
    struct tensor_transport *transports[TRANSPORT_COUNT];
    handle heartbeat_stream;

    // These belong to the current round.
    const struct transfer_size *size;
    struct tensor_transport *transport;
    struct region_pool *pool;
};

// Starts the peer. If that fails, it fails the run and returns false.
bool transfer_peer_start(struct transfer_peer *transfer_peer, struct run *run, uint32_t peer);
// Returns false and sets the error if the transport cannot run here.
bool transfer_peer_begin_round(struct transfer_peer *transfer_peer, enum tensor_transport_kind kind, size_t size_index,
                               struct error *error);
// Open or accept the heartbeat stream with this reader, then pass the stream to transfer_peer_start_heartbeats.
struct stream_reader transfer_peer_heartbeat_reader(struct transfer_peer *transfer_peer);
void transfer_peer_start_heartbeats(struct transfer_peer *transfer_peer, handle stream);
// Fails the run, unless this peer is stopping or the run has finished.
void transfer_peer_fail(struct transfer_peer *transfer_peer, const char *doing, struct outcome outcome);
bool transfer_peer_is_running(const struct transfer_peer *transfer_peer);
void transfer_peer_stopped(struct transfer_peer *transfer_peer);

// The receiver sends {"listening": true} once it has started.
struct transfer_receiver *transfer_receiver_begin(struct run *run);
void transfer_receiver_stopped(struct transfer_receiver *receiver);

// The times are in seconds, and are 0 where nothing was measured.
struct transfer_stats {
    double times_s[TRANSPORT_COUNT][TRANSFER_SIZES_MAX][TEST_COUNT];
    uint64_t transfers;
    double verified_bytes;
};

struct transfer_sender *transfer_sender_begin(struct run *run, struct transfer_stats *stats);
void transfer_sender_connect(struct transfer_sender *sender);
void transfer_sender_stopped(struct transfer_sender *sender);

// Sets the metrics and the table, and writes the file that TEST_OUTPUT_JSON names.
void transfer_report(struct run *run, const struct transfer_stats *stats);
bool transfer_check_output_path(struct error *error);

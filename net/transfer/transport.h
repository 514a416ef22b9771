// The interface of a tensor transport, which moves a tensor's bytes outside the peers' connection: shared memory, UCX,
// CUDA IPC or NCCL. The two ends exchange one handshake message each over a stream, and then move the bytes in jobs. A
// NULL transport always stands for `tcp`, which is the stream itself and so exists in both worlds.
#pragma once

#include "base/error.h"
#include "net/peer_id.h"

#include <stdatomic.h>

#define TENSOR_TRANSPORT_NAMES "tcp|shm|shm_handover|ucx|cuda_ipc|nccl"
enum tensor_transport_kind {
    TRANSPORT_TCP,
    TRANSPORT_SHM,
    TRANSPORT_SHM_HANDOVER,
    TRANSPORT_UCX,
    TRANSPORT_CUDA_IPC,
    TRANSPORT_NCCL,
    TRANSPORT_COUNT,
};

struct device_queue;
struct region;
struct tensor_transport;

// A handshake message from one end's transport to the other's.
struct transport_handshake {
    size_t size;
    uint8_t bytes[16384];
};

// One side, sending or receiving, of one tensor's transfer.
struct transfer_side {
    struct tensor_transport *transport;
    struct region *region;
    struct peer_id remote;
    void *state;           // belongs to the transport
    atomic_bool has_ended; // a job that waits for the other end must give up soon after this is set
};

// Handshakes come from remote peers: do not trust them. Only `close` and `answer` are required.
struct tensor_transport_ops {
    void (*close)(struct tensor_transport *transport);
    // Runs in a job, and prepares a region that will be offered. It may supply the host memory itself, with
    // region_adopt.
    bool (*provide)(struct tensor_transport *transport, struct region *region, struct error *error);
    void (*reclaim)(struct tensor_transport *transport, struct region *region);

    // The handshake: `invite` runs at the receiver, `answer` at the sender, and `attach` at the receiver again. An
    // answer must not be empty.
    bool (*invite)(struct transfer_side *transfer_side, struct transport_handshake *invitation, struct error *error);
    bool (*answer)(struct transfer_side *transfer_side, struct span invitation, struct transport_handshake *answer,
                   struct error *error);
    bool (*attach)(struct transfer_side *transfer_side, struct span answer, struct error *error);
    // Runs in a job at the sender, for a transport in which the sender is active. `queue` is set if the region is on a
    // device.
    bool (*send)(struct transfer_side *transfer_side, struct device_queue *queue, struct error *error);
    // Runs in a job at the receiver. Without it the transport is a hand-over: `attach` maps the sender's memory and
    // passes it to region_adopt, and nothing is copied.
    bool (*receive)(struct transfer_side *transfer_side, size_t offset, size_t size, struct device_queue *queue,
                    struct error *error);
    // Frees `state`, if that is set, once no job runs for the transfer.
    void (*detach)(struct transfer_side *transfer_side);
};

struct tensor_transport {
    const struct tensor_transport_ops *ops;
    const char *name;
    bool takes_host, takes_device; // which kinds of memory it can move
    // A serial transport receives a tensor in one piece, and one tensor at a time. The others receive pieces in
    // parallel, and never wait for the sender.
    bool is_serial;
};

// Returns false if the bytes do not fit.
static inline bool transport_handshake_append(struct transport_handshake *handshake, const void *bytes, size_t size)
{
    if (size > sizeof handshake->bytes - handshake->size)
        return false;
    memcpy(handshake->bytes + handshake->size, bytes, size);
    handshake->size += size;
    return true;
}

static inline const char *tensor_transport_name(const struct tensor_transport *transport)
{
    return transport ? transport->name : "tcp";
}

static inline bool tensor_transport_hands_over(const struct tensor_transport *transport)
{
    return transport && !transport->ops->receive;
}

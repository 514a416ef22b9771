// A way for a tensor's bytes to travel beside the peers' connection: shared memory, UCX, or from GPU to GPU. The two
// ends exchange one note each over a stream, and then move the bytes in jobs. Wherever a transport is asked for, NULL
// stands for `tcp`, which is the stream itself and so exists in both worlds.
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

// From one end's transport to the other's.
struct transport_note {
    size_t size;
    uint8_t bytes[16384];
};

// One tensor on its way, at one end.
struct passage {
    struct tensor_transport *transport;
    struct region *region;
    struct peer_id remote;
    void *state;           // the transport's
    atomic_bool has_ended; // a job that waits for the other end must give up soon after this is set
};

// Notes come from strangers. Only `close` and `answer` are required.
struct tensor_transport_ops {
    void (*close)(struct tensor_transport *transport);
    // In a job: readies a region that is to be offered. It may bring the host memory itself, with region_adopt.
    bool (*provide)(struct tensor_transport *transport, struct region *region, struct error *error);
    void (*reclaim)(struct tensor_transport *transport, struct region *region);

    // These three follow each other: at the receiver, at the sender, and at the receiver again. An answer is not empty.
    bool (*invite)(struct passage *passage, struct transport_note *invitation, struct error *error);
    bool (*answer)(struct passage *passage, struct span invitation, struct transport_note *answer, struct error *error);
    bool (*attach)(struct passage *passage, struct span answer, struct error *error);
    // In a job, where the sender has a part to play. It has a queue if the region is on a device.
    bool (*send)(struct passage *passage, struct device_queue *queue, struct error *error);
    // Likewise at the receiver. Without it the transport is a hand-over: `attach` maps the sender's memory with
    // region_adopt, and nothing moves.
    bool (*receive)(struct passage *passage, size_t offset, size_t size, struct device_queue *queue,
                    struct error *error);
    // For a passage that has a state, once no job runs for it.
    void (*detach)(struct passage *passage);
};

struct tensor_transport {
    const struct tensor_transport_ops *ops;
    const char *name;
    bool takes_host, takes_device; // as the memory of its regions
    // It receives a tensor whole, and one at a time. Others take pieces side by side, and never wait for the sender.
    bool is_serial;
};

// False if it does not fit.
static inline bool transport_note_append(struct transport_note *note, const void *bytes, size_t size)
{
    if (size > sizeof note->bytes - note->size)
        return false;
    memcpy(note->bytes + note->size, bytes, size);
    note->size += size;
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

// cuda_ipc: the receiver opens the sender's allocation in its own process, and copies from GPU to GPU.
#include "compute/cuda/memory.h"
#include "net/real/transports/cuda/module.h"
#include "net/transfer/region.h"

#include <stdlib.h>

// The receiver sends this as its invitation. Apiary 0.1 has no leases: its invitation is empty, and its answer is a
// handle followed by a count of frees. A receiver of that version closes what it has open when the count changes.
static const char TAKES_LEASES[] = "lease";
#define UNLEASED_ANSWER_BYTES (sizeof(cudaIpcMemHandle_t) + sizeof(uint64_t))

struct ipc {
    struct tensor_transport transport;
    struct cuda_device *gpu;
};

static struct cuda_device *gpu_of(struct tensor_transport *transport)
{
    return CONTAINER_OF(transport, struct ipc, transport)->gpu;
}

static bool provide(struct tensor_transport *transport, struct region *region, struct error *error)
{
    if (!region->on_device)
        return FAIL(error, "cuda_ipc cannot move a tensor that is in the host's memory");
    return cuda_export(gpu_of(transport), region->device_memory, error) ||
           FAIL_WITHIN(error, "CUDA cannot share the tensor");
}

static bool invite(struct transfer_side *transfer_side, struct transport_handshake *handshake, struct error *error)
{
    (void)error;
    transfer_side->state = NEW(struct shared_memory);
    return transport_handshake_append(handshake, TAKES_LEASES, sizeof TAKES_LEASES);
}

static bool answer(struct transfer_side *transfer_side, struct span invitation, struct transport_handshake *handshake,
                   struct error *error)
{
    (void)error;
    bool takes_lease = span_equal(invitation, span_of(TAKES_LEASES, sizeof TAKES_LEASES));
    struct shared_memory shared =
        cuda_describe_export(gpu_of(transfer_side->transport), transfer_side->region->device_memory, takes_lease);
    if (!takes_lease)
        shared.lease = (struct lease_address){0};
    return transport_handshake_append(handshake, &shared, takes_lease ? sizeof shared : UNLEASED_ANSWER_BYTES);
}

static bool attach(struct transfer_side *transfer_side, struct span answered, struct error *error)
{
    bool has_lease = answered.size == sizeof(struct shared_memory);
    if (!has_lease && answered.size != UNLEASED_ANSWER_BYTES)
        return FAIL(error, "the sender's answer is malformed");
    memcpy(transfer_side->state, answered.data, has_lease ? answered.size : sizeof(cudaIpcMemHandle_t));
    return true;
}

static bool receive(struct transfer_side *transfer_side, size_t offset, size_t size, struct device_queue *queue,
                    struct error *error)
{
    const uint8_t *source;
    struct import *import = import_acquire(cuda_queue_of(queue), transfer_side->state, &source);
    if (import)
        cuda_copy(queue, transfer_side->region->device_memory + offset, source + offset, size);
    bool succeeded = cuda_finish(queue, error);
    if (import)
        import_release(import);
    return succeeded;
}

static void detach(struct transfer_side *transfer_side)
{
    free(transfer_side->state);
}

static void close_transport(struct tensor_transport *transport)
{
    imports_close_all(gpu_of(transport));
    free(CONTAINER_OF(transport, struct ipc, transport));
}

struct tensor_transport *cuda_ipc_open(struct cuda_device *gpu)
{
    static const struct tensor_transport_ops OPS = {close_transport,  provide,          .invite = invite,
                                                    .answer = answer, .attach = attach, .receive = receive,
                                                    .detach = detach};
    struct ipc *ipc = NEW(struct ipc);
    *ipc = (struct ipc){{&OPS, "cuda_ipc", .takes_device = true, .is_serial = true}, gpu};
    return &ipc->transport;
}

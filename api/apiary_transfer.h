// libapiary's tensor transfer. A peer offers a tensor, and passes its reference on in any message. Whoever has the
// reference may fetch the tensor, any number of times, until the offer is withdrawn. The rules at the top of apiary.h
// hold here too, and docs/transfer.md is the manual.
#ifndef APIARY_TRANSFER_H
#define APIARY_TRANSFER_H

#include "apiary.h"

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

// Both ends have a `transport`, which is "auto" by default: the fastest that they share. That is "shm" or "cuda_ipc"
// within a machine, and else "tcp", the peers' own connection. It is "ucx" (with RDMA) or "nccl", which encrypt
// nothing, only if each end either names it or has allow_plaintext. A fetch that names a transport takes no other.
typedef struct apiary_offer_options {
    size_t size;
    const char *device; // where the tensor is: "cpu" (the default), or a GPU on which your own work has finished
    const char *transport;
    const char *receiver; // the id of the only peer that may fetch it; by default, anybody who has the reference
    // Send from the tensor's own memory, in place of a copy. Leave it unchanged until apiary_withdraw has ended. Such
    // an offer has neither "shm" nor "cuda_ipc".
    bool borrows;
    const char *tag; // up to 31 bytes for the receiver, which apiary_reference_describe gives
} apiary_offer_options;

typedef struct apiary_fetch_options {
    size_t size;
    const char *device; // where the destination is
    const char *transport;
} apiary_fetch_options;

typedef struct apiary_reference_info {
    size_t size;
    const char *dtype;
    size_t rank;
    int64_t shape[8];
    size_t byte_count;
    char owner[56], tag[32];
} apiary_reference_info;

// Leave the tensor unchanged until the task has ended. apiary_result then gives the reference. A tensor of up to 64 KiB
// in the host's memory travels inside that, and so outlasts its offer. `options` may be NULL.
apiary_task *apiary_offer(apiary_peer *peer, const apiary_state_tensor *tensor, const apiary_offer_options *options);
// Ends an offer of this peer. Fetches that have begun still finish, and for a borrowed tensor the task waits for them.
apiary_task *apiary_withdraw(apiary_peer *peer, apiary_bytes reference);

// Fills in `info`, without asking anybody. Set info->size to sizeof *info first.
bool apiary_reference_describe(apiary_bytes reference, apiary_reference_info *info, apiary_error *error);
// Writes the tensor to `destination`, which has its byte_count and must last until the task has ended. After a failure
// it may hold a part of it. apiary_result gives the transport's name, or "inline", or "copy" for this peer's own offer.
// It fails after 30 s of silence. `options` may be NULL.
apiary_task *apiary_fetch(apiary_peer *peer, apiary_bytes reference, void *destination, size_t byte_count,
                          const apiary_fetch_options *options);
// Asks a fetch to end soon. Wait for its task to know that it has.
void apiary_cancel_fetch(apiary_peer *peer, const apiary_task *fetch);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif

// The controls of the emulated GPU. An emulated module exports them under the name EMULATION_SYMBOL, and first sets
// them from the variable APIARY_EMULATION, as in "gpus=2 order=reversed streams=eager memory_bytes=300e6 lose_at=900".
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EMULATION_SYMBOL "apiary_emulation"
#define EMULATION_VARIABLE "APIARY_EMULATION"

struct emulation {
    int gpus;
    size_t memory_bytes; // of each GPU
    // The order of blocks, of a block's warps, and of a warp's threads. Each runs until it must wait.
    enum {
        ORDER_FORWARD,
        ORDER_REVERSED,
        ORDER_SHUFFLED
    } order;
    bool streams_are_eager; // else work runs as late as is legal: when the host waits for it
    // These are values of `calls`, or 0 for never. At `fail_at` one call fails and does nothing; from `lose_at` on, all
    // fail.
    uint64_t fail_at, lose_at;
    int nccl_version;  // as ncclGetVersion gives it
    bool prints_bytes; // prints `staged_bytes` and `direct_bytes` to standard error, after each transfer

    uint64_t calls;
    uint64_t allocations;      // of device and pinned memory
    uint64_t device_waits;     // calls that wait for all of a GPU's streams
    uint64_t pageable_copies;  // copies of unpinned memory, which could not overlap other work
    uint64_t transfers, waits; // copies between host and GPU; waits for a stream or an event
    // The bytes of those transfers: through the queues' own buffers, and from or to memory that was registered.
    uint64_t staged_bytes, direct_bytes;
    uint64_t main_thread_waits;
    int64_t live_objects; // allocations, streams, events and handles
};

// The writing half of a connection: from yamux, through the cipher, into the socket. It runs on any I/O thread.
#pragma once

#include "net/real/libp2p/cipher_queue.h"
#include "net/real/loop/io_balance.h"
#include "net/real/loop/zero_copy.h"

struct connection;

// It belongs to the half's owner, unless noted. While the half is watched, the socket is full or still connecting.
struct socket_writer {
    struct socket_half half;
    struct io_load load;
    struct cipher_queue queue;
    struct rope unwritten; // ready for the socket
    struct zero_copy zero_copy;
    size_t burst_bytes;                    // since the socket was last full, or there was nothing to write
    uint64_t batches_taken;                // from yamux; under the connection's lock
    atomic_uint_fast64_t batches_released; // it no longer refers to the plaintext of that many. Any thread may look
    bool is_connecting;
    _Atomic(const char *) failure; // of the socket. The loop's thread makes it the fault, after a last read
};

void socket_writer_init(struct connection *connection, int descriptor, bool is_connecting);
void socket_writer_free(struct socket_writer *writer);
// What is in the connection's output goes as it is, and all that follows as records.
void socket_writer_start_encrypting(struct connection *connection);
// For a settled connection that is about to close: writes as much of its output as the socket takes at once.
void socket_writer_finish(struct connection *connection);

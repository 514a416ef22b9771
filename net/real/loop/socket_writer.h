// The writing half of a connection: it takes frames from yamux, encrypts them (libp2p/cipher.h) and writes the socket.
// It runs on any I/O thread.
#pragma once

#include "net/real/libp2p/cipher_queue.h"
#include "net/real/loop/io_balance.h"
#include "net/real/loop/send_limit.h"
#include "net/real/loop/zero_copy.h"

struct connection;

// Only the thread that owns the half may use these fields, unless noted. While the half is watched, the socket is full
// or still connecting.
struct socket_writer {
    struct socket_half half;
    struct io_load load;
    struct cipher_queue queue;
    struct rope unwritten; // ready for the socket
    struct zero_copy zero_copy;
    struct send_limit limit;
    size_t burst_bytes;     // bytes written since the socket was last full, or there was nothing to write
    uint64_t batches_taken; // batches taken from yamux; guarded by the connection's lock
    // The writer no longer refers to the plaintext of this many batches. Any thread may read it.
    atomic_uint_fast64_t batches_released;
    bool is_connecting;
    // The socket's error. After a last read, the loop's thread makes it the connection's fault.
    _Atomic(const char *) failure;
};

void socket_writer_init(struct connection *connection, int descriptor, bool is_connecting);
void socket_writer_free(struct socket_writer *writer);
// What is in the connection's output now is sent unencrypted, and all that follows as encrypted records.
void socket_writer_start_encrypting(struct connection *connection);
// Writes as much of the output as the socket takes at once, on a connection that is about to close. Quiesce the halves
// first.
void socket_writer_finish(struct connection *connection);

// The reading half of a connection: it reads the socket, decrypts (libp2p/cipher.h) and passes the plaintext to yamux.
// It runs on any I/O thread.
#pragma once

#include "net/real/libp2p/cipher_queue.h"
#include "net/real/loop/io_balance.h"

struct connection;

// Only the thread that owns the half may use these fields, unless noted.
struct socket_reader {
    struct socket_half half;
    struct io_load load;
    struct record_splitter splitter;
    struct cipher_queue queue;
    struct rope input;  // plaintext that has not been parsed
    size_t burst_bytes; // bytes read since the socket was last empty
    // Why no more bytes will come, or NULL. It becomes the connection's fault once all input has been parsed.
    const char *end;
    bool has_forgery; // a record has failed its integrity check
    // The last bulk data was read straight into its destination, so the next may have a destination too.
    bool expects_direct_read;
    atomic_bool is_paused;       // reading waits until the loop's thread has taken what was read
    atomic_size_t partial_bytes; // the memory held for an incomplete record; any thread may read it
    size_t unreported_bytes;     // growth of partial_bytes that the next parse passes on to yamux
};

void socket_reader_init(struct connection *connection, int descriptor);
void socket_reader_free(struct socket_reader *reader);
// Treats the input that has not been parsed yet, and all that follows, as encrypted records.
void socket_reader_start_decrypting(struct connection *connection);
// Parses what the other side sent last, on a connection that can no longer be written to. Quiesce the halves first.
void socket_reader_finish(struct connection *connection);

// The reading half of a connection: from the socket, through the cipher, into yamux. It runs on any I/O thread.
#pragma once

#include "net/real/libp2p/cipher_queue.h"
#include "net/real/loop/io_balance.h"

struct connection;

// It belongs to the half's owner, unless noted.
struct socket_reader {
    struct socket_half half;
    struct io_load load;
    struct record_splitter splitter;
    struct cipher_queue queue;
    struct rope input;           // plaintext that has not been parsed
    size_t burst_bytes;          // since the socket was last empty
    const char *end;             // why no more will come. It becomes the fault once all that came has been parsed
    bool has_forgery;            // a record has failed its check
    bool expects_places;         // the latest bulk was read straight into its place, so the next may have one too
    atomic_bool is_paused;       // until the loop's thread has taken what has been read
    atomic_size_t partial_bytes; // the room of a record that has come in part. Any thread may look
    size_t unreported_bytes;     // of such records, until the next parse counts them
};

void socket_reader_init(struct connection *connection, int descriptor);
void socket_reader_free(struct socket_reader *reader);
// What has come and has not been parsed is records, and so is all that follows.
void socket_reader_start_decrypting(struct connection *connection);
// For a settled connection that can no longer be written to: parses what the other side sent last.
void socket_reader_finish(struct connection *connection);

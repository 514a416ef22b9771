// A client that speaks libp2p over a blocking loopback socket, byte by byte as a test tells it to.
#pragma once

#include "base/list.h"
#include "net/real/libp2p/noise.h"

enum {
    ROGUE_SYN = 1,
    ROGUE_RST = 8
};

struct rogue_self {
    struct identity identity;
    struct noise_credentials credentials;
};

struct rogue {
    int descriptor;
    struct cipher sending, receiving;
    struct buffer heard; // decrypted, and not yet parsed
    uint32_t next_stream;
    struct list link; // among all that are open, which may stay so until the test ends
};

void rogue_self_init(struct rogue_self *self);
// A bare TCP connection to that port of 127.0.0.1.
int rogue_dial(uint16_t port);
// Through the handshake, up to yamux.
struct rogue *rogue_connect(uint16_t port, const struct rogue_self *self);
void rogue_close(struct rogue *rogue);

// These are false once the other side has closed the connection.
bool rogue_send(struct rogue *rogue, struct span bytes);
// One data frame, with all of `data`, which is emptied.
bool rogue_send_data(struct rogue *rogue, unsigned flags, uint32_t stream, struct rope *data);
// Opens a stream to that handler, with `data` behind the name.
bool rogue_open(struct rogue *rogue, const char *name, struct rope *data);
// Reads until a stream is reset or the connection is ended, and gives the code of that. -1 if it closes without a word.
int64_t rogue_await_refusal(struct rogue *rogue);
// Reads until the other side has taken all that was sent.
bool rogue_ping(struct rogue *rogue);

// A raw libp2p client for tests of misbehaviour. It uses a blocking loopback socket, and sends exactly the bytes that
// the test gives it.
#pragma once

#include "base/list.h"
#include "net/real/libp2p/noise.h"

enum {
    YAMUX_SYN = 1,
    YAMUX_RST = 8
};

struct raw_identity {
    struct identity identity;
    struct noise_credentials credentials;
};

struct raw_client {
    int descriptor;
    struct cipher sending, receiving;
    struct buffer plaintext; // decrypted, and not yet parsed
    uint32_t next_stream;
    struct list link; // in the list of open clients, which keeps them reachable until the test ends
};

void raw_identity_init(struct raw_identity *self);
// Opens a bare TCP connection to that port of 127.0.0.1.
int raw_client_dial(uint16_t port);
// Connects and completes the Noise handshake, so that yamux frames come next.
struct raw_client *raw_client_connect(uint16_t port, const struct raw_identity *self);
void raw_client_close(struct raw_client *client);

// The functions that return bool return false once the other side has closed the connection.
bool raw_client_send(struct raw_client *client, struct span bytes);
// Sends all of `data` as one yamux frame, and empties it.
bool raw_client_send_data(struct raw_client *client, unsigned flags, uint32_t stream, struct rope *data);
// Opens a stream to that handler, and sends `data` after the name.
bool raw_client_open(struct raw_client *client, const char *name, struct rope *data);
// Reads until a RST or GO_AWAY comes, and returns its code. Returns -1 if the connection closes without either.
int64_t raw_client_await_refusal(struct raw_client *client);
// Sends a ping and reads until its answer, which shows that the other side has read all that was sent.
bool raw_client_ping(struct raw_client *client);

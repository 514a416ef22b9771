#include "tests/support/rogue.h"

#include "net/real/libp2p/multistream.h"

#include <criterion/criterion.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#define HEADER_BYTES 12
#define PATIENCE_S 60

enum {
    TYPE_DATA,
    TYPE_PING = 2,
    TYPE_GO_AWAY
};

// Criterion's own assertions send a message each.
#define MUST(condition)                                                                                                \
    if (!(condition))                                                                                                  \
    cr_assert_fail("the rogue client needs %s", #condition)

void rogue_self_init(struct rogue_self *self)
{
    struct error error;
    MUST(identity_generate(&self->identity, &error) &&
         noise_credentials_init(&self->credentials, &self->identity, cipher_speeds_here()));
}

int rogue_dial(uint16_t port)
{
    struct sockaddr_in server = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    struct timeval patience = {PATIENCE_S};
    int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    MUST(connect(descriptor, (struct sockaddr *)&server, sizeof server) == 0);
    return descriptor;
}

static bool send_rope(struct rogue *rogue, struct rope *bytes)
{
    struct arena arena = {0};
    struct payload *payload = rope_take(bytes, bytes->size);
    struct span flat = payload_flatten(payload, &arena);
    bool sent = send(rogue->descriptor, flat.data, flat.size, MSG_NOSIGNAL) == (ssize_t)flat.size;
    payload_release(payload);
    arena_free(&arena);
    return sent;
}

static bool receive(struct rogue *rogue, uint8_t *bytes, size_t size)
{
    return recv(rogue->descriptor, bytes, size, MSG_WAITALL) == (ssize_t)size;
}

// Empty at the end.
static struct span receive_record(struct rogue *rogue)
{
    static uint8_t record[UINT16_MAX];
    size_t size = receive(rogue, record, RECORD_LENGTH_BYTES) ? read_big_endian(record, RECORD_LENGTH_BYTES) : 0;
    return span_of(record, size && receive(rogue, record, size) ? size : 0);
}

static void send_handshake(struct rogue *rogue, struct noise *noise, struct rope *output)
{
    struct buffer message = {0};
    buffer_extend(&message, RECORD_LENGTH_BYTES);
    MUST(noise_write(noise, &message));
    write_big_endian(message.data, RECORD_LENGTH_BYTES, message.size - RECORD_LENGTH_BYTES);
    rope_append_copy(output, buffer_span(&message));
    MUST(send_rope(rogue, output));
    buffer_free(&message);
}

static struct list open_rogues = {&open_rogues, &open_rogues};

struct rogue *rogue_connect(uint16_t port, const struct rogue_self *self)
{
    struct rogue *rogue = NEW(struct rogue);
    struct noise noise;
    struct rope output = {0};
    uint8_t echo[64];
    *rogue = (struct rogue){rogue_dial(port), .next_stream = 1};
    list_append(&open_rogues, &rogue->link);
    noise_init(&noise, &self->credentials, true);
    multistream_write(&(struct multistream){0}, &output, "/noise");
    size_t echo_bytes = output.size;
    send_handshake(rogue, &noise, &output);
    MUST(receive(rogue, echo, echo_bytes) && noise_read(&noise, receive_record(rogue)));
    send_handshake(rogue, &noise, &output);
    MUST(noise_split(&noise, &rogue->sending, &rogue->receiving));
    noise_free(&noise);
    return rogue;
}

void rogue_close(struct rogue *rogue)
{
    list_remove(&rogue->link);
    close(rogue->descriptor);
    cipher_free(&rogue->sending);
    cipher_free(&rogue->receiving);
    buffer_free(&rogue->heard);
    free(rogue);
}

static bool seal_and_send(struct rogue *rogue, struct rope *plain)
{
    struct rope sealed = {0};
    MUST(records_seal(&rogue->sending, &sealed, plain));
    return send_rope(rogue, &sealed);
}

bool rogue_send(struct rogue *rogue, struct span bytes)
{
    struct rope plain = {0};
    rope_append_copy(&plain, bytes);
    return seal_and_send(rogue, &plain);
}

bool rogue_send_data(struct rogue *rogue, unsigned flags, uint32_t stream, struct rope *data)
{
    uint8_t header[HEADER_BYTES] = {0, TYPE_DATA};
    struct rope plain = {0};
    write_big_endian(header + 2, 2, flags);
    write_big_endian(header + 4, 4, stream);
    write_big_endian(header + 8, 4, data->size);
    rope_append_copy(&plain, span_of(header, sizeof header));
    rope_move(&plain, data, data->size);
    return seal_and_send(rogue, &plain);
}

bool rogue_open(struct rogue *rogue, const char *name, struct rope *data)
{
    struct rope all = {0};
    multistream_write(&(struct multistream){0}, &all, name);
    rope_move(&all, data, data->size);
    rogue->next_stream += 2;
    return rogue_send_data(rogue, ROGUE_SYN, rogue->next_stream - 2, &all);
}

static bool hear(struct rogue *rogue, size_t size)
{
    while (rogue->heard.size < size) {
        struct span sealed = receive_record(rogue);
        if (sealed.size == 0)
            return false;
        MUST(cipher_open(&rogue->receiving, buffer_extend(&rogue->heard, sealed.size - CIPHER_TAG_BYTES), sealed,
                         (struct span){0}));
    }
    return true;
}

static bool skip_frame(struct rogue *rogue, uint8_t header[HEADER_BYTES])
{
    if (!hear(rogue, HEADER_BYTES))
        return false;
    memcpy(header, rogue->heard.data, HEADER_BYTES);
    size_t size = HEADER_BYTES + (header[1] == TYPE_DATA ? read_big_endian(header + 8, 4) : 0);
    if (!hear(rogue, size))
        return false;
    buffer_drop_front(&rogue->heard, size);
    return true;
}

int64_t rogue_await_refusal(struct rogue *rogue)
{
    for (uint8_t header[HEADER_BYTES]; skip_frame(rogue, header);)
        if (header[1] == TYPE_GO_AWAY || header[3] & ROGUE_RST)
            return (int64_t)read_big_endian(header + 8, 4);
    return -1;
}

bool rogue_ping(struct rogue *rogue)
{
    uint8_t header[HEADER_BYTES] = {0, TYPE_PING, 0, ROGUE_SYN};
    if (rogue_send(rogue, span_of(header, sizeof header)))
        while (skip_frame(rogue, header))
            if (header[1] == TYPE_PING)
                return true;
    return false;
}

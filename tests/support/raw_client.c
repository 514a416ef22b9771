#include "tests/support/raw_client.h"

#include "net/real/libp2p/multistream.h"

#include <criterion/criterion.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#define HEADER_BYTES 12
#define SOCKET_TIMEOUT_S 60

enum {
    TYPE_DATA,
    TYPE_PING = 2,
    TYPE_GO_AWAY
};

// Criterion's own assertions each send a message to its runner, even when they hold.
#define MUST(condition)                                                                                                \
    if (!(condition))                                                                                                  \
    cr_assert_fail("the raw client needs %s", #condition)

void raw_identity_init(struct raw_identity *self)
{
    struct error error;
    MUST(identity_generate(&self->identity, &error) &&
         noise_credentials_init(&self->credentials, &self->identity, cipher_speeds_here()));
}

int raw_client_dial(uint16_t port)
{
    struct sockaddr_in server = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    struct timeval timeout = {SOCKET_TIMEOUT_S};
    int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    MUST(connect(descriptor, (struct sockaddr *)&server, sizeof server) == 0);
    return descriptor;
}

static bool send_rope(struct raw_client *client, struct rope *bytes)
{
    struct arena arena = {0};
    struct payload *payload = rope_take(bytes, bytes->size);
    struct span flat = payload_flatten(payload, &arena);
    bool sent = send(client->descriptor, flat.data, flat.size, MSG_NOSIGNAL) == (ssize_t)flat.size;
    payload_release(payload);
    arena_free(&arena);
    return sent;
}

static bool receive(struct raw_client *client, uint8_t *bytes, size_t size)
{
    return recv(client->descriptor, bytes, size, MSG_WAITALL) == (ssize_t)size;
}

// Returns an empty span once the connection has closed.
static struct span receive_record(struct raw_client *client)
{
    static uint8_t record[UINT16_MAX];
    size_t size = receive(client, record, RECORD_LENGTH_BYTES) ? read_big_endian(record, RECORD_LENGTH_BYTES) : 0;
    return span_of(record, size && receive(client, record, size) ? size : 0);
}

static void send_handshake(struct raw_client *client, struct noise *noise, struct rope *output)
{
    struct buffer message = {0};
    buffer_extend(&message, RECORD_LENGTH_BYTES);
    MUST(noise_write(noise, &message));
    write_big_endian(message.data, RECORD_LENGTH_BYTES, message.size - RECORD_LENGTH_BYTES);
    rope_append_copy(output, buffer_span(&message));
    MUST(send_rope(client, output));
    buffer_free(&message);
}

static struct list open_clients = {&open_clients, &open_clients};

struct raw_client *raw_client_connect(uint16_t port, const struct raw_identity *self)
{
    struct raw_client *client = NEW(struct raw_client);
    struct noise noise;
    struct rope output = {0};
    uint8_t echo[64];
    *client = (struct raw_client){raw_client_dial(port), .next_stream = 1};
    list_append(&open_clients, &client->link);
    noise_init(&noise, &self->credentials, true);
    multistream_write(&(struct multistream){0}, &output, "/noise");
    size_t echo_bytes = output.size;
    send_handshake(client, &noise, &output);
    MUST(receive(client, echo, echo_bytes) && noise_read(&noise, receive_record(client)));
    send_handshake(client, &noise, &output);
    MUST(noise_split(&noise, &client->sending, &client->receiving));
    noise_free(&noise);
    return client;
}

void raw_client_close(struct raw_client *client)
{
    list_remove(&client->link);
    close(client->descriptor);
    cipher_free(&client->sending);
    cipher_free(&client->receiving);
    buffer_free(&client->plaintext);
    free(client);
}

static bool seal_and_send(struct raw_client *client, struct rope *plain)
{
    struct rope sealed = {0};
    MUST(records_seal(&client->sending, &sealed, plain));
    return send_rope(client, &sealed);
}

bool raw_client_send(struct raw_client *client, struct span bytes)
{
    struct rope plain = {0};
    rope_append_copy(&plain, bytes);
    return seal_and_send(client, &plain);
}

bool raw_client_send_data(struct raw_client *client, unsigned flags, uint32_t stream, struct rope *data)
{
    uint8_t header[HEADER_BYTES] = {0, TYPE_DATA};
    struct rope plain = {0};
    write_big_endian(header + 2, 2, flags);
    write_big_endian(header + 4, 4, stream);
    write_big_endian(header + 8, 4, data->size);
    rope_append_copy(&plain, span_of(header, sizeof header));
    rope_move(&plain, data, data->size);
    return seal_and_send(client, &plain);
}

bool raw_client_open(struct raw_client *client, const char *name, struct rope *data)
{
    struct rope all = {0};
    multistream_write(&(struct multistream){0}, &all, name);
    rope_move(&all, data, data->size);
    client->next_stream += 2;
    return raw_client_send_data(client, YAMUX_SYN, client->next_stream - 2, &all);
}

static bool receive_plaintext(struct raw_client *client, size_t size)
{
    while (client->plaintext.size < size) {
        struct span sealed = receive_record(client);
        if (sealed.size == 0)
            return false;
        MUST(cipher_open(&client->receiving, buffer_extend(&client->plaintext, sealed.size - CIPHER_TAG_BYTES), sealed,
                         (struct span){0}));
    }
    return true;
}

static bool skip_frame(struct raw_client *client, uint8_t header[HEADER_BYTES])
{
    if (!receive_plaintext(client, HEADER_BYTES))
        return false;
    memcpy(header, client->plaintext.data, HEADER_BYTES);
    size_t size = HEADER_BYTES + (header[1] == TYPE_DATA ? read_big_endian(header + 8, 4) : 0);
    if (!receive_plaintext(client, size))
        return false;
    buffer_drop_front(&client->plaintext, size);
    return true;
}

int64_t raw_client_await_refusal(struct raw_client *client)
{
    for (uint8_t header[HEADER_BYTES]; skip_frame(client, header);)
        if (header[1] == TYPE_GO_AWAY || header[3] & YAMUX_RST)
            return (int64_t)read_big_endian(header + 8, 4);
    return -1;
}

bool raw_client_ping(struct raw_client *client)
{
    uint8_t header[HEADER_BYTES] = {0, TYPE_PING, 0, YAMUX_SYN};
    if (raw_client_send(client, span_of(header, sizeof header)))
        while (skip_frame(client, header))
            if (header[1] == TYPE_PING)
                return true;
    return false;
}

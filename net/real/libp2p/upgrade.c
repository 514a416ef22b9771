#include "net/real/libp2p/upgrade.h"

#include "net/real/libp2p/multistream.h"
#include "net/wire/libp2p.pb-c.h"
#include "net/wire/proto.h"

#include <stdlib.h>

#define NOISE_PROTOCOL "/noise"
#define PLAINTEXT_PROTOCOL "/plaintext/2.0.0"
#define EXCHANGE_MAX_BYTES (4 * KIB)
// This is three times what the largest RSA key and its signature need.
#define HANDSHAKE_MAX_BYTES (8 * KIB)

enum step {
    CHOOSING_SECURITY,
    NOISE_HANDSHAKE,
    EXCHANGING_IDS, // in place of a handshake, without encryption
    CHOOSING_MUXER,
    UPGRADED,
};

struct upgrade {
    enum step step;
    struct multistream negotiation;
    const char *proposal; // the protocol that the dialer last proposed
    struct noise noise;
    struct peer_id remote;
};

// Each step below returns true if it made progress.

static bool fail(struct connection *connection, const char *fault)
{
    connection_fail(connection, fault);
    return false;
}

// A relay could read a circuit, and claim any id in it.
static bool allows_plaintext(const struct connection *connection)
{
    return connection->peer->allow_plaintext && !connection->tunnel;
}

static bool write_handshake(struct connection *connection)
{
    struct buffer message = {0};
    buffer_extend(&message, RECORD_LENGTH_BYTES);
    bool written = noise_write(&connection->upgrade->noise, &message);
    write_big_endian(message.data, RECORD_LENGTH_BYTES, message.size - RECORD_LENGTH_BYTES);
    if (written)
        rope_append_copy(&connection->output, buffer_span(&message));
    buffer_free(&message);
    return written || fail(connection, "the Noise handshake failed");
}

static void propose(struct connection *connection, const char *protocol)
{
    connection->upgrade->proposal = protocol;
    multistream_write(&connection->upgrade->negotiation, &connection->output, protocol);
    // Every peer takes Noise, so its first message need not wait for the answer.
    if (strcmp(protocol, NOISE_PROTOCOL) == 0)
        write_handshake(connection);
}

static void write_exchange(struct connection *connection)
{
    const struct identity *identity = &connection->peer->identity;
    Pb__Exchange exchange = PB__EXCHANGE__INIT;
    exchange.id = proto_bytes(peer_id_span(&identity->id));
    exchange.pubkey = proto_bytes(buffer_span(&identity->public_key));
    struct payload *message = proto_pack(&exchange.base);
    delimited_write_length(&connection->output, message->size);
    rope_append_payload(&connection->output, message);
    payload_release(message);
}

static bool read_token(struct connection *connection, char token[MULTISTREAM_TOKEN_MAX_BYTES])
{
    enum parsed parsed = multistream_read(&connection->upgrade->negotiation, &connection->reader.input, token);
    return parsed == PARSED_INVALID ? fail(connection, "the other side does not speak libp2p") : parsed == PARSED_WHOLE;
}

// Returns whether the token settles the negotiation. A listener also sends its answer.
static bool is_agreed(struct connection *connection, const char *token, bool acceptable)
{
    if (connection->dialed)
        return strcmp(token, connection->upgrade->proposal) == 0;
    multistream_write(&connection->upgrade->negotiation, &connection->output, acceptable ? token : MULTISTREAM_REFUSAL);
    return acceptable;
}

static bool choose_security(struct connection *connection)
{
    char token[MULTISTREAM_TOKEN_MAX_BYTES];
    if (!read_token(connection, token))
        return false;
    bool noise = strcmp(token, NOISE_PROTOCOL) == 0;
    bool plaintext = allows_plaintext(connection) && strcmp(token, PLAINTEXT_PROTOCOL) == 0;
    if (is_agreed(connection, token, noise || plaintext)) {
        connection->upgrade->step = noise ? NOISE_HANDSHAKE : EXCHANGING_IDS;
        if (plaintext)
            write_exchange(connection);
    } else if (connection->dialed) {
        if (strcmp(connection->upgrade->proposal, NOISE_PROTOCOL) == 0)
            return fail(connection, "the peer does not offer Noise");
        propose(connection, NOISE_PROTOCOL);
    }
    return true;
}

static bool accept_identity(struct connection *connection, const struct peer_id *id)
{
    if (connection->dialed && connection->upgrade->remote.size && !peer_id_equal(id, &connection->upgrade->remote))
        return fail(connection, "a peer with another id listens there");
    if (connection->dialed && !admission_allows(&connection->peer->admission, id))
        return fail(connection, "its id is not in --allow_peers");
    if (peer_id_equal(id, &connection->peer->scout_id))
        return fail(connection, "it is this peer's own scout");
    connection->upgrade->remote = *id;
    return !peer_id_equal(id, &connection->peer->identity.id) || fail(connection, "the peer has this peer's identity");
}

static void start_choosing_muxer(struct connection *connection)
{
    connection->upgrade->step = CHOOSING_MUXER;
    connection->upgrade->negotiation = (struct multistream){0};
    if (connection->dialed)
        propose(connection, YAMUX_PROTOCOL);
    else
        multistream_write_header(&connection->upgrade->negotiation, &connection->output);
}

static bool read_handshake(struct connection *connection)
{
    uint8_t length[RECORD_LENGTH_BYTES];
    if (rope_peek(&connection->reader.input, length, sizeof length) < sizeof length)
        return false;
    size_t size = read_big_endian(length, sizeof length);
    if (size > HANDSHAKE_MAX_BYTES)
        return fail(connection, "a Noise handshake message is too large");
    if (connection->reader.input.size < sizeof length + size)
        return false;
    uint8_t *message = allocate(size);
    rope_drop(&connection->reader.input, sizeof length);
    rope_drop(&connection->reader.input, rope_peek(&connection->reader.input, message, size));
    bool valid = noise_read(&connection->upgrade->noise, span_of(message, size));
    free(message);
    return valid || fail(connection, "the Noise handshake failed");
}

static bool run_handshake(struct connection *connection)
{
    struct noise *noise = &connection->upgrade->noise;
    if (!read_handshake(connection) || (noise->messages_done > 1 && !accept_identity(connection, &noise->remote)) ||
        (noise->messages_done < 3 && !write_handshake(connection)))
        return false;
    if (noise->messages_done < 3)
        return true;
    if (!noise_split(noise, &connection->writer.queue.cipher, &connection->reader.queue.cipher))
        return fail(connection, "OpenSSL cannot derive the keys");
    connection_start_encryption(connection);
    if (noise->remote_offers_yamux)
        connection->upgrade->step = UPGRADED;
    else
        start_choosing_muxer(connection);
    return true;
}

static bool exchange_ids(struct connection *connection)
{
    struct payload *message = NULL;
    if (delimited_read(&connection->reader.input, EXCHANGE_MAX_BYTES, &message) == PARSED_PARTLY)
        return false;
    struct arena arena = {0};
    const Pb__Exchange *exchange = message ? proto_unpack_payload(&pb__exchange__descriptor, message, &arena) : NULL;
    struct peer_id id;
    bool valid = exchange && peer_id_from_public_key(&id, proto_span(exchange->pubkey)) &&
                 span_equal(peer_id_span(&id), proto_span(exchange->id));
    arena_free(&arena);
    payload_release(message);
    if (!valid)
        return fail(connection, "the peer's id does not match its key");
    start_choosing_muxer(connection);
    return accept_identity(connection, &id);
}

static bool choose_muxer(struct connection *connection)
{
    char token[MULTISTREAM_TOKEN_MAX_BYTES];
    if (!read_token(connection, token))
        return false;
    if (is_agreed(connection, token, strcmp(token, YAMUX_PROTOCOL) == 0))
        connection->upgrade->step = UPGRADED;
    else if (connection->dialed)
        return fail(connection, "the peer does not offer yamux");
    return true;
}

void upgrade_start(struct connection *connection, const struct peer_id *expected)
{
    struct upgrade *upgrade = connection->upgrade = NEW(struct upgrade);
    noise_init(&upgrade->noise, &connection->peer->credentials, connection->dialed);
    if (expected) {
        upgrade->remote = *expected;
        propose(connection, allows_plaintext(connection) ? PLAINTEXT_PROTOCOL : NOISE_PROTOCOL);
    } else {
        multistream_write_header(&upgrade->negotiation, &connection->output);
    }
    connection_flush(connection);
}

void upgrade_advance(struct connection *connection)
{
    static bool (*const STEPS[])(struct connection *) = {
        [CHOOSING_SECURITY] = choose_security,
        [NOISE_HANDSHAKE] = run_handshake,
        [EXCHANGING_IDS] = exchange_ids,
        [CHOOSING_MUXER] = choose_muxer,
    };
    struct upgrade *upgrade = connection->upgrade;
    while (upgrade->step != UPGRADED && !connection->fault && STEPS[upgrade->step](connection))
        continue;
    connection_flush(connection);
    if (upgrade->step != UPGRADED || connection->fault)
        return;
    connection->upgrade = NULL;
    connection_ready(connection, &upgrade->remote);
    upgrade_free(upgrade);
}

void upgrade_free(struct upgrade *upgrade)
{
    noise_free(&upgrade->noise);
    free(upgrade);
}

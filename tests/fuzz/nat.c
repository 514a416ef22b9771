// Fuzzes NAT traversal: its messages alone, which must survive a round trip, and whole conversations of a relay or a
// hidden peer with a scripted one.
#include "net/nat/nat.h"
#include "net/core/changes.h"
#include "net/nat/circuit.h"
#include "tests/fuzz/scripted_peer.h"

#include <stdlib.h>

enum kind {
    HOP,
    STOP,
    AUTONAT,
    PUNCH,
    KINDS
};

// Returns the message as it is written again, or NULL if it is malformed.
static struct payload *rewrite(enum kind kind, const struct payload *bytes)
{
    struct relay_message relay;
    struct autonat_message autonat;
    struct punch_message punch;
    if (kind == AUTONAT)
        return autonat_read(&autonat, bytes) ? autonat_write(&autonat) : NULL;
    if (kind == PUNCH)
        return punch_read(&punch, bytes) ? punch_write(&punch) : NULL;
    if (!(kind == HOP ? hop_read : stop_read)(&relay, bytes))
        return NULL;
    for (const char *letter = relay.reason; *letter; letter++)
        REQUIRE(*letter >= ' ' && *letter <= '~');
    return (kind == HOP ? hop_write : stop_write)(&relay);
}

static void run_messages(struct span input)
{
    enum kind kind = fuzz_take_byte(&input) % KINDS;
    struct payload *given = fuzz_payload(input, 7), *once = rewrite(kind, given);
    struct payload *twice = once ? rewrite(kind, once) : NULL;
    struct arena arena = {0};
    REQUIRE(!once || (twice && span_equal(payload_flatten(once, &arena), payload_flatten(twice, &arena))));
    arena_free(&arena);
    payload_release(given);
    payload_release(once);
    payload_release(twice);
}

static void add_seed(enum kind kind, struct payload *message)
{
    struct arena arena = {0};
    fuzz_add_seed((uint8_t)kind, payload_flatten(message, &arena));
    arena_free(&arena);
    payload_release(message);
}

static void write_message_seeds(void)
{
    struct peer_id id = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){1});
    struct addresses addresses = addresses_of(span_of_text("\3one\3two"));
    struct relay_message connect = {RELAY_CONNECT, .peer = id, .limit = {120, 128 * KIB}};
    struct relay_message status = {RELAY_STATUS, RELAY_OK, .expiry_unix_s = 1, .addresses = addresses, "a reason"};
    add_seed(HOP, hop_write(&connect));
    add_seed(HOP, hop_write(&status));
    add_seed(STOP, stop_write(&connect));
    add_seed(STOP, stop_write(&status));
    add_seed(AUTONAT, autonat_write(&(struct autonat_message){false, .peer = id, .addresses = addresses}));
    add_seed(AUTONAT, autonat_write(&(struct autonat_message){true, .addresses = addresses}));
    add_seed(PUNCH, punch_write(&(struct punch_message){false, addresses}));
}

const struct fuzz_target FUZZ_NAT_MESSAGES = {"nat_messages", run_messages, write_message_seeds};

// The peer of role 0 is the relay. The other reserves there, and dials a circuit to itself.
struct party {
    struct scripted_peer scripted;
    struct nat *nat;
    struct dht *dht;
};

static void send_bytes(struct circuit *circuit)
{
    struct payload *bytes = payload_copy_of(span_of_text("some bytes"));
    REQUIRE(world_send(circuit->world, circuit->stream, bytes) != SEND_FULL);
}

static void free_circuit(struct circuit *circuit, struct outcome outcome)
{
    (void)outcome;
    free(circuit);
}

static const struct circuit_events CIRCUIT_EVENTS = {.opened = send_bytes, .closed = free_circuit};

static void on_stop_stream(void *context, const struct request *request)
{
    circuit_accept(NEW(struct circuit), context, request, &CIRCUIT_EVENTS);
}

static void on_joined(void *context, struct dht_joined joined)
{
    (void)joined;
    struct scripted_peer *scripted = context;
    circuit_dial(NEW(struct circuit), &scripted->peer.world, &scripted->remote_id, &scripted->peer.world.self,
                 &CIRCUIT_EVENTS);
    peer_report_circuit(&scripted->peer, &scripted->remote_id, 0);
}

static void start(struct party *party, uint8_t role, bool is_relayed)
{
    static const struct relay_limits LIMITS = {1, 3, 2, {4, 100}, 200};
    struct world *world = &party->scripted.peer.world;
    struct dht_options options = dht_default_options();
    scripted_peer_start(&party->scripted, role);
    party->scripted.path = is_relayed ? PATH_RELAYED : PATH_DIRECT;
    party->dht = dht_create(world, &options);
    party->nat = nat_create(world, &(struct nat_options){.uses_relays = role, .relay_service = role ? NULL : &LIMITS});
    world_serve(world, STOP_PROTOCOL, HANDLER_STREAM, on_stop_stream, world);
    if (role)
        nat_join(party->nat, party->dht, &party->scripted.remote_id, 1, on_joined, &party->scripted);
}

static void stop(struct party *party)
{
    scripted_peer_stop(&party->scripted);
    REQUIRE(nat_status(party->nat).service.circuits == 0);
    nat_free(party->nat);
    dht_free(party->dht);
    scripted_peer_free(&party->scripted);
}

static void run_conversation(struct span input)
{
    struct party party;
    uint8_t mode = fuzz_take_byte(&input);
    start(&party, mode & 1, mode & 2);
    scripted_peer_run(&party.scripted, input);
    stop(&party);
}

static void write_conversation_seeds(void)
{
    for (uint8_t mode = 0; mode < 8; mode += 2) {
        struct party parties[2];
        struct buffer scripts[2] = {0};
        for (uint8_t role = 0; role < 2; role++)
            start(&parties[role], role, mode & 2);
        // A relay that does not serve AutoNAT leaves the other in doubt, and so it reserves.
        if (mode & 4)
            world_serve(&parties[0].scripted.peer.world, AUTONAT_PROTOCOL, HANDLER_STREAM, NULL, NULL);
        scripted_peers_record((struct scripted_peer *[]){&parties[0].scripted, &parties[1].scripted}, 12, scripts);
        for (uint8_t role = 0; role < 2; role++) {
            fuzz_add_seed(mode | role, buffer_span(&scripts[role]));
            buffer_free(&scripts[role]);
            stop(&parties[role]);
        }
    }
}

const struct fuzz_target FUZZ_NAT = {"nat", run_conversation, write_conversation_seeds};

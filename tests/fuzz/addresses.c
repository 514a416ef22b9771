// Fuzzes multiaddrs, peer ids and keys, as bytes from a peer and as text from a user. Whatever is accepted must survive
// a round trip.
#include "net/real/addresses/address_text.h"
#include "net/real/addresses/peer_list.h"
#include "net/real/libp2p/identity.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>

enum mode {
    BYTES,
    TEXT,
    KEY,
    MODES
};

static void check_address(const struct multiaddr *address)
{
    struct buffer bytes = {0}, text = {0};
    struct multiaddr decoded, parsed;
    struct error error;
    multiaddr_encode(&bytes, address);
    multiaddr_print(&text, address, NULL);
    REQUIRE(multiaddr_decode(&decoded, buffer_span(&bytes)) && multiaddr_same_host(&decoded, address));
    REQUIRE(multiaddr_parse(&parsed, NULL, buffer_text(&text), &error) && multiaddr_same_host(&parsed, address));
    REQUIRE(decoded.port == address->port && parsed.port == address->port);
    buffer_free(&bytes);
    buffer_free(&text);
}

static void check_list(struct span list)
{
    for (struct multiaddr address; address_list_next(&list, &address);)
        check_address(&address);
}

static void check_id(const struct peer_id *id)
{
    struct peer_id again;
    REQUIRE(peer_id_from_text(&again, span_of_text(peer_id_to_text(id).text)) && peer_id_equal(id, &again));
}

static void read_bytes(struct span input)
{
    struct multiaddr address;
    struct peer_id id;
    struct buffer list = {0};
    if (multiaddr_decode(&address, input))
        check_address(&address);
    if (peer_id_from_bytes(&id, input))
        check_id(&id);
    address_list_merge(&list, input, ADDRESS_LIST_MAX);
    check_list(buffer_span(&list));
    buffer_free(&list);
}

static void read_text(struct span input)
{
    char *text = fuzz_text(input);
    struct error error;
    struct peer_id id;
    struct buffer list = {0};
    struct initial_peers initial = {0};
    if (peer_id_from_text(&id, input))
        check_id(&id);
    address_list_parse(&list, text, &error);
    check_list(buffer_span(&list));
    initial_peers_parse(&initial, text, &error);
    for (size_t i = 0; i < initial.peers.count; i++)
        check_list(buffer_span(&initial.peers.items[i].addresses));
    initial_peers_free(&initial);
    struct peer_list allowed = {0};
    if (peer_list_parse(&allowed, "allowed", text, &error))
        REQUIRE(peer_list_has(&allowed, allowed.ids.items));
    peer_list_free(&allowed);
    buffer_free(&list);
    free(text);
}

static void read_key(struct span input)
{
    struct identity identity = {0};
    struct peer_id id;
    struct error error;
    if (peer_id_from_public_key(&id, input))
        check_id(&id);
    identity_verify(input, span_of_text("a message"), span_of_text("no signature of it"));
    if (identity_decode(&identity, input, &error))
        check_id(&identity.id);
    identity_free(&identity);
}

static void run(struct span input)
{
    static void (*const READERS[MODES])(struct span) = {read_bytes, read_text, read_key};
    uint8_t mode = fuzz_take_byte(&input) % MODES;
    READERS[mode](input);
}

static void write_seeds(void)
{
    static const char *const TEXTS[] = {"/ip4/127.0.0.1/tcp/31337", "/ip6/::1/tcp/1,/dns4/localhost/tcp/80", "[::1]:80",
                                        "[('localhost', 1337)]"};
    struct identity identity;
    struct error error;
    struct buffer seed = {0};
    REQUIRE(identity_generate(&identity, &error));
    for (size_t i = 0; i < COUNT_OF(TEXTS); i++) {
        fuzz_add_seed(TEXT, span_of_text(TEXTS[i]));
        address_list_parse(&seed, TEXTS[i], &error);
    }
    fuzz_add_seed(BYTES, buffer_span(&seed));
    fuzz_add_seed(BYTES, peer_id_span(&identity.id));
    fuzz_add_seed(KEY, buffer_span(&identity.public_key));
    fuzz_add_seed(TEXT, span_of_text(peer_id_to_text(&identity.id).text));
    seed.size = 0;
    buffer_print(&seed, "%s/p2p/%s", TEXTS[0], peer_id_to_text(&identity.id).text);
    fuzz_add_seed(TEXT, buffer_span(&seed));
    struct buffer circuit = {0};
    buffer_print(&seed, "/p2p-circuit");
    REQUIRE(address_list_parse(&circuit, buffer_text(&seed), &error));
    fuzz_add_seed(BYTES, buffer_span(&circuit));
    buffer_print(&seed, "/p2p/%s", peer_id_to_text(&identity.id).text);
    fuzz_add_seed(TEXT, buffer_span(&seed));
    buffer_free(&circuit);
    identity_free(&identity);
    buffer_free(&seed);
}

const struct fuzz_target FUZZ_ADDRESSES = {"multiaddr", run, write_seeds};

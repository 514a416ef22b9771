#include "net/real/addresses/address_text.h"

#include <inttypes.h>
#include <stdlib.h>

#define BLANKS " ,\t\r\n"
#define PYTHON_MARKS "[]()'\""

bool address_of_host(struct multiaddr *address, const char *host, uint64_t port, struct error *error)
{
    struct buffer text = {0};
    buffer_print(&text, "/%s/%s/tcp/%" PRIu64,
                 strchr(host, ':')                   ? "ip6"
                 : host[strspn(host, "0123456789.")] ? "dns"
                                                     : "ip4",
                 host, port);
    bool parsed = multiaddr_parse(address, NULL, buffer_text(&text), error);
    buffer_free(&text);
    return parsed;
}

// Cuts the next word out in place. Returns NULL at the end.
static char *next_word(char **rest, const char *separators)
{
    char *word;
    while ((word = strsep(rest, separators)) && !*word)
        continue;
    return word;
}

bool address_list_parse(struct buffer *list, const char *text, struct error *error)
{
    char *copy = duplicate_text(text), *rest = copy;
    struct multiaddr address;
    bool parsed = true;
    for (const char *word; parsed && (word = next_word(&rest, BLANKS));)
        if ((parsed = multiaddr_parse(&address, NULL, word, error)))
            address_list_add(list, &address, ADDRESS_LIST_MAX);
    free(copy);
    return parsed;
}

static void add_peer(struct initial_peers *initial, struct peer_id id, const struct multiaddr *address)
{
    for (size_t i = 0; id.size && i < initial->peers.count; i++) {
        if (peer_id_equal(&initial->peers.items[i].id, &id)) {
            address_list_add(&initial->peers.items[i].addresses, address, ADDRESS_LIST_MAX);
            return;
        }
    }
    if (id.size == 0) // each placeholder must differ
        memcpy(id.bytes, &initial->peers.count, sizeof initial->peers.count);
    struct initial_peer peer = {id};
    address_list_add(&peer.addresses, address, ADDRESS_LIST_MAX);
    *ARRAY_APPEND(initial->peers) = peer;
}

static bool add_host(struct initial_peers *initial, const char *host, const char *port, struct error *error)
{
    struct multiaddr address;
    if (!port || !*port || port[strspn(port, "0123456789")])
        return FAIL(error,
                    "\"%s\" is neither /ip4/HOST/tcp/PORT/p2p/ID, nor HOST:PORT, nor a list such as [('HOST', PORT)]",
                    host);
    if (!address_of_host(&address, host, strtoull(port, NULL, 10), error))
        return false;
    add_peer(initial, (struct peer_id){0}, &address);
    return true;
}

static bool add_word(struct initial_peers *initial, char *word, struct error *error)
{
    struct multiaddr address;
    struct peer_id id = {0};
    if (*word == '/') {
        if (!multiaddr_parse(&address, &id, word, error))
            return false;
        add_peer(initial, id, &address);
        return true;
    }
    char *port = strrchr(word, ':');
    if (port)
        *port++ = '\0';
    word[strcspn(word, "]")] = '\0'; // strips the bracket of [::1]:80
    return add_host(initial, word + (*word == '['), port, error);
}

bool initial_peers_parse(struct initial_peers *initial, const char *text, struct error *error)
{
    bool has_pairs = strchr(text, '(') != NULL,
         is_python = has_pairs || strpbrk(text, "'\"") || strcmp(text, "[]") == 0, parsed = true;
    const char *separators = is_python ? BLANKS PYTHON_MARKS : BLANKS;
    char *copy = duplicate_text(text), *rest = copy;
    for (char *word; parsed && (word = next_word(&rest, separators));)
        parsed =
            has_pairs ? add_host(initial, word, next_word(&rest, separators), error) : add_word(initial, word, error);
    free(copy);
    return parsed;
}

void initial_peers_free(struct initial_peers *initial)
{
    for (size_t i = 0; i < initial->peers.count; i++)
        buffer_free(&initial->peers.items[i].addresses);
    free(initial->peers.items);
}

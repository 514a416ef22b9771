#include "net/real/addresses/multiaddr.h"

#include "base/memory.h"
#include "base/varint.h"

#include <arpa/inet.h>
#include <stdlib.h>

#define CODE_TCP 6
#define CODE_CIRCUIT 290
#define CODE_P2P 421
#define WORDS_MAX 10

static const struct host_form {
    enum host_kind kind;
    const char *word;
    int family;
    size_t size; // 0 for a name
} FORMS[] = {
    {HOST_IP4, "ip4", AF_INET, 4},   {HOST_IP6, "ip6", AF_INET6, 16},  {HOST_DNS, "dns", AF_UNSPEC, 0},
    {HOST_DNS4, "dns4", AF_INET, 0}, {HOST_DNS6, "dns6", AF_INET6, 0},
};

static const struct host_form *form_of(uint64_t kind)
{
    for (size_t i = 0; i < COUNT_OF(FORMS); i++)
        if (FORMS[i].kind == kind)
            return &FORMS[i];
    return NULL;
}

static bool set_name(struct multiaddr *address, struct span name)
{
    if (name.size == 0 || name.size >= sizeof address->host)
        return false;
    for (size_t i = 0; i < name.size; i++)
        if (name.data[i] <= ' ' || name.data[i] > '~' || name.data[i] == '/')
            return false;
    memcpy(address->host, name.data, name.size);
    return true;
}

static bool is_id_marker(const char *word)
{
    return strcmp(word, "p2p") == 0 || strcmp(word, "ipfs") == 0;
}

// Parses what follows the port.
static bool parse_ids(struct multiaddr *address, struct peer_id *peer, char **words, size_t count, struct error *error)
{
    if (count >= 3 && is_id_marker(words[0]) && strcmp(words[2], "p2p-circuit") == 0) {
        if (!peer_id_from_text(&address->relay, span_of_text(words[1])))
            return FAIL(error, "\"%s\" is no peer id", words[1]);
        words += 3;
        count -= 3;
    }
    if (count > 2 && !is_id_marker(words[0]))
        return FAIL(error, "\"/%s\" is not supported here", words[0]);
    if (peer && (count < 2 || !is_id_marker(words[0])))
        return FAIL(error, "%s must be followed by /p2p/PEER_ID, as the peer prints it when it starts",
                    address->relay.size ? "/p2p-circuit" : "the port");
    if (peer && !peer_id_from_text(peer, span_of_text(words[1])))
        return FAIL(error, "\"%s\" is no peer id", words[1]);
    size_t expected = peer ? 2 : 0;
    return count == expected || FAIL(error, "\"/%s\" is not supported here", words[expected]);
}

static bool parse_words(struct multiaddr *address, struct peer_id *peer, char **words, size_t count,
                        struct error *error)
{
    const struct host_form *form = NULL;
    for (size_t i = 0; count >= 4 && i < COUNT_OF(FORMS); i++)
        if (strcmp(words[0], FORMS[i].word) == 0)
            form = &FORMS[i];
    if (!form)
        return FAIL(error, "expected /ip4/ADDRESS/tcp/PORT%s, or ip6, dns, dns4 or dns6 in place of ip4",
                    peer ? "/p2p/PEER_ID" : "");
    *address = (struct multiaddr){.kind = form->kind};
    if (form->size ? inet_pton(form->family, words[1], address->host) != 1 : !set_name(address, span_of_text(words[1])))
        return FAIL(error, "\"%s\" is no %s address", words[1], form->word);
    if (strcmp(words[2], "tcp") != 0)
        return FAIL(error, "the transport must be tcp, not %s", words[2]);
    char *end;
    unsigned long port = strtoul(words[3], &end, 10);
    if (*end || port > UINT16_MAX)
        return FAIL(error, "\"%s\" is no port number", words[3]);
    address->port = (uint16_t)port;
    return parse_ids(address, peer, words + 4, count - 4, error);
}

bool multiaddr_parse(struct multiaddr *address, struct peer_id *peer, const char *text, struct error *error)
{
    char *copy = duplicate_text(text), *rest = NULL, *words[WORDS_MAX];
    size_t count = 0;
    while (text[0] == '/' && count < COUNT_OF(words) && (words[count] = strtok_r(count ? NULL : copy, "/", &rest)))
        count++;
    bool parsed = parse_words(address, peer, words, count, error) || FAIL_WITHIN(error, "address \"%s\"", text);
    free(copy);
    return parsed;
}

void multiaddr_print(struct buffer *text, const struct multiaddr *address, const struct peer_id *peer)
{
    const struct host_form *form = form_of(address->kind);
    char digits[INET6_ADDRSTRLEN];
    const char *host =
        form->size ? inet_ntop(form->family, address->host, digits, sizeof digits) : (char *)address->host;
    buffer_print(text, "/%s/%s/tcp/%u", form->word, host, address->port);
    if (address->relay.size)
        buffer_print(text, "/p2p/%s/p2p-circuit", peer_id_to_text(&address->relay).text);
    if (peer)
        buffer_print(text, "/p2p/%s", peer_id_to_text(peer).text);
}

static bool take_code(struct span *bytes, uint64_t expected)
{
    uint64_t code;
    return varint_take(bytes, &code) == PARSED_WHOLE && code == expected;
}

static bool decode_relay(struct peer_id *relay, struct span bytes)
{
    struct span id;
    return take_code(&bytes, CODE_P2P) && varint_take_delimited(&bytes, &id) && peer_id_from_bytes(relay, id) &&
           take_code(&bytes, CODE_CIRCUIT) && bytes.size == 0;
}

bool multiaddr_decode(struct multiaddr *address, struct span bytes)
{
    uint64_t code;
    struct span host;
    const struct host_form *form = varint_take(&bytes, &code) == PARSED_WHOLE ? form_of(code) : NULL;
    if (!form || !(form->size ? span_take(&bytes, form->size, &host) : varint_take_delimited(&bytes, &host)))
        return false;
    if (bytes.size < 3 || bytes.data[0] != CODE_TCP)
        return false;
    *address = (struct multiaddr){.kind = form->kind, .port = (uint16_t)read_big_endian(bytes.data + 1, 2)};
    if (bytes.size > 3 && !decode_relay(&address->relay, span_from(bytes, 3)))
        return false;
    if (form->size)
        memcpy(address->host, host.data, host.size);
    return form->size || set_name(address, host);
}

void multiaddr_encode(struct buffer *bytes, const struct multiaddr *address)
{
    varint_append(bytes, address->kind);
    if (multiaddr_is_name(address))
        varint_append_delimited(bytes, span_of_text((const char *)address->host));
    else
        buffer_append(bytes, span_of(address->host, form_of(address->kind)->size));
    buffer_append_byte(bytes, CODE_TCP);
    write_big_endian(buffer_extend(bytes, 2), 2, address->port);
    if (!address->relay.size)
        return;
    varint_append(bytes, CODE_P2P);
    varint_append_delimited(bytes, peer_id_span(&address->relay));
    varint_append(bytes, CODE_CIRCUIT);
}

bool multiaddr_is_name(const struct multiaddr *address)
{
    return form_of(address->kind)->size == 0;
}

bool multiaddr_is_loopback(const struct multiaddr *address)
{
    return (address->kind == HOST_IP4 && address->host[0] == 127) ||
           (address->kind == HOST_IP6 && memcmp(address->host, &in6addr_loopback, sizeof in6addr_loopback) == 0);
}

bool multiaddr_is_wildcard(const struct multiaddr *address)
{
    return !multiaddr_is_name(address) && memcmp(address->host, &in6addr_any, sizeof in6addr_any) == 0;
}

bool multiaddr_same_host(const struct multiaddr *a, const struct multiaddr *b)
{
    return a->kind == b->kind && memcmp(a->host, b->host, sizeof a->host) == 0 && peer_id_equal(&a->relay, &b->relay);
}

socklen_t multiaddr_to_socket(const struct multiaddr *address, union socket_address *socket_address)
{
    if (address->kind == HOST_IP4) {
        socket_address->ip4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(address->port)};
        memcpy(&socket_address->ip4.sin_addr, address->host, sizeof(struct in_addr));
        return sizeof socket_address->ip4;
    }
    socket_address->ip6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(address->port)};
    memcpy(&socket_address->ip6.sin6_addr, address->host, sizeof(struct in6_addr));
    return sizeof socket_address->ip6;
}

bool multiaddr_from_socket(struct multiaddr *address, const struct sockaddr *socket_address)
{
    union socket_address copy;
    if (socket_address->sa_family == AF_INET) {
        memcpy(&copy, socket_address, sizeof copy.ip4);
        *address = (struct multiaddr){.kind = HOST_IP4, .port = ntohs(copy.ip4.sin_port)};
        memcpy(address->host, &copy.ip4.sin_addr, sizeof(struct in_addr));
    } else if (socket_address->sa_family == AF_INET6) {
        memcpy(&copy, socket_address, sizeof copy.ip6);
        *address = (struct multiaddr){.kind = HOST_IP6, .port = ntohs(copy.ip6.sin6_port)};
        memcpy(address->host, &copy.ip6.sin6_addr, sizeof(struct in6_addr));
    }
    return socket_address->sa_family == AF_INET || socket_address->sa_family == AF_INET6;
}

bool address_list_has(struct span list, const struct multiaddr *address)
{
    for (struct multiaddr listed; address_list_next(&list, &listed);)
        if (multiaddr_same_host(&listed, address) && listed.port == address->port)
            return true;
    return false;
}

bool address_list_has_relay(struct span list)
{
    for (struct multiaddr listed; address_list_next(&list, &listed);)
        if (listed.relay.size)
            return true;
    return false;
}

void address_list_add(struct buffer *list, const struct multiaddr *address, size_t limit)
{
    struct multiaddr listed;
    size_t count = 0;
    for (struct span rest = buffer_span(list); address_list_next(&rest, &listed); count++)
        if (multiaddr_same_host(&listed, address) && listed.port == address->port)
            return;
    if (count >= limit)
        return;
    struct buffer bytes = {0};
    multiaddr_encode(&bytes, address);
    varint_append_delimited(list, buffer_span(&bytes));
    buffer_free(&bytes);
}

void address_list_merge(struct buffer *list, struct span more, size_t limit)
{
    struct multiaddr address;
    for (size_t i = 0; i < limit && address_list_next(&more, &address); i++)
        address_list_add(list, &address, limit);
}

bool address_list_next(struct span *list, struct multiaddr *address)
{
    struct span bytes;
    while (varint_take_delimited(list, &bytes))
        if (multiaddr_decode(address, bytes))
            return true;
    return false;
}

#include "net/real/addresses/address_text.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>

#define SEPARATORS " \t\r\n,;()<>'\"`\xc2\xa0"
#define DIGITS "0123456789"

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

struct words {
    const char *rest;
    struct buffer word;
    bool opens_pair; // a parenthesis comes before the word
};

// A peer prints "ready" before its addresses, hivemind prints the flag, and Python the name of the class.
static bool is_filler(const char *word)
{
    return !*word || text_choice_index("ready|--initial_peers|Multiaddr", word) >= 0;
}

// What chats, editors and sentences put around a word: curly quotes, a byte-order mark, a zero-width space, a full
// stop.
static struct span trim(struct span word)
{
    static const char *const MARKS[] = {"\u201c", "\u201d", "\u2018", "\u2019", "\ufeff", "\u200b", ".", "[", "]"};
    for (size_t before = 0; word.size != before;) {
        before = word.size;
        for (size_t i = 0; i < COUNT_OF(MARKS); i++) {
            size_t size = strlen(MARKS[i]);
            if (word.size >= size && memcmp(word.data, MARKS[i], size) == 0)
                word = span_from(word, size);
            if (word.size >= size && memcmp(word.data + word.size - size, MARKS[i], size) == 0)
                word.size -= size;
        }
    }
    return word;
}

// Returns NULL at the end. The word is valid until the next call.
static char *next_word(struct words *words)
{
    while (*words->rest) {
        size_t gap = strspn(words->rest, SEPARATORS "[]"), length = strcspn(words->rest + gap, SEPARATORS);
        struct span word = trim(span_of(words->rest + gap, length));
        words->opens_pair = memchr(words->rest, '(', gap) != NULL;
        words->rest += gap + length;
        words->word.size = 0;
        buffer_append(&words->word, word);
        if (!is_filler(buffer_text(&words->word)))
            return (char *)words->word.data;
    }
    return NULL;
}

bool address_text_is_empty(const char *text)
{
    struct words words = {text};
    bool is_empty = !next_word(&words);
    buffer_free(&words.word);
    return is_empty;
}

void address_note_skipped(struct buffer *skipped, const struct error *cause)
{
    if (skipped)
        buffer_print(skipped, "%sskipped: %s", skipped->size ? "\n" : "", cause->message);
}

typedef bool take_fn(void *list, char *word, struct words *words, struct error *error);

static bool take_words(void *list, take_fn *take, const char *text, struct buffer *skipped, struct error *error)
{
    struct words words = {text};
    struct error cause;
    size_t taken = 0, failed = 0;
    for (char *word; (word = next_word(&words));) {
        if (take(list, word, &words, &cause)) {
            taken++;
            continue;
        }
        address_note_skipped(skipped, &cause);
        if (failed++ == 0)
            *error = cause;
    }
    buffer_free(&words.word);
    if (taken == 0 && failed > 1)
        error_prefix(error, "none of the %zu can be used", failed);
    return taken > 0 || failed == 0;
}

static bool add_address(struct buffer *list, const struct multiaddr *address, size_t limit, struct error *error)
{
    address_list_add(list, address, limit);
    if (address_list_has(buffer_span(list), address))
        return true;
    struct buffer text = {0};
    multiaddr_print(&text, address, NULL);
    error_set(error, "address \"%s\": a peer has %zu addresses at most", buffer_text(&text), limit);
    buffer_free(&text);
    return false;
}

static bool take_own_address(void *list, char *word, struct words *words, struct error *error)
{
    (void)words;
    struct multiaddr address;
    struct peer_id id;
    return (multiaddr_parse(&address, &id, word, error) || multiaddr_parse(&address, NULL, word, error)) &&
           add_address(list, &address, ADDRESS_LIST_MAX, error);
}

bool address_list_parse(struct buffer *list, const char *text, struct buffer *skipped, struct error *error)
{
    return take_words(list, take_own_address, text, skipped, error);
}

static bool add_peer(struct initial_peers *initial, struct peer_id id, const struct multiaddr *address,
                     struct error *error)
{
    for (size_t i = 0; id.size && i < initial->peers.count; i++)
        if (peer_id_equal(&initial->peers.items[i].id, &id))
            return add_address(&initial->peers.items[i].addresses, address, GIVEN_ADDRESSES_MAX, error);
    if (id.size == 0) // each placeholder must differ
        memcpy(id.bytes, &initial->peers.count, sizeof initial->peers.count);
    struct initial_peer peer = {id};
    address_list_add(&peer.addresses, address, 1);
    *ARRAY_APPEND(initial->peers) = peer;
    return true;
}

// Takes the port of ('HOST', PORT) off the words, or cuts that of HOST:PORT off the host.
static bool take_port(char *host, struct words *words, uint64_t *port)
{
    const char *next = words->rest + strspn(words->rest, SEPARATORS);
    size_t length = strspn(next, DIGITS);
    if (words->opens_pair && length > 0 && strchr(SEPARATORS, next[length])) {
        *port = strtoull(next, NULL, 10);
        words->rest = next + length;
        return true;
    }
    char *colon = strrchr(host, ':');
    if (!colon || !colon[1] || colon[1 + strspn(colon + 1, DIGITS)])
        return false;
    *port = strtoull(colon + 1, NULL, 10);
    *colon = '\0';
    host[strcspn(host, "]")] = '\0'; // strips the bracket of [::1]:80
    return true;
}

static bool take_peer(void *initial, char *word, struct words *words, struct error *error)
{
    struct multiaddr address;
    struct peer_id id = {0};
    uint64_t port;
    if (*word == '/')
        return multiaddr_parse(&address, &id, word, error) && add_peer(initial, id, &address, error);
    if (!take_port(word, words, &port))
        return FAIL(error,
                    "\"%s\" is neither /ip4/HOST/tcp/PORT/p2p/ID, nor HOST:PORT, nor a list such as [('HOST', PORT)]",
                    word);
    return address_of_host(&address, word, port, error) && add_peer(initial, id, &address, error);
}

bool initial_peers_parse(struct initial_peers *initial, const char *text, struct buffer *skipped, struct error *error)
{
    return take_words(initial, take_peer, text, skipped, error);
}

void initial_peers_free(struct initial_peers *initial)
{
    for (size_t i = 0; i < initial->peers.count; i++)
        buffer_free(&initial->peers.items[i].addresses);
    free(initial->peers.items);
}

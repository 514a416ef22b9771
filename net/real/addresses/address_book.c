#include "net/real/addresses/address_book.h"

#include "base/keyed_hash.h"

#include <stdlib.h>

// This is more than a routing table holds in a swarm of millions.
#define REMOTES_MAX 8192
#define EVICTION_TRIES 8

static bool has_id(const void *remote, const void *id)
{
    return peer_id_equal(&((const struct remote *)remote)->id, id);
}

struct remote *address_book_find(struct real_peer *peer, const struct peer_id *id)
{
    return table_find(&peer->remotes, keyed_hash(peer_id_span(id)), has_id, id);
}

static void free_remote(struct remote *remote)
{
    buffer_free(&remote->addresses);
    buffer_free(&remote->unverified_addresses);
    free(remote);
}

static void forget_oldest(struct real_peer *peer)
{
    for (int i = 0; i < EVICTION_TRIES && peer->remotes.count >= REMOTES_MAX; i++) {
        struct remote *oldest = LIST_POP(&peer->remotes_by_age, struct remote, by_age);
        if (oldest->users || oldest->introduced || !list_is_empty(&oldest->connections)) {
            list_append(&peer->remotes_by_age, &oldest->by_age);
        } else {
            table_remove(&peer->remotes, keyed_hash(peer_id_span(&oldest->id)), oldest);
            free_remote(oldest);
        }
    }
}

struct remote *address_book_get(struct real_peer *peer, const struct peer_id *id)
{
    struct remote *remote = address_book_find(peer, id);
    if (!remote) {
        forget_oldest(peer);
        remote = NEW(struct remote);
        remote->id = *id;
        list_init(&remote->connections);
        table_add(&peer->remotes, keyed_hash(peer_id_span(id)), remote);
    }
    list_move_to_end(&peer->remotes_by_age, &remote->by_age);
    return remote;
}

void address_book_free(struct real_peer *peer)
{
    TABLE_EACH (remote, &peer->remotes, struct remote)
        free_remote(remote);
    table_free(&peer->remotes);
}

// Puts `front` before the list's own addresses, and drops the oldest of those if that makes too many.
static void prepend(struct buffer *list, struct span front)
{
    if (front.size <= list->size && span_equal(front, span_of(list->data, front.size)))
        return;
    struct buffer merged = {0};
    address_list_merge(&merged, front, ADDRESS_LIST_MAX);
    address_list_merge(&merged, buffer_span(list), ADDRESS_LIST_MAX);
    buffer_free(list);
    *list = merged;
}

bool remote_lacks_any(const struct remote *remote, struct span addresses)
{
    struct multiaddr address;
    for (size_t i = 0; i < ADDRESS_LIST_MAX && address_list_next(&addresses, &address); i++)
        if (!address_list_has(buffer_span(&remote->addresses), &address) &&
            !address_list_has(buffer_span(&remote->unverified_addresses), &address))
            return true;
    return false;
}

// The user's addresses stay first. A full list gives up its last for the newest, so that a peer can move any number of
// times.
static void append_newest(struct buffer *list, struct span addresses, size_t limit)
{
    struct multiaddr newest;
    address_list_merge(list, addresses, limit);
    if (!address_list_next(&addresses, &newest) || address_list_has(buffer_span(list), &newest))
        return;
    struct buffer kept = {0};
    address_list_merge(&kept, buffer_span(list), limit - 1);
    address_list_add(&kept, &newest, limit);
    buffer_free(list);
    *list = kept;
}

void remote_add_given(struct remote *remote, struct span addresses)
{
    remote->introduced = true;
    address_list_merge(&remote->unverified_addresses, addresses, GIVEN_ADDRESSES_MAX);
    remote->given_count = 0;
    struct span rest = buffer_span(&remote->unverified_addresses);
    for (struct multiaddr address; address_list_next(&rest, &address);)
        remote->given_count++;
}

void remote_add_unverified(struct remote *remote, struct span addresses)
{
    if (span_equal(addresses, remote_best_addresses(remote)))
        return;
    if (remote->introduced)
        append_newest(&remote->unverified_addresses, addresses, MAX(remote->given_count + 1, ADDRESS_LIST_MAX));
    else
        prepend(&remote->unverified_addresses, addresses);
}

void remote_confirm(struct remote *remote, const struct multiaddr *address)
{
    struct buffer front = {0};
    address_list_add(&front, address, 1);
    prepend(&remote->addresses, buffer_span(&front));
    buffer_free(&front);
}

bool remote_is_hidden(const struct remote *remote)
{
    return address_list_has_relay(remote_best_addresses(remote));
}

struct span remote_best_addresses(const struct remote *remote)
{
    return buffer_span(remote->addresses.size ? &remote->addresses : &remote->unverified_addresses);
}

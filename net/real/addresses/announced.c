#include "net/real/addresses/announced.h"

#include "net/core/changes.h"
#include "net/real/addresses/address_text.h"
#include "net/real/addresses/interfaces.h"
#include "net/real/libp2p/identify.h"
#include "net/real/libp2p/kademlia.h"
#include "net/real/libp2p/listener.h"

#define ANNOUNCED_MAX (2 * ADDRESS_LIST_MAX)
// One of each family. Others keep only ADDRESS_LIST_MAX addresses of a peer.
#define ADDRESSES_PER_RELAY 2

void announced_name(struct real_peer *peer, struct span addresses, struct buffer *skipped)
{
    for (struct multiaddr address; address_list_next(&addresses, &address);) {
        uint16_t own_port = listeners_port_for(peer, &address);
        if (own_port == 0 && (address.port == 0 || multiaddr_is_wildcard(&address))) {
            struct buffer text = {0};
            struct error cause;
            multiaddr_print(&text, &address, NULL);
            error_set(&cause, "cannot announce %s: this peer listens on no address of that IP version",
                      buffer_text(&text));
            address_note_skipped(skipped, &cause);
            buffer_free(&text);
            continue;
        }
        address.port = address.port ? address.port : own_port;
        if (multiaddr_is_wildcard(&address))
            interfaces_expand(&peer->announced.named, &address);
        else
            address_list_add(&peer->announced.named, &address, ANNOUNCED_MAX);
    }
}

// The first address of a relay is the one that this peer has dialed.
static void list_circuits(struct real_peer *peer, struct buffer *list)
{
    for (size_t rank = 0; rank < ADDRESSES_PER_RELAY; rank++) {
        for (size_t i = 0; i < peer->announced.relay_count; i++) {
            const struct remote *relay = address_book_find(peer, &peer->announced.relays[i]);
            struct span rest = relay ? remote_best_addresses(relay) : (struct span){0};
            struct multiaddr first = {0};
            bool is_found = address_list_next(&rest, &first);
            struct multiaddr address = first;
            while (rank > 0 && is_found && (address.kind == first.kind || multiaddr_is_loopback(&address)))
                is_found = address_list_next(&rest, &address);
            if (!is_found || address.relay.size)
                continue;
            address.relay = relay->id;
            address_list_add(list, &address, ANNOUNCED_MAX);
        }
    }
}

static void list(struct real_peer *peer, struct buffer *addresses, bool with_circuits)
{
    const struct announced *announced = &peer->announced;
    bool is_named = announced->named.size > 0;
    address_list_merge(addresses, buffer_span(is_named ? &announced->named : &announced->mapped), ANNOUNCED_MAX);
    if (!is_named)
        address_list_merge(addresses, buffer_span(&announced->confirmed), ANNOUNCED_MAX);
    if (with_circuits)
        list_circuits(peer, addresses);
    if (!is_named)
        listeners_list_addresses(peer, addresses);
}

void announced_list_direct(struct real_peer *peer, struct buffer *addresses)
{
    list(peer, addresses, false);
}

bool announced_update(struct real_peer *peer)
{
    struct buffer addresses = {0};
    list(peer, &addresses, true);
    if (span_equal(buffer_span(&addresses), buffer_span(&peer->addresses))) {
        buffer_free(&addresses);
        return false;
    }
    buffer_free(&peer->addresses);
    peer->addresses = addresses;
    return true;
}

void announced_spread(struct real_peer *peer)
{
    // As in libp2p, a hidden peer does not serve Kademlia, where each request would take a circuit.
    kademlia_serve(peer, peer->addresses.size && peer->announced.relay_count == 0);
    identify_push(peer);
    kademlia_announce(peer);
    peer_report_moved(&peer->core);
}

void announced_free(struct announced *announced)
{
    buffer_free(&announced->named);
    buffer_free(&announced->mapped);
    buffer_free(&announced->confirmed);
}

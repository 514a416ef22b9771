#include "net/real/twin_search.h"

#include "net/dht/messages.h"
#include "net/real/libp2p/kademlia.h"

static void on_stopped(void *context)
{
    struct twin_search *search = context;
    struct buffer address = search->address;
    *search = (struct twin_search){search->done, search->timeout_ns};
    search->done(search, address.size ? buffer_text(&address) : NULL);
    buffer_free(&address);
}

void twin_search_stop(struct twin_search *search)
{
    if (!search->scout || search->is_stopping)
        return;
    search->is_stopping = true;
    real_peer_stop(search->scout, on_stopped, search);
}

static struct span known_addresses(struct twin_search *search)
{
    const struct remote *twin = address_book_find(search->scout, &search->id);
    return twin ? remote_best_addresses(twin) : (struct span){0};
}

// A refusal comes after the handshake, so it proves the key as well as an answer does.
static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct twin_search *search = context;
    bool is_alive = !outcome.failure || outcome.failure == FAILURE_UNSUPPORTED || outcome.failure == FAILURE_REFUSED;
    struct span addresses = known_addresses(search);
    struct multiaddr address;
    if (is_alive && address_list_next(&addresses, &address))
        multiaddr_print(&search->address, &address, NULL);
    twin_search_stop(search);
}

static void on_searched(void *context)
{
    struct twin_search *search = context;
    if (search->is_stopping || known_addresses(search).size == 0)
        twin_search_stop(search);
    else
        world_call(&search->scout->core.world, &(struct call){&search->id, DHT_PING, dht_write_ping(NULL, false),
                                                              search->timeout_ns, .done = on_reply, .context = search});
}

bool twin_search_start(struct twin_search *search, struct real_peer *peer, const struct initial_peers *initial,
                       struct error *error)
{
    search->scout =
        real_peer_create(peer->loop, &(struct real_peer_options){.shuns_relays = peer->shuns_relays}, error);
    if (!search->scout)
        return false;
    search->id = peer->identity.id;
    peer->scout_id = search->scout->identity.id;
    // The members of a closed swarm would only refuse the scout, and report it as an intruder.
    bool is_closed = peer->admission.allowed.ids.count > 0;
    for (size_t i = 0; i < initial->peers.count; i++) {
        const struct initial_peer *each = &initial->peers.items[i];
        if (!is_closed || peer_id_equal(&each->id, &search->id))
            real_peer_introduce(search->scout, &each->id, buffer_span(&each->addresses));
        if (!is_closed && each->id.size == 0) // it may be the twin itself
            real_peer_introduce(search->scout, &search->id, buffer_span(&each->addresses));
    }
    kademlia_find(search->scout, &search->id, on_searched, search);
    return true;
}

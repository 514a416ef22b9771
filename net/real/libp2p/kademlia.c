#include "net/real/libp2p/kademlia.h"

#include "base/varint.h"
#include "net/wire/libp2p.pb-c.h"
#include "net/wire/proto.h"

#include <stdlib.h>

#define FIND_NODE 4
#define BUCKET_SIZE 20
#define REQUESTS_IN_FLIGHT 6
#define REQUESTS_MAX 128
// A search for another peer ends when this many of the nearest candidates do not know it.
#define SEARCH_WIDTH 3
#define REQUEST_TIMEOUT_NS (2 * NS_PER_S)
#define REQUEST_ROUND_TRIPS 6
#define SERVING_IDLE_TIMEOUT_NS (60 * NS_PER_S)
#define REFRESH_PERIOD_NS (600 * NS_PER_S)
#define CREDIT_BYTES (64 * KIB)

enum progress {
    UNASKED,
    ASKED,
    ANSWERED,
    SILENT
};

struct candidate {
    struct peer_id id;
    uint8_t distance[SHA256_BYTES];
    enum progress progress;
};

// The peers nearest to a key, nearest first.
struct nearest {
    uint8_t position[SHA256_BYTES];
    struct candidate peers[2 * BUCKET_SIZE];
    size_t count;
};

static void nearest_offer(struct nearest *nearest, struct remote *remote)
{
    if (!remote->has_position)
        digest_sha256(remote->position, peer_id_span(&remote->id), (struct span){0});
    remote->has_position = true;
    struct candidate candidate = {.id = remote->id};
    for (size_t i = 0; i < SHA256_BYTES; i++)
        candidate.distance[i] = remote->position[i] ^ nearest->position[i];
    size_t place = nearest->count;
    int order = 1;
    while (place > 0 && (order = memcmp(candidate.distance, nearest->peers[place - 1].distance, SHA256_BYTES)) < 0)
        place--;
    if (order == 0 || place == COUNT_OF(nearest->peers))
        return;
    nearest->count = MIN(nearest->count + 1, COUNT_OF(nearest->peers));
    memmove(&nearest->peers[place + 1], &nearest->peers[place], (nearest->count - 1 - place) * sizeof candidate);
    nearest->peers[place] = candidate;
}

static void nearest_from_book(struct nearest *nearest, struct real_peer *peer, struct span key,
                              const struct peer_id *excluded)
{
    nearest->count = 0;
    digest_sha256(nearest->position, key, (struct span){0});
    TABLE_EACH (remote, &peer->remotes, struct remote)
        if (remote->serves_kademlia && !remote->last_dial_failed && remote_best_addresses(remote).size &&
            !peer_id_equal(&remote->id, excluded))
            nearest_offer(nearest, remote);
}

struct serving {
    struct real_peer *peer;
    handle stream;
    struct peer_id asker;
};

static void list_peer(Pb__KadMessage *reply, const struct peer_id *id, struct span addresses, struct arena *arena)
{
    if (addresses.size == 0)
        return;
    Pb__KadPeer *listed = ARENA_ARRAY(arena, Pb__KadPeer, 1);
    pb__kad_peer__init(listed);
    listed->has_id = true;
    listed->id = proto_bytes(peer_id_span(id));
    listed->addrs = ARENA_ARRAY(arena, ProtobufCBinaryData, addresses.size);
    for (struct span address; varint_take_delimited(&addresses, &address);)
        listed->addrs[listed->n_addrs++] = proto_bytes(address);
    reply->closer_peers[reply->n_closer_peers++] = listed;
}

static struct payload *answer(const struct serving *serving, struct span key, struct arena *arena)
{
    struct real_peer *peer = serving->peer;
    Pb__KadPeer *listed[BUCKET_SIZE + 1];
    Pb__KadMessage reply = PB__KAD_MESSAGE__INIT;
    reply.has_type = true;
    reply.type = FIND_NODE;
    reply.closer_peers = listed;
    // Stock peers add a peer to their routing table only if it answers a query for its own id with at least one peer.
    if (span_equal(key, peer_id_span(&peer->identity.id)))
        list_peer(&reply, &peer->identity.id, buffer_span(&peer->addresses), arena);
    struct peer_id target_id = {0};
    const struct remote *target = peer_id_from_bytes(&target_id, key) ? address_book_find(peer, &target_id) : NULL;
    if (target && !peer_id_equal(&target_id, &serving->asker))
        list_peer(&reply, &target->id, remote_best_addresses(target), arena);
    struct nearest nearest;
    nearest_from_book(&nearest, peer, key, &serving->asker);
    for (size_t i = 0; i < nearest.count && reply.n_closer_peers < BUCKET_SIZE; i++) {
        const struct remote *remote = address_book_find(peer, &nearest.peers[i].id);
        if (remote != target)
            list_peer(&reply, &remote->id, remote_best_addresses(remote), arena);
    }
    return proto_pack(&reply.base);
}

static void on_request(void *context, struct payload *bytes)
{
    struct serving *serving = context;
    struct world *world = &serving->peer->core.world;
    struct arena arena = {0};
    const Pb__KadMessage *request = proto_unpack_payload(&pb__kad_message__descriptor, bytes, &arena);
    bool answerable = request && request->type == FIND_NODE && request->key.len > 0;
    struct payload *reply = answerable ? answer(serving, proto_span(request->key), &arena) : NULL;
    if (reply && world_send(world, serving->stream, reply) != SEND_FULL) {
        world_grant(world, serving->stream, bytes->size);
    } else {
        payload_release(reply);
        world_cancel(world, serving->stream);
    }
    arena_free(&arena);
}

static void on_requests_ended(void *context)
{
    struct serving *serving = context;
    world_finish(&serving->peer->core.world, serving->stream);
}

static void on_serving_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    free(context);
}

static void on_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_request, on_requests_ended, NULL, on_serving_closed};
    struct serving *serving = NEW(struct serving);
    *serving = (struct serving){context, request->id, *request->from};
    world_accept(&serving->peer->core.world, request->id,
                 &(struct stream_reader){&EVENTS, serving, CREDIT_BYTES, SERVING_IDLE_TIMEOUT_NS});
}

void kademlia_serve(struct real_peer *peer, bool serves)
{
    world_serve(&peer->core.world, KADEMLIA_PROTOCOL, HANDLER_STREAM, serves ? on_stream : NULL, peer);
}

struct search {
    struct real_peer *peer;
    struct peer_id target;
    struct nearest nearest;
    size_t width, in_flight, requests;
    void (*done)(void *context); // NULL once it has been called
    void *context;
};

struct query {
    struct search *search;
    struct peer_id asked;
    bool answered;
};

static void advance(struct search *search);

static void report(struct search *search)
{
    if (search->done)
        search->done(search->context);
    search->done = NULL;
}

static void add_listed_peer(struct search *search, const Pb__KadPeer *listed)
{
    struct peer_id id;
    if (!peer_id_from_bytes(&id, proto_span(listed->id)) || peer_id_equal(&id, &search->peer->identity.id))
        return;
    struct buffer addresses = {0};
    struct multiaddr address;
    for (size_t i = 0; i < listed->n_addrs; i++)
        if (multiaddr_decode(&address, proto_span(listed->addrs[i])))
            address_list_add(&addresses, &address, ADDRESS_LIST_MAX);
    if (addresses.size) {
        struct remote *remote = address_book_get(search->peer, &id);
        bool is_target = peer_id_equal(&id, &search->target);
        bool is_found = is_target && remote_lacks_any(remote, buffer_span(&addresses));
        remote_add_unverified(remote, buffer_span(&addresses));
        if (is_found)
            report(search);
        else if (!is_target)
            nearest_offer(&search->nearest, remote);
    }
    buffer_free(&addresses);
}

static void on_reply(void *context, struct payload *bytes)
{
    struct query *query = context;
    struct arena arena = {0};
    const Pb__KadMessage *reply = proto_unpack_payload(&pb__kad_message__descriptor, bytes, &arena);
    query->answered = reply != NULL;
    for (size_t i = 0; reply && i < MIN(reply->n_closer_peers, 2 * BUCKET_SIZE); i++)
        add_listed_peer(query->search, reply->closer_peers[i]);
    arena_free(&arena);
}

static void on_query_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct query *query = context;
    struct search *search = query->search;
    for (size_t i = 0; i < search->nearest.count; i++)
        if (peer_id_equal(&search->nearest.peers[i].id, &query->asked))
            search->nearest.peers[i].progress = query->answered ? ANSWERED : SILENT;
    free(query);
    search->in_flight--;
    advance(search);
}

static void ask(struct search *search, struct candidate *candidate)
{
    static const struct stream_events EVENTS = {.message = on_reply, .closed = on_query_closed};
    struct world *world = &search->peer->core.world;
    struct query *query = NEW(struct query);
    *query = (struct query){search, candidate->id, false};
    candidate->progress = ASKED;
    search->in_flight++;
    search->requests++;
    Pb__KadMessage request = PB__KAD_MESSAGE__INIT;
    request.has_type = request.has_key = true;
    request.type = FIND_NODE;
    request.key = proto_bytes(peer_id_span(&search->target));
    handle stream = world_open(
        world, &candidate->id, KADEMLIA_PROTOCOL,
        &(struct stream_reader){&EVENTS, query, CREDIT_BYTES, REQUEST_TIMEOUT_NS, .round_trips = REQUEST_ROUND_TRIPS});
    world_send(world, stream, proto_pack(&request.base));
    world_finish(world, stream);
}

static void advance(struct search *search)
{
    size_t considered = 0;
    for (size_t i = 0; search->done && i < search->nearest.count && considered < search->width; i++) {
        struct candidate *candidate = &search->nearest.peers[i];
        considered += candidate->progress != SILENT;
        if (candidate->progress == UNASKED && search->in_flight < REQUESTS_IN_FLIGHT && search->requests < REQUESTS_MAX)
            ask(search, candidate);
    }
    if (search->in_flight == 0) {
        report(search);
        free(search);
    }
}

void kademlia_find(struct real_peer *peer, const struct peer_id *target, void (*done)(void *context), void *context)
{
    struct search *search = NEW(struct search);
    search->peer = peer;
    search->target = *target;
    search->width = peer_id_equal(target, &peer->identity.id) ? BUCKET_SIZE : SEARCH_WIDTH;
    search->done = done;
    search->context = context;
    nearest_from_book(&search->nearest, peer, peer_id_span(target), target);
    advance(search);
}

static void refresh(void *context, enum failure failure);

static void schedule_refresh(void *context)
{
    struct real_peer *peer = context;
    world_after(&peer->core.world, REFRESH_PERIOD_NS, refresh, peer);
}

static void refresh(void *context, enum failure failure)
{
    struct real_peer *peer = context;
    if (!failure)
        kademlia_find(peer, &peer->identity.id, schedule_refresh, peer);
}

void kademlia_on_identified(struct real_peer *peer, const struct remote *remote)
{
    if (!peer->awaits_discovery || !remote->serves_kademlia)
        return;
    peer->awaits_discovery = false;
    refresh(peer, FAILURE_NONE);
}

static void ignore_end(void *context)
{
    (void)context;
}

void kademlia_announce(struct real_peer *peer)
{
    if (peer->is_discoverable)
        kademlia_find(peer, &peer->identity.id, ignore_end, NULL);
}

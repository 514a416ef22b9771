#include "net/real/libp2p/dialer.h"

#include "net/dht/messages.h"
#include "net/real/addresses/resolver.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/kademlia.h"
#include "net/real/nat/relayed.h"

#include <errno.h>
#include <stdlib.h>

// An address that drops packets must not use up the caller's time, so the next is tried in parallel after this delay.
#define STAGGER_NS (250 * NS_PER_MS)
#define EXHAUSTED_PAUSE_NS (20 * NS_PER_MS)
#define CANDIDATES_MAX (GIVEN_ADDRESSES_MAX + 3 * ADDRESS_LIST_MAX)
// The kernel repeats a SYN ever more rarely, so a dial that all of its streams have left starts over for a new one.
#define STALE_DIAL_NS NS_PER_S
#define SILENCE_ROUND_TRIPS 3
#define SEARCH_ROUND_TRIPS 10
#define SEARCH_WAIT_MIN_NS (100 * NS_PER_MS)
#define FIRST_SEARCH_PAUSE_NS (2 * NS_PER_S)
#define LONGEST_SEARCH_PAUSE_NS (60 * NS_PER_S)

struct dial {
    struct real_peer *peer;
    struct remote *remote;
    struct list in_peer;
    struct list streams, attempts;
    struct task task;
    struct buffer candidates; // an address list
    size_t tried_bytes;       // the length of the prefix of `candidates` that has been tried
    unsigned connection_number;
    unsigned resolutions, searches; // DNS and Kademlia lookups in progress; the dial must outlive them
    int64_t tried_ns;               // when the last candidate was tried
    int64_t search_due_ns;          // until then a dial without attempts waits for its search
    size_t searched_bytes;          // the length of `candidates` at the last search
    bool may_search, has_searched;
    bool is_for_dht; // only the DHT's calls have waited for it
    bool is_shared;  // any connection to the peer will do
    bool avoids_relays;
    bool is_confined; // to the candidates that it began with
    bool relay_has_failed;
    bool over;
    struct error failure;
};

static struct scheduler *scheduler_of(const struct dial *dial)
{
    return &dial->peer->loop->thread_context.scheduler;
}

static void free_dial(struct dial *dial)
{
    scheduler_cancel(scheduler_of(dial), &dial->task);
    list_remove(&dial->in_peer);
    dial->remote->users--;
    buffer_free(&dial->candidates);
    free(dial);
}

// Closes the remaining attempts. The dial's task frees it later.
static void end(struct dial *dial)
{
    dial->over = true;
    if (dial->remote->dial == dial)
        dial->remote->dial = NULL;
    for (struct connection *loser; (loser = LIST_POP(&dial->attempts, struct connection, in_remote_or_dial));) {
        loser->dial = NULL;
        connection_fail(loser, "no longer needed");
    }
    scheduler_soon(scheduler_of(dial), &dial->task);
}

void dial_succeeded(struct dial *dial, struct connection *connection)
{
    struct multiaddr address = connection_address(connection);
    remote_confirm(dial->remote, &address);
    dial->remote->last_dial_failed = false;
    dial->remote->search_pause_ns = dial->remote->next_search_ns = 0;
    dial->remote->answered_as = connection->remote->id;
    // The peer may have connected directly while the circuit was set up.
    struct connection *best = connection->tunnel ? dialer_usable_connection(connection->remote, 0) : NULL;
    for (struct stream *stream; (stream = LIST_POP(&dial->streams, struct stream, in_dial));)
        stream_start(stream, best ? best : connection);
    end(dial);
}

static void record_failure(struct dial *dial, const struct multiaddr *address, const char *fault)
{
    scheduler_soon(scheduler_of(dial), &dial->task);
    if (dial->relay_has_failed && !address->relay.size)
        return;
    dial->relay_has_failed = address->relay.size > 0;
    struct buffer text = {0};
    multiaddr_print(&text, address, NULL);
    error_set(&dial->failure, "cannot connect to %s: %s", buffer_text(&text), fault);
    buffer_free(&text);
}

void dial_attempt_failed(struct dial *dial, const struct connection *attempt, const char *fault)
{
    struct multiaddr failed = connection_address(attempt);
    record_failure(dial, &failed, fault);
}

static void on_searched(void *context)
{
    struct dial *dial = context;
    dial->searches--;
    scheduler_soon(scheduler_of(dial), &dial->task);
}

static void on_resolved(void *context, const struct multiaddr *name, struct span addresses, const char *fault)
{
    struct dial *dial = context;
    address_list_merge(&dial->candidates, addresses, CANDIDATES_MAX);
    if (fault)
        record_failure(dial, name, fault);
    dial->resolutions--;
    scheduler_soon(scheduler_of(dial), &dial->task);
}

// Returns NULL if the address is worth a try.
static const char *objection_to(const struct dial *dial, const struct multiaddr *address)
{
    return !address->relay.size       ? NULL
           : dial->peer->shuns_relays ? "it is behind a relay, and relays are switched off here"
           : peer_id_equal(&address->relay, &dial->peer->identity.id) ? "it is no longer connected to this relay"
           : dial->remote->id.size == 0                               ? "a relay needs the peer's id"
                                                                      : NULL;
}

// Returns false if every candidate has been tried.
static bool try_next(struct dial *dial)
{
    struct multiaddr address;
    struct span untried = span_from(buffer_span(&dial->candidates), dial->tried_bytes);
    do {
        if (!address_list_next(&untried, &address))
            return false;
    } while (address.relay.size && dial->avoids_relays);
    scheduler_after(scheduler_of(dial), &dial->task, STAGGER_NS);
    dial->tried_ns = scheduler_now_ns(scheduler_of(dial));
    struct connection *attempt = NULL;
    if (objection_to(dial, &address)) {
        record_failure(dial, &address, objection_to(dial, &address));
    } else if (multiaddr_is_name(&address) && !address.relay.size) {
        dial->resolutions++;
        resolver_start(dial->peer, &address, on_resolved, dial);
    } else if ((attempt = connection_dial(dial->peer, &address, &dial->remote->id))) {
        attempt->dial = dial;
        attempt->number = dial->connection_number;
        list_append(&dial->attempts, &attempt->in_remote_or_dial);
    } else if (is_out_of_descriptors(errno)) {
        // The streams' own deadlines bound this wait.
        scheduler_after(scheduler_of(dial), &dial->task,
                        connections_evict_one(dial->peer->loop) ? 0 : EXHAUSTED_PAUSE_NS);
        return true;
    } else {
        record_failure(dial, &address, strerror(errno));
    }
    dial->tried_bytes = dial->candidates.size - untried.size;
    return true;
}

static void give_up(struct dial *dial)
{
    dial->remote->last_dial_failed |= !dial->is_confined && !(dial->avoids_relays && remote_is_hidden(dial->remote));
    for (struct stream *stream; (stream = LIST_POP(&dial->streams, struct stream, in_dial));)
        stream_fail(stream, FAILURE_UNREACHABLE, dial->failure.message);
    end(dial);
}

// A further search must have brought a new address, which has turned out to be stale too.
static bool may_search(const struct dial *dial, int64_t now_ns)
{
    return dial->may_search && dial->searches == 0 && !list_is_empty(&dial->streams) &&
           (dial->has_searched
                ? dial->candidates.size > dial->searched_bytes
                : !dial->is_for_dht || dial->candidates.size == 0 || now_ns >= dial->remote->next_search_ns);
}

static void search(struct dial *dial, int64_t now_ns)
{
    struct remote *remote = dial->remote;
    int64_t wait_ns = SEARCH_WAIT_MIN_NS + SEARCH_ROUND_TRIPS * world_typical_round_trip_ns(&dial->peer->core.world);
    dial->search_due_ns = dial->candidates.size ? now_ns + wait_ns : NEVER_NS;
    dial->searched_bytes = dial->candidates.size;
    dial->has_searched = true;
    dial->searches++;
    remote->search_pause_ns = MIN(MAX(2 * remote->search_pause_ns, FIRST_SEARCH_PAUSE_NS), LONGEST_SEARCH_PAUSE_NS);
    remote->next_search_ns = now_ns + remote->search_pause_ns;
    kademlia_find(dial->peer, &remote->id, on_searched, dial);
}

static bool has_tcp(const struct dial *dial)
{
    LIST_EACH (attempt, &dial->attempts, struct connection, in_remote_or_dial)
        if (connection_stats(attempt).round_trip_ns)
            return true;
    return false;
}

static int64_t silence_due_ns(const struct dial *dial)
{
    return dial->tried_ns + MAX(STAGGER_NS, SILENCE_ROUND_TRIPS * world_typical_round_trip_ns(&dial->peer->core.world));
}

// Returns true if the dial's task will run again by itself.
static bool stop_waiting_for_hidden(struct dial *dial, int64_t now_ns)
{
    LIST_EACH (attempt, &dial->attempts, struct connection, in_remote_or_dial)
        if (attempt->tunnel)
            return false;
    if (!dial->relay_has_failed || has_tcp(dial))
        return false;
    int64_t due_ns = silence_due_ns(dial);
    if (now_ns < due_ns)
        scheduler_at(scheduler_of(dial), &dial->task, due_ns);
    else
        LIST_EACH (attempt, &dial->attempts, struct connection, in_remote_or_dial)
            connection_fail(attempt, "no answer");
    return true;
}

// An address that its peer has left often drops packets.
static void search_if_silent(struct dial *dial, int64_t now_ns)
{
    if (!may_search(dial, now_ns))
        return;
    int64_t due_ns = silence_due_ns(dial);
    if (now_ns < due_ns)
        scheduler_at(scheduler_of(dial), &dial->task, due_ns);
    else if (!has_tcp(dial))
        search(dial, now_ns);
}

static void search_or_give_up(struct dial *dial, int64_t now_ns)
{
    if (may_search(dial, now_ns) && (!dial->is_for_dht || dial->candidates.size == 0 || dial->remote->last_dial_failed))
        search(dial, now_ns);
    else if (dial->searches == 0 || now_ns >= dial->search_due_ns)
        give_up(dial);
    if (!dial->over && dial->searches && dial->search_due_ns != NEVER_NS)
        scheduler_at(scheduler_of(dial), &dial->task, dial->search_due_ns);
}

// Returns false unless the peer has meanwhile connected to this one.
static bool use_other_connection(struct dial *dial)
{
    struct connection *connection = dial->is_shared ? dialer_usable_connection(dial->remote, 0) : NULL;
    // If both sides gave up a handshake for the other's, they could end with no connection.
    if (!connection || has_tcp(dial))
        return false;
    for (struct stream *stream; (stream = LIST_POP(&dial->streams, struct stream, in_dial));)
        stream_start(stream, connection);
    end(dial);
    return true;
}

static void advance(struct task *task)
{
    struct dial *dial = CONTAINER_OF(task, struct dial, task);
    struct remote *remote = dial->remote;
    if (dial->over) {
        if (dial->searches == 0 && dial->resolutions == 0)
            free_dial(dial);
        return;
    }
    if (dial->peer->core.stopping || (list_is_empty(&dial->streams) && list_is_empty(&dial->attempts))) {
        give_up(dial);
        return;
    }
    if (!dial->is_confined) {
        address_list_merge(&dial->candidates, buffer_span(&remote->addresses), CANDIDATES_MAX);
        address_list_merge(&dial->candidates, buffer_span(&remote->unverified_addresses), CANDIDATES_MAX);
    }
    if (use_other_connection(dial) || try_next(dial) || dial->resolutions)
        return;
    int64_t now_ns = scheduler_now_ns(scheduler_of(dial));
    if (list_is_empty(&dial->attempts)) {
        if (!remote->identifying)
            search_or_give_up(dial, now_ns);
    } else if (!stop_waiting_for_hidden(dial, now_ns)) {
        search_if_silent(dial, now_ns);
    }
}

// The older attempts go on, since they may only be slow.
static void start_over_if_stale(struct dial *dial)
{
    if (!list_is_empty(&dial->streams) || scheduler_now_ns(scheduler_of(dial)) - dial->tried_ns < STALE_DIAL_NS ||
        has_tcp(dial))
        return;
    dial->candidates.size = dial->tried_bytes = 0;
    dial->has_searched = dial->relay_has_failed = false;
    scheduler_soon(scheduler_of(dial), &dial->task);
}

static struct dial *start_dial(struct real_peer *peer, struct remote *remote)
{
    struct dial *dial = NEW(struct dial);
    dial->peer = peer;
    dial->remote = remote;
    dial->task.run = advance;
    list_init(&dial->streams);
    list_init(&dial->attempts);
    error_set(&dial->failure, "no address is known for %s", peer_id_to_text(&remote->id).text);
    remote->users++;
    list_append(&peer->dials, &dial->in_peer);
    scheduler_soon(scheduler_of(dial), &dial->task);
    return dial;
}

bool dialer_can_replace(const struct connection *connection)
{
    LIST_EACH (other, &connection->remote->connections, struct connection, in_remote_or_dial)
        if (other != connection && other->number == 0 && other->created_ns > connection->created_ns)
            return true;
    return remote_is_hidden(connection->remote) ||
           world_path(&connection->peer->core.world, &connection->remote->id) == PATH_DIRECT;
}

struct connection *dialer_usable_connection(struct remote *remote, unsigned number)
{
    struct connection *newest = NULL;
    LIST_EACH (connection, &remote->connections, struct connection, in_remote_or_dial) {
        if (connection->number != number || connection->fault || connection->liveness.is_stalled ||
            connection->has_lost_its_address || !yamux_can_open(&connection->yamux))
            continue;
        bool is_outdone =
            connection->tunnel &&
            ((newest && !newest->tunnel) || (relayed_is_spent(connection->tunnel) && dialer_can_replace(connection)));
        newest = is_outdone ? newest : connection;
    }
    return newest;
}

// A relay or a punched hole gives one connection only.
static bool takes_one_connection(struct remote *remote)
{
    const struct connection *usual = dialer_usable_connection(remote, 0);
    return remote_is_hidden(remote) || (usual && (usual->tunnel || usual->is_punched));
}

void dialer_connect(struct real_peer *peer, struct stream *stream)
{
    const struct channel *channel = stream->channel;
    struct remote *remote = address_book_get(peer, &channel->remote);
    const struct stream_reader *reader = &channel->reader;
    bool is_fresh = channel->fresh_connection || reader->address.size;
    unsigned number = reader->connection && !takes_one_connection(remote) ? reader->connection : 0;
    struct connection *connection = is_fresh ? NULL : dialer_usable_connection(remote, number);
    if (connection && !(connection->tunnel && reader->avoids_relays)) {
        stream_start(stream, connection);
        return;
    }
    struct dial *dial = remote->dial;
    if (is_fresh || number || (reader->avoids_relays && (connection || remote_is_hidden(remote)))) {
        dial = start_dial(peer, remote);
        dial->connection_number = number;
        dial->avoids_relays = true;
        dial->is_confined = reader->address.size > 0;
        address_list_merge(&dial->candidates, reader->address, CANDIDATES_MAX);
    } else {
        if (dial) {
            start_over_if_stale(dial);
        } else {
            dial = remote->dial = start_dial(peer, remote);
            dial->is_shared = dial->is_for_dht = true;
        }
        dial->is_for_dht &= strncmp(channel->name, DHT_CALLS, strlen(DHT_CALLS)) == 0;
        // Kademlia's own requests never set off another search.
        dial->may_search |= channel->name[0] != '/' && list_is_empty(&dial->streams);
    }
    list_append(&dial->streams, &stream->in_dial);
}

void dialer_wake(struct real_peer *peer, struct remote *remote)
{
    LIST_EACH (dial, &peer->dials, struct dial, in_peer)
        if (dial->remote == remote)
            scheduler_soon(scheduler_of(dial), &dial->task);
}

int64_t dialer_round_trip_ns(struct real_peer *peer, const struct remote *remote)
{
    int64_t longest_ns = 0;
    LIST_EACH (dial, &peer->dials, struct dial, in_peer) {
        if (dial->remote != remote)
            continue;
        LIST_EACH (attempt, &dial->attempts, struct connection, in_remote_or_dial) {
            int64_t round_trip_ns = connection_stats(attempt).round_trip_ns;
            longest_ns = MAX(longest_ns, round_trip_ns);
        }
    }
    return longest_ns;
}

void dials_abandon(struct real_peer *peer)
{
    LIST_EACH (dial, &peer->dials, struct dial, in_peer)
        free_dial(dial);
}

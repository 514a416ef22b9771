// dht_join: bootstraps a node through its initial peers. It matches the bootstrap in hivemind's DHTNode.create.
//
//   state    message                        deadline            next
//   -----    -------                        --------            ----
//   pinging  rpc_ping to each initial peer  call timeout + 3 s  Looking, once a peer has dialed back; a client needs
//                                                               only a reply. If all have ended and some replied but
//                                                               none could dial back, the node becomes a client and
//                                                               goes on. With no usable reply, waiting.
//   waiting  none                           250 ms, up to 3 s   Pinging. The wait doubles each time. The join fails
//                                                               instead if all refused, a clock differs by over 3 s, or
//                                                               join_timeout_ns would pass.
//   looking  rpc_find for its own id        see lookup.h        The same again, up to 8 lookups, while replies are
//                                                               short and new nodes turn up. Then filling; a client has
//                                                               joined. If no node has answered, waiting.
//   filling  rpc_find, then rpc_ping        call timeout each   Joined (gaps.h). Upkeep and redial.h start.
//
// Deadlines stretch with the measured round trip. If a slow reply leaves the clock or the call back in doubt, up to 3
// plain pings follow. The first measures the clocks' offset, and all give a late call back time to arrive.
//
// Unlike in hivemind, the pings are retried, an unreachable node becomes a client instead of failing, and the repeated
// lookups and the filling of gaps keep peers that join at one instant from forming separate swarms.
#include "net/dht/join.h"

#include "net/dht/gaps.h"
#include "net/dht/lookup.h"
#include "net/dht/redial.h"
#include "net/dht/upkeep.h"
#include "net/marks.h"

#include <math.h>
#include <stdlib.h>

// An initial peer dials back before it replies, which may take this long.
#define CALL_BACK_ALLOWANCE_NS (3 * NS_PER_S)
// This covers the dial and the ping, and a call back that fails after CALL_ROUND_TRIPS by the other peer's measure.
#define PING_ROUND_TRIPS 16
// A reply's timestamp is from some moment of the call, so the clock check is as vague as the call is long.
#define PROMPT_REPLY_NS (500 * NS_PER_MS)
#define FOLLOW_UPS_MAX 3
#define FIRST_RETRY_NS (250 * NS_PER_MS)
#define LONGEST_RETRY_NS (3 * NS_PER_S)
#define LOOKUPS_MAX 8

struct join {
    struct dht *dht;
    int64_t started_ns, retry_ns;
    size_t waiting;                         // pings that have not ended yet
    size_t good_replies, callbacks_arrived; // replies from peers whose clock agrees; those that could dial back
    size_t refusals;                        // in the latest round of pings
    bool clock_is_off, stopped;
    bool looking, reported, has_succeeded;
    unsigned number; // the node's join_count, or 0 in join_look_again
    unsigned lookups;
    size_t nodes_before_lookup;
    bool saw_sparse_table;
    struct peer_id first_responder; // the first initial peer that answered
    struct error error, warning;
    dht_joined_fn *done;
    void *context;
};

struct bootstrap_ping {
    struct join *join;
    struct peer_id to;
    double sent_s;
    int64_t sent_ns;
    uint32_t accepted_before; // the connections that this peer had accepted before the first ping
    unsigned follow_ups;
    bool was_dialed_back;
};

// Slower initial peers may still reply after the join has been reported, and are then added to the routing table.
static void free_if_over(struct join *join)
{
    if (!join->reported || join->waiting > 0)
        return;
    if (join->has_succeeded && join->number == join->dht->join_count)
        redial_start(join->dht);
    free(join);
}

static void report(struct join *join, const char *error)
{
    join->has_succeeded = !error && join->number > 0;
    if (join->has_succeeded) {
        join->dht->joined_ns = world_now_ns(join->dht->world);
        upkeep_start(join->dht);
    }
    join->done(join->context, (struct dht_joined){error, join->warning.message[0] ? join->warning.message : NULL});
    join->reported = true;
    free_if_over(join);
}

static void look_for_neighbours(struct join *join);
static void decide(struct join *join);

static void on_result(void *context, uint32_t key, const struct contact *from, const struct find_result *result)
{
    (void)key;
    (void)from;
    struct join *join = context;
    join->saw_sparse_table |= result->nearest_count < join->dht->options.bucket_size;
}

static void on_gaps_filled(void *context, bool stopped)
{
    report(context, stopped ? outcome_of(FAILURE_STOPPED).detail : NULL);
}

// A node that knows nobody would take the swarm for empty.
static void start_over(struct join *join)
{
    error_set(&join->error, "%s answered a ping, and then fell silent", peer_id_to_text(&join->first_responder).text);
    join->looking = false;
    join->good_replies = join->callbacks_arrived = join->lookups = 0;
    decide(join);
}

// Peers that join together first see each other's nearly empty tables, and stock peers then stay in separate cliques.
// Repeating the lookup, while tables are sparse and new nodes still turn up, merges them into one swarm.
static void on_looked_up(void *context, const struct lookup *lookup)
{
    struct join *join = context;
    if (lookup_was_stopped(lookup))
        report(join, outcome_of(FAILURE_STOPPED).detail);
    else if (join->number > 0 && join->dht->routing.node_count == 0)
        start_over(join);
    else if (join->saw_sparse_table && join->dht->routing.node_count > join->nodes_before_lookup &&
             join->lookups < LOOKUPS_MAX)
        look_for_neighbours(join);
    else if (join->dht->options.client)
        report(join, NULL);
    else
        gaps_fill(join->dht, &join->first_responder, on_gaps_filled, join);
}

static void look_for_neighbours(struct join *join)
{
    static const struct lookup_events EVENTS = {.result = on_result, .done = on_looked_up};
    join->looking = true;
    join->saw_sparse_table = false;
    join->nodes_before_lookup = join->lookups++ ? join->dht->routing.node_count : 0;
    lookup_start(join->dht, &join->dht->routing.own_id, 1, &EVENTS, join);
}

void join_look_again(struct dht *dht, const struct peer_id *guide, dht_joined_fn *done, void *context)
{
    struct join *join = NEW(struct join);
    *join = (struct join){.dht = dht, .first_responder = *guide, .done = done, .context = context};
    look_for_neighbours(join);
}

static timer_fn ping_initial_peers;

static bool needs_call_back(const struct dht *dht)
{
    return !dht->options.client && !dht->is_known_reachable;
}

static void decide(struct join *join)
{
    struct dht *dht = join->dht;
    bool accepted = join->callbacks_arrived > 0 || (join->good_replies > 0 && !needs_call_back(dht));
    if (join->looking || (!accepted && join->waiting > 0))
        return;
    int64_t spent_ns = world_now_ns(dht->world) - join->started_ns;
    if (join->good_replies > 0 && !accepted) {
        error_set(&join->warning, "the initial peers cannot dial this peer back, so it is probably behind NAT or a "
                                  "firewall; it goes on as a client, which uses the DHT and stores nothing for others");
        node_set_client(dht, true);
        mark_reached(MARK_BECAME_CLIENT);
    }
    if (join->good_replies > 0) {
        look_for_neighbours(join);
    } else if (join->stopped || join->clock_is_off || join->refusals == dht->initial_peer_count) {
        report(join, join->error.message);
    } else if (spent_ns + join->retry_ns < dht->options.join_timeout_ns) {
        mark_reached(MARK_JOIN_RETRIED);
        int64_t jitter_ns = (int64_t)random_below(&dht->random, (uint64_t)join->retry_ns / 2);
        world_after(dht->world, join->retry_ns - jitter_ns, ping_initial_peers, join);
        join->retry_ns = MIN(2 * join->retry_ns, LONGEST_RETRY_NS);
    } else {
        error_prefix(&join->error, "no initial peer answered in %s",
                     unit_format(UNIT_SECONDS, to_seconds(spent_ns)).text);
        report(join, join->error.message);
    }
}

static void take_answer(struct bootstrap_ping *call, const struct ping *answer)
{
    struct join *join = call->join;
    double received_s = world_unix_time_s(join->dht->world);
    if (answer->time_s != 0 && !(answer->time_s >= call->sent_s - DHT_CLOCK_TOLERANCE_S &&
                                 answer->time_s <= received_s + DHT_CLOCK_TOLERANCE_S)) {
        // A first reply is timestamped after the dial and any call back, so it is compared with its arrival.
        double ahead_s = (call->follow_ups ? (call->sent_s + received_s) / 2 : received_s) - answer->time_s;
        join->clock_is_off = true;
        error_set(&join->error,
                  "this peer's clock is %.1f s %s that of the initial peer %s, and records need clocks within %.0f s; "
                  "synchronize it, for example with NTP",
                  fabs(ahead_s), ahead_s > 0 ? "ahead of" : "behind", peer_id_to_text(&call->to).text,
                  DHT_CLOCK_TOLERANCE_S);
        return;
    }
    if (join->good_replies++ == 0)
        join->first_responder = call->to;
    join->callbacks_arrived += call->was_dialed_back;
    node_update_routing(join->dht, &call->to, &answer->sender);
    struct bootstrap_peer *peer = node_find_initial_peer(join->dht, &call->to);
    if (peer) {
        peer->contact.id = answer->sender.id;
        peer->has_answered = true;
    }
}

static reply_fn on_ping_reply;

// A follow-up names no sender, so that it cannot put an unreachable peer into a routing table.
static void send_ping(struct bootstrap_ping *call)
{
    struct dht *dht = call->join->dht;
    call->sent_s = world_unix_time_s(dht->world);
    call->sent_ns = world_now_ns(dht->world);
    struct payload *request = call->follow_ups          ? dht_write_ping(NULL, false)
                              : dht->is_known_reachable ? dht_write_ping(node_sender(dht), false)
                                                        : dht_write_join_ping(node_sender(dht));
    world_call(dht->world, &(struct call){.to = &call->to,
                                          .name = DHT_PING,
                                          .request = request,
                                          .timeout_ns = dht->options.call_timeout_ns + CALL_BACK_ALLOWANCE_NS,
                                          .done = on_ping_reply,
                                          .context = call,
                                          .measures_round_trip = call->follow_ups > 0,
                                          .round_trips = PING_ROUND_TRIPS});
}

// Returns true if it has sent another ping. Some initial peers give up a call back after 2.5 s whatever the round trip.
// Their connection still arrives, and over a long round trip that is the only proof that this peer can be dialed.
static bool follow_up(struct bootstrap_ping *call, const struct ping *answer)
{
    struct dht *dht = call->join->dht;
    call->was_dialed_back |= answer->available;
    if (world_now_ns(dht->world) - call->sent_ns < PROMPT_REPLY_NS)
        return false;
    bool clock_is_checked = answer->time_s <= call->sent_s + DHT_CLOCK_TOLERANCE_S &&
                            answer->time_s >= world_unix_time_s(dht->world) - DHT_CLOCK_TOLERANCE_S;
    if (call->follow_ups > 0) {
        clock_is_checked = true; // as well as this round trip allows
        call->was_dialed_back |= world_accepted_connections(dht->world) != call->accepted_before;
    }
    if ((clock_is_checked && (call->was_dialed_back || !needs_call_back(dht))) || call->follow_ups == FOLLOW_UPS_MAX)
        return false;
    call->follow_ups++;
    send_ping(call);
    return true;
}

static void on_ping_reply(void *context, struct outcome outcome, struct payload *message)
{
    struct bootstrap_ping *call = context;
    struct join *join = call->join;
    struct arena arena = {0};
    struct ping answer;
    bool is_valid = message && dht_read_ping_reply(&answer, message, &arena) && answer.sender.is_node;
    arena_free(&arena);
    if (is_valid && follow_up(call, &answer))
        return;
    if (is_valid)
        take_answer(call, &answer);
    else if (outcome.failure == FAILURE_UNSUPPORTED || !outcome.failure)
        error_set(&join->error, "%s serves no DHT; it may be a client", peer_id_to_text(&call->to).text);
    else if (!join->clock_is_off)
        error_set(&join->error, "%s", outcome.detail);
    join->refusals += outcome.failure == FAILURE_REFUSED;
    join->stopped |= outcome.failure == FAILURE_STOPPED;
    free(call);
    join->waiting--;
    if (join->reported)
        free_if_over(join);
    else
        decide(join);
}

static void ping_initial_peers(void *context, enum failure failure)
{
    struct join *join = context;
    struct dht *dht = join->dht;
    if (failure || dht->initial_peer_count == 0) {
        report(join, failure ? outcome_of(failure).detail : NULL);
        return;
    }
    join->refusals = 0;
    for (size_t i = 0; i < dht->initial_peer_count; i++) {
        struct bootstrap_ping *call = NEW(struct bootstrap_ping);
        *call = (struct bootstrap_ping){.join = join,
                                        .to = dht->initial_peers[i].contact.peer,
                                        .accepted_before = world_accepted_connections(dht->world)};
        join->waiting++;
        send_ping(call);
    }
}

void dht_join(struct dht *dht, const struct peer_id *initial_peers, size_t count, dht_joined_fn *done, void *context)
{
    free(dht->initial_peers);
    dht->initial_peers = NEW_ARRAY(struct bootstrap_peer, count);
    dht->initial_peer_count = 0;
    // Bootstrap nodes often share one list, and a peer may be listed with several addresses.
    for (size_t i = 0; i < count; i++)
        if (!peer_id_equal(&initial_peers[i], &dht->world->self) && !node_find_initial_peer(dht, &initial_peers[i]))
            dht->initial_peers[dht->initial_peer_count++].contact.peer = initial_peers[i];
    struct join *join = NEW(struct join);
    join->dht = dht;
    join->number = ++dht->join_count;
    join->started_ns = world_now_ns(dht->world);
    join->retry_ns = FIRST_RETRY_NS;
    join->done = done;
    join->context = context;
    world_after(dht->world, 0, ping_initial_peers, join);
}

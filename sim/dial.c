#include "sim/dial.h"

#include "sim/circuits.h"
#include "sim/cpu_contention.h"

#include <stdlib.h>

// This is the real world's dial timeout. Until it expires, the SYN is retransmitted after 1, 2, 4 and 8 seconds.
#define DIAL_TIMEOUT_NS (15 * NS_PER_S)
// As in the real world, a dial that all of its callers have left starts over for a new one after this long.
#define STALE_DIAL_NS NS_PER_S
#define KEY_WORDS (ED25519_KEY_BYTES / sizeof(uint64_t))

struct dial {
    struct task task;
    struct list link, rpcs;
    struct host *from, *to;
    uint32_t to_serial;
    bool is_fresh;
    const uint32_t *slot; // where the connection is likely to be recorded; only for prefetching
    int64_t started_ns;
    int64_t tcp_up_ns; // NEVER_NS until a SYN gets through
};

struct peer_id host_id(const struct simulation *simulation, const struct host *host, uint32_t serial)
{
    uint64_t word = (uint64_t)(host - simulation->hosts) << 32 | serial;
    uint8_t key[ED25519_KEY_BYTES];
    for (size_t i = KEY_WORDS; i-- > 0; word = hash_combine(simulation->seed, word))
        write_big_endian(key + i * sizeof word, sizeof word, word);
    return peer_id_from_ed25519(key);
}

uint32_t host_number_in_id(const struct peer_id *id)
{
    return id->size < ED25519_KEY_BYTES
               ? UINT32_MAX
               : (uint32_t)read_big_endian(id->bytes + id->size - sizeof(uint64_t), sizeof(uint32_t));
}

struct host *host_with_id(struct simulation *simulation, const struct peer_id *id, bool *is_current)
{
    if (id->size < ED25519_KEY_BYTES)
        return NULL;
    uint64_t word = read_big_endian(id->bytes + id->size - sizeof word, sizeof word);
    if (word >> 32 >= simulation->host_count)
        return NULL;
    struct host *host = &simulation->hosts[word >> 32];
    prefetch(host, sizeof *host);
    struct peer_id expected = host_id(simulation, host, (uint32_t)word);
    *is_current = host->serial != 0 && host->id_serial == (uint32_t)word;
    return peer_id_equal(id, &expected) ? host : NULL;
}

bool host_is_reachable(const struct host *host)
{
    return !is_behind_nat(host) && (host->group->reachable || host_number(host) == simulation_of(host)->root);
}

static uint32_t *find_slot(const struct connection_set *set, uint32_t serial)
{
    uint32_t mask = set->capacity - 1, place = (uint32_t)hash_word(serial) & mask;
    while (set->serials[place] && set->serials[place] != serial)
        place = (place + 1) & mask;
    return &set->serials[place];
}

// The peer that started later records the connection. Peers dial most while they join, when their own set is in the CPU
// cache.
enum path dial_path(const struct host *a, const struct host *b)
{
    if (has_nat_between(a, b)) {
        const struct nat_pair *pair = nat_pair_find(a, b);
        return !pair ? PATH_NONE : pair->direct ? PATH_DIRECT : pair->relayed ? PATH_RELAYED : PATH_NONE;
    }
    const struct connection_set *set = &(a->serial > b->serial ? a : b)->connections;
    return set->count && *find_slot(set, MIN(a->serial, b->serial)) ? PATH_DIRECT : PATH_NONE;
}

static void record_connection(struct host *a, struct host *b)
{
    if (has_nat_between(a, b)) {
        nat_pair_connect(nat_pair_get(a, b), NULL, NULL);
        return;
    }
    struct connection_set *set = &(a->serial > b->serial ? a : b)->connections;
    if (set->count >= set->capacity / 4 * 3) {
        struct connection_set old = *set;
        set->capacity = MAX(2 * old.capacity, 16);
        set->serials = NEW_ARRAY(uint32_t, set->capacity);
        for (uint32_t i = 0; i < old.capacity; i++)
            if (old.serials[i])
                *find_slot(set, old.serials[i]) = old.serials[i];
        free(old.serials);
    }
    uint32_t *slot = find_slot(set, MIN(a->serial, b->serial));
    set->count += *slot == 0;
    *slot = MIN(a->serial, b->serial);
}

// Completes the dial. A NULL `failure` means success.
static void complete_dial(struct dial *dial, const char *failure)
{
    fingerprint_add(dial->from, hash_combine(dial->to_serial, failure != NULL));
    for (struct rpc *rpc; (rpc = LIST_POP(&dial->rpcs, struct rpc, dialing));) {
        if (failure)
            channel_fail(rpc->caller.channel, FAILURE_UNREACHABLE, failure);
        else
            rpc_connected(rpc);
    }
    scheduler_cancel(host_scheduler(dial->from), &dial->task);
    list_remove(&dial->link);
    free(dial);
}

static bool is_gone(const struct dial *dial)
{
    return dial->to_serial == 0 || dial->to->serial != dial->to_serial;
}

static void on_refused(struct task *task)
{
    complete_dial(CONTAINER_OF(task, struct dial, task), "Connection refused");
}

static void on_handshake_done(struct task *task)
{
    struct dial *dial = CONTAINER_OF(task, struct dial, task);
    if (!is_gone(dial)) {
        record_connection(dial->from, dial->to);
        dial->to->peer.accepted_connections++;
    }
    complete_dial(dial, is_gone(dial) ? "the connection broke during the handshake" : NULL);
}

static int64_t handshake_work_ns(struct host *host)
{
    int64_t now_ns = host_scheduler(host)->now_ns;
    return io_thread_work(host, host->group->profile.handshake_s, now_ns) - now_ns;
}

// Noise takes one round trip, with protocol negotiation piggybacked on it.
int64_t dial_handshake_ns(struct host *from, struct host *to, int64_t round_trip_ns)
{
    int64_t done_ns = time_after(round_trip_ns, handshake_work_ns(from));
    return time_after(done_ns, handshake_work_ns(to));
}

static void send_syn(struct task *task)
{
    struct dial *dial = CONTAINER_OF(task, struct dial, task);
    struct host *from = dial->from, *to = dial->to;
    struct scheduler *scheduler = host_scheduler(from);
    const struct path_spec *path = &route_between(from, to)->path;
    int64_t waited_ns = scheduler->now_ns - dial->started_ns;
    if (waited_ns > 0 && !dial->is_fresh && !is_gone(dial) && dial_path(from, to) == PATH_DIRECT) {
        complete_dial(dial, NULL);
    } else if (waited_ns >= DIAL_TIMEOUT_NS) {
        complete_dial(dial, "Connection timed out");
    } else if (!host_is_reachable(to) || to->frozen || is_partitioned(from, to) || is_partitioned(to, from) ||
               (path->loss > 0 && random_fraction(&from->noise) < path->loss)) {
        scheduler_after(scheduler, task, waited_ns + NS_PER_S);
    } else if (is_gone(dial) || !to->listens) {
        task->run = on_refused;
        scheduler_after(scheduler, task, to_ns(path->rtt_s));
    } else {
        dial->tcp_up_ns = time_after(scheduler->now_ns, to_ns(path->rtt_s));
        task->run = on_handshake_done;
        const struct connection_set *set = &(from->serial > to->serial ? from : to)->connections;
        dial->slot = set->count ? find_slot(set, MIN(from->serial, to->serial)) : NULL;
        // A stream that stands for several connections has a dial of its own, and a handshake for each.
        const struct rpc *rpc = LIST_FIRST(&dial->rpcs, struct rpc, dialing);
        for (unsigned i = 1; rpc && i < rpc->bundle.connections; i++)
            dial_handshake_ns(from, to, 0);
        // TCP's round trip comes before that of the handshake.
        scheduler_after(scheduler, task, dial_handshake_ns(from, to, to_ns(2 * path->rtt_s)));
    }
}

static void add_to_dial(struct dial *dial, struct rpc *rpc)
{
    struct scheduler *scheduler = host_scheduler(dial->from);
    if (list_is_empty(&dial->rpcs) && dial->task.run == send_syn &&
        scheduler->now_ns - dial->started_ns >= STALE_DIAL_NS) {
        dial->started_ns = scheduler->now_ns;
        scheduler_at(scheduler, &dial->task, scheduler->now_ns);
    }
    list_append(&dial->rpcs, &rpc->dialing);
}

void dial_connect(struct rpc *rpc, bool fresh_connection)
{
    struct host *from = rpc->caller.host, *to = rpc->callee.host;
    uint32_t to_serial = rpc->callee.serial;
    if (!fresh_connection && to_serial && has_nat_between(from, to)) {
        struct nat_pair *pair = nat_pair_get(from, to);
        if (nat_pair_admit(pair, rpc) || (!rpc->caller.channel->reader.avoids_relays && circuits_dial(pair, rpc)))
            return;
    } else if (!fresh_connection && to_serial && dial_path(from, to)) {
        rpc_connected(rpc);
        return;
    }
    LIST_EACH (dial, &from->dials, struct dial, link) {
        if (dial->to == to && dial->to_serial == to_serial && !dial->is_fresh && !fresh_connection) {
            add_to_dial(dial, rpc);
            return;
        }
    }
    struct dial *dial = allocate(sizeof *dial);
    *dial = (struct dial){.task.run = send_syn,
                          .from = from,
                          .to = to,
                          .to_serial = to_serial,
                          .is_fresh = fresh_connection,
                          .started_ns = host_scheduler(from)->now_ns,
                          .tcp_up_ns = NEVER_NS};
    list_init(&dial->rpcs);
    list_append(&dial->rpcs, &rpc->dialing);
    list_append(&from->dials, &dial->link);
    send_syn(&dial->task);
}

bool dial_has_tcp(struct host *from, const struct host *to)
{
    if (dial_path(from, to))
        return true;
    LIST_EACH (dial, &from->dials, struct dial, link)
        if (dial->to == to && !is_gone(dial) && dial->tcp_up_ns <= host_scheduler(from)->now_ns)
            return true;
    return false;
}

void dial_prefetch(const struct task *task)
{
    if (task->run != on_handshake_done)
        return;
    const struct dial *dial = CONTAINER_OF(task, struct dial, task);
    prefetch(&dial->to->peer.accepted_connections, 1);
    prefetch(&dial->to->group, CACHE_LINE_BYTES);
    prefetch(dial->from, sizeof *dial->from);
    if (dial->slot)
        prefetch(dial->slot, sizeof *dial->slot);
    if (!list_is_empty(&dial->rpcs))
        prefetch(LIST_FIRST(&dial->rpcs, struct rpc, dialing), sizeof(struct rpc));
}

void dial_forget_host(struct host *host)
{
    LIST_EACH (dial, &host->dials, struct dial, link)
        complete_dial(dial, "this peer has stopped");
    free(host->connections.serials);
    host->connections = (struct connection_set){0};
    free(host->relays);
    host->relays = NULL;
}

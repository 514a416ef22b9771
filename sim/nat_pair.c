#include "sim/nat_pair.h"

#include "net/nat/circuit.h"
#include "sim/network_path.h"

// The real world's TCP keepalives come after this much silence, and renew any mapping that lasts longer.
#define KEEPALIVE_NS (30 * NS_PER_S)
#define EXPIRED "a NAT has forgotten the connection"

static uint64_t hash_pair(const struct host *a, const struct host *b)
{
    return hash_word((uint64_t)MIN(a->serial, b->serial) << 32 | MAX(a->serial, b->serial));
}

static int64_t now_ns_of(const struct nat_pair *pair)
{
    return host_scheduler(pair->hosts[0])->now_ns;
}

static bool is_sending(struct nat_connection *connection)
{
    LIST_EACH (rpc, &connection->rpcs, struct rpc, in_via)
        if (rpc->caller.sending || rpc->callee.sending)
            return true;
    return false;
}

static void expire_if_due(struct nat_connection *connection)
{
    if (!connection || connection->relay)
        return;
    const struct nat_pair *pair = connection->pair;
    int64_t timeout_ns = NEVER_NS, now_ns = now_ns_of(pair);
    for (size_t side = 0; side < 2; side++)
        if (is_behind_nat(pair->hosts[side]))
            timeout_ns = MIN(timeout_ns, to_ns(pair->hosts[side]->group->nat_timeout_s));
    if ((timeout_ns <= KEEPALIVE_NS && now_ns - connection->used_ns > timeout_ns && !is_sending(connection)) ||
        now_ns - connection->cut_ns > timeout_ns)
        nat_connection_break(connection, EXPIRED);
}

struct nat_pair *nat_pair_find(const struct host *a, const struct host *b)
{
    struct nat_pair *pair = table_find(&simulation_of(a)->nat_pairs, hash_pair(a, b), NULL, NULL);
    if (pair)
        expire_if_due(pair->direct);
    return pair;
}

static void admit_waiting(struct nat_pair *pair)
{
    struct list waiting;
    list_init(&waiting);
    for (struct rpc *rpc; (rpc = LIST_POP(&pair->waiting, struct rpc, dialing));)
        list_append(&waiting, &rpc->dialing);
    for (struct rpc *rpc; (rpc = LIST_POP(&waiting, struct rpc, dialing));)
        if (!nat_pair_admit(pair, rpc))
            channel_fail(rpc->caller.channel, FAILURE_DISCONNECTED, "the circuit has broken");
}

static void on_hold_over(struct task *task)
{
    admit_waiting(CONTAINER_OF(task, struct nat_pair, hold));
}

struct nat_pair *nat_pair_get(struct host *a, struct host *b)
{
    struct simulation *simulation = simulation_of(a);
    struct nat_pair *pair = nat_pair_find(a, b);
    if (pair)
        return pair;
    pair = ARENA_ARRAY(&simulation->nat_arena, struct nat_pair, 1);
    struct host *first = a->serial < b->serial ? a : b, *second = first == a ? b : a;
    *pair = (struct nat_pair){{first, second}, {first->serial, second->serial}, .hold.run = on_hold_over};
    list_init(&pair->waiting);
    table_add(&simulation->nat_pairs, hash_pair(a, b), pair);
    return pair;
}

void nat_pairs_free(struct simulation *simulation)
{
    TABLE_EACH (pair, &simulation->nat_pairs, struct nat_pair) {
        scheduler_cancel(&simulation->thread_context.scheduler, &pair->hold);
        scheduler_cancel(&simulation->thread_context.scheduler, &pair->punch);
    }
    table_free(&simulation->nat_pairs);
    arena_free(&simulation->nat_arena);
}

struct nat_connection *nat_pair_connect(struct nat_pair *pair, struct host *relay, struct circuit *circuit)
{
    struct scheduler *scheduler = host_scheduler(pair->hosts[0]);
    if (!relay && pair->direct)
        return pair->direct;
    struct nat_connection *connection =
        ARENA_ARRAY(&simulation_of(pair->hosts[0])->nat_arena, struct nat_connection, 1);
    *connection = (struct nat_connection){
        pair, relay, relay ? relay->serial : 0, circuit, .used_ns = scheduler->now_ns, .cut_ns = NEVER_NS};
    list_init(&connection->rpcs);
    bool was_relayed = pair->relayed != NULL;
    if (pair->relayed)
        nat_connection_retire(pair->relayed);
    *(relay ? &pair->relayed : &pair->direct) = connection;
    if (relay && pair->direct)
        nat_connection_retire(connection);
    else if (relay && !was_relayed)
        scheduler_after(scheduler, &pair->hold,
                        circuit_hold_ns(network_path_round_trip_ns(pair->hosts[0], relay, pair->hosts[1])));
    admit_waiting(pair);
    return connection;
}

bool nat_pair_admit(struct nat_pair *pair, struct rpc *rpc)
{
    if (!pair->direct && (!pair->relayed || rpc->caller.channel->reader.avoids_relays))
        return false;
    if (!pair->direct && task_is_scheduled(&pair->hold) && circuit_holds(rpc->name))
        list_append(&pair->waiting, &rpc->dialing);
    else
        rpc_connected(rpc);
    return true;
}

void nat_connection_attach(struct rpc *rpc)
{
    struct host *from = rpc->caller.host, *to = rpc->callee.host;
    struct nat_pair *pair = rpc->connection == 0 && has_nat_between(from, to) ? nat_pair_find(from, to) : NULL;
    rpc->via = !pair ? NULL : pair->direct ? pair->direct : pair->relayed;
    if (rpc->via)
        list_append(&rpc->via->rpcs, &rpc->in_via);
}

static void close_if_unused(struct nat_connection *connection)
{
    if (connection->circuit && connection->pair->relayed != connection && list_is_empty(&connection->rpcs))
        circuit_close(connection->circuit);
}

void nat_connection_detach(struct rpc *rpc)
{
    list_remove(&rpc->in_via);
    close_if_unused(rpc->via);
}

void nat_connection_use(struct nat_connection *connection)
{
    expire_if_due(connection);
    connection->used_ns = now_ns_of(connection->pair);
}

void nat_connection_retire(struct nat_connection *connection)
{
    if (connection->pair->relayed != connection)
        return;
    connection->pair->relayed = NULL;
    close_if_unused(connection);
}

void nat_connection_break(struct nat_connection *connection, const char *cause)
{
    struct nat_pair *pair = connection->pair;
    connection->is_broken = true;
    pair->direct = pair->direct == connection ? NULL : pair->direct;
    pair->relayed = pair->relayed == connection ? NULL : pair->relayed;
    LIST_EACH (rpc, &connection->rpcs, struct rpc, in_via) {
        struct channel *ends[] = {rpc->caller.channel, rpc->callee.channel};
        for (size_t i = 0; i < COUNT_OF(ends); i++)
            if (ends[i])
                channel_fail(ends[i], FAILURE_DISCONNECTED, cause);
    }
}

void nat_pairs_follow_partitions(struct simulation *simulation)
{
    TABLE_EACH (pair, &simulation->nat_pairs, struct nat_pair) {
        expire_if_due(pair->direct);
        bool is_cut = is_partitioned(pair->hosts[0], pair->hosts[1]) || is_partitioned(pair->hosts[1], pair->hosts[0]);
        if (pair->direct)
            pair->direct->cut_ns = is_cut ? MIN(pair->direct->cut_ns, now_ns_of(pair)) : NEVER_NS;
    }
}

#include "scenarios/runner/run_peers.h"

#include "scenarios/runner/run.h"
#include "scenarios/runner/trace.h"

enum peer_event {
    PEER_EVENT_UP,
    PEER_EVENT_DOWN,
    PEER_EVENT_CRASH,
    PEER_EVENT_CRASH_PERMANENTLY,
    PEER_EVENT_REVIVE,
};

// Up and down events go to all other processes. Crash and revive orders go only to the process that hosts the peer.
static void send_peer_event(struct run *run, uint32_t peer, enum peer_event peer_event)
{
    if (run_env_is_spread(run->env))
        ranks_send(run,
                   peer_event <= PEER_EVENT_DOWN ? ALL_OTHER_RANKS : run_env_rank_of(run->env, run->scenario, peer),
                   json_pack("{s:i, s:I}", "peer_event", (int)peer_event, "peer", (json_int_t)peer));
}

// A scenario's relay is limited only by its host.
static struct nat *start_nat(struct run *run, uint32_t peer, struct world *world, bool listens)
{
    static const struct relay_limits NO_LIMITS = {SIZE_MAX, SIZE_MAX, SIZE_MAX};
    const struct host_group *group = topology_group_of(&run->scenario->topology, peer);
    return nat_create(world, &(struct nat_options){.uses_relays = listens && group->nat,
                                                   .relay_service = listens && group->relay ? &NO_LIMITS : NULL});
}

struct world *run_peer_start(struct run *run, uint32_t peer, bool listens)
{
    struct run_peer *run_peer = &run->peers[peer];
    struct error error;
    struct world *world = run->env->ops->start(run->env, peer, listens, &error);
    if (!world) {
        run_fail(run, "peer %u cannot start: %s", peer, error.message);
        return NULL;
    }
    *run_peer =
        (struct run_peer){.run = run, .world = world, .state = PEER_UP, .incarnations = run_peer->incarnations + 1};
    peer_of(world)->number = peer;
    if (run->scenario->topology.traverses_nat)
        run_peer->nat = start_nat(run, peer, world, listens);
    run->living++;
    send_peer_event(run, peer, PEER_EVENT_UP);
    trace_register_peer(run->trace, peer, &world->self);
    return world;
}

void run_peer_join(struct run *run, uint32_t peer, struct dht *dht, const struct peer_id *initial_peers, size_t count,
                   dht_joined_fn *done, void *context)
{
    if (run->peers[peer].nat)
        nat_join(run->peers[peer].nat, dht, initial_peers, count, done, context);
    else
        dht_join(dht, initial_peers, count, done, context);
}

static void come_back_if_due(struct run *run, uint32_t peer)
{
    struct run_peer *run_peer = &run->peers[peer];
    if (run_peer->state != PEER_DOWN || !run_peer->comes_back || run_peer->crashes > 0 || run->finished)
        return;
    trace_mark(run->trace, peer, "restart");
    run->scenario->workload->peer_back(run->state, peer);
}

static void on_stopped(void *context)
{
    struct run_peer *run_peer = context;
    struct run *run = run_peer->run;
    uint32_t peer = (uint32_t)(run_peer - run->peers);
    run_peer->state = PEER_DOWN;
    run_peer->world = NULL;
    nat_free(run_peer->nat);
    run_peer->nat = NULL;
    run->scenario->workload->peer_stopped(run->state, peer);
    run->over |= --run->living == 0 && run->destroying;
    come_back_if_due(run, peer);
}

void run_peer_stop(struct run *run, uint32_t peer)
{
    struct run_peer *run_peer = &run->peers[peer];
    if (run_peer->state != PEER_UP || !run_is_local(run, peer))
        return;
    send_peer_event(run, peer, PEER_EVENT_DOWN);
    run_peer->state = PEER_STOPPING;
    run_peer->freezes = 0;
    run->env->ops->stop(run->env, peer, on_stopped, run_peer);
}

bool run_peer_is_up(const struct run *run, uint32_t peer)
{
    return run->peers[peer].state == PEER_UP;
}

bool run_peer_is_alive(const struct run *run, uint32_t peer)
{
    return run_peer_is_up(run, peer) && run->peers[peer].freezes == 0;
}

bool run_peer_is_reachable(struct run *run, uint32_t peer)
{
    return run->env->ops->is_reachable(run->env, peer);
}

struct peer_id run_peer_introduce(struct run *run, uint32_t peer, uint32_t other)
{
    struct peer_id id = run->env->ops->introduce(run->env, peer, other);
    trace_register_peer(run->trace, other, &id);
    return id;
}

static void report_loss(struct run *run, uint32_t peer, const char *fault, bool permanent)
{
    trace_mark(run->trace, peer, fault);
    if (run->scenario->workload->peer_lost)
        run->scenario->workload->peer_lost(run->state, peer, permanent);
}

void run_peer_crash(struct run *run, uint32_t peer, bool permanent)
{
    run->peers[peer].crashes++;
    if (!run_is_local(run, peer)) {
        run->peers[peer].state = PEER_DOWN;
        send_peer_event(run, peer, permanent ? PEER_EVENT_CRASH_PERMANENTLY : PEER_EVENT_CRASH);
        return;
    }
    run->peers[peer].comes_back = true;
    run_peer_stop(run, peer);
    report_loss(run, peer, "crash", permanent);
}

void run_peer_revive(struct run *run, uint32_t peer)
{
    run->peers[peer].crashes--;
    if (run_is_local(run, peer))
        come_back_if_due(run, peer);
    else
        send_peer_event(run, peer, PEER_EVENT_REVIVE);
}

void run_peer_freeze(struct run *run, uint32_t peer, bool permanent)
{
    if (!run_peer_is_up(run, peer))
        return;
    if (run->peers[peer].freezes++ == 0)
        run->env->ops->freeze(run->env, peer, true);
    report_loss(run, peer, "freeze", permanent);
}

void run_peer_thaw(struct run *run, uint32_t peer, uint32_t incarnation)
{
    struct run_peer *run_peer = &run->peers[peer];
    if (run_peer->incarnations != incarnation || run_peer->freezes == 0 || --run_peer->freezes > 0)
        return;
    trace_mark(run->trace, peer, "thaw");
    run->env->ops->freeze(run->env, peer, false);
}

void run_peer_on_message(struct run *run, const json_t *message)
{
    uint32_t peer;
    if (!message_get_peer(run, message, "peer", &peer))
        return;
    json_int_t peer_event = json_integer_value(json_object_get(message, "peer_event"));
    if (!run_is_local(run, peer)) {
        run->peers[peer].state = peer_event == PEER_EVENT_UP ? PEER_UP : PEER_DOWN;
        run->peers[peer].incarnations += peer_event == PEER_EVENT_UP;
    } else if (peer_event == PEER_EVENT_CRASH || peer_event == PEER_EVENT_CRASH_PERMANENTLY) {
        run_peer_crash(run, peer, peer_event == PEER_EVENT_CRASH_PERMANENTLY);
    } else if (peer_event == PEER_EVENT_REVIVE && run->peers[peer].crashes > 0) {
        run_peer_revive(run, peer);
    }
}

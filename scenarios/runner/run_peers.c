#include "scenarios/runner/run_peers.h"

#include "scenarios/runner/run.h"
#include "scenarios/runner/trace.h"

enum news {
    NEWS_UP,
    NEWS_DOWN,
    NEWS_CRASH,
    NEWS_CRASH_FOR_GOOD,
    NEWS_REVIVE,
};

// Whether a peer is up goes to all other processes, and what is to befall it to the one that hosts it.
static void send_news(struct run *run, uint32_t peer, enum news news)
{
    if (stage_is_spread(run->stage))
        ranks_send(run, news <= NEWS_DOWN ? ALL_OTHER_RANKS : stage_rank_of(run->stage, run->scenario, peer),
                   json_pack("{s:i, s:I}", "cast", (int)news, "peer", (json_int_t)peer));
}

struct world *cast_start(struct run *run, uint32_t peer, bool listens)
{
    struct actor *actor = &run->actors[peer];
    struct error error;
    struct world *world = run->stage->ops->start(run->stage, peer, listens, &error);
    if (!world) {
        run_fail(run, "peer %u cannot start: %s", peer, error.message);
        return NULL;
    }
    *actor = (struct actor){.run = run, .world = world, .state = ACTOR_UP, .lives = actor->lives + 1};
    peer_of(world)->number = peer;
    run->living++;
    send_news(run, peer, NEWS_UP);
    trace_know_peer(run->trace, peer, &world->self);
    return world;
}

static void come_back_if_due(struct run *run, uint32_t peer)
{
    struct actor *actor = &run->actors[peer];
    if (actor->state != ACTOR_DOWN || !actor->comes_back || actor->crashes > 0 || run->finished)
        return;
    trace_mark(run->trace, peer, "restart");
    run->scenario->workload->peer_back(run->state, peer);
}

static void on_stopped(void *context)
{
    struct actor *actor = context;
    struct run *run = actor->run;
    uint32_t peer = (uint32_t)(actor - run->actors);
    actor->state = ACTOR_DOWN;
    actor->world = NULL;
    run->scenario->workload->peer_stopped(run->state, peer);
    run->over |= --run->living == 0 && run->dismantling;
    come_back_if_due(run, peer);
}

void cast_stop(struct run *run, uint32_t peer)
{
    struct actor *actor = &run->actors[peer];
    if (actor->state != ACTOR_UP || !run_is_local(run, peer))
        return;
    send_news(run, peer, NEWS_DOWN);
    actor->state = ACTOR_STOPPING;
    actor->freezes = 0;
    run->stage->ops->stop(run->stage, peer, on_stopped, actor);
}

bool cast_is_up(const struct run *run, uint32_t peer)
{
    return run->actors[peer].state == ACTOR_UP;
}

bool cast_is_alive(const struct run *run, uint32_t peer)
{
    return cast_is_up(run, peer) && run->actors[peer].freezes == 0;
}

bool cast_is_reachable(struct run *run, uint32_t peer)
{
    return run->stage->ops->is_reachable(run->stage, peer);
}

struct peer_id cast_introduce(struct run *run, uint32_t peer, uint32_t other)
{
    struct peer_id id = run->stage->ops->introduce(run->stage, peer, other);
    trace_know_peer(run->trace, other, &id);
    return id;
}

static void report_loss(struct run *run, uint32_t peer, const char *fault, bool for_good)
{
    trace_mark(run->trace, peer, fault);
    if (run->scenario->workload->peer_lost)
        run->scenario->workload->peer_lost(run->state, peer, for_good);
}

void cast_crash(struct run *run, uint32_t peer, bool for_good)
{
    run->actors[peer].crashes++;
    if (!run_is_local(run, peer)) {
        run->actors[peer].state = ACTOR_DOWN;
        send_news(run, peer, for_good ? NEWS_CRASH_FOR_GOOD : NEWS_CRASH);
        return;
    }
    run->actors[peer].comes_back = true;
    cast_stop(run, peer);
    report_loss(run, peer, "crash", for_good);
}

void cast_revive(struct run *run, uint32_t peer)
{
    run->actors[peer].crashes--;
    if (run_is_local(run, peer))
        come_back_if_due(run, peer);
    else
        send_news(run, peer, NEWS_REVIVE);
}

void cast_freeze(struct run *run, uint32_t peer, bool for_good)
{
    if (!cast_is_up(run, peer))
        return;
    if (run->actors[peer].freezes++ == 0)
        run->stage->ops->freeze(run->stage, peer, true);
    report_loss(run, peer, "freeze", for_good);
}

void cast_thaw(struct run *run, uint32_t peer, uint32_t life)
{
    struct actor *actor = &run->actors[peer];
    if (actor->lives != life || actor->freezes == 0 || --actor->freezes > 0)
        return;
    trace_mark(run->trace, peer, "thaw");
    run->stage->ops->freeze(run->stage, peer, false);
}

void cast_hear(struct run *run, const json_t *note)
{
    uint32_t peer;
    if (!note_peer(run, note, "peer", &peer))
        return;
    json_int_t news = json_integer_value(json_object_get(note, "cast"));
    if (!run_is_local(run, peer)) {
        run->actors[peer].state = news == NEWS_UP ? ACTOR_UP : ACTOR_DOWN;
        run->actors[peer].lives += news == NEWS_UP;
    } else if (news == NEWS_CRASH || news == NEWS_CRASH_FOR_GOOD) {
        cast_crash(run, peer, news == NEWS_CRASH_FOR_GOOD);
    } else if (news == NEWS_REVIVE && run->actors[peer].crashes > 0) {
        cast_revive(run, peer);
    }
}

#include "scenarios/runner/stall.h"

#include "net/core/channel.h"
#include "scenarios/runner/run.h"

#define LINES_MAX 10

struct waits {
    const struct channel *longest[LINES_MAX];
    size_t count, total;
};

static void add_wait(struct waits *waits, const struct channel *channel)
{
    size_t place = waits->count;
    for (; place > 0 && channel->operation.started_ns < waits->longest[place - 1]->operation.started_ns; place--)
        if (place < LINES_MAX)
            waits->longest[place] = waits->longest[place - 1];
    if (place < LINES_MAX)
        waits->longest[place] = channel;
    waits->count = MIN(waits->count + 1, LINES_MAX);
    waits->total++;
}

static void name_peer(const struct run *run, const struct peer_id *id, struct buffer *text)
{
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++) {
        if (run->peers[peer].world && run_peer_is_up(run, peer) && peer_id_equal(&run->peers[peer].world->self, id)) {
            buffer_print(text, "peer %u%s", peer, run_peer_is_alive(run, peer) ? "" : " (frozen)");
            return;
        }
    }
    buffer_print(text, "%s",
                 run->env->is_forked           ? "peer 0"
                 : run_env_is_spread(run->env) ? "a peer of another rank"
                                               : "a peer that has gone");
}

static void list_absent(const struct run *run, bool frozen, struct buffer *text)
{
    size_t count = 0;
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++) {
        if (!(frozen ? run->peers[peer].freezes : run->peers[peer].crashes) || count++ >= LINES_MAX)
            continue;
        if (count == 1)
            buffer_print(text, "\n  %s: peer %u", frozen ? "frozen" : "down", peer);
        else
            buffer_print(text, ", %u", peer);
    }
    if (count > LINES_MAX)
        buffer_print(text, " and %zu more", count - LINES_MAX);
}

void stall_describe(struct run *run, struct buffer *text)
{
    struct waits waits = {0};
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++) {
        if (!run_peer_is_up(run, peer) || !run_is_local(run, peer))
            continue;
        LIST_EACH (operation, &peer_of(run->peers[peer].world)->operations, struct operation, link)
            if (operation->kind == OPERATION_CHANNEL && !CONTAINER_OF(operation, struct channel, operation)->inbound)
                add_wait(&waits, CONTAINER_OF(operation, struct channel, operation));
    }
    for (size_t i = 0; i < waits.count; i++) {
        const struct channel *channel = waits.longest[i];
        buffer_print(text, "\n  ");
        name_peer(run, &channel->operation.peer->world.self, text);
        buffer_print(text, " waits for ");
        name_peer(run, &channel->remote, text);
        buffer_print(text, " in %s, since %s", channel->name,
                     unit_format(UNIT_SECONDS, to_seconds(run_now_ns(run) - channel->operation.started_ns)).text);
    }
    if (waits.total > waits.count)
        buffer_print(text, "\n  and %zu more calls wait", waits.total - waits.count);
    list_absent(run, true, text);
    list_absent(run, false, text);
}

// Watches an all-reduce's members: it sends keepalives, drops those that have fallen silent, and finds the slowest.
#include "net/averaging/allreduce/tree.h"
#include "net/marks.h"

#include <stdlib.h>

// A member is named as the slowest if it alone was awaited for this long, and for a third of the all-reduce.
#define SLOW_MIN_NS (500 * NS_PER_MS)
#define SLOW_SHARE_DIVISOR 3

static struct world *world_of(const struct allreduce *allreduce)
{
    return allreduce->context->world;
}

static void free_if_over(struct allreduce *allreduce)
{
    if (!allreduce->is_over || allreduce->ticker || allreduce->notifier)
        return;
    free(allreduce->members);
    free(allreduce);
}

static void on_notified(void *context, enum failure failure)
{
    struct allreduce *allreduce = context;
    if (!failure && !allreduce->is_over)
        allreduce->events->changed(allreduce->owner);
    allreduce->notifier = 0;
    free_if_over(allreduce);
}

void monitor_notify(struct allreduce *allreduce)
{
    if (!allreduce->notifier && allreduce->plan.staging)
        allreduce->notifier = world_after(world_of(allreduce), 0, on_notified, allreduce);
}

void monitor_hear(struct allreduce *allreduce, size_t member)
{
    peer_watch_reset(&allreduce->members[member].watch, world_of(allreduce));
}

void monitor_blame(struct allreduce *allreduce, size_t member, int64_t since_ns)
{
    int64_t now_ns = world_now_ns(world_of(allreduce));
    // Waits for several parts overlap, and each moment counts once.
    allreduce->members[member].delay_ns += now_ns - MAX(since_ns, allreduce->progress_ns);
    allreduce->progress_ns = now_ns;
}

// A member with a slow uplink delays the answers of every reducer, so its deliveries say more than its answers do.
// Both are 1 when they are done, and the bytes received break ties within one part.
static bool is_further_behind(const struct allreduce *allreduce, size_t member, size_t other)
{
    size_t both[] = {member, other};
    double delivered[2], answered[2];
    for (size_t i = 0; i < 2; i++) {
        const struct sender *sender = allreduce->members[both[i]].sender;
        delivered[i] = allreduce->reducer ? reducer_progress(allreduce->reducer, both[i]) : 1;
        answered[i] = sender ? sender_progress(sender) : 1;
    }
    if (delivered[0] != delivered[1] || answered[0] != answered[1])
        return delivered[0] != delivered[1] ? delivered[0] < delivered[1] : answered[0] < answered[1];
    return world_link_stats(world_of(allreduce), &allreduce->group->members[member].peer).received_bytes <
           world_link_stats(world_of(allreduce), &allreduce->group->members[other].peer).received_bytes;
}

static bool is_unfinished(const struct allreduce *allreduce, size_t member)
{
    const struct sender *sender = allreduce->members[member].sender;
    return member != allreduce->group->own && !allreduce->group->members[member].loss &&
           ((sender && sender_progress(sender) < 1) ||
            (allreduce->reducer && reducer_progress(allreduce->reducer, member) < 1));
}

// Returns 1 + the member that is furthest behind, or 0 if nobody is awaited.
static size_t furthest_behind(const struct allreduce *allreduce)
{
    size_t found = 0;
    for (size_t member = 0; member < allreduce->group->count; member++)
        if (is_unfinished(allreduce, member) && (!found || is_further_behind(allreduce, member, found - 1)))
            found = member + 1;
    return found;
}

size_t monitor_slowest(const struct allreduce *allreduce)
{
    int64_t elapsed_ns = world_now_ns(world_of(allreduce)) - allreduce->started_ns;
    size_t slowest = furthest_behind(allreduce);
    if (slowest)
        return slowest;
    for (size_t member = 0; member < allreduce->group->count; member++)
        slowest = allreduce->members[member].delay_ns > allreduce->members[slowest].delay_ns ? member : slowest;
    return allreduce->members[slowest].delay_ns >= MAX(SLOW_MIN_NS, elapsed_ns / SLOW_SHARE_DIVISOR) ? slowest + 1 : 0;
}

static void drop(struct allreduce *allreduce, size_t member, const char *cause)
{
    if (allreduce->reducer)
        reducer_drop_sender(allreduce->reducer, member, cause);
    if (allreduce->members[member].sender)
        sender_drop_reducer(allreduce->members[member].sender, cause);
}

// Whether this peer still waits for any other member's parts. A stock reducer may then be waiting for them too.
static bool awaits_others(const struct allreduce *allreduce, size_t member)
{
    for (size_t other = 0; allreduce->reducer && other < allreduce->group->count; other++)
        if (other != member && reducer_wait_for(allreduce->reducer, other) == WAIT_FOR_PARTS)
            return true;
    return false;
}

static void check_member(struct allreduce *allreduce, size_t member)
{
    const struct group_member *each = &allreduce->group->members[member];
    struct member_progress *progress = &allreduce->members[member];
    enum sender_wait wait = allreduce->reducer ? reducer_wait_for(allreduce->reducer, member) : WAIT_NONE;
    bool awaits_answers = progress->sender && sender_is_waiting(progress->sender);
    int64_t silence_ns = allreduce->context->options.silence_ns;
    if (wait == WAIT_FOR_STREAM && reducer_progress(allreduce->reducer, member) == 0 &&
        world_now_ns(world_of(allreduce)) - allreduce->started_ns >
            peer_watch_excuse_ns(&progress->watch, silence_ns)) {
        drop(allreduce, member, "it did not send its parts");
        return;
    }
    // In an atomic step, a member that cannot open its stream complains itself, and the coordinator notices a dead one.
    if (wait == WAIT_FOR_STREAM && allreduce->plan.staging)
        wait = WAIT_NONE;
    bool is_stock_reducer = !each->is_apiary && (wait == WAIT_NONE || wait == WAIT_FOR_END);
    if ((wait == WAIT_NONE && !awaits_answers) || (is_stock_reducer && awaits_others(allreduce, member))) {
        monitor_hear(allreduce, member);
        return;
    }
    int64_t factor = is_stock_reducer                              ? STOCK_REDUCER_FACTOR
                     : !each->is_apiary && wait == WAIT_FOR_STREAM ? STOCK_STREAM_FACTOR
                                                                   : 1;
    bool has_stream = awaits_answers || wait != WAIT_FOR_STREAM;
    if (peer_watch_is_silent(&progress->watch, world_of(allreduce), &each->peer, factor * silence_ns,
                             each->is_apiary && has_stream ? EVIDENCE_ANY_BYTES : EVIDENCE_BULK))
        drop(allreduce, member, has_stream ? "it fell silent" : "it did not send its parts");
}

// A member that cannot open its stream complains itself, and the coordinator notices a dead one.
static void check_neighbour(struct allreduce *allreduce, size_t member)
{
    struct peer_watch *watch = &allreduce->members[member].watch;
    int64_t silence_ns = allreduce->context->options.silence_ns;
    bool is_awaited = tree_awaits(allreduce->tree, member);
    if (is_awaited && tree_streams_are_open(allreduce->tree_streams, member)) {
        if (peer_watch_is_silent(watch, world_of(allreduce), &allreduce->group->members[member].peer, silence_ns,
                                 EVIDENCE_ANY_BYTES))
            allreduce_lose(allreduce, member, "", "it fell silent");
        return;
    }
    monitor_hear(allreduce, member);
    if (is_awaited &&
        world_now_ns(world_of(allreduce)) - allreduce->started_ns > peer_watch_excuse_ns(watch, silence_ns))
        allreduce_lose(allreduce, member, "as a sender, ", "it did not send its parts");
}

static void pass_deadline(struct allreduce *allreduce)
{
    int64_t timeout_ns = allreduce->context->options.allreduce_timeout_ns;
    size_t slowest = furthest_behind(allreduce);
    mark_reached(MARK_ALLREDUCE_OVERDUE);
    allreduce->overdue_ns = allreduce->plan.staging ? NEVER_NS : allreduce->overdue_ns + timeout_ns;
    allreduce->status.is_overdue = allreduce->plan.staging != NULL;
    monitor_notify(allreduce);
    if (!allreduce->plan.staging && slowest)
        drop(allreduce, slowest - 1, "it was the slowest when allreduce_timeout had passed");
}

static timer_fn tick;

static void schedule_tick(struct allreduce *allreduce)
{
    int64_t delay_ns =
        MIN(allreduce->context->check_period_ns, allreduce->overdue_ns - world_now_ns(world_of(allreduce)));
    allreduce->ticker = world_after(world_of(allreduce), delay_ns, tick, allreduce);
}

static void tick(void *context, enum failure failure)
{
    struct allreduce *allreduce = context;
    if (failure || allreduce->is_over) {
        // Dropping everybody releases the reducer, which may wait for members that have no stream.
        for (size_t member = 0; !allreduce->is_over && member < allreduce->group->count; member++)
            if (member != allreduce->group->own)
                drop(allreduce, member, outcome_of(failure).detail);
        if (!allreduce->is_over && allreduce->tree)
            tree_cancel(allreduce->tree);
        allreduce->ticker = 0;
        free_if_over(allreduce);
        return;
    }
    if (world_now_ns(world_of(allreduce)) >= allreduce->overdue_ns)
        pass_deadline(allreduce);
    for (size_t member = 0; member < allreduce->group->count; member++)
        if (member != allreduce->group->own)
            (allreduce->tree ? check_neighbour : check_member)(allreduce, member);
    bool shows_life = ++allreduce->tick_count % CHECKS_PER_KEEPALIVE == 0;
    if (shows_life && allreduce->reducer)
        reducer_send_keepalives(allreduce->reducer);
    if (shows_life && allreduce->tree)
        tree_streams_send_keepalives(allreduce->tree_streams);
    schedule_tick(allreduce);
}

void monitor_start(struct allreduce *allreduce)
{
    int64_t timeout_ns = allreduce->context->options.allreduce_timeout_ns;
    allreduce->started_ns = allreduce->progress_ns = world_now_ns(world_of(allreduce));
    allreduce->overdue_ns = timeout_ns ? allreduce->started_ns + MIN(timeout_ns, INT64_MAX / 4) : NEVER_NS;
    for (size_t member = 0; member < allreduce->group->count; member++)
        monitor_hear(allreduce, member);
    schedule_tick(allreduce);
}

void monitor_stop(struct allreduce *allreduce)
{
    allreduce->is_over = true;
    world_cancel(world_of(allreduce), allreduce->ticker);
    free_if_over(allreduce);
}

#include "scenarios/workloads/averaging_revisions.h"

#include "scenarios/runner/faults.h"

#include <stdlib.h>

void revision_log_add(struct revision_log *log, struct run *run, uint64_t revision)
{
    if (log->changes.count == 0 || log->changes.items[log->changes.count - 1].revision != revision)
        *ARRAY_APPEND(log->changes) = (struct revision_change){run_now_ns(run), revision};
}

uint64_t revision_log_least_since(const struct revision_log *log, int64_t since_ns)
{
    uint64_t least = UINT64_MAX;
    for (size_t i = log->changes.count; i-- > 0;) {
        least = MIN(least, log->changes.items[i].revision);
        if (log->changes.items[i].time_ns <= since_ns)
            return least;
    }
    return 0;
}

double revision_log_period_s(const struct revision_log *log)
{
    if (log->changes.count < 2)
        return 0;
    const struct revision_change *last = &log->changes.items[log->changes.count - 1];
    return ratio_of(to_seconds(last->time_ns - last[-1].time_ns), (double)last->revision - (double)last[-1].revision);
}

void revision_log_free(struct revision_log *log)
{
    free(log->changes.items);
    *log = (struct revision_log){0};
}

// A peer that has crashed since is another one now, with a new log.
bool have_been_in_touch(const struct run *run, uint32_t donor, uint32_t joiner, int64_t since_ns)
{
    return run_peer_is_alive(run, donor) && !faults_have_separated(run->faults, donor, joiner, since_ns) &&
           !faults_have_held(run->faults, donor, 1U << FAULT_FREEZE, since_ns) &&
           !faults_have_held(run->faults, joiner, 1U << FAULT_FREEZE, since_ns);
}

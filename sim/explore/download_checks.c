#include "sim/explore/download_checks.h"

#include "net/averaging/state/download.h"
#include "scenarios/runner/faults.h"

#include <inttypes.h>
#include <stdlib.h>

// A store is a lookup and a call, each of which may have to dial.
#define STORE_ROUND_TRIPS 12
#define STORE_SLACK_NS (500 * NS_PER_MS)
// Beside silent or slow peers, a store waits for timeouts.
#define TROUBLED_STORE_NS (12 * NS_PER_S)
#define ANY_FAULT (~0U)
#define SILENCING_FAULTS (1U << FAULT_FREEZE | 1U << FAULT_PARTITION | 1U << FAULT_CHURN)

static struct holder *holder_of(const struct trial_node *node)
{
    return node->state;
}

struct held_state holder_state(struct trial_node *node)
{
    const struct holder *holder = holder_of(node);
    uint64_t digest = participant_digest(node, participant_copy_values(node));
    digest = hash_bytes(digest, span_of(holder->further, node->trial->params->further_bytes));
    return (struct held_state){averager_status(holder->participant.averager).revision,
                               hash_bytes(digest, span_of(holder->metadata, sizeof holder->metadata))};
}

void holder_record_state(struct trial_node *node, struct state_history *history)
{
    struct held_state state = holder_state(node);
    *ARRAY_APPEND(history->states) = state;
    if (holder_of(node)->participant.options.mode == MODE_NODE)
        revision_log_add(&holder_of(node)->revisions, node->trial->run, state.revision);
}

static void check_content(const struct download_record *record, const struct download_report *report,
                          const struct state_history *history, struct held_state after)
{
    struct trial_node *node = record->op.node;
    bool was_held = false;
    for (size_t i = 0; i < history->states.count; i++)
        was_held |=
            history->states.items[i].digest == after.digest && history->states.items[i].revision == report->revision;
    if (report->error && (after.digest != record->before.digest || after.revision != record->before.revision))
        violate(node->trial->run, INVARIANT_ONE_REVISION, "a failed download has changed peer %u's state",
                node->number);
    if (!report->error && !(was_held && report->has_revision && after.revision == report->revision))
        violate(node->trial->run, INVARIANT_ONE_REVISION,
                "peer %u has downloaded a state that nobody had as the revision %" PRIu64, node->number,
                report->revision);
    if (after.revision < record->before.revision && !record->allows_older)
        violate(node->trial->run, INVARIANT_NEVER_BACKWARDS,
                "a download has taken peer %u from the revision %" PRIu64 " back to %" PRIu64, node->number,
                record->before.revision, after.revision);
}

static size_t count_held(const struct trial *trial, unsigned kinds, int64_t since_ns)
{
    size_t count = 0;
    for (uint32_t peer = 0; peer < trial->params->num_peers; peer++)
        count += faults_have_held(trial->run->faults, peer, kinds, since_ns);
    return count;
}

// How long before that time a donor must have reached a revision for its record to say so.
static int64_t record_lag_ns(const struct trial *trial, int64_t time_ns)
{
    const struct path_spec *path = &trial->run->scenario->topology.network.path;
    int64_t lag_ns = PUBLISH_PAUSE_NS + STORE_SLACK_NS + to_ns(STORE_ROUND_TRIPS * (path->rtt_s + path->jitter_s));
    if (count_held(trial, SILENCING_FAULTS | 1U << FAULT_SLOW, time_ns - lag_ns - TROUBLED_STORE_NS))
        lag_ns += TROUBLED_STORE_NS;
    // A record whose replicas are all out of reach is missing until it is renewed.
    if (count_held(trial, ANY_FAULT, time_ns - lag_ns - DONOR_RENEWAL_NS) >= trial->params->replicas)
        return -(lag_ns + DONOR_RENEWAL_NS);
    return lag_ns;
}

// The highest revision that a donor has offered from that time on, while the joiner could reach it.
static uint64_t steady_offer(const struct download_record *record, int64_t time_ns, uint32_t *donor)
{
    const struct trial *trial = record->op.node->trial;
    int64_t lag_ns = record_lag_ns(trial, time_ns);
    uint64_t highest = 0;
    for (const struct trial_node *node = trial->nodes; node < trial->nodes + trial->params->num_peers; node++) {
        if (node == record->op.node || !trial_node_is_ready(node) ||
            !have_been_in_touch(trial->run, node->number, record->op.node->number,
                                MIN(record->op.started_ns, time_ns - llabs(lag_ns))))
            continue;
        uint64_t revision = revision_log_least_since(&holder_of(node)->revisions, time_ns - llabs(lag_ns));
        revision = lag_ns < 0 ? MIN(revision, 1) : revision;
        *donor = revision > highest ? node->number : *donor;
        highest = MAX(highest, revision);
    }
    return highest;
}

static void check_age(const struct download_record *record, const struct download_report *report, uint64_t revision)
{
    struct trial_node *node = record->op.node;
    struct run *run = node->trial->run;
    uint32_t donor = 0;
    uint64_t offered = steady_offer(record, record->op.started_ns, &donor);
    if (revision < offered)
        violate(run, INVARIANT_NEWEST_STATE,
                "peer %u has the revision %" PRIu64
                " after a download that began at %.3f s, when peer %u offered %" PRIu64 "%s%s",
                node->number, revision, to_seconds(record->op.started_ns), donor, offered, report->error ? ": " : "",
                report->error ? report->error : "");
    if (report->error || record->allows_older)
        return;
    if (report->needed_bytes_per_s > 0) {
        if (!(report->bytes_per_s > 0 && report->bytes_per_s <= report->needed_bytes_per_s))
            violate(run, INVARIANT_JOINER_RETURNS, "peer %u is told that %g B/s cannot keep up with %g B/s",
                    node->number, report->bytes_per_s, report->needed_bytes_per_s);
        return;
    }
    // It reads the records only now and then. A member that is one revision behind still counts in its group.
    int64_t looked_ns = run_now_ns(run) - RESURVEY_NS - llabs(record_lag_ns(node->trial, run_now_ns(run)));
    offered = steady_offer(record, MAX(looked_ns, record->op.started_ns), &donor);
    if (revision + 1 < offered)
        violate(run, INVARIANT_JOINER_RETURNS,
                "peer %u ends its download at the revision %" PRIu64 " after %u passes, while peer %u has %" PRIu64
                ", and is not told that its link is too slow",
                node->number, revision, report->passes, donor, offered);
}

void check_download(const struct download_record *record, const struct download_report *report,
                    const struct state_history *history)
{
    struct held_state after = holder_state(record->op.node);
    check_content(record, report, history, after);
    if (!record->is_cancelled)
        check_age(record, report, after.revision);
}

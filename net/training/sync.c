// One sync of a DiLoCo peer: its steps, and the download that takes their place when the peer is not level.
#include "net/averaging/step_rules.h"
#include "net/marks.h"
#include "net/training/internal.h"

// A group may fail at once, again and again, long before the timeout.
#define STEPS_MAX 16

void sync_publish(struct diloco *diloco)
{
    struct buffer metadata = {0};
    lineage_write(&metadata, &diloco->progress, &diloco->settings);
    averager_set_state(diloco->averager, buffer_span(&metadata), diloco->state.carried.items,
                       diloco->state.carried.count);
    averager_set_priority(diloco->averager, diloco->progress.priority);
    buffer_free(&metadata);
}

static void note_cause(struct sync *sync, const char *cause)
{
    sync->cause.size = 0;
    buffer_print(&sync->cause, "%s", cause ? cause : "");
}

static void end(struct diloco *diloco, enum diloco_outcome outcome)
{
    diloco->sync.is_running = false;
    diloco->progress.pending = diloco->sync.has_downloaded && outcome != DILOCO_BROKEN ? DILOCO_DOWNLOADED : outcome;
    diloco_proceed(diloco);
}

static void step(struct diloco *diloco);

static void step_again_or_miss(struct diloco *diloco)
{
    struct sync *sync = &diloco->sync;
    bool steps_again = sync->may_step_again && !sync->is_cancelled && sync->step_count < STEPS_MAX &&
                       world_now_ns(diloco->world) < sync->deadline_ns;
    mark_if(steps_again, MARK_SYNC_REPEATED);
    if (steps_again)
        step(diloco);
    else
        end(diloco, DILOCO_MISSED);
}

static bool wants_state(void *context, double priority)
{
    const struct diloco *diloco = context;
    return diloco->sync.wanted_priority > 0 ? priority >= diloco->sync.wanted_priority
                                            : lineage_is_better(&diloco->progress, priority);
}

static void on_downloaded(void *context, const struct download_report *report)
{
    struct diloco *diloco = context;
    struct sync *sync = &diloco->sync;
    struct error error;
    averager_ask_to_wait(diloco->averager, false);
    sync->report.download_ns += world_now_ns(diloco->world) - sync->download_began_ns;
    if (report->error && !report->is_newest)
        note_cause(sync, report->error);
    if (report->error && report->is_newest && !sync->has_captured) {
        end(diloco, DILOCO_NOTHING);
    } else if (report->error) {
        step_again_or_miss(diloco);
    } else if (!lineage_read(&diloco->progress, report->metadata, &diloco->settings, &error)) {
        note_cause(sync, error.message);
        averager_allow_sharing(diloco->averager, false);
        end(diloco, DILOCO_BROKEN);
    } else {
        // Its group may still wait for it, and then need not do so for a whole round of its local steps.
        sync->may_step_again = sync->has_captured && report->revision == diloco->progress.revision;
        sync->has_downloaded = true;
        sync->weight = 0;
        diloco->progress.revision = report->revision;
        diloco->has_had_company |= report->revision > 0;
        diloco->missed_in_a_row++;
        averager_set_priority(diloco->averager, diloco->progress.priority);
        step_again_or_miss(diloco);
    }
}

// A swarm that syncs faster than a peer can download would leave it behind for ever, so it waits for a second download.
static void download(struct diloco *diloco)
{
    diloco->sync.download_began_ns = world_now_ns(diloco->world);
    averager_ask_to_wait(diloco->averager, diloco->missed_in_a_row > 0);
    averager_download(diloco->averager,
                      &(struct download_request){.done = on_downloaded, .context = diloco, .wants = wants_state});
}

static void reset(struct sync *sync)
{
    sync->cause.size = sync->plan.size = 0;
    *sync = (struct sync){.is_running = true, .cause = sync->cause, .plan = sync->plan};
}

void sync_download(struct diloco *diloco)
{
    reset(&diloco->sync);
    download(diloco);
}

static void add_to_report(struct sync *sync, const struct step_report *report)
{
    sync->report.matchmaking_ns += report->matchmaking_ns;
    sync->report.allreduce_ns += report->allreduce_ns;
    for (size_t i = 0; i < report->member_count; i++)
        sync->report.bytes_sent += report->members[i].bytes_sent;
    sync->plan.size = 0;
    buffer_print(&sync->plan, "%s", report->plan ? report->plan : "");
    note_cause(sync, report->cause);
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct diloco *diloco = context;
    struct sync *sync = &diloco->sync;
    const struct group_member *best = step_best_state(report->members, report->member_count);
    bool is_behind = averager_status(diloco->averager).is_behind;
    add_to_report(sync, report);
    diloco->has_had_company |= report->member_count > 0;
    sync->wanted_priority =
        best && best->info.state_digest != sync->exchange.state_digest ? best->info.state_priority : 0;
    sync->may_step_again = (report->member_count > 0 || is_behind) && sync->weight > 0;
    if (report->status != STEP_FAILED) {
        diloco->missed_in_a_row = 0;
        end(diloco, report->guarantee == GUARANTEE_SAME_BITS ? DILOCO_SYNCED : DILOCO_BROKEN);
    } else if (!sync->is_cancelled && (sync->wanted_priority > 0 || report->must_download || is_behind)) {
        download(diloco);
    } else {
        step_again_or_miss(diloco);
    }
}

static bool apply(void *context, const struct part *part, const struct part_answer *answer,
                  const struct group_member *members, size_t member_count, struct device_queue *queue)
{
    const struct diloco *diloco = context;
    return outer_state_apply(&diloco->state, diloco->sync.report.fragment, diloco->progress.revision + 1, part, answer,
                             members, member_count, queue);
}

static double applied_bytes(void *context, const struct part *part, size_t member_count)
{
    const struct diloco *diloco = context;
    return outer_state_applied_bytes(&diloco->state, diloco->sync.report.fragment, part, member_count);
}

static void on_applied(void *context, struct span id, size_t member_count)
{
    struct diloco *diloco = context;
    diloco->sync.report.member_count = member_count;
    diloco->sync.report.sync_id = hash_bytes(0, id);
    lineage_advance(&diloco->progress, id, member_count);
    size_t count;
    const struct part *parts = averager_parts(diloco->averager, &count);
    outer_state_end_sync(&diloco->state, diloco->sync.report.fragment, parts, count, diloco->progress.digest);
    sync_publish(diloco);
}

static void step(struct diloco *diloco)
{
    struct sync *sync = &diloco->sync;
    const struct diloco_progress *progress = &diloco->progress;
    sync->step_count++;
    sync->exchange = (struct exchange){&diloco->state.fragments[sync->report.fragment].set,
                                       progress->digest,
                                       progress->priority,
                                       apply,
                                       applied_bytes,
                                       on_applied};
    averager_step(diloco->averager,
                  &(struct step_request){.weight = sync->weight,
                                         .timeout_ns = sync->deadline_ns - world_now_ns(diloco->world),
                                         .done = on_stepped,
                                         .context = diloco,
                                         .exchange = &sync->exchange,
                                         .enough_members = diloco->options.enough_members,
                                         .gives_up_alone = diloco->has_had_company});
}

void sync_start(struct diloco *diloco, double weight, int64_t timeout_ns)
{
    struct sync *sync = &diloco->sync;
    reset(sync);
    sync->report.fragment = fragment_of(diloco, diloco->progress.revision);
    sync->weight = weight;
    sync->has_captured = true;
    sync->deadline_ns = world_now_ns(diloco->world) + timeout_ns;
    step(diloco);
}

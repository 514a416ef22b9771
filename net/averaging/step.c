#include "net/averaging/step.h"

#include "net/averaging/planning/planning.h"
#include "net/averaging/step_rules.h"
#include "net/marks.h"

#include <math.h>
#include <stdlib.h>

#define CAUSE_MAX_BYTES (4 * KIB)
// A verdict may exclude nobody, when only a coordinator's connection broke. This bounds how often that is tried.
#define SPARE_ATTEMPTS 3
// About what an all-reduce has under way, besides what it stages.
#define WORKING_BYTES_MAX (96 * MIB)

// One all-reduce, or one probe of a survey, among the members that have not been lost.
struct attempt {
    struct group *group;
    size_t *ends;
    const char *reason_to_leave;    // or NULL
    struct allreduce_status status; // once it has ended
    int64_t started_ns;
    bool is_probe, is_started, is_staged;
    struct step_plan *plan; // NULL for a probe, and where the group does not plan
    struct meter *meter;    // likewise, and before it has started
    struct buffer measurement;
};

struct step {
    const struct step_services *services;
    struct averaging_context *context;
    struct step_request request;
    struct buffer gather;
    struct job check;
    void *exchange_context;
    bool is_finite, has_memory, is_cancelled;
    bool is_triggered, is_checking, is_checked, is_searching;
    const char *refusal;  // why its own check has cancelled a step that was searching already, or NULL
    handle trigger_timer; // runs while a group waits for the trigger
    int64_t started_ns, formed_ns;

    struct group *group; // as it formed, with the losses that all survivors are told
    struct step_rules rules;
    bool wants_lock, has_lock;
    struct network_map *map; // of the latest attempt's members; NULL where the group does not plan
    unsigned attempt_count;
    struct attempt *attempt;  // the latest
    struct attempt *reducing; // the one that runs, which may be an earlier one that winds down; or NULL
    struct staging staging;
    enum {
        STEP_RUNNING,
        STEP_COMMITTED,
        STEP_APPLYING,
        STEP_CONCLUDED // the report is final, and is given once nothing runs any more
    } state;
    bool lacks_quorum;
    struct step_report report;
    struct buffer cause, plan_line;
};

static void attempt_free(struct step *step, struct attempt *attempt)
{
    if (!attempt)
        return;
    for (size_t i = 0; i < attempt->group->count; i++)
        step->group->members[group_find(step->group, &attempt->group->members[i].peer)].bytes_sent +=
            attempt->group->members[i].bytes_sent;
    step->report.most_connections = MAX(step->report.most_connections, attempt->status.most_connections);
    meter_stop(attempt->meter);
    step_plan_free(attempt->plan);
    buffer_free(&attempt->measurement);
    group_free(attempt->group);
    free(attempt->ends);
    free(attempt);
}

static void describe_losses(struct step *step)
{
    const struct group *group = step->group;
    for (size_t i = 0; group && i < group->count; i++)
        if (group->members[i].loss && step->cause.size < CAUSE_MAX_BYTES)
            buffer_print(&step->cause, "%s%s%s was lost: %s", step->cause.size ? "; " : "",
                         i == group->own ? "this peer, " : "", peer_id_to_text(&group->members[i].peer).text,
                         group->members[i].loss);
    if (step->lacks_quorum)
        buffer_print(&step->cause,
                     "%stoo few members were left for a verdict, so they went on among themselves and the step is not "
                     "atomic",
                     step->cause.size ? "; " : "");
    if (step->report.must_download)
        buffer_print(&step->cause, "%sother members may hold a result that this peer lacks: download the state",
                     step->cause.size ? "; " : "");
}

static void advance_revision(struct step *step)
{
    struct key_manager *keys = step->services->keys;
    const struct group *group = step->group;
    bool is_whole = step->report.status == STEP_FULL || step->report.guarantee != GUARANTEE_NONE || step->lacks_quorum;
    // An old state that only some of the mean has reached is still old.
    if (!is_whole && (step->rules.is_atomic || group->members[group->own].is_stale))
        return;
    uint64_t newest = MAX(keys->revision, step->rules.least_revision);
    for (size_t i = 0; i < group->count; i++)
        if (!group->members[i].loss && group->members[i].mode != MODE_AUX)
            newest = MAX(newest, group->members[i].info.revision);
    // A result without a quorum keeps its revision, so that the state of those who had one counts as newer.
    keys->revision = MIN(newest + !step->lacks_quorum, ROUND_MAX - 1);
}

static void report_plan(struct step *step)
{
    const struct attempt *attempt = step->attempt;
    struct step_report *report = &step->report;
    if (!attempt || attempt->is_probe || !attempt->is_started || attempt->reason_to_leave)
        return;
    if (attempt->plan)
        step_plan_describe(&step->plan_line, attempt->plan, step->map ? step->map : &attempt->plan->map,
                           attempt->group);
    else
        step_plan_describe_unmeasured(&step->plan_line, attempt->group, attempt->ends, report->slowest);
    report->plan = buffer_text(&step->plan_line);
    report->hops = attempt->plan ? attempt->plan->hops : 1;
    if (report->status != STEP_FAILED)
        planning_remember(step->context, step->map, attempt->group,
                          world_now_ns(step->context->world) - attempt->started_ns, report->survey_ns);
}

static void finish(struct step *step)
{
    const struct step_services *services = step->services;
    struct step_report *report = &step->report;
    struct part_device *device = &step->context->exchanged->device;
    agreement_end(services->agreement);
    prober_admit(services->prober, NULL);
    report_plan(step);
    struct buffer result_id = {0};
    size_t result_members = step->attempt ? step->attempt->group->count : 0;
    buffer_append(&result_id, step->attempt ? step->attempt->group->id : (struct span){0});
    attempt_free(step, step->attempt);
    staging_free(&step->staging);
    if (atomic_exchange(&device->has_failed, false)) {
        // Nobody knows which values a failed device has changed, unless the step had yet to write any.
        bool may_have_written = step->group && (!step->rules.is_atomic || report->status != STEP_FAILED);
        report->status = may_have_written ? STEP_PARTIAL : STEP_FAILED;
        report->guarantee = GUARANTEE_NONE;
        step->cause.size = 0;
        buffer_print(&step->cause, "%s", device->failure.message);
    } else if (step->is_cancelled && report->status != STEP_FULL && report->guarantee == GUARANTEE_NONE) {
        step->cause.size = 0;
        buffer_print(&step->cause, "%s", step->refusal ? step->refusal : "it was cancelled");
    } else {
        describe_losses(step);
    }
    int64_t now_ns = world_now_ns(step->context->world);
    report->cause = step->cause.size ? buffer_text(&step->cause) : NULL;
    report->matchmaking_ns = (step->group ? step->formed_ns : now_ns) - step->started_ns;
    report->allreduce_ns = step->group ? now_ns - step->formed_ns : 0;
    report->members = step->group ? step->group->members : NULL;
    report->member_count = step->group ? step->group->count : 0;
    if (report->status != STEP_FAILED)
        advance_revision(step);
    if (step->request.exchange && report->guarantee == GUARANTEE_SAME_BITS)
        step->request.exchange->applied(step->exchange_context, buffer_span(&result_id), result_members);
    buffer_free(&result_id);
    services->keys->has_group = false;
    if (step->group)
        matchmaker_end_round(services->matchmaker, step->group);
    if (step->has_lock)
        tensor_unlock_write(services->lock);
    allreduce_expect(services->allreduce, OUTLOOK_NONE, (struct span){0});
    step->request.done(step->request.context, report);
    group_free(step->group);
    buffer_free(&step->gather);
    buffer_free(&step->cause);
    buffer_free(&step->plan_line);
    free(step->map);
    free(step);
}

// `cause` may be NULL, where the losses say it all.
static void conclude(struct step *step, enum step_status status, const char *cause)
{
    step->state = STEP_CONCLUDED;
    step->report.status = status;
    step->report.must_download |= step->lacks_quorum;
    if (cause)
        buffer_print(&step->cause, "%s", cause);
}

static void conclude_with_result(struct step *step)
{
    conclude(step, group_survivor_count(step->group) == step->group->count ? STEP_FULL : STEP_PARTIAL, NULL);
    if (step->rules.is_atomic && !step->lacks_quorum)
        step->report.guarantee = step->rules.gives_same_bits ? GUARANTEE_SAME_BITS : GUARANTEE_ATOMIC;
}

static void advance(struct step *step);

static void on_applied(void *owner, bool is_whole)
{
    struct step *step = owner;
    if (is_whole)
        conclude_with_result(step);
    else
        conclude(step, STEP_PARTIAL, "this peer stopped while it applied the result");
    step->report.must_download |= !is_whole;
    advance(step);
}

// `index` is 1 + a member of the latest attempt, or 0.
static void name_slowest(struct step *step, size_t index)
{
    if (index)
        step->report.slowest =
            &step->group->members[group_find(step->group, &step->attempt->group->members[index - 1].peer)];
}

static const char NO_WEIGHT[] = "all members have the weight 0, so there is no mean";

// Each member of a step that is not atomic has only its own view of who was lost.
static void conclude_without_agreement(struct step *step)
{
    const struct attempt *attempt = step->attempt;
    if (attempt->reason_to_leave) {
        conclude(step, STEP_FAILED, attempt->reason_to_leave);
        return;
    }
    bool has_loss = false;
    for (const struct group_member *each = attempt->group->members;
         each < attempt->group->members + attempt->group->count; each++) {
        has_loss |= each->loss != NULL;
        if (each->loss)
            group_lose(step->group, group_find(step->group, &each->peer), "%s", each->loss);
    }
    name_slowest(step, attempt->status.slowest);
    if (attempt->status.has_no_weight)
        conclude(step, STEP_FAILED, NO_WEIGHT);
    else if (has_loss && !attempt->status.has_changed_values)
        conclude(step, STEP_FAILED, NULL);
    else
        conclude_with_result(step);
}

static void on_allreduce_changed(void *owner)
{
    struct step *step = owner;
    if (step->reducing == step->attempt && step->state == STEP_RUNNING)
        agreement_update(step->services->agreement);
}

static struct vote cast_vote(void *owner)
{
    struct step *step = owner;
    struct attempt *attempt = step->attempt;
    if (!attempt->is_started || attempt->is_probe)
        return (struct vote){attempt->is_staged, .measurement = buffer_span(&attempt->measurement)};
    bool was_staged = attempt->is_staged;
    // After a loss, a reducer's answers may lack a member. A loss after the last answer changes nothing.
    attempt->is_staged |=
        staging_is_complete(&step->staging) && group_survivor_count(attempt->group) == attempt->group->count;
    struct allreduce_status status = step->reducing ? allreduce_status(step->services->allreduce) : attempt->status;
    if (attempt->meter && !was_staged && (attempt->is_staged || status.is_overdue)) {
        attempt->measurement.size = 0;
        meter_write_measurement(attempt->meter, &attempt->measurement);
    }
    return (struct vote){attempt->is_staged, status.is_overdue, status.slowest, attempt->group,
                         buffer_span(&attempt->measurement)};
}

static void review(void *owner, struct verdict *verdict, const struct ballot *ballots, struct arena *arena)
{
    const struct step *step = owner;
    if (step->attempt->is_probe)
        planning_review_probe(verdict, ballots, step->map, step->attempt->group,
                              (double)step->context->exchanged->encoded_bytes,
                              to_seconds(world_now_ns(step->context->world) - step->formed_ns), arena);
    else if (step->attempt->plan)
        planning_review_allreduce(verdict, ballots, step->attempt->plan, arena);
}

static size_t find_slowest(void *owner, const struct ballot *ballots)
{
    const struct step_plan *plan = ((const struct step *)owner)->attempt->plan;
    return step_plan_has_trees(plan) ? planning_find_slowest(ballots, plan) : 0;
}

static void on_allreduce_done(void *owner, struct allreduce_status status)
{
    struct step *step = owner;
    struct attempt *ended = step->reducing;
    step->reducing = NULL;
    ended->status = status;
    if (ended != step->attempt)
        attempt_free(step, ended);
    else if (!step->rules.is_atomic)
        conclude_without_agreement(step);
    else if (step->state == STEP_RUNNING)
        agreement_update(step->services->agreement);
    advance(step);
}

static void on_probed(void *owner)
{
    struct step *step = owner;
    if (step->reducing == step->attempt) {
        prober_write_measurement(step->services->prober, &step->attempt->measurement);
        step->attempt->is_staged = true;
    }
    on_allreduce_done(step, (struct allreduce_status){0});
}

static void start_probe(struct step *step)
{
    step->reducing = step->attempt;
    step->attempt->is_started = true;
    prober_start(step->services->prober, step->attempt->group, step->map, on_probed, step);
}

static void start_allreduce(struct step *step)
{
    static const struct allreduce_events EVENTS = {on_allreduce_changed, on_allreduce_done};
    struct attempt *attempt = step->reducing = step->attempt;
    bool counts = step->context->options.mode != MODE_AUX && !step->group->members[step->group->own].is_stale;
    struct allreduce_plan plan = {attempt->group,
                                  attempt->ends,
                                  counts ? step->request.weight : 0,
                                  step->rules.is_atomic ? &step->staging : NULL,
                                  step->rules.is_strict,
                                  attempt->reason_to_leave != NULL,
                                  attempt->plan};
    const struct tensor_set *tensors = step->context->exchanged;
    attempt->is_started = true;
    attempt->started_ns = world_now_ns(step->context->world);
    if (step_plan_has_trees(attempt->plan))
        staging_begin(&step->staging, step->context, attempt->plan->pieces.items, attempt->plan->pieces.count);
    else if (step->rules.is_atomic)
        staging_begin(&step->staging, step->context, tensors->parts.items, tensors->parts.count);
    step->staging.exchange = step->request.exchange;
    step->staging.exchange_context = step->exchange_context;
    step->staging.group = attempt->group;
    if (attempt->plan)
        attempt->meter = meter_start(step->context, attempt->group, attempt->plan);
    allreduce_start(step->services->allreduce, &plan, &EVENTS, step);
}

// Takes the next action that is due, and may free the step.
static void advance(struct step *step)
{
    if (step->reducing) {
        bool is_obsolete = step->reducing != step->attempt || step->state == STEP_CONCLUDED;
        if (is_obsolete && step->reducing->is_probe)
            prober_cancel(step->services->prober);
        else if (is_obsolete || (step->state == STEP_COMMITTED && step_plan_has_trees(step->reducing->plan)))
            allreduce_cancel(step->services->allreduce);
        return;
    }
    if (step->state == STEP_CONCLUDED)
        world_cancel(step->context->world, step->trigger_timer);
    if ((step->wants_lock && !step->has_lock) || step->is_checking ||
        (step->trigger_timer && step->state != STEP_RUNNING))
        return;
    if (step->state == STEP_RUNNING && !step->attempt->is_started) {
        // A probe needs no tensors, and so uses the time before a trigger.
        if (step->attempt->is_probe || step->has_lock)
            (step->attempt->is_probe ? start_probe : start_allreduce)(step);
    } else if (step->state == STEP_COMMITTED) {
        step->state = STEP_APPLYING;
        staging_apply(&step->staging, on_applied, step);
    } else if (step->state == STEP_CONCLUDED &&
               (step->is_cancelled || agreement_is_settled(step->services->agreement))) {
        finish(step);
    }
}

static void on_settled(void *owner)
{
    advance(owner);
}

static void on_decided(void *owner, const struct verdict *verdict);

// Whether the step can go on among the survivors. If not, it is concluded.
static bool can_go_on(struct step *step)
{
    const struct group *group = step->group;
    size_t survivors = group_survivor_count(group), least = averager_least_members(&step->context->options);
    if (group->members[group->own].loss || step->is_cancelled) {
        step->report.must_download = survivors - !group->members[group->own].loss >= 2;
        conclude(step, STEP_FAILED, NULL);
    } else if (!step_has_weight(group)) {
        conclude(step, STEP_FAILED, step->attempt ? "no member with a weight and a recent state is left" : NO_WEIGHT);
    } else if (survivors == 1 && step->attempt && !step->rules.is_strict) {
        conclude_with_result(step); // its values are the mean of the one member that is left
    } else if (survivors < (step->rules.is_strict ? least : 2)) {
        step->report.must_download = survivors > 2; // the others may be content with fewer
        conclude(step, STEP_FAILED, "too few members are left to average");
    } else if (step->report.retries && step->request.forbids_retries) {
        step->report.must_download = survivors > 2;
        conclude(step, STEP_FAILED, "it may not try again");
    } else if (step->report.retries > group->count + SPARE_ATTEMPTS) {
        conclude(step, STEP_FAILED, "the members' connections keep breaking");
    }
    return step->state == STEP_RUNNING;
}

static void set_map(struct step *step, struct span bytes, size_t member_count)
{
    struct network_map map;
    free(step->map);
    step->map = bytes.size && map_read(&map, bytes, member_count) ? duplicate(&map, sizeof map) : NULL;
}

// The next attempt's group, to which it also cuts the map.
static struct group *next_group(struct step *step)
{
    struct group *survivors = group_of_survivors(step->group, step->attempt_count, step->map != NULL);
    if (!step->map)
        return survivors;
    if (!planning_keep_survivors(step->map, step->attempt ? step->attempt->group : step->group, survivors))
        set_map(step, (struct span){0}, 0);
    group_free(survivors);
    return group_of_survivors(step->group, step->attempt_count, step->map ? map_digest(step->map) : 0);
}

static void start_attempt(struct step *step)
{
    static const struct agreement_events EVENTS = {cast_vote, on_decided, on_settled, review, find_slowest};
    if (!can_go_on(step))
        return;
    struct group *group = next_group(step);
    if (step->attempt != step->reducing)
        attempt_free(step, step->attempt);
    struct attempt *attempt = step->attempt = NEW(struct attempt);
    attempt->group = group;
    attempt->is_probe = step->map && step->map->next_probe != PROBE_NONE;
    attempt->ends = NEW_ARRAY(size_t, attempt->group->count);
    bool leaves;
    const char *obstacle = step_divide_work(attempt->group, step->context->exchanged, attempt->ends, &leaves);
    if (!obstacle && step->map && !attempt->is_probe)
        attempt->plan = planning_make_plan(step->map, group, step->context->exchanged, attempt->ends);
    if (leaves && !step->rules.is_atomic)
        attempt->reason_to_leave = obstacle;
    else if (obstacle)
        conclude(step, STEP_FAILED, obstacle);
    else if (step->rules.is_atomic)
        agreement_start(
            step->services->agreement,
            &(struct agreement_plan){step->group->id, step->attempt_count++, attempt->group, step->rules.is_strict},
            &EVENTS, step);
}

// Only an attempt that this peer has staged can commit. So without that, a result needs two others to try again.
static bool may_others_have_result(const struct step *step)
{
    return step->attempt->is_staged || step->attempt->group->count > 2;
}

static void on_decided(void *owner, const struct verdict *verdict)
{
    struct step *step = owner;
    const struct group *members = step->attempt->group;
    if (!verdict) {
        step->report.must_download = may_others_have_result(step);
        conclude(step, STEP_FAILED, "too few members could be reached to learn the step's verdict");
        for (size_t i = 0; i < members->count; i++)
            if (members->members[i].loss)
                group_lose(step->group, group_find(step->group, &members->members[i].peer), "%s",
                           members->members[i].loss);
        advance(step);
        return;
    }
    step->lacks_quorum |= verdict->lacks_quorum;
    name_slowest(step, verdict->slowest);
    for (size_t i = 0; i < members->count; i++)
        if (verdict->losses[i])
            group_lose(step->group, group_find(step->group, &members->members[i].peer), "%s", verdict->losses[i]);
    if (verdict->commits)
        set_map(step, verdict->network_map, members->count);
    if (step->attempt->is_probe)
        step->report.survey_ns = world_now_ns(step->context->world) - step->formed_ns;
    if (verdict->commits && step->attempt->is_probe) {
        start_attempt(step);
    } else if (verdict->commits) {
        step->state = STEP_COMMITTED;
    } else {
        mark_reached(MARK_STEP_RETRIED);
        step->report.retries++;
        start_attempt(step);
    }
    advance(step);
}

static void on_locked(void *owner)
{
    struct step *step = owner;
    step->has_lock = step->services->lock->writer_is_busy = true;
    advance(step);
}

// Takes the next action too.
static void lock_if_due(struct step *step)
{
    if (step->state != STEP_RUNNING || !step->is_checked || step->wants_lock) {
        advance(step);
        return;
    }
    step->wants_lock = true;
    tensor_lock_write(step->services->lock, on_locked, step);
}

static void on_trigger_timer(void *owner, enum failure failure)
{
    struct step *step = owner;
    step->trigger_timer = 0;
    if (failure != FAILURE_CANCELLED) {
        step->refusal = failure ? outcome_of(failure).detail : "its trigger did not come within the timeout";
        step_cancel(step);
    }
    advance(step);
}

static void on_found(void *owner, struct group *group, const char *failure)
{
    struct step *step = owner;
    const struct step_services *services = step->services;
    step->group = group;
    step->is_searching = false;
    services->keys->has_group = group != NULL;
    step->formed_ns = world_now_ns(step->context->world);
    if (group) {
        step->rules = step_rules_of(group, &step->context->options, services->keys->round);
        step->context->check_period_ns = step->rules.check_period_ns;
        if (step->rules.is_atomic)
            set_map(step, group->network_map, group->count);
        if (step->map)
            prober_admit(services->prober, group);
    }
    if (!group || step->is_cancelled)
        conclude(step, STEP_FAILED, failure);
    else if (!step->rules.is_strict && step->context->options.atomic == ATOMIC_REQUIRED)
        conclude(step, STEP_FAILED, "its leader formed a group that cannot be atomic");
    else
        start_attempt(step);
    if (group && step->state == STEP_RUNNING)
        allreduce_expect(services->allreduce, OUTLOOK_CERTAIN, group->id);
    if (step->state == STEP_RUNNING && !step->is_triggered)
        step->trigger_timer =
            world_after(step->context->world, MIN(step->request.timeout_ns, INT64_MAX / 4), on_trigger_timer, step);
    lock_if_due(step);
}

static void check_values(struct job *job, struct device_queue *queue)
{
    struct step *step = CONTAINER_OF(job, struct step, check);
    const struct tensor_set *tensors = step->context->exchanged;
    bool stages = step->context->options.atomic != ATOMIC_OFF && !step->context->options.has_no_values;
    size_t bytes = stages ? tensors->encoded_bytes : MIN(tensors->encoded_bytes, WORKING_BYTES_MAX);
    step->has_memory = tensor_set_has_room(tensors, bytes + MIN(bytes, WORKING_BYTES_MAX));
    step->is_finite = step->has_memory && parts_are_finite(tensors->parts.items, tensors->parts.count, queue);
}

static struct member_info own_info(const struct step *step)
{
    const struct averager_options *options = &step->context->options;
    struct member_info info = {.is_known = true,
                               .atomic = options->atomic,
                               .weight = options->mode == MODE_AUX ? 0
                                         : step->is_triggered      ? step->request.weight
                                                                   : 1,
                               .revision = step->services->keys->revision,
                               .guards_revision = options->tags_rounds || options->atomic == ATOMIC_REQUIRED,
                               .layout_hash = tensor_set_layout_hash(step->context->exchanged),
                               .part_bytes = options->part_bytes,
                               .codec = options->codec,
                               .is_uncompressed = tensor_set_is_uncompressed(step->context->exchanged),
                               .takes_whole_mean = options->alpha == 1,
                               .silence_ns = options->silence_ns};
    if (step->request.exchange) {
        info.state_digest = step->request.exchange->state_digest;
        info.state_priority = step->request.exchange->state_priority;
    }
    planning_add_info(&info, step->context);
    return info;
}

static void search(struct step *step)
{
    step->is_searching = true;
    matchmaker_search(step->services->matchmaker, buffer_span(&step->gather), own_info(step), &step->request, on_found,
                      step);
}

static const char *refusal_of(const struct step *step, enum failure failure)
{
    if (failure)
        return outcome_of(failure).detail;
    if (!step->has_memory)
        return "there is too little memory for a step: an atomic one stages a copy of the tensors";
    if (!step->is_finite)
        return "this peer's own tensors hold a NaN or an infinity";
    if (!(step->request.weight >= 0 && isfinite(step->request.weight)))
        return "the weight is negative or not finite";
    if (step->request.weight >= WEIGHT_MAX)
        return "the weight is 1e30 or more, which overflows float32 sums: scale all weights down";
    return NULL;
}

static void on_checked(struct job *job, enum failure failure)
{
    struct step *step = CONTAINER_OF(job, struct step, check);
    const char *refusal = refusal_of(step, failure);
    step->is_checking = false;
    step->is_checked = !refusal && !step->is_cancelled;
    if (step->request.awaits_trigger && refusal && !step->is_cancelled) {
        step->refusal = refusal;
        step_cancel(step);
    } else if (!step->request.awaits_trigger && !step->is_checked) {
        conclude(step, STEP_FAILED, refusal);
    }
    if (!step->request.awaits_trigger && step->is_checked)
        search(step);
    else if (!step->is_searching)
        lock_if_due(step);
}

void step_trigger(struct step *step, double weight)
{
    if (step->is_triggered || step->is_cancelled)
        return;
    step->is_triggered = step->is_checking = true;
    step->request.weight = weight;
    world_cancel(step->context->world, step->trigger_timer);
    step->check.bytes = (double)tensor_set_bytes(step->context->exchanged);
    // A simulated host with a device pays for copying its model to the host for the step, and back.
    step->check.staged_bytes = 2 * step->check.bytes;
    averaging_compute(step->context, &step->check);
}

struct step *step_start(const struct step_services *services, const struct step_request *request,
                        void *exchange_context)
{
    struct averaging_context *context = services->context;
    struct step *step = NEW(struct step);
    *step = (struct step){services,
                          context,
                          *request,
                          .check = {check_values, on_checked, "check"},
                          .exchange_context = exchange_context,
                          .started_ns = world_now_ns(context->world)};
    context->exchanged = request->exchange ? request->exchange->tensors : &context->tensors;
    gather_write(&step->gather, &context->options, request->user_data);
    allreduce_expect(services->allreduce, OUTLOOK_POSSIBLE, (struct span){0});
    if (request->awaits_trigger)
        search(step);
    else
        step_trigger(step, request->weight);
    return step;
}

void step_cancel(struct step *step)
{
    step->is_cancelled = true;
    matchmaker_cancel(step->services->matchmaker);
    world_cancel(step->context->world, step->trigger_timer);
    if (step->group && step->rules.is_atomic)
        agreement_leave(step->services->agreement);
    if (step->group && !step->reducing && !step->rules.is_atomic && step->state == STEP_RUNNING)
        conclude(step, STEP_FAILED, NULL); // it waits for the lock or its trigger
    if (step->state != STEP_COMMITTED)
        allreduce_cancel(step->services->allreduce);
}

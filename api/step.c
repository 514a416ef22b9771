// Implements apiary_step and its trigger.
#include "api/averager.h"
#include "net/wire/pack.h"

#include <math.h>

#define GATHER_MAX_BYTES (60 * KIB)
#define WAIT_MAX_S 1e7

static void on_stepped(void *context, const struct step_report *report)
{
    static const apiary_status STATUSES[] = {
        [STEP_FULL] = APIARY_DONE, [STEP_PARTIAL] = APIARY_PARTIAL, [STEP_FAILED] = APIARY_FAILED};
    static const apiary_guarantee GUARANTEES[] = {[GUARANTEE_NONE] = APIARY_GUARANTEE_NONE,
                                                  [GUARANTEE_ATOMIC] = APIARY_GUARANTEE_ATOMIC,
                                                  [GUARANTEE_SAME_BITS] = APIARY_GUARANTEE_SAME_BITS};
    apiary_task *task = ((apiary_averager *)context)->running;
    for (const struct group_member *each = report->members; each < report->members + report->member_count; each++)
        *ARRAY_APPEND(task->members) = (apiary_member){
            arena_print(&task->arena, "%s", peer_id_to_text(&each->peer).text), task_keep(task, each->user_data),
            each->loss ? arena_print(&task->arena, "%s", each->loss) : NULL, each->rounds_behind, each->is_stale};
    task->step =
        (apiary_step_info){.guarantee = GUARANTEES[report->guarantee],
                           .must_download = report->must_download,
                           .retries = report->retries,
                           .slowest = report->slowest ? &task->members.items[report->slowest - report->members] : NULL,
                           .plan = arena_print(&task->arena, "%s", report->plan ? report->plan : ""),
                           .allreduce_s = to_seconds(report->allreduce_ns),
                           .survey_s = to_seconds(report->survey_ns)};
    end_running(context, STATUSES[report->status], report->cause);
}

static void begin_step(void *context)
{
    struct averager_call *call = context;
    const struct step_request *request = call->argument;
    if (!begin_running(call))
        return;
    call->averager->awaits_trigger = request->awaits_trigger;
    averager_step(call->averager->inner, request);
}

static bool check_step(double weight, const apiary_step_options *options, struct error *error)
{
    msgpack_unpacked value;
    if (!(weight >= 0 && isfinite(weight)))
        return FAIL(error, "the weight is negative or not finite");
    if (!(options->timeout_s >= 0))
        return FAIL(error, "the timeout is negative or not a number");
    if (!(options->least_wait_s >= 0))
        return FAIL(error, "least_wait_s is negative or not a number");
    if (options->gather.size == 0)
        return true;
    if (options->gather.size > GATHER_MAX_BYTES || !unpack_value(&value, span_of_bytes(options->gather)))
        return FAIL(error, "what is gathered must be one msgpack value of at most %zu bytes", (size_t)GATHER_MAX_BYTES);
    msgpack_unpacked_destroy(&value);
    return true;
}

apiary_task *apiary_step(apiary_averager *averager, double weight, const apiary_step_options *options)
{
    apiary_step_options given;
    struct error error;
    if (options_read(&given, sizeof given, options, &error) && check_step(weight, &given, &error))
        return run_task(averager, begin_step,
                        &(struct step_request){
                            weight, span_of_bytes(given.gather),
                            given.timeout_s > 0 ? to_ns(given.timeout_s) : INT64_MAX, given.only_follows, on_stepped,
                            averager, .awaits_trigger = given.awaits_trigger, .forbids_retries = given.forbids_retries,
                            .least_wait_ns = to_ns(MIN(given.least_wait_s, WAIT_MAX_S)),
                            .enough_members = given.enough_members});
    return task_invalid(error.message);
}

void trigger_if_due(apiary_averager *averager)
{
    if (!averager->has_trigger || averager->is_locked || averager->locking)
        return;
    averager->awaits_trigger = averager->has_trigger = false;
    averager_trigger(averager->inner, averager->trigger_weight);
}

static void trigger(void *context)
{
    const struct averager_call *call = context;
    call->averager->has_trigger = call->averager->awaits_trigger;
    call->averager->trigger_weight = *(const double *)call->argument;
    trigger_if_due(call->averager);
}

void apiary_trigger(apiary_averager *averager, double weight)
{
    peer_run(averager->peer, trigger, &(struct averager_call){averager, .argument = &weight});
}

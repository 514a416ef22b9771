// Implements apiary_download, and what can be asked of its task.
#include "api/averager.h"

#define TIMEOUT_MAX_S 1e9

static struct world *world_of(const apiary_averager *averager)
{
    return dht_world(averager->peer->self.dht);
}

static void keep_tensor(apiary_task *task, const struct tensor *tensor, bool is_written)
{
    int64_t *shape = ARENA_ARRAY(&task->arena, int64_t, TENSOR_MAX_RANK);
    for (unsigned axis = 0; axis < tensor->rank; axis++)
        shape[axis] = tensor->shape[axis];
    *ARRAY_APPEND(task->tensors) = (struct downloaded_tensor){{NULL, shape, tensor->rank, dtype_name(tensor->dtype)},
                                                              is_written ? NULL : payload_retain(tensor->data)};
}

static void keep_report(apiary_task *task, const struct download_report *report, uint64_t round)
{
    for (const struct download_source *each = report->sources; each < report->sources + report->source_count; each++)
        *ARRAY_APPEND(task->donors) =
            (apiary_donor){arena_print(&task->arena, "%s", peer_id_to_text(&each->peer).text), each->bytes};
    for (size_t i = 0; i < report->tensor_count; i++)
        keep_tensor(task, &report->tensors[i], i < report->written_count);
    task->download = (apiary_download_info){.has_revision = report->has_revision,
                                            .revision = report->revision,
                                            .round = round,
                                            .rounds_behind = report->rounds_behind,
                                            .reused_bytes = report->reused_bytes,
                                            .bytes_per_s = report->bytes_per_s,
                                            .needed_bytes_per_s = report->needed_bytes_per_s,
                                            .metadata = task_keep(task, report->metadata),
                                            .tensor_count = report->tensor_count,
                                            .written_count = report->written_count};
}

static void on_downloaded(void *context, const struct download_report *report)
{
    apiary_averager *averager = context;
    world_cancel(world_of(averager), averager->download_timer);
    if (!report->error) {
        keep_report(averager->running, report, averager_round(averager->inner));
        end_running(averager, APIARY_DONE, NULL);
        return;
    }
    averager->running->download =
        (apiary_download_info){.is_newest = report->is_newest, .has_timed_out = averager->has_timed_out};
    end_running(averager, APIARY_FAILED,
                averager->has_timed_out ? "no whole state had come when the timeout passed" : report->error);
}

static void on_timeout(void *context, enum failure failure)
{
    apiary_averager *averager = context;
    if (failure)
        return;
    averager->has_timed_out = true;
    averager_cancel(averager->inner);
}

static void begin_download(void *context)
{
    const struct averager_call *call = context;
    const apiary_download_options *options = call->argument;
    apiary_averager *averager = call->averager;
    if (!begin_running(call))
        return;
    averager->has_timed_out = false;
    if (options->timeout_s > 0 && options->timeout_s < TIMEOUT_MAX_S)
        averager->download_timer = world_after(world_of(averager), to_ns(options->timeout_s), on_timeout, averager);
    averager_download(averager->inner, &(struct download_request){.done = on_downloaded,
                                                                  .context = averager,
                                                                  .allows_older = options->allows_older,
                                                                  .takes_any_state = options->takes_any_state});
}

apiary_task *apiary_download_with(apiary_averager *averager, const apiary_download_options *options)
{
    apiary_download_options given;
    struct error error;
    if (!options_read(&given, sizeof given, options, &error))
        return task_invalid(error.message);
    if (averager->has_no_values)
        return task_invalid("this auxiliary peer has no values that a download could replace");
    if (!(given.timeout_s >= 0))
        return task_invalid("the timeout is negative or not a number");
    return run_task(averager, begin_download, &given);
}

apiary_task *apiary_download(apiary_averager *averager)
{
    return apiary_download_with(averager, NULL);
}

void apiary_download_describe(const apiary_task *download, apiary_download_info *info)
{
    apiary_download_info ours = task_has_ended(download) ? download->download : (apiary_download_info){0};
    ours.size = MIN(info->size, sizeof ours);
    memcpy(info, &ours, ours.size);
}

const apiary_donor *apiary_donor_at(const apiary_task *download, size_t index)
{
    return task_has_ended(download) && index < download->donors.count ? &download->donors.items[index] : NULL;
}

const apiary_state_tensor *apiary_tensor_at(const apiary_task *download, size_t index)
{
    return task_has_ended(download) && index < download->tensors.count ? &download->tensors.items[index].description
                                                                       : NULL;
}

static bool check_read(const apiary_task *download, size_t index, const void *destination, size_t size,
                       struct error *error)
{
    if (!apiary_tensor_at(download, index))
        return FAIL(error, "the task has downloaded no tensor %zu", index);
    const struct payload *data = download->tensors.items[index].data;
    if (!data)
        return FAIL(error, "tensor %zu has gone into the averager's own, so read it there", index);
    if (data->size != size)
        return FAIL(error, "tensor %zu has %zu bytes, and not %zu", index, data->size, size);
    return destination || size == 0 || FAIL(error, "the destination is NULL");
}

bool apiary_tensor_read(const apiary_task *download, size_t index, void *destination, size_t size, apiary_error *error)
{
    struct error cause;
    if (!check_read(download, index, destination, size, &cause)) {
        error_export(&cause, error);
        return false;
    }
    if (size)
        payload_read(download->tensors.items[index].data, 0, destination, size);
    return true;
}

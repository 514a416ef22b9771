#include "cli/real/server/saver.h"

#include "base/log.h"
#include "cli/real/server/checkpoints.h"

#include <stdlib.h>

static void save_next(struct saver *saver);

static void end_one(struct saver *saver, const char *error)
{
    if (error)
        log_warning("%s was not saved: %s", saver->uids[saver->next], error);
    else
        saver->saved_versions[saver->next] = saver->version;
    saver->saves += !error;
    saver->failures += error != NULL;
    saver->pass_failed |= error != NULL;
    saver->next++;
    save_next(saver);
}

static void write_state(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct saver *saver = CONTAINER_OF(job, struct saver, job);
    saver->written =
        checkpoints_save(saver->folder, saver->uids[saver->next], &saver->state, saver->keep, &saver->error);
}

static void on_written(struct job *job, enum failure failure)
{
    struct saver *saver = CONTAINER_OF(job, struct saver, job);
    tensor_file_free(&saver->state);
    end_one(saver, failure ? outcome_of(failure).detail : saver->written ? NULL : saver->error.message);
}

static void on_snapshot(void *context, struct tensor_file *state, const char *error)
{
    struct saver *saver = context;
    if (error) {
        end_one(saver, error);
        return;
    }
    saver->state = *state;
    saver->job = (struct job){write_state, on_written, "save"};
    world_compute(saver->world, &saver->job);
}

static void save_next(struct saver *saver)
{
    for (; saver->next < saver->count; saver->next++) {
        saver->version = expert_server_version(saver->server, saver->next) + 1;
        if (saver->version != saver->saved_versions[saver->next]) {
            expert_server_snapshot(saver->server, saver->next, on_snapshot, saver);
            return;
        }
    }
    saver->is_busy = false;
    if (saver->again)
        saver_run(saver);
    else
        saver->idle(saver);
}

void saver_run(struct saver *saver)
{
    saver->again = saver->is_busy;
    if (saver->is_busy)
        return;
    if (!saver->saved_versions)
        saver->saved_versions = NEW_ARRAY(uint64_t, saver->count);
    saver->is_busy = true;
    saver->pass_failed = false;
    saver->next = 0;
    save_next(saver);
}

void saver_free(struct saver *saver)
{
    free(saver->saved_versions);
}

#include "cli/common/shard.h"

#include "cli/common/launcher.h"

static bool choose_from_array(struct shard *shard, struct error *error)
{
    uint32_t id = 0, first = 0, last = 0, step = 1, count = 0;
    if (!launcher_read_number("SLURM_ARRAY_TASK_ID", &id, error) ||
        !launcher_read_number("SLURM_ARRAY_TASK_COUNT", &count, error) ||
        !launcher_read_number("SLURM_ARRAY_TASK_MIN", &first, error) ||
        !launcher_read_number("SLURM_ARRAY_TASK_MAX", &last, error) ||
        (launcher_variable("SLURM_ARRAY_TASK_STEP") && !launcher_read_number("SLURM_ARRAY_TASK_STEP", &step, error)))
        return false;
    if (step == 0 || id < first || id > last || (last - first) / step + 1 != count)
        return FAIL(error, "the indices of this Slurm array have gaps, so they name no shards; give --shard I/N");
    *shard = (struct shard){(id - first) / step, count};
    return true;
}

bool shard_choose(struct shard *shard, const char *flag, struct error *error)
{
    *shard = (struct shard){0, 1};
    if (!flag)
        return !launcher_variable("SLURM_ARRAY_TASK_ID") || choose_from_array(shard, error);
    const char *rest = flag;
    return (parse_whole_number(&rest, &shard->index) && *rest++ == '/' && parse_whole_number(&rest, &shard->count) &&
            !*rest && shard->index < shard->count) ||
           FAIL(error, "--shard takes I/N with I from 0 to N - 1, as in --shard 0/4; \"%s\" is not that", flag);
}

#include "scenarios/runner/run_env.h"

#include "base/io_threads.h"
#include "base/machine.h"
#include "base/text.h"
#include "scenarios/workloads/workload.h"

uint32_t run_env_rank_of(const struct run_env *env, const struct scenario *scenario, uint32_t peer)
{
    if (!run_env_is_spread(env))
        return 0;
    if (!scenario->workload->isolates_first_peer)
        return peer % env->rank_count;
    return peer == 0 ? env->rank_count - 1 : (peer - 1) % (env->rank_count - 1);
}

uint64_t run_env_first_peer_io_threads_max(const struct scenario *scenario)
{
    uint64_t bound = scenario->workload->requirements(scenario->params).first_peer_io_threads_max;
    return bound ? bound : IO_THREADS_MAX;
}

bool run_env_check_memory(const struct scenario *scenario, double needed_bytes, const char *advice, struct error *error)
{
    struct requirements requirements = scenario->workload->requirements(scenario->params);
    double available_bytes = (double)(requirements.touches_all ? machine_free_memory_bytes() : machine_memory_bytes());
    return needed_bytes <= available_bytes ||
           FAIL(error, "%s needs about %s of memory for its %s peers, and this machine has %s%s; %s", scenario->name,
                unit_format(UNIT_BYTES, needed_bytes).text, unit_format(UNIT_COUNT, scenario->peer_count).text,
                unit_format(UNIT_BYTES, available_bytes).text, requirements.touches_all ? " free" : "",
                requirements.to_shrink ? requirements.to_shrink : advice);
}

bool run_env_refuse_transport(enum tensor_transport_kind kind, struct error *error)
{
    struct span name = text_choice_at(TENSOR_TRANSPORT_NAMES, kind);
    return FAIL_WITHIN(error, "%.*s cannot run here", (int)name.size, name.data);
}

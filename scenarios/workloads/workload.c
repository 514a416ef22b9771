#include "scenarios/workloads/workload.h"

#include <fnmatch.h>

const struct workload *const WORKLOADS[] = {&DHT_WORKLOAD,       &THROUGHPUT_WORKLOAD, &MIXTURE_WORKLOAD,
                                            &AVERAGING_WORKLOAD, &TRANSFER_WORKLOAD,   &TRAINING_WORKLOAD};

const struct metric_spec COMMON_METRICS[] = {
    {"cost", UNIT_MONEY, true},
    {"compute_cost", UNIT_MONEY, true},
    {"traffic_cost", UNIT_MONEY, true},
    {"group_*_bytes_sent", UNIT_BYTES},
    {"group_*_bytes_received", UNIT_BYTES},
    {"messages", UNIT_COUNT, true},
    {"bytes_sent", UNIT_BYTES, true},
    {"failures_timeout", UNIT_COUNT},
    {"failures_cancelled", UNIT_COUNT},
    {"failures_stopped", UNIT_COUNT},
    {"failures_unreachable", UNIT_COUNT},
    {"failures_disconnected", UNIT_COUNT},
    {"failures_unsupported", UNIT_COUNT},
    {"failures_refused", UNIT_COUNT},
    {"failures_malformed", UNIT_COUNT},
    {"failures_too_large", UNIT_COUNT},
    {"peers_struck", UNIT_COUNT},
    {"bottleneck_share", UNIT_FRACTION},
    {"io_threads", UNIT_COUNT},
    {"sim_time_s", UNIT_SECONDS, true},
    {"events", UNIT_COUNT},
    {"ranks", UNIT_COUNT, true},
    {"wall_time_s", UNIT_SECONDS, true},
    {"peak_rss_bytes", UNIT_BYTES, true},
    {0},
};

const struct metric_spec *workload_metric(const struct workload *workload, const char *name)
{
    const struct metric_spec *lists[] = {workload->metrics, COMMON_METRICS};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct metric_spec *metric = lists[i]; metric->name; metric++)
            if (fnmatch(metric->name, name, 0) == 0)
                return metric;
    return NULL;
}

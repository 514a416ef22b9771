#include "net/averaging/planning/meter.h"

#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// Besides its transfer, an all-reduce may take this long for slow start, the pipeline and the members' different
// starts.
#define SPARE_ROUND_TRIPS 8
#define SPARE_S 0.05
// It is late if the transfer takes this much longer than planned, and early by the second factor.
#define LATE_FACTOR 1.2
#define EARLY_FACTOR 1.1
// The pause between samples is this share of the time so far.
#define SAMPLE_PAUSE_DIVISOR 16
// An edge waits if its backlog, as a share of its bytes, is at least this share of the worst edge's.
#define WAITING_SHARE 0.2
// A bottleneck has at least this share of its bytes on edges that wait.
#define BOTTLENECK_SHARE 0.6
// Less than this share of the tensors, or than a few pieces, is what is under way anyhow.
#define BACKLOG_MIN_BYTES (16.0 * KIB)
#define BACKLOG_MAX_BYTES 1e15
#define ELAPSED_MAX_S 1e7

struct meter {
    struct world *world;
    const struct group *group;
    const struct step_plan *plan;
    handle timer;
    bool is_stopped;
    int64_t started_ns;
    unsigned sample_count;
    uint64_t delivered_bytes[MAP_MEMBERS_MAX]; // at the start
    double backlog_sums[MAP_MEMBERS_MAX];
};

static double spare_s(const struct step_plan *plan)
{
    return SPARE_ROUND_TRIPS * plan->round_trip_s + SPARE_S;
}

static uint64_t delivered_to(const struct meter *meter, size_t member)
{
    return step_plan_bytes_between(meter->plan, meter->group->own, member) > 0
               ? world_link_stats(meter->world, &meter->group->members[member].peer).delivered_bytes
               : 0;
}

static void sample(struct meter *meter)
{
    for (size_t i = 0; i < meter->group->count; i++) {
        double delivered = (double)delivered_to(meter, i) - (double)meter->delivered_bytes[i];
        meter->backlog_sums[i] += MAX((double)meter->group->members[i].bytes_sent - MAX(delivered, 0), 0);
    }
    meter->sample_count++;
}

static void tick(void *context, enum failure failure)
{
    struct meter *meter = context;
    meter->timer = 0;
    if (meter->is_stopped)
        free(meter);
    else if (!failure) {
        sample(meter);
        int64_t pause_ns = (world_now_ns(meter->world) - meter->started_ns) / SAMPLE_PAUSE_DIVISOR;
        meter->timer = world_after(meter->world, MAX(pause_ns, NS_PER_MS), tick, meter);
    }
}

struct meter *meter_start(struct averaging_context *context, const struct group *group, const struct step_plan *plan)
{
    struct meter *meter = NEW(struct meter);
    *meter = (struct meter){context->world, group, plan, .started_ns = world_now_ns(context->world)};
    for (size_t i = 0; i < group->count; i++)
        meter->delivered_bytes[i] = delivered_to(meter, i);
    double due_s = MIN(plan->transfer_s + spare_s(plan) / 2, ELAPSED_MAX_S);
    meter->timer = world_after(meter->world, to_ns(due_s), tick, meter);
    return meter;
}

void meter_write_measurement(struct meter *meter, struct buffer *bytes)
{
    // An all-reduce can be overdue before it is late.
    if (meter->sample_count == 0)
        sample(meter);
    float backlogs[MAP_MEMBERS_MAX];
    for (size_t i = 0; i < meter->group->count; i++)
        backlogs[i] = (float)(meter->backlog_sums[i] / meter->sample_count);
    Pb__Measurement measurement = PB__MEASUREMENT__INIT;
    measurement.elapsed_s = (float)to_seconds(world_now_ns(meter->world) - meter->started_ns);
    measurement.n_backlogs = meter->group->count;
    measurement.backlogs = backlogs;
    proto_append(bytes, &measurement.base);
}

void meter_stop(struct meter *meter)
{
    if (meter && meter->timer) {
        meter->is_stopped = true;
        world_cancel(meter->world, meter->timer);
    } else {
        free(meter);
    }
}

static double backlog_of(const struct step_plan *plan, const Pb__Measurement *measurement, size_t to)
{
    if (!measurement || measurement->n_backlogs != plan->map.member_count)
        return 0;
    return measurement->backlogs[to] > 0 && measurement->backlogs[to] < BACKLOG_MAX_BYTES ? measurement->backlogs[to]
                                                                                          : 0;
}

// One direction of a resource.
struct queue {
    double backlog_bytes, waiting_bytes; // the second is all that the edges which wait have to carry
};

static void add_to_queues(struct queue (*queues)[2], const struct step_plan *plan, size_t from, size_t to,
                          double backlog_bytes)
{
    size_t link = map_link_resource(&plan->map, from, to);
    struct queue *path[] = {&queues[from][0], &queues[to][1],
                            link == NO_RESOURCE ? NULL : &queues[link][map_link_direction(&plan->map, from, to)]};
    for (size_t i = 0; i < COUNT_OF(path) && path[i]; i++) {
        path[i]->backlog_bytes += backlog_bytes;
        path[i]->waiting_bytes += step_plan_bytes_between(plan, from, to);
    }
}

static double planned_time_s(const struct step_plan *plan, size_t resource)
{
    return ratio_of(plan->loads[resource], map_rate(&plan->map, resource));
}

// `direction` is set to 0 for a member's uplink, and to 1 for its downlink.
static size_t find_bottleneck(const struct step_plan *plan, const Pb__Measurement *const *measurements,
                              size_t *direction)
{
    size_t count = plan->map.member_count, found = NO_RESOURCE;
    double worst_share = 0, found_bytes = BACKLOG_MIN_BYTES;
    for (size_t i = 0; i < count * count; i++)
        worst_share = MAX(worst_share, ratio_of(backlog_of(plan, measurements[i / count], i % count),
                                                step_plan_bytes_between(plan, i / count, i % count)));
    struct queue queues[MAP_RESOURCES_MAX][2] = {0};
    for (size_t i = 0; i < count * count; i++) {
        double bytes = step_plan_bytes_between(plan, i / count, i % count);
        double backlog_bytes = backlog_of(plan, measurements[i / count], i % count);
        if (bytes > 0 && backlog_bytes > 0 && backlog_bytes >= WAITING_SHARE * worst_share * bytes)
            add_to_queues(queues, plan, i / count, i % count, backlog_bytes);
    }
    for (size_t resource = 0; resource < map_resource_count(&plan->map); resource++) {
        for (size_t i = 0; i < 2; i++) {
            const struct queue *queue = &queues[resource][i];
            // Where the same edges cross several resources, the one with the least to spare is the likeliest.
            bool is_worse =
                queue->backlog_bytes > found_bytes || (queue->backlog_bytes == found_bytes && found != NO_RESOURCE &&
                                                       planned_time_s(plan, resource) > planned_time_s(plan, found));
            if (is_worse && queue->waiting_bytes >= BOTTLENECK_SHARE * plan->loads[resource]) {
                found = resource;
                found_bytes = queue->backlog_bytes;
                *direction = i;
            }
        }
    }
    return found;
}

size_t meter_find_bottleneck(const struct step_plan *plan, const Pb__Measurement *const *measurements)
{
    size_t direction;
    return find_bottleneck(plan, measurements, &direction);
}

static void lower_bottleneck(struct network_map *map, const struct step_plan *plan,
                             const Pb__Measurement *const *measurements, double transfer_s)
{
    size_t direction = 0, resource = find_bottleneck(plan, measurements, &direction);
    map->is_doubted = resource == NO_RESOURCE;
    if (map->is_doubted)
        return;
    mark_reached(MARK_BOTTLENECK_FOUND);
    map_set_rate(map, resource, plan->loads[resource] / transfer_s, true);
    if (resource < map->member_count)
        map->members[resource].limit = direction ? LIMIT_DOWNLINK : LIMIT_UPLINK;
    // A survey would soon show the same.
    map->age_steps = 0;
}

void meter_update_map(struct network_map *map, const struct step_plan *plan, const Pb__Measurement *const *measurements)
{
    double elapsed_s = 0;
    for (size_t i = 0; i < map->member_count; i++)
        if (measurements[i] && measurements[i]->elapsed_s < ELAPSED_MAX_S)
            elapsed_s = MAX(elapsed_s, measurements[i]->elapsed_s);
    map->age_steps += map->age_steps < UINT16_MAX;
    map->age_s = (float)MIN(map->age_s + elapsed_s, ELAPSED_MAX_S);
    if (elapsed_s - spare_s(plan) > LATE_FACTOR * plan->transfer_s)
        lower_bottleneck(map, plan, measurements, elapsed_s - spare_s(plan) / 2);
    if (elapsed_s == 0 || EARLY_FACTOR * elapsed_s > plan->transfer_s)
        return;
    for (size_t i = 0; i < map_resource_count(map); i++)
        if (planned_time_s(plan, i) > elapsed_s)
            map_set_rate(map, i, plan->loads[i] / elapsed_s, false);
}

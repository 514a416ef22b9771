#include "cli/common/advice.h"

#include "base/arena.h"
#include "base/json.h"
#include "base/text_table.h"
#include "results/metric_info.h"

#include <fnmatch.h>
#include <math.h>

#define GROUPS_MAX 16
// Less than this share of the time is not worth a line.
#define NOTABLE_SHARE 0.005
#define SMALL_LOSS_SHARE 0.05
#define SATURATED_SHARE 0.5

// Returns 0 if the run has no such metric.
static double metric(const json_t *record, const char *name)
{
    return json_number_value(json_object_get(json_object_get(record, "metrics"), name));
}

static bool has_param(const json_t *record, const char *name, const char *value)
{
    const char *text = json_text_at(json_object_get(record, "params"), name);
    return text && fnmatch(value, text, 0) == 0;
}

static void print_groups(const json_t *record, FILE *output)
{
    static const char *const COLUMNS[] = {"utilization", "waiting_s", "steps_lost", "bytes_sent", "bytes_received"};
    struct text_table table = {.columns = 1 + COUNT_OF(COLUMNS)};
    struct arena arena = {0};
    size_t count = 0;
    const char *name;
    json_t *value;
    json_object_foreach (json_object_get(record, "metrics"), name, value) {
        if (fnmatch("group_*_bytes_sent", name, 0) != 0 || ++count > GROUPS_MAX)
            continue;
        if (count == 1)
            text_table_add(&table, "host group");
        for (size_t i = 0; count == 1 && i < COUNT_OF(COLUMNS); i++)
            text_table_add(&table, "%s", COLUMNS[i]);
        const char *group = name + strlen("group_");
        int length = (int)(strlen(group) - strlen("_bytes_sent"));
        text_table_add(&table, "%.*s", length, group);
        for (size_t i = 0; i < COUNT_OF(COLUMNS); i++) {
            struct short_text figure =
                record_format_metric(record, arena_print(&arena, "group_%.*s_%s", length, group, COLUMNS[i]));
            text_table_add(&table, "%s", *figure.text ? figure.text : "-");
        }
    }
    if (count) {
        fputc('\n', output);
        text_table_print(&table, output, "  ");
    }
    if (count > GROUPS_MAX)
        fprintf(output, "  and %zu more, which --json lists\n", count - GROUPS_MAX);
    arena_free(&arena);
}

// What relieves the resource that was full, or NULL if none was.
static const char *remedy_for_bottleneck(const json_t *record)
{
    static const char *const REMEDIES[][2] = {
        {"*TCP window*", "more connections between two peers, or a larger tcp_window"},
        {"packet loss*", "more connections between two peers, or a path with less loss"},
        {"slow start*", "larger messages, or a shorter round trip"},
        {"*uplink*", "a faster uplink there, or sending less"},
        {"*downlink*", "a faster downlink there, or sending less"},
        {"the link*", "more bandwidth on that link, or fewer peers on its far side"},
        {"the path*", "a faster path between those two, or sending less"},
        {"the first I/O*", "fewer and larger messages, or a faster core"},
        {"*I/O thread*", "more I/O threads, or faster cores"},
        {"*socket*", "more connections between two peers"},
        {"*", "more or faster processors there"},
    };
    const char *bottleneck = json_text_at(record, "bottleneck");
    for (size_t i = 0; bottleneck && metric(record, "bottleneck_share") >= SATURATED_SHARE && i < COUNT_OF(REMEDIES);
         i++)
        if (fnmatch(REMEDIES[i][0], bottleneck, 0) == 0)
            return REMEDIES[i][1];
    return NULL;
}

static const char *remedy_for_allreduce(const json_t *record)
{
    if (has_param(record, "connections_per_peer", "1") && json_text_at(record, "bottleneck") &&
        fnmatch("*TCP window*", json_text_at(record, "bottleneck"), 0) == 0)
        return "more than one connection between two peers (connections_per_peer = \"auto\", without stock)";
    if (has_param(record, "compression", "none"))
        return "sending less, with compression = \"float16\" or an 8-bit codec";
    if (remedy_for_bottleneck(record))
        return remedy_for_bottleneck(record);
    return "more compute between two all-reduces, or computing during them (overlap, or streaming_diloco)";
}

static const char *remedy_for_matchmaking(const json_t *record)
{
    const json_t *target = json_object_get(json_object_get(record, "params"), "target_group_size");
    if (metric(record, "mean_group_size") < 0.95 * json_number_value(target))
        return "a smaller target_group_size or a shorter min_matchmaking_time, since groups wait for peers that do not "
               "come";
    return "peers that are ready at the same time, since a group waits for its slowest: give slow hosts less to "
           "compute";
}

// Returns what would help most.
static const char *print_time_shares(const json_t *record, FILE *output)
{
    const struct {
        const char *metric, *activity, *remedy;
    } SHARES[] = {
        {"utilization", "computing"},
        {"matchmaking_share", "waiting for a group", remedy_for_matchmaking(record)},
        {"allreduce_share", "in all-reduces", remedy_for_allreduce(record)},
        {"download_share", "downloading the state", "machines that stay longer, or faster links for those that join"},
        {"lost_share", "in steps that failed", "removing the cause of the failed steps, which the warnings name"},
    };
    size_t largest = 1, printed = 0;
    fprintf(output, "Where the time went:");
    for (size_t i = 0; i < COUNT_OF(SHARES); i++) {
        double share = metric(record, SHARES[i].metric);
        if (share >= NOTABLE_SHARE)
            fprintf(output, "%s %.0f%% %s", printed++ ? "," : "", 100 * share, SHARES[i].activity);
        largest = i > 0 && share > metric(record, SHARES[largest].metric) ? i : largest;
    }
    fprintf(output, ".\n");
    return metric(record, "utilization") > 1 - SMALL_LOSS_SHARE ? "faster or more machines, since they hardly wait"
                                                                : SHARES[largest].remedy;
}

void advice_print(const json_t *record, FILE *output)
{
    const char *bottleneck = json_text_at(record, "bottleneck"), *remedy = remedy_for_bottleneck(record);
    print_groups(record, output);
    if (json_object_get(json_object_get(record, "metrics"), "allreduce_share")) {
        fputc('\n', output);
        remedy = print_time_shares(record, output);
    } else if (remedy) {
        fprintf(output, "\nWhere the time went: mostly into %s.\n", bottleneck);
    } else if (bottleneck) {
        fprintf(output, "\nWhere the time went: mostly into round trips and waits, since nothing was full for long.\n");
        remedy = "shorter round trips, or more work at once";
    }
    if (metric(record, "split_steps") > 0 || metric(record, "forked_syncs") > 0)
        remedy = "keeping the swarm together, since the work of a part that splits off is lost";
    if (remedy)
        fprintf(output, "What would help most: %s.\n", remedy);
    if (metric(record, "traffic_cost") > metric(record, "compute_cost"))
        fprintf(output, "Traffic is %.0f%% of the cost: send less, or less often, or keep the peers in one region.\n",
                100 * metric(record, "traffic_cost") / metric(record, "cost"));
}

#include "scenarios/runner/trace.h"

#include "base/files.h"
#include "base/table.h"
#include "scenarios/runner/run.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

// Without --trace_peers, a larger run traces only its first and last peers, to which the workloads give special roles.
#define DEFAULT_PEERS_MAX 64
#define FLUSH_BYTES (256 * KIB)
#define ROWS_PER_PEER 1024

// One peer's track. Slices in a row must not overlap, so a peer has as many rows as it has concurrent calls.
struct track {
    ARRAY(int64_t) row_ends_ns;
    bool named;
};

struct trace {
    struct run *run;
    int descriptor, error_number;
    int64_t origin_ns;
    struct peer_set chosen;
    struct table chosen_ids; // of struct peer_id
    struct track *tracks;    // by peer
    struct buffer pending;
};

static bool choose_peers(struct peer_set *set, const struct scenario *scenario, const char *list, struct error *error)
{
    uint32_t count = scenario->peer_count, half = MIN(DEFAULT_PEERS_MAX / 2, count);
    if (list)
        return peer_set_parse(set, list, count, error) || FAIL_WITHIN(error, "--trace_peers");
    peer_set_add(set, 0, half);
    peer_set_add(set, count - half, count);
    return true;
}

bool trace_create_file(const struct scenario *scenario, const char *path, const char *peers, struct error *error)
{
    struct peer_set chosen = {0};
    bool valid = choose_peers(&chosen, scenario, peers, error);
    peer_set_free(&chosen);
    if (!valid)
        return false;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    valid = (descriptor >= 0 && write_fully(descriptor, span_of_text("{\"traceEvents\":[\n"))) ||
            FAIL(error, "cannot write the trace %s: %s", path, strerror(errno));
    if (descriptor >= 0)
        close(descriptor);
    return valid;
}

// The buffer holds only whole events, because another process may append to the same file.
static void write_pending(struct trace *trace)
{
    if (!trace->error_number && !write_fully(trace->descriptor, buffer_span(&trace->pending)))
        trace->error_number = errno;
    trace->pending.size = 0;
}

static void begin_event(struct trace *trace, const char *phase, const char *name, uint32_t peer, size_t row,
                        int64_t time_ns)
{
    time_ns -= trace->origin_ns;
    // Perfetto treats pid 0 and tid 0 specially, so the ids start at 1.
    buffer_print(&trace->pending, "{\"ph\":\"%s\",\"name\":", phase);
    toml_write_text(&trace->pending, span_of_text(name)); // a TOML string is also valid JSON
    buffer_print(&trace->pending, ",\"pid\":%u,\"tid\":%zu,\"ts\":%" PRId64 ".%03" PRId64, peer + 1,
                 ((size_t)peer + 1) * ROWS_PER_PEER + row, time_ns / NS_PER_US, time_ns % NS_PER_US);
}

static size_t take_row(struct trace *trace, uint32_t peer, int64_t started_ns, int64_t ended_ns)
{
    struct track *track = &trace->tracks[peer];
    if (!track->named) {
        const char *group = topology_group_of(&trace->run->scenario->topology, peer)->name;
        char name[128];
        snprintf(name, sizeof name, group ? "peer %u (%.64s)" : "peer %u", peer, group);
        begin_event(trace, "M", "process_name", peer, 0, trace->origin_ns);
        buffer_print(&trace->pending, ",\"args\":{\"name\":");
        toml_write_text(&trace->pending, span_of_text(name));
        buffer_print(&trace->pending, "}},\n");
        track->named = true;
    }
    size_t row = 0;
    while (row < track->row_ends_ns.count && track->row_ends_ns.items[row] >= started_ns && row + 1 < ROWS_PER_PEER)
        row++;
    if (row == track->row_ends_ns.count)
        (void)ARRAY_APPEND(track->row_ends_ns);
    track->row_ends_ns.items[row] = ended_ns;
    return row;
}

static bool is_id(const void *item, const void *id)
{
    return peer_id_equal(item, id);
}

static bool is_chosen(const struct trace *trace, const struct peer_id *id)
{
    return table_find(&trace->chosen_ids, peer_id_hash(0, id), is_id, id);
}

static void record(void *context, const struct activity *activity)
{
    struct trace *trace = context;
    uint32_t peer = activity->peer_number;
    if (!peer_set_has(&trace->chosen, peer))
        return;
    int64_t duration_ns = MAX(activity->ended_ns - activity->started_ns, 1);
    size_t row = take_row(trace, peer, activity->started_ns, activity->started_ns + duration_ns);
    begin_event(trace, "X", activity->name, peer, row, activity->started_ns);
    buffer_print(&trace->pending, ",\"dur\":%" PRId64 ".%03" PRId64 ",\"cat\":\"%s\",\"args\":{\"failure\":\"%s\"}},\n",
                 duration_ns / NS_PER_US, duration_ns % NS_PER_US,
                 !activity->remote   ? "job"
                 : activity->inbound ? "serve"
                                     : "call",
                 failure_name(activity->failure));
    // The forked process of an isolated first peer never learns its callers' ids, so it draws every arrow.
    if (activity->remote && activity->link_id &&
        (is_chosen(trace, activity->remote) || (trace->run->env->is_forked && !run_is_rank_zero(trace->run)))) {
        begin_event(trace, activity->inbound ? "f" : "s", "call", peer, row, activity->started_ns);
        buffer_print(&trace->pending, ",\"cat\":\"call\",\"id\":\"0x%" PRIx64 "\",\"bp\":\"e\"},\n", activity->link_id);
    }
    if (trace->pending.size >= FLUSH_BYTES)
        write_pending(trace);
}

struct trace *trace_open(struct run *run, struct error *error)
{
    int descriptor = open(run->options.trace_path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (descriptor < 0) {
        error_set(error, "cannot write the trace %s: %s", run->options.trace_path, strerror(errno));
        return NULL;
    }
    struct trace *trace = NEW(struct trace);
    *trace = (struct trace){.run = run, .descriptor = descriptor, .origin_ns = run->env->opened_ns};
    trace->tracks = NEW_ARRAY(struct track, run->scenario->peer_count);
    // Trace_create_file has validated the list.
    choose_peers(&trace->chosen, run->scenario, run->options.trace_peers, error);
    if (!run->options.trace_peers && run->scenario->peer_count > DEFAULT_PEERS_MAX && run_is_rank_zero(run))
        run_warn(run, "the trace shows the first and the last %d peers; choose others with --trace_peers 0-9,100",
                 DEFAULT_PEERS_MAX / 2);
    run->env->thread_context->observe = record;
    run->env->thread_context->observer_context = trace;
    return trace;
}

void trace_register_peer(struct trace *trace, uint32_t peer, const struct peer_id *id)
{
    if (trace && peer_set_has(&trace->chosen, peer) && !is_chosen(trace, id))
        table_add(&trace->chosen_ids, peer_id_hash(0, id), duplicate(id, sizeof *id));
}

void trace_mark(struct trace *trace, uint32_t peer, const char *what)
{
    if (!trace || !peer_set_has(&trace->chosen, peer))
        return;
    int64_t now_ns = run_now_ns(trace->run);
    begin_event(trace, "i", what, peer, take_row(trace, peer, now_ns, now_ns), now_ns);
    buffer_print(&trace->pending, ",\"cat\":\"fault\",\"s\":\"p\"},\n");
}

void trace_flush(struct trace *trace)
{
    if (!trace)
        return;
    trace->run->env->thread_context->observe = NULL;
    write_pending(trace);
}

bool trace_close(struct trace *trace, struct error *error)
{
    if (!trace)
        return true;
    if (run_is_rank_zero(trace->run) || !trace->run->env->is_forked) {
        begin_event(trace, "M", "process_sort_index", 0, 0, trace->origin_ns); // the one event without a comma
        buffer_print(&trace->pending, ",\"args\":{\"sort_index\":0}}\n]}\n");
    }
    trace_flush(trace);
    close(trace->descriptor);
    bool written = !trace->error_number || FAIL(error, "cannot write the trace %s: %s", trace->run->options.trace_path,
                                                strerror(trace->error_number));
    TABLE_EACH (id, &trace->chosen_ids, struct peer_id)
        free(id);
    for (uint32_t peer = 0; peer < trace->run->scenario->peer_count; peer++)
        free(trace->tracks[peer].row_ends_ns.items);
    table_free(&trace->chosen_ids);
    peer_set_free(&trace->chosen);
    buffer_free(&trace->pending);
    free(trace->tracks);
    free(trace);
    return written;
}

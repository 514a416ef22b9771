#include "scenarios/runner/trace.h"

#include "base/files.h"
#include "base/table.h"
#include "base/text.h"
#include "scenarios/runner/run.h"
#include "scenarios/runner/trace_budget.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

// Without --trace_peers, a larger run has the calls and jobs of only its first and last peers, to which the workloads
// give special roles.
#define DEFAULT_PEERS_MAX 64
#define FLUSH_BYTES (256 * KIB)
#define ROWS_PER_PEER 1024
// For the file's opening and end, and a note for each kind of event.
#define RESERVED_BYTES (1024 + 320 * TRACE_KINDS_MAX)
// Steps, phases, faults and names outline the run, so they are cut long after the calls and jobs.
#define OUTLINE_WEIGHT 16

enum row {
    ROW_STEPS,
    ROW_PHASES,
    ROW_FIRST_CALL,
};

// One peer's track. Slices in a row must not overlap, so a peer has as many rows as it has concurrent calls.
struct track {
    ARRAY(int64_t) row_ends_ns; // from ROW_FIRST_CALL on
    int64_t activity_ended_ns, step_started_ns;
    uint64_t steps;
    bool is_named, has_activity, is_in_step;
};

struct trace {
    struct run *run;
    int descriptor, error_number;
    int64_t origin_ns;
    struct peer_set chosen;
    struct table chosen_ids; // of struct peer_id
    struct track *tracks;    // by peer
    struct buffer pending;   // the event that is being composed; without a limit, also those that are not written yet
    bool is_limited, is_flushed;
    struct trace_budget budget;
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

// The text must be whole events, because another process may append to the same file.
static void write_events(struct trace *trace, struct buffer *text)
{
    if (!trace->error_number && !write_fully(trace->descriptor, buffer_span(text)))
        trace->error_number = errno;
    text->size = 0;
}

// Passes on the event that has been composed.
static void submit(struct trace *trace, const char *kind, unsigned weight)
{
    if (trace->is_limited) {
        trace_budget_add(&trace->budget, trace_budget_kind(&trace->budget, kind, weight), run_now_ns(trace->run),
                         buffer_span(&trace->pending));
        trace->pending.size = 0;
    } else if (trace->pending.size >= FLUSH_BYTES) {
        write_events(trace, &trace->pending);
    }
}

// The run's own track comes after the peers' in number.
static uint32_t run_track(const struct trace *trace)
{
    return trace->run->scenario->peer_count;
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

static void begin_slice(struct trace *trace, const char *category, const char *name, uint32_t peer, size_t row,
                        int64_t started_ns, int64_t duration_ns)
{
    begin_event(trace, "X", name, peer, row, started_ns);
    buffer_print(&trace->pending, ",\"dur\":%" PRId64 ".%03" PRId64 ",\"cat\":\"%s\"", duration_ns / NS_PER_US,
                 duration_ns % NS_PER_US, category);
}

// `what` is "process_name" for a track, or "thread_name" for a row.
static void add_name(struct trace *trace, const char *what, uint32_t peer, size_t row, const char *name)
{
    begin_event(trace, "M", what, peer, row, trace->origin_ns);
    buffer_print(&trace->pending, ",\"args\":{\"name\":");
    toml_write_text(&trace->pending, span_of_text(name));
    buffer_print(&trace->pending, "}},\n");
    submit(trace, "names of tracks", OUTLINE_WEIGHT);
}

static struct track *named_track(struct trace *trace, uint32_t peer)
{
    struct track *track = &trace->tracks[peer];
    if (!track->is_named) {
        const char *group = topology_group_of(&trace->run->scenario->topology, peer)->name;
        char name[128];
        snprintf(name, sizeof name, group ? "peer %u (%.64s)" : "peer %u", peer, group);
        add_name(trace, "process_name", peer, 0, name);
        track->is_named = true;
    }
    return track;
}

static size_t take_row(struct trace *trace, uint32_t peer, int64_t started_ns, int64_t ended_ns)
{
    struct track *track = named_track(trace, peer);
    size_t row = 0;
    while (row < track->row_ends_ns.count && track->row_ends_ns.items[row] >= started_ns &&
           ROW_FIRST_CALL + row + 1 < ROWS_PER_PEER)
        row++;
    if (row == track->row_ends_ns.count)
        (void)ARRAY_APPEND(track->row_ends_ns);
    track->row_ends_ns.items[row] = ended_ns;
    return ROW_FIRST_CALL + row;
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
    // Failures are a kind of their own, so that they outlast the many calls that went well.
    const char *kind = activity->failure == FAILURE_NONE ? activity->name : "failures";
    if (trace_budget_kind(&trace->budget, kind, 1)->left_out) {
        submit(trace, kind, 1); // which only counts it
        return;
    }
    int64_t duration_ns = MAX(activity->ended_ns - activity->started_ns, 1);
    size_t row = take_row(trace, peer, activity->started_ns, activity->started_ns + duration_ns);
    const char *category = !activity->remote ? "job" : activity->inbound ? "serve" : "call";
    begin_slice(trace, category, activity->name, peer, row, activity->started_ns, duration_ns);
    buffer_print(&trace->pending, ",\"args\":{\"failure\":\"%s\"}},\n", failure_name(activity->failure));
    // The forked process of an isolated first peer never learns its callers' ids, so it draws every arrow.
    if (activity->remote && activity->link_id &&
        (is_chosen(trace, activity->remote) || (trace->run->env->is_forked && !run_is_rank_zero(trace->run)))) {
        begin_event(trace, activity->inbound ? "f" : "s", "call", peer, row, activity->started_ns);
        buffer_print(&trace->pending, ",\"cat\":\"call\",\"id\":\"0x%" PRIx64 "\",\"bp\":\"e\"},\n", activity->link_id);
    }
    submit(trace, kind, 1);
}

// A note is an instant event across all tracks. It is outside the budget.
static void add_note(struct trace *trace, int64_t time_ns, const char *text)
{
    begin_event(trace, "i", text, run_track(trace), ROW_STEPS, time_ns);
    buffer_print(&trace->pending, ",\"cat\":\"left out\",\"s\":\"g\"},\n");
    write_events(trace, &trace->pending);
}

static void begin_run_track(struct trace *trace)
{
    struct run *run = trace->run;
    add_name(trace, "process_name", run_track(trace), 0, "run");
    add_name(trace, "thread_name", run_track(trace), ROW_PHASES, "phases");
    if (run->options.trace_peers || run->scenario->peer_count <= DEFAULT_PEERS_MAX)
        return;
    char note[160];
    snprintf(
        note, sizeof note,
        "the trace has the calls and jobs of the first and the last %d peers; choose others with --trace_peers 0-9,100",
        DEFAULT_PEERS_MAX / 2);
    add_note(trace, trace->origin_ns, note);
    if (run_is_rank_zero(run))
        run_warn(run, "%s", note);
}

// A forked process appends to its parent's file.
static bool owns_file(const struct trace *trace)
{
    return run_is_rank_zero(trace->run) || !trace->run->env->is_forked;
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
    trace->is_limited = isfinite(run->options.trace_bytes);
    if (trace->is_limited)
        trace->budget.most_bytes = (size_t)run->options.trace_bytes / (run->env->is_forked ? 2 : 1) - RESERVED_BYTES;
    if (owns_file(trace))
        begin_run_track(trace);
    run->env->thread_context->observe = record;
    run->env->thread_context->observer_context = trace;
    return trace;
}

void trace_register_peer(struct trace *trace, uint32_t peer, const struct peer_id *id)
{
    if (trace && peer_set_has(&trace->chosen, peer) && !is_chosen(trace, id))
        table_add(&trace->chosen_ids, peer_id_hash(0, id), duplicate(id, sizeof *id));
}

static bool has_outline(const struct trace *trace, uint32_t peer)
{
    return trace && !trace->is_flushed && (!trace->run->options.trace_peers || peer_set_has(&trace->chosen, peer));
}

void trace_mark(struct trace *trace, uint32_t peer, const char *what)
{
    if (!has_outline(trace, peer))
        return;
    int64_t now_ns = run_now_ns(trace->run);
    begin_event(trace, "i", what, peer, take_row(trace, peer, now_ns, now_ns), now_ns);
    buffer_print(&trace->pending, ",\"cat\":\"fault\",\"s\":\"p\"},\n");
    submit(trace, "faults", OUTLINE_WEIGHT);
}

// A step begins with computing or matchmaking, and ends with the first activity that is neither.
static void follow_step(struct trace *trace, uint32_t peer, enum peer_activity activity, int64_t ended_ns)
{
    struct track *track = &trace->tracks[peer];
    bool goes_on = activity == ACTIVITY_COMPUTE || activity == ACTIVITY_MATCHMAKING;
    if (goes_on && !track->is_in_step)
        track->step_started_ns = track->activity_ended_ns;
    if (!goes_on && track->is_in_step) {
        char name[32];
        struct span ending = text_choice_at(ACTIVITY_NAMES, activity);
        snprintf(name, sizeof name, "step %" PRIu64, ++track->steps);
        begin_slice(trace, "step", name, peer, ROW_STEPS, track->step_started_ns,
                    (activity == ACTIVITY_DOWN ? track->activity_ended_ns : ended_ns) - track->step_started_ns);
        buffer_print(&trace->pending, ",\"args\":{\"ending\":\"%.*s\"}},\n", (int)ending.size, ending.data);
        submit(trace, "steps", OUTLINE_WEIGHT);
    }
    track->is_in_step = goes_on;
}

// `names` is "a|b|c".
static void add_phase(struct trace *trace, uint32_t peer, const char *names, int phase, int64_t started_ns,
                      int64_t ended_ns)
{
    if (ended_ns <= started_ns)
        return;
    char name[64];
    struct span text = text_choice_at(names, phase);
    snprintf(name, sizeof name, "%.*s", (int)text.size, text.data);
    begin_slice(trace, "phase", name, peer, ROW_PHASES, started_ns, ended_ns - started_ns);
    buffer_print(&trace->pending, "},\n");
    submit(trace, peer == run_track(trace) ? "phases of the run" : "phases", OUTLINE_WEIGHT);
}

void trace_add_activity(struct trace *trace, uint32_t peer, enum peer_activity activity, int64_t ended_ns)
{
    if (!has_outline(trace, peer))
        return;
    struct track *track = named_track(trace, peer);
    if (!track->has_activity) {
        add_name(trace, "thread_name", peer, ROW_STEPS, "steps");
        add_name(trace, "thread_name", peer, ROW_PHASES, "phases");
        track->has_activity = true;
        track->activity_ended_ns = MAX(ended_ns, trace->origin_ns);
    }
    ended_ns = MAX(ended_ns, track->activity_ended_ns);
    follow_step(trace, peer, activity, ended_ns);
    if (activity != ACTIVITY_IDLE)
        add_phase(trace, peer, ACTIVITY_NAMES, (int)activity, track->activity_ended_ns, ended_ns);
    track->activity_ended_ns = ended_ns;
}

void trace_end_phase(struct trace *trace)
{
    if (!trace || trace->is_flushed || !owns_file(trace))
        return;
    struct run *run = trace->run;
    add_phase(trace, run_track(trace), run->scenario->workload->phases, run->phase,
              MAX(run->phase_started_ns, trace->origin_ns), run_now_ns(run));
}

static void report_left_out(struct trace *trace)
{
    const struct trace_kind *most = NULL;
    uint64_t total = 0;
    for (size_t i = 0; i < trace->budget.kinds.count; i++) {
        const struct trace_kind *kind = &trace->budget.kinds.items[i];
        if (!kind->left_out)
            continue;
        char note[192];
        snprintf(note, sizeof note, "left out from here on: %s of \"%s\"; --trace_size unlimited keeps them",
                 unit_format(UNIT_COUNT, (double)kind->left_out).text, kind->name);
        add_note(trace, kind->cut_ns, note);
        total += kind->left_out;
        most = most && most->left_out >= kind->left_out ? most : kind;
    }
    if (most)
        run_warn(trace->run,
                 "to stay under %g MB, the trace leaves out %s events%s, above all \"%s\" after %s; --trace_size "
                 "unlimited keeps them, and --trace_peers 0-3 makes room",
                 trace->run->options.trace_bytes / 1e6, unit_format(UNIT_COUNT, (double)total).text,
                 owns_file(trace) ? "" : " of peer 0", most->name,
                 unit_format(UNIT_SECONDS, to_seconds(most->cut_ns - trace->origin_ns)).text);
}

void trace_flush(struct trace *trace)
{
    if (!trace || trace->is_flushed)
        return;
    trace_end_phase(trace);
    trace->is_flushed = true;
    trace->run->env->thread_context->observe = NULL;
    write_events(trace, &trace->pending);
    for (size_t i = 0; i < trace->budget.kinds.count; i++)
        write_events(trace, &trace->budget.kinds.items[i].text);
    report_left_out(trace);
}

bool trace_close(struct trace *trace, struct error *error)
{
    if (!trace)
        return true;
    trace_flush(trace);
    if (owns_file(trace)) {
        // The one event without a comma.
        begin_event(trace, "M", "process_sort_index", run_track(trace), 0, trace->origin_ns);
        buffer_print(&trace->pending, ",\"args\":{\"sort_index\":-1}}\n]}\n");
        write_events(trace, &trace->pending);
    }
    if (close(trace->descriptor) != 0 && !trace->error_number)
        trace->error_number = errno;
    bool written = !trace->error_number || FAIL(error, "cannot write the trace %s: %s", trace->run->options.trace_path,
                                                strerror(trace->error_number));
    trace_budget_free(&trace->budget);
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

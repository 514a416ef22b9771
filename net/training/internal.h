// The state that diloco.c and sync.c share. It is private to this folder.
#pragma once

#include "net/training/lineage.h"
#include "net/training/outer_state.h"

// A sync or a download, from its start until its outcome has been worked into the model.
struct sync {
    struct exchange exchange;
    double weight;
    int64_t deadline_ns, download_began_ns;
    unsigned step_count;
    double wanted_priority; // above 0, its group has had a better state, which has this priority
    bool is_running, is_cancelled;
    bool may_step_again; // after a download that finds nothing
    bool has_captured, has_downloaded;
    struct diloco_report report;
    struct buffer cause, plan;
};

struct diloco {
    struct world *world;
    struct diloco_options options;
    struct settings_text settings;
    struct outer_state state;
    struct averager *averager;
    struct diloco_progress progress;
    struct sync sync;
    unsigned missed_in_a_row; // syncs that have ended in a download
    bool has_had_company;     // it has been in a group, or has downloaded a trained state

    // These belong to diloco.c.
    enum {
        OPERATION_NONE,
        OPERATION_START,
        OPERATION_ADVANCE,
        OPERATION_FINISH,
        OPERATION_SAVE,
        OPERATION_LOAD,
    } operation;
    diloco_done_fn *done;
    void *context;
    struct diloco_checkpoint *checkpoint;
    struct pass pass;
    bool is_passing;
    bool has_begun;          // the operation has started its sync, download or pass
    bool is_catching_up;     // its first sync after a download has yet to begin
    bool has_tried_download; // since its last sync
    int64_t resumed_ns;      // when the last operation ended
    int64_t trained_ns;      // between operations, since the last sync began
    uint64_t timed_steps;    // in that time
    struct diloco_report report;
    struct buffer cause, plan;
    struct error failure; // empty unless it is broken
    void (*closed)(void *context);
    void *closer;
    bool is_closing;
};

// sync.c. Both end with progress.pending set, and a call of diloco_proceed. The first needs a captured fragment.
void sync_start(struct diloco *diloco, double weight, int64_t timeout_ns);
void sync_download(struct diloco *diloco);
// Tells the averager which state this is. It must be locked.
void sync_publish(struct diloco *diloco);

// diloco.c. Takes the operation's next action.
void diloco_proceed(struct diloco *diloco);

static inline unsigned fragment_of(const struct diloco *diloco, uint64_t revision)
{
    return (unsigned)(revision % diloco->options.fragment_count);
}

#include "scenarios/runner/progress.h"

#include "base/machine.h"
#include "base/memory.h"
#include "base/units.h"

#include <stdio.h>

#define SHOW_AFTER_NS (500 * NS_PER_MS)
#define REDRAW_NS (200 * NS_PER_MS)
#define BAR "===================="

void progress_begin(struct progress *progress, struct span label, uint64_t total, const char *items)
{
    progress_hide(progress);
    *progress = (struct progress){.label = label, .items = items, .total = total, .started_ns = machine_monotonic_ns()};
}

void progress_draw(struct progress *progress)
{
    int64_t now_ns = machine_monotonic_ns();
    if (progress->total == 0 || now_ns - progress->started_ns < SHOW_AFTER_NS ||
        now_ns - progress->drawn_ns < REDRAW_NS)
        return;
    progress->drawn_ns = now_ns;
    progress->visible = true;
    double done = (double)MIN(progress->done, progress->total), total = (double)progress->total;
    double elapsed_s = to_seconds(now_ns - progress->started_ns);
    int width = (int)strlen(BAR);
    // Line wrapping is turned off while drawing, so that a narrow terminal truncates the line instead of scrolling.
    fprintf(stderr, "\r\033[?7l%.*s [%-*.*s] %3.0f%%  %s %s/s  %s left\033[K\033[?7h", (int)progress->label.size,
            progress->label.data, width, (int)(width * done / total), BAR, 100 * done / total,
            unit_format(UNIT_NUMBER, done / elapsed_s).text, progress->items,
            done > 0 ? unit_format(UNIT_SECONDS, MAX(elapsed_s * (total - done) / done, 1)).text : "?");
}

void progress_hide(struct progress *progress)
{
    if (progress->visible)
        fputs("\r\033[K", stderr);
    progress->visible = false;
}

// Draws a chart as inline SVG. Its colours come from the page's style sheet.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/units.h"

#define PLOT_COLOURS 8

struct axis {
    const char *title;
    enum unit unit;
    bool logarithmic;          // applied only if the values are positive and far apart
    ARRAY(const char *) names; // for an axis of categories, which are at 0, 1, ...
};

struct point {
    double x, y;
    const char *tooltip; // optional
};

struct curve {
    const char *name;
    bool has_line, has_marks;
    bool is_bad;  // drawn in the colour of failures
    bool is_bars; // each pair of points is the two ends of a bar
    ARRAY(struct point) points;
};

// Set the title and the axes, and zero the rest. Strings must outlive the plot; they may be allocated in its arena.
struct plot {
    const char *title;
    struct axis x, y;
    bool has_diagonal; // draws the line x = y
    ARRAY(struct curve) curves;
    struct arena arena;
};

// Returns the curve of that name, adding it if need be. The pointer is valid until another curve is added.
struct curve *plot_curve(struct plot *plot, const char *name);
// Appends a <figure>, unless the plot has no points, and frees the plot.
void plot_finish(struct plot *plot, struct buffer *html);

void html_append_text(struct buffer *html, const char *text);

#include "results/plot.h"

#include <math.h>
#include <stdlib.h>

#define WIDTH 560
#define HEIGHT 330
#define LEFT 98
#define RIGHT (WIDTH - 34)
#define TOP 12
#define BOTTOM (HEIGHT - 48)
#define TICKS_WANTED 5
#define LOGARITHMIC_FROM_RATIO 20

// Maps values to pixels. On a logarithmic axis, `low`, `high` and `step` are logarithms to base 10.
struct scale {
    const struct axis *axis;
    bool logarithmic;
    double low, high, step;
    double low_pixel, high_pixel;
};

void html_append_text(struct buffer *html, const char *text)
{
    for (; text && *text; text++) {
        if (strchr("<>&\"'", *text))
            buffer_print(html, "&#%d;", *text);
        else
            buffer_append_byte(html, (uint8_t)*text);
    }
}

struct curve *plot_curve(struct plot *plot, const char *name)
{
    for (size_t i = 0; i < plot->curves.count; i++)
        if (strcmp(plot->curves.items[i].name, name) == 0)
            return &plot->curves.items[i];
    struct curve *curve = ARRAY_APPEND(plot->curves);
    *curve = (struct curve){.name = arena_print(&plot->arena, "%s", name)};
    return curve;
}

// Rounds a tick step up to 1, 2 or 5 times a power of ten, in the unit that the ticks will show.
static double round_step(enum unit unit, double step)
{
    double base = 1;
    while (unit == UNIT_BYTES && step * TICKS_WANTED >= base * 1024)
        base *= 1024;
    if (unit == UNIT_SECONDS && step >= 60)
        base = step >= 3600 ? 3600 : 60;
    double power = base * pow(10, floor(log10(step / base)));
    step = power * (step <= power ? 1 : step <= 2 * power ? 2 : step <= 5 * power ? 5 : 10);
    return unit == UNIT_COUNT ? MAX(step, 1) : step;
}

static struct scale fit_scale(const struct axis *axis, double least, double most, double low_pixel, double high_pixel)
{
    struct scale scale = {axis, .low_pixel = low_pixel, .high_pixel = high_pixel, .step = 1};
    if (axis->names.count) {
        scale.low = -0.5;
        scale.high = (double)axis->names.count - 0.5;
    } else if (axis->logarithmic && least > 0 && most >= LOGARITHMIC_FROM_RATIO * least) {
        scale.logarithmic = true;
        scale.low = floor(log10(least));
        scale.high = ceil(log10(most));
        scale.step = ceil((scale.high - scale.low) / (TICKS_WANTED + 1));
    } else {
        least = MIN(least, 0);
        most = most > least ? most : least + 1;
        scale.step = round_step(axis->unit, (most - least) / TICKS_WANTED);
        scale.low = floor(least / scale.step) * scale.step;
        scale.high = ceil(most / scale.step) * scale.step;
    }
    return scale;
}

static double pixel_at(const struct scale *scale, double place)
{
    return scale->low_pixel +
           (place - scale->low) / (scale->high - scale->low) * (scale->high_pixel - scale->low_pixel);
}

static double pixel_of(const struct scale *scale, double value)
{
    return pixel_at(scale, scale->logarithmic ? log10(value) : value);
}

static void draw_axis(struct buffer *html, const struct scale *scale, bool is_x)
{
    const struct axis *axis = scale->axis;
    double first = axis->names.count ? 0 : scale->low;
    for (int i = 0; first + i * scale->step <= scale->high + scale->step * 1e-6; i++) {
        double place = first + i * scale->step, pixel = pixel_at(scale, place);
        if (is_x)
            buffer_print(html, "<path class=rule d='M%.1f %dV%d'/><text x=%.1f y=%d text-anchor=middle>", pixel, TOP,
                         BOTTOM, pixel, BOTTOM + 17);
        else
            buffer_print(html, "<path class=rule d='M%d %.1fH%d'/><text x=%d y=%.1f text-anchor=end>", LEFT, pixel,
                         RIGHT, LEFT - 6, pixel + 4);
        html_append_text(html, axis->names.count
                                   ? axis->names.items[i]
                                   : unit_format(axis->unit, scale->logarithmic ? pow(10, place) : place).text);
        buffer_print(html, "</text>");
    }
    if (is_x)
        buffer_print(html, "<text class=title x=%d y=%d text-anchor=middle>", (LEFT + RIGHT) / 2, HEIGHT - 8);
    else
        buffer_print(html, "<text class=title transform='translate(13 %d) rotate(-90)' text-anchor=middle>",
                     (TOP + BOTTOM) / 2);
    html_append_text(html, axis->title);
    buffer_print(html, "%s</text>", scale->logarithmic ? " (logarithmic)" : "");
}

static size_t colour_of(const struct curve *curve, size_t index)
{
    return curve->is_bad ? PLOT_COLOURS - 1 : index % PLOT_COLOURS;
}

static void draw_curve(struct buffer *html, const struct curve *curve, size_t index, const struct scale *x,
                       const struct scale *y)
{
    const struct point *points = curve->points.items;
    buffer_print(html, "<g class=c%zu>", colour_of(curve, index));
    if (curve->has_line || curve->is_bars) {
        double bar_pixels = MAX(MIN(0.7 * fabs(pixel_of(y, 1) - pixel_of(y, 0)), 16), 1);
        buffer_print(html, "<path class=line stroke-width=%.1f d='", curve->is_bars ? bar_pixels : 2);
        for (size_t i = 0; i < curve->points.count; i++)
            buffer_print(html, "%c%.1f %.1f", i == 0 || (curve->is_bars && i % 2 == 0) ? 'M' : 'L',
                         pixel_of(x, points[i].x), pixel_of(y, points[i].y));
        buffer_print(html, "'/>");
    }
    for (size_t i = 0; i < curve->points.count && (curve->has_marks || curve->points.count == 1); i++) {
        buffer_print(html, "<circle r=3.5 cx=%.1f cy=%.1f><title>", pixel_of(x, points[i].x), pixel_of(y, points[i].y));
        html_append_text(html, points[i].tooltip ? points[i].tooltip : unit_format(y->axis->unit, points[i].y).text);
        buffer_print(html, "</title></circle>");
    }
    buffer_print(html, "</g>");
}

static void draw(const struct plot *plot, struct buffer *html)
{
    struct point least = {INFINITY, INFINITY}, most = {-INFINITY, -INFINITY};
    for (const struct curve *curve = plot->curves.items; curve < plot->curves.items + plot->curves.count; curve++) {
        for (const struct point *point = curve->points.items; point < curve->points.items + curve->points.count;
             point++) {
            least = (struct point){MIN(least.x, point->x), MIN(least.y, point->y)};
            most = (struct point){MAX(most.x, point->x), MAX(most.y, point->y)};
        }
    }
    if (!isfinite(most.x - least.x + most.y - least.y))
        return;
    if (plot->has_diagonal) {
        least.x = least.y = MIN(least.x, least.y);
        most.x = most.y = MAX(most.x, most.y);
    }
    struct scale x = fit_scale(&plot->x, least.x, most.x, LEFT, RIGHT),
                 y = fit_scale(&plot->y, least.y, most.y, BOTTOM, TOP);
    buffer_print(html, "<figure><figcaption>");
    html_append_text(html, plot->title);
    buffer_print(html, "</figcaption><svg role=img viewBox='0 0 %d %d'>", WIDTH, HEIGHT);
    draw_axis(html, &x, true);
    draw_axis(html, &y, false);
    if (plot->has_diagonal)
        buffer_print(html, "<path class=diagonal d='M%d %dL%d %d'/>", LEFT, BOTTOM, RIGHT, TOP);
    for (size_t i = 0; i < plot->curves.count; i++)
        draw_curve(html, &plot->curves.items[i], i, &x, &y);
    buffer_print(html, "</svg><ul>");
    for (size_t i = 0; i < plot->curves.count; i++) {
        if (plot->curves.items[i].points.count == 0)
            continue;
        buffer_print(html, "<li><i class=c%zu></i>", colour_of(&plot->curves.items[i], i));
        html_append_text(html, plot->curves.items[i].name);
    }
    buffer_print(html, "</ul></figure>\n");
}

void plot_finish(struct plot *plot, struct buffer *html)
{
    draw(plot, html);
    for (size_t i = 0; i < plot->curves.count; i++)
        free(plot->curves.items[i].points.items);
    free(plot->curves.items);
    free(plot->x.names.items);
    free(plot->y.names.items);
    arena_free(&plot->arena);
}

#include "sim/cubic.h"

#include "base/exact_math.h"
#include "base/memory.h"

// C and beta of the RFC, and the growth at which that beta is as fast as Reno.
#define SEGMENTS_PER_S3 0.4
#define KEPT_SHARE 0.7
#define RENO_GROWTH (3 * (1 - KEPT_SHARE) / (1 + KEPT_SHARE))
#define GROWTH_MAX 1.5
#define WINDOW_MIN 2
#define REMEMBERED_SHARE 0.75

double cubic_grow(struct cubic *cubic, double window, double round_trip_s)
{
    if (cubic->threshold == 0)
        return 2 * window;
    // The caller keeps the window in bytes, so it may come back a little below the threshold that it was set to.
    if (window + 1 < cubic->threshold)
        return MIN(2 * window, cubic->threshold);
    cubic->to_plateau_s -= round_trip_s;
    cubic->reno_window += RENO_GROWTH;
    double left_s = cubic->to_plateau_s, on_curve = cubic->plateau - SEGMENTS_PER_S3 * left_s * left_s * left_s;
    return MIN(MAX(MAX(on_curve, cubic->reno_window), window), GROWTH_MAX * window);
}

double cubic_back_off(struct cubic *cubic, double window)
{
    double reduced = MAX(KEPT_SHARE * window, WINDOW_MIN);
    // A flow that loses before it is back at its plateau makes room for others, which the RFC calls fast convergence.
    double plateau = window < cubic->plateau ? (1 + KEPT_SHARE) / 2 * window : window;
    double to_plateau_s = plateau > reduced ? exact_exp(exact_log((plateau - reduced) / SEGMENTS_PER_S3) / 3) : 0;
    *cubic = (struct cubic){reduced, plateau, to_plateau_s, reduced};
    return reduced;
}

void cubic_remember(struct cubic *cubic, double window)
{
    if (cubic->threshold > 0)
        cubic->threshold = MAX(cubic->threshold, REMEMBERED_SHARE * window);
}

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
// HyStart, as Linux has it: from this window on, slow start ends at a wait of an eighth of the round trip, within
// bounds.
#define HYSTART_WINDOW_MIN 16
#define HYSTART_ROUND_TRIP_SHARE 0.125
#define HYSTART_WAIT_MIN_S 0.004
#define HYSTART_WAIT_MAX_S 0.016
// Until its first loss, Linux lets a window grow by so much at least.
#define GROWTH_WITHOUT_LOSS 1.05

void cubic_watch_queue(struct cubic *cubic, double window, double round_trip_s, double wait_s)
{
    double most_s = MIN(MAX(HYSTART_ROUND_TRIP_SHARE * round_trip_s, HYSTART_WAIT_MIN_S), HYSTART_WAIT_MAX_S);
    if (cubic->threshold == 0 && window >= HYSTART_WINDOW_MIN && wait_s >= most_s)
        *cubic = (struct cubic){window, window, 0, window};
}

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
    double least = cubic->has_lost ? window : GROWTH_WITHOUT_LOSS * window;
    return MIN(MAX(MAX(on_curve, cubic->reno_window), least), GROWTH_MAX * window);
}

double cubic_back_off(struct cubic *cubic, double window)
{
    double reduced = MAX(KEPT_SHARE * window, WINDOW_MIN);
    // A flow that loses before it is back at its plateau makes room for others, which the RFC calls fast convergence.
    double plateau = window < cubic->plateau ? (1 + KEPT_SHARE) / 2 * window : window;
    double to_plateau_s = plateau > reduced ? exact_exp(exact_log((plateau - reduced) / SEGMENTS_PER_S3) / 3) : 0;
    *cubic = (struct cubic){reduced, plateau, to_plateau_s, reduced, true};
    return reduced;
}

void cubic_remember(struct cubic *cubic, double window)
{
    if (cubic->threshold > 0)
        cubic->threshold = MAX(cubic->threshold, REMEMBERED_SHARE * window);
}

#include "cli/real/survey/rate_fit.h"

#include <math.h>

// This share of a transfer is left to dialing and slow start.
#define WARM_SHARE 0.4

// TCP's counters stand still while a lost segment is sent again, and then jump. So readings lie on or below the true
// line, and the rate is the slope of the lowest line above them all: the chord that is highest at their middle.
double rate_fit(const struct reading *readings, size_t count)
{
    if (count < 2 || readings[count - 1].time_s <= readings[0].time_s)
        return 0;
    size_t first = 0;
    while (first + 2 < count && readings[first].time_s < WARM_SHARE * readings[count - 1].time_s)
        first++;
    double middle_s = (readings[first].time_s + readings[count - 1].time_s) / 2, highest = -INFINITY, slope = 0;
    for (const struct reading *early = readings + first; early->time_s < middle_s; early++)
        for (const struct reading *late = readings + count - 1; late->time_s >= middle_s; late--) {
            double chord = (late->bytes - early->bytes) / (late->time_s - early->time_s);
            double height = early->bytes + chord * (middle_s - early->time_s);
            slope = height > highest ? chord : slope;
            highest = fmax(highest, height);
        }
    // A process that was stalled towards the end has still shown what the path can carry.
    return 8 * fmax(slope, readings[count - 1].bytes / readings[count - 1].time_s);
}

// The congestion window of CUBIC (RFC 9438), advanced by one round trip at a time.
#pragma once

#include <stdbool.h>

// Zero-initialize it for a new connection. Windows are in segments.
struct cubic {
    double threshold;    // where slow start ends; 0 during the first
    double plateau;      // the window before the latest loss
    double to_plateau_s; // how long the curve still takes to get there; negative after that
    double reno_window;  // what Reno would have by now, which CUBIC never falls below
    bool has_lost;
};

// These two return the window of the next round trip.
double cubic_grow(struct cubic *cubic, double window, double round_trip_s);
double cubic_back_off(struct cubic *cubic, double window);
// Call it before an idle connection's window is reduced. Slow start then regains most of it (RFC 2861).
void cubic_remember(struct cubic *cubic, double window);
// Ends the first slow start if packets wait in a queue for `wait_s`, beyond the path's own round trip.
void cubic_watch_queue(struct cubic *cubic, double window, double round_trip_s, double wait_s);

// Predicts where hivemind's solver stops on its load-balancing program. That program often has many optima, and with
// large bandwidths the solver stops short of any, so only following its iteration gives a stock member's scores.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Takes three or more finite bandwidths, of which one at least is positive. Writes the scores before hivemind rounds
// them, and returns how far a stock member's may be from each. That is INFINITY if its solver may fail.
double stock_solver_predict(const double *bandwidths, size_t count, double *scores);

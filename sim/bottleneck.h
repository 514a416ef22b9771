// Finds a run's bottleneck: the link, TCP window or processor that was saturated for the largest share of the time.
#pragma once

#include "sim/simulation.h"

struct run;

void bottleneck_start_measuring(struct simulation *simulation);
void bottleneck_report(struct simulation *simulation, struct run *run);

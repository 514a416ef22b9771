// Makes the protocols' accounts of a failure short enough to read in a run's output.
#pragma once

#include "scenarios/runner/run.h"

// Appends the line with numbers in place of peer ids, and without the clauses that would make it too long.
void warning_shorten(const struct run *run, const char *line, struct buffer *text);

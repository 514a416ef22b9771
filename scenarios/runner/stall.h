// Diagnoses a stalled run by listing which peer waits for which.
#pragma once

#include "base/buffer.h"

struct run;

// Appends a line, starting with a line break, for each of the longest waits.
void stall_describe(struct run *run, struct buffer *text);

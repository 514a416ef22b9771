// Shrinks a failing scenario to a minimal one that still violates the same invariant.
#pragma once

#include "sim/explore/checked_run.h"

// `text` must be TOML with one key per line. Both `text` and `violation` are replaced by those of the smallest scenario
// found.
void shrink(struct buffer *text, struct violation *violation, unsigned limit_s);

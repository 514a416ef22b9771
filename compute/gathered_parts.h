// Parts that are gathered and not reduced (struct part_traits). parts.c calls these, on the host.
#pragma once

#include "compute/parts.h"

// Answers every contribution with all of them, joined in order. A bad one is marked and gets no answer, and the part
// stands in for it.
void gathered_part_join(const struct part *part, struct contribution *contributions, size_t count);
// Whether the tensor is one or more sound messages of the part's size.
bool gathered_part_accepts(const struct part *part, const struct tensor *tensor);

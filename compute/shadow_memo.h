// Remembers the latest reduction of a shadow part. The parts of a shadow tensor have the same probes as a rule, so the
// next reduction has the same inputs, and can share the answers. It ignores parts that have real values, and only for
// those may jobs use it from several threads.
#pragma once

#include "compute/parts.h"

// Zero-initialize it.
struct shadow_memo {
    size_t value_count, member_count;
    enum codec codec;
    float own_probes[SHADOW_PROBES];
    bool wants_mean, has_answers;
    struct contribution *inputs, *answers; // by member
};

// If the inputs are those of the last time, it replaces them by the answers, as a reduction does, and returns true.
// Otherwise it notes them; reduce them then, and call shadow_memo_keep. `member_count` must not change.
bool shadow_memo_recall(struct shadow_memo *memo, const struct part *part, struct contribution *contributions,
                        size_t member_count, bool wants_mean);
void shadow_memo_keep(struct shadow_memo *memo, const struct part *part, const struct contribution *answers,
                      bool is_mean);
void shadow_memo_free(struct shadow_memo *memo);

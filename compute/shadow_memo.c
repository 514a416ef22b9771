#include "compute/shadow_memo.h"

#include <stdlib.h>

static bool applies_to(const struct part *part)
{
    return part->shadow && !part->traits;
}

// The bits count, so that the answers are exactly those that a reduction would give.
static bool have_same_bits(const float *a, const float *b)
{
    return a && b && span_equal(span_of(a, SHADOW_PROBES * sizeof *a), span_of(b, SHADOW_PROBES * sizeof *b));
}

static bool is_same(const struct contribution *a, const struct contribution *b)
{
    const struct tensor *first = &a->tensor, *second = &b->tensor;
    if (a->weight != b->weight || a->is_own != b->is_own || first->codec != second->codec ||
        first->dtype != second->dtype)
        return false;
    return first->data == second->data || (first->data && second->data && tensor_count(first) == tensor_count(second) &&
                                           have_same_bits(payload_probes(first->data), payload_probes(second->data)));
}

static void assign(struct contribution *to, const struct contribution *from, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (to[i].tensor.data != from[i].tensor.data) {
            payload_release(to[i].tensor.data);
            if (from[i].tensor.data)
                payload_retain(from[i].tensor.data);
        }
        to[i] = from[i];
    }
}

bool shadow_memo_recall(struct shadow_memo *memo, const struct part *part, struct contribution *contributions,
                        size_t member_count, bool wants_mean)
{
    if (!applies_to(part))
        return false;
    if (!memo->inputs) {
        memo->member_count = member_count;
        memo->inputs = NEW_ARRAY(struct contribution, member_count);
        memo->answers = NEW_ARRAY(struct contribution, member_count);
    }
    memo->has_answers &= memo->value_count == part->count && memo->codec == part->codec &&
                         memo->wants_mean == wants_mean && have_same_bits(memo->own_probes, part_values(part));
    for (size_t i = 0; memo->has_answers && i < member_count; i++)
        memo->has_answers = is_same(&memo->inputs[i], &contributions[i]);
    assign(memo->inputs, contributions, member_count);
    if (memo->has_answers) {
        assign(contributions, memo->answers, member_count);
        return true;
    }
    memo->value_count = part->count;
    memo->codec = part->codec;
    memo->wants_mean = wants_mean;
    memcpy(memo->own_probes, part_values(part), sizeof memo->own_probes);
    return false;
}

void shadow_memo_keep(struct shadow_memo *memo, const struct part *part, const struct contribution *answers,
                      bool is_mean)
{
    if (!applies_to(part) || is_mean != memo->wants_mean)
        return;
    assign(memo->answers, answers, memo->member_count);
    memo->has_answers = true;
}

void shadow_memo_free(struct shadow_memo *memo)
{
    for (size_t i = 0; i < memo->member_count; i++) {
        payload_release(memo->inputs[i].tensor.data);
        payload_release(memo->answers[i].tensor.data);
    }
    free(memo->inputs);
    free(memo->answers);
}

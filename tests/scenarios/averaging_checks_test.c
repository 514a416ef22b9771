// Tests that the averaging workload's checks can fail.
#include "net/wire/pack.h"
#include "scenarios/workloads/averaging_outcomes.h"
#include "scenarios/workloads/averaging_values.h"

#include <criterion/criterion.h>

#define MEMBERS 3

// Member i is lost or stale if bit i is set.
struct step_case {
    enum step_status status;
    enum step_guarantee guarantee;
    unsigned lost, stale;
};

// Checks the step of member 0.
static bool passes(const struct model *model, struct step_case step, const struct value_sample *members, size_t count,
                   const struct value_sample *after)
{
    struct group_member group[MEMBERS];
    struct buffer data[MEMBERS] = {0};
    for (size_t i = 0; i < count; i++) {
        pack_binary(&data[i], span_of(&members[i], sizeof *members));
        group[i] = (struct group_member){.user_data = buffer_span(&data[i]),
                                         .loss = step.lost >> i & 1 ? "gone" : NULL,
                                         .is_stale = step.stale >> i & 1};
    }
    struct error error;
    bool holds =
        model_check_step(model, members, after,
                         &(struct step_report){step.status, "", group, count, .guarantee = step.guarantee}, &error);
    for (size_t i = 0; i < count; i++)
        buffer_free(&data[i]);
    return holds;
}

Test(averaging_checks, the_check_of_a_step_tells_right_values_from_wrong)
{
    const struct value_sample members[MEMBERS] = {{0, {1}}, {1, {2}}, {2, {6}}};
    const struct {
        struct step_case step;
        float value;
        bool is_right;
    } cases[] = {{{STEP_FULL}, 3, true},
                 {{STEP_FULL}, 1.5F, false},
                 {{STEP_FULL}, 1, false},
                 {{STEP_FULL, .stale = 1}, 4, true},
                 {{STEP_FULL, .stale = 1}, 3, false},
                 {{STEP_PARTIAL, .lost = 4}, 1.5F, true},
                 {{STEP_PARTIAL, .lost = 4}, 3, true},
                 {{STEP_PARTIAL, .lost = 4}, 1, true},
                 {{STEP_PARTIAL, .lost = 4}, 2.5F, false},
                 {{STEP_PARTIAL, .lost = 4}, NAN, false},
                 {{STEP_PARTIAL, GUARANTEE_ATOMIC, 4}, 1.5F, true},
                 {{STEP_PARTIAL, GUARANTEE_ATOMIC, 4}, 3, false},
                 {{STEP_PARTIAL, GUARANTEE_ATOMIC, 4}, 1, false},
                 {{STEP_FAILED}, 1, true},
                 {{STEP_FAILED}, 3, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cr_expect_eq(
            passes(&(struct model){0}, cases[i].step, members, MEMBERS, &(struct value_sample){0, {cases[i].value}}),
            cases[i].is_right, "case %zu", i);
}

// A pair is the hardest group, since its mean is nearest to each member's own values.
static void check_pair(const struct model *model, uint64_t seed, float scale)
{
    struct value_sample pair[2] = {0}, mean = {0};
    struct random random = random_stream(seed, "values", 0);
    for (size_t member = 0; member < 2; member++) {
        random_floats(&random, pair[member].values, SAMPLED_INDICES, scale);
        for (size_t i = 0; i < SAMPLED_INDICES; i++) {
            pair[member].values[i] = pair[member].values[model->shadow ? i % SHADOW_PROBES : i];
            mean.values[i] += pair[member].values[i] / 2;
        }
    }
    struct step_case full = {STEP_FULL};
    cr_assert(passes(model, full, pair, 2, &mean) && !passes(model, full, pair, 2, &pair[0]));
    mean.values[seed % SAMPLED_INDICES] = NAN;
    cr_assert_not(passes(model, full, pair, 2, &mean));
}

Test(averaging_checks, a_step_that_averages_nothing_or_leaves_a_nan_fails_under_every_codec)
{
    for (enum codec codec = 0; codec < CODEC_COUNT; codec++) {
        struct model model = {0};
        for (size_t i = 0; i < SAMPLED_INDICES; i++)
            model.sampled_codecs[i] = codec;
        for (uint64_t seed = 0; seed < 200; seed++) {
            model.shadow = seed % 2;
            check_pair(&model, seed, seed % 4 < 2 ? 2 : 0.2F);
        }
    }
}

struct told {
    struct step_case step;
    uint64_t values_digest;
    bool must_download;
};

static void tell(struct outcomes *outcomes, const char *step_name, size_t member, struct told told)
{
    struct group_member group[MEMBERS];
    for (size_t i = 0; i < MEMBERS; i++)
        group[i] = (struct group_member){.peer = {.size = 1, .bytes = {(uint8_t)i}},
                                         .user_data = span_of_text(step_name),
                                         .loss = told.step.lost >> i & 1 ? "gone" : NULL};
    outcomes_add(outcomes, &group[member].peer,
                 &(struct step_report){told.step.status, "", group, MEMBERS, .guarantee = told.step.guarantee,
                                       .must_download = told.must_download},
                 told.values_digest);
}

Test(averaging_checks, a_step_has_diverged_if_its_survivors_differ_in_what_they_should_share)
{
    const struct step_case same_bits = {STEP_FULL, GUARANTEE_SAME_BITS}, atomic = {STEP_FULL, GUARANTEE_ATOMIC},
                           plain = {STEP_FULL}, plain_partial = {STEP_PARTIAL, .lost = 4}, failed = {STEP_FAILED},
                           without_0 = {STEP_PARTIAL, GUARANTEE_ATOMIC, 1},
                           without_1 = {STEP_PARTIAL, GUARANTEE_ATOMIC, 2},
                           without_2 = {STEP_PARTIAL, GUARANTEE_ATOMIC, 4};
    const struct {
        struct told members[2];
        bool has_diverged;
    } cases[] = {{{{same_bits, 1}, {same_bits, 1}}, false},
                 {{{same_bits, 1}, {same_bits, 2}}, true},
                 {{{atomic, 1}, {atomic, 2}}, false},
                 {{{plain, 1}, {plain, 2}}, false},
                 {{{plain_partial, 1}, {plain_partial, 1}}, false},
                 {{{plain_partial, 1}, {plain_partial, 2}}, true},
                 {{{plain}, {plain_partial}}, true},
                 {{{atomic}, {without_2}}, true},
                 {{{without_1}, {without_0}}, true},
                 {{{atomic}, {failed}}, true},
                 {{{atomic}, {failed, .must_download = true}}, false},
                 {{{without_1}, {failed}}, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct outcomes outcomes = {0};
        for (size_t member = 0; member < 2; member++) {
            tell(&outcomes, "this step", member, cases[i].members[member]);
            tell(&outcomes, "another step", member, (struct told){same_bits, 3});
        }
        cr_expect_eq(outcomes_count_diverged(&outcomes), cases[i].has_diverged, "case %zu", i);
        outcomes_free(&outcomes);
    }
}

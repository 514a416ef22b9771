// Groups that measure their network and reduce along trees, driven by hand.
#include "tests/support/averagers.h"

// Peers 0 to 2 and 3 to 5.
#define TWO_SITES                                                                                                      \
    "network.rtt = '1 ms'\nhosts = [{count = 3, region = 'a'}, {count = 15, region = 'b'}]\n"                          \
    "links = [{between = ['a', 'b'], rtt = '40 ms', bandwidth = '6 Mbit/s'}]\n"
#define VALUES 120000

static void step_all(unsigned count)
{
    start_steps(count);
    AWAIT(pending_count == 0);
}

static void set_values(unsigned count)
{
    for (unsigned peer = 0; peer < count; peer++)
        for (size_t i = 0; i < test_peers[peer].count; i++)
            test_peers[peer].values[i] = (float)peer;
}

static void open_two_sites(void)
{
    averagers_open(&SIM_BACKEND, 6, TWO_SITES);
    averagers_add_all(6, VALUES);
}

Test(planning, only_a_first_step_surveys_and_the_line_names_the_link)
{
    open_two_sites();
    for (int step = 0; step < 3; step++) {
        set_values(6);
        for (unsigned peer = 0; peer < 6; peer++)
            start_step(peer, peer == 5 ? 7 : 1);
        AWAIT(pending_count == 0);
        for (unsigned peer = 0; peer < 6; peer++) {
            expect_all(peer, STEP_FULL, 45 / 12.0);
            cr_expect_eq(test_peers[peer].report.survey_ns > 0, step == 0);
            cr_expect_str_eq(test_peers[peer].plan, test_peers[0].plan);
        }
        expect_contains(test_peers[0].plan, "2 sites");
        expect_contains(test_peers[0].plan, "limited by the link between the site of");
    }
    cr_expect_lt(to_seconds(test_peers[0].report.allreduce_ns), 1.3 * VALUES * 32 / 3e6);
    averagers_close();
}

Test(planning, one_member_that_cannot_plan_keeps_its_group_flat)
{
    for (int variant = 0; variant < 2; variant++) {
        averagers_open(&SIM_BACKEND, 6, TWO_SITES);
        averagers_add_all(5, VALUES);
        test_options.planning = variant ? PLANNING_FLAT : PLANNING_AUTO;
        test_options.atomic = variant ? ATOMIC_AUTO : ATOMIC_OFF;
        averagers_add(5, VALUES);
        step_all(6);
        expect_all(0, STEP_FULL, 2.5);
        expect_contains(test_peers[0].plan, "flat, 6 of 6 members reducing; the network was not measured");
        averagers_close();
    }
}

Test(planning, relays_give_the_mean_under_every_codec_and_the_same_bits_to_those_who_insist)
{
    for (enum codec codec = 0; codec < CODEC_COUNT; codec++) {
        for (enum atomic_setting atomic = ATOMIC_AUTO; atomic <= ATOMIC_REQUIRED; atomic++) {
            averagers_open(&SIM_BACKEND, 6, TWO_SITES);
            test_options.codec = codec;
            test_options.planning = PLANNING_TREES;
            test_options.atomic = atomic;
            averagers_add_all(6, VALUES);
            static double means[VALUES];
            for (unsigned peer = 0; peer < 6; peer++) {
                random_floats(&(struct random){peer}, test_peers[peer].values, VALUES, 1);
                for (size_t i = 0; i < VALUES; i++)
                    means[i] = (peer ? means[i] : 0) + test_peers[peer].values[i] / 6;
            }
            step_all(6);
            double squares = 0;
            for (size_t i = 0; i < VALUES; i++)
                squares += pow(test_peers[4].values[i] - means[i], 2);
            cr_expect_lt(sqrt(squares / VALUES),
                         codec == CODEC_NONE      ? 1e-7
                         : codec <= CODEC_FLOAT16 ? 1e-3
                                                  : 0.02,
                         "codec %d", codec);
            cr_expect_gt(test_peers[4].report.hops, 1);
            cr_expect_eq(
                span_equal(span_of(test_peers[0].values, 4 * VALUES), span_of(test_peers[4].values, 4 * VALUES)),
                atomic == ATOMIC_REQUIRED || codec == CODEC_NONE, "codec %d", codec);
            averagers_close();
        }
    }
}

// `share` is how far into a step the victim is struck. A first step is mostly its survey.
static void lose_member(unsigned victim, bool is_first_step, bool is_frozen, double share)
{
    open_two_sites();
    if (!is_first_step)
        step_all(6);
    set_values(6);
    start_steps(6);
    for (unsigned peer = 0; peer < 6; peer++)
        await_allreduce(peer);
    testbed_run_for(share * (is_first_step ? 3 : 1.2));
    (is_frozen ? freeze_peer : testbed_stop)(victim);
    AWAIT(pending_count == is_frozen);
    for (unsigned peer = 0; peer < 6; peer++) {
        if (peer == victim)
            continue;
        expect_all(peer, STEP_PARTIAL, (15 - victim) / 5.0);
        cr_expect(test_peers[peer].report.guarantee == GUARANTEE_SAME_BITS && test_peers[peer].report.hops > 1,
                  "%u at %g: %s", victim, share, test_peers[peer].plan);
    }
    averagers_close();
}

Test(planning_at_scale, whoever_is_lost_and_whenever_the_survivors_have_their_own_mean)
{
    for (unsigned victim = 0; victim < 6; victim++)
        for (unsigned variant = 0; variant < 4; variant++)
            for (int moment = 0; moment < 5; moment++)
                lose_member(victim, variant % 2, variant / 2, 0.05 + 0.2 * moment);
}

Test(planning, a_nan_from_within_a_site_is_blamed_on_its_sender_alone)
{
    for (unsigned culprit = 3; culprit < 6; culprit++) {
        open_two_sites();
        step_all(6);
        set_values(6);
        start_steps(6);
        testbed_run_for(0.001); // it has checked its values
        test_peers[culprit].values[VALUES - 1] = NAN;
        AWAIT(pending_count == 0);
        expect_all(0, STEP_PARTIAL, (15 - culprit) / 5.0);
        expect_contains(test_peers[0].cause, "not finite");
        averagers_close();
    }
}

IN_BOTH_WORLDS(planning, a_peer_without_values_reduces_in_either_scheme)
{
    for (enum planning_setting planning = PLANNING_FLAT; planning <= PLANNING_TREES; planning++) {
        averagers_open(backend, 4, "");
        test_options.planning = planning;
        averagers_add_all(3, VALUES);
        test_options.mode = MODE_AUX;
        test_options.has_no_values = true;
        averagers_add(3, VALUES);
        step_all(4);
        for (unsigned peer = 0; peer < 3; peer++)
            expect_all(peer, STEP_FULL, 1);
        cr_expect_eq(test_peers[3].report.status, STEP_FULL);
        expect_contains(test_peers[3].plan, planning == PLANNING_FLAT ? "flat, 4 of 4" : "tree");
        averagers_close();
    }
}

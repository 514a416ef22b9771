// Atomic steps: one result or none, whoever is lost and whenever.
#include "tests/support/averagers.h"

#define VALUES 6000

enum fault {
    KILL,
    FREEZE,
    CUT_OFF,
    FAULT_COUNT
};

static float first_values[TEST_PEERS_MAX][VALUES];
static struct partition partition;

static void open_group(unsigned count, enum atomic_setting atomic, enum codec codec)
{
    averagers_open(&SIM_BACKEND, count, "network = {rtt = '40 ms', jitter = '30 ms'}\n");
    test_options.atomic = atomic;
    test_options.codec = codec;
    test_options.tensor_codecs = &test_options.codec;
    test_options.part_bytes = codec_bytes(codec, VALUES / count, 1) - codec_bytes(codec, 0, 1);
    for (unsigned peer = 0; peer < count; peer++) {
        averagers_add(peer, VALUES);
        random_floats(&(struct random){peer}, first_values[peer], VALUES, 1);
        memcpy(test_peers[peer].values, first_values[peer], sizeof first_values[peer]);
    }
}

// `victims` has a bit for each peer.
static void set_fault(enum fault fault, unsigned victims, bool is_on)
{
    if (fault == CUT_OFF && is_on) {
        partition = (struct partition){.sides = arena_zeroed(&test_arena, TEST_PEERS_MAX * sizeof *partition.sides)};
        for (unsigned peer = 0; peer < TEST_PEERS_MAX; peer++)
            partition.sides[peer] = victims >> peer & 1 ? PARTITION_INSIDE : PARTITION_OUTSIDE;
    }
    if (fault == CUT_OFF)
        testbed.env->ops->partition(testbed.env, &partition, is_on);
    for (unsigned peer = 0; peer < TEST_PEERS_MAX; peer++) {
        if (victims >> peer & 1 && fault == FREEZE)
            testbed.env->ops->freeze(testbed.env, peer, is_on);
        else if (victims >> peer & 1 && fault == KILL && is_on)
            testbed_stop(peer);
    }
}

static struct span bytes_of(const float *values)
{
    return span_of(values, VALUES * sizeof *values);
}

static bool is_untouched(unsigned peer)
{
    return span_equal(bytes_of(test_peers[peer].values), bytes_of(first_values[peer]));
}

static bool have_same_bits(unsigned peer, unsigned other)
{
    return span_equal(bytes_of(test_peers[peer].values), bytes_of(test_peers[other].values));
}

static double distance_to_mean_of_named(unsigned peer)
{
    double largest = 0;
    for (size_t i = 0; i < VALUES; i++) {
        double sum = 0, count = 0;
        for (unsigned member = 0; test_peers[peer].gathered[member]; member++) {
            sum += test_peers[peer].gathered[member] == 'o' ? first_values[member][i] : 0;
            count += test_peers[peer].gathered[member] == 'o';
        }
        double distance = fabs(test_peers[peer].values[i] - sum / count);
        largest = distance <= largest ? largest : distance;
    }
    return largest;
}

// False if the step has ended first.
static bool run_to_message(uint64_t count)
{
    struct thread_context *context = testbed.env->thread_context;
    for (uint64_t last = context->traffic.messages + count; pending_count && context->traffic.messages < last;)
        cr_assert(scheduler_step(&context->scheduler, NEVER_NS));
    return pending_count > 0;
}

struct outcomes {
    size_t full, partial, without_verdict;
};

// One fault leaves no majority of a pair, or where a leader has told only some of its followers to begin.
static bool have_others_majority(unsigned count, unsigned victim, unsigned member)
{
    size_t joined = 0;
    for (unsigned peer = 0; peer < count; peer++)
        joined += peer != victim && test_peers[peer].report.member_count && test_peers[peer].gathered[member] != '-' &&
                  strlen(test_peers[peer].gathered) > member;
    return 2 * joined > test_peers[member].report.member_count;
}

static void check_one_result(unsigned count, unsigned victim, enum fault fault, const char *when, struct outcomes *seen)
{
    const struct test_peer *first = NULL;
    for (unsigned peer = 0; peer < count; peer++) {
        const struct test_peer *each = &test_peers[peer];
        if (peer == victim && fault == KILL)
            continue;
        if (each->report.status == STEP_FAILED) {
            cr_assert(is_untouched(peer), "%s: peer %u failed, and has changed", when, peer);
            cr_assert(peer == victim || !each->report.member_count || !have_others_majority(count, victim, peer),
                      "%s: %s", when, each->cause);
            seen->without_verdict += strstr(each->cause, "verdict") != NULL;
            continue;
        }
        cr_assert(each->report.guarantee == GUARANTEE_SAME_BITS && distance_to_mean_of_named(peer) < 2e-3, "%s", when);
        // A fault during matchmaking may leave two groups, each with a step of its own.
        if (first && first->gathered[peer] != '-' && strlen(first->gathered) > peer)
            cr_assert(have_same_bits(peer, (unsigned)(first - test_peers)) &&
                          strcmp(each->gathered, first->gathered) == 0 && strcmp(each->cause, first->cause) == 0,
                      "%s: peer %u has %s (%s), and another %s (%s)", when, peer, each->gathered, each->cause,
                      first->gathered, first->cause);
        first = first ? first : each;
    }
    const struct test_peer *struck = &test_peers[victim];
    if (first && fault != KILL && struck->report.status == STEP_FAILED && struck->report.member_count &&
        strlen(first->gathered) > victim && first->gathered[victim] != '-')
        cr_assert(struck->report.must_download, "%s: %s", when, struck->cause);
    seen->full += first && first->report.status == STEP_FULL;
    seen->partial += first && first->report.status == STEP_PARTIAL;
}

// False once the step has fewer messages than that.
static bool try_fault(unsigned count, unsigned victim, enum fault fault, uint64_t message, struct outcomes *seen)
{
    open_group(count, ATOMIC_REQUIRED, CODEC_FLOAT16);
    start_steps(count);
    bool is_running = run_to_message(message);
    set_fault(fault, 1U << victim, true);
    // It comes back about when it is given up, or long after.
    testbed_run_for(message % 2 ? 11.5 : 60);
    set_fault(fault, 1U << victim, false);
    AWAIT(pending_count == 0);
    char when[80];
    snprintf(when, sizeof when, "fault %d on peer %u of %u at message %u", fault, victim, count, (unsigned)message);
    check_one_result(count, victim, fault, when, seen);
    averagers_close();
    return is_running;
}

// Each peer is the victim in turn, and so the leader is too.
static void try_every_message(unsigned count)
{
    struct outcomes seen = {0};
    for (unsigned victim = 0; victim < count; victim++)
        for (enum fault fault = 0; fault < FAULT_COUNT; fault++)
            for (uint64_t message = 1; try_fault(count, victim, fault, message, &seen); message++)
                continue;
    cr_expect(seen.full > 0 && (seen.partial > 0) == (count > 2) && seen.without_verdict > 0);
    cr_log_info("%zu full, %zu partial, %zu without a verdict", seen.full, seen.partial, seen.without_verdict);
}

Test(agreement_at_scale, a_fault_at_any_message_gives_2_peers_one_result_or_none)
{
    try_every_message(2);
}

Test(agreement_at_scale, a_fault_at_any_message_gives_3_peers_one_result_or_none)
{
    try_every_message(3);
}

Test(agreement_at_scale, a_fault_at_any_message_gives_4_peers_one_result_or_none)
{
    try_every_message(4);
}

Test(agreement_at_scale, a_fault_at_any_message_gives_5_peers_one_result_or_none)
{
    try_every_message(5);
}

static void step_under_leader_0(void)
{
    start_step(0, 1);
    testbed_run_for(1);
    start_step(1, 1);
    start_step(2, 1);
}

// The followers remember the verdict of the step before, which the leader's new averager knows nothing of.
Test(agreement, an_earlier_verdict_never_decides_the_step_of_a_recreated_leader)
{
    struct outcomes seen = {0};
    bool is_running = true;
    for (uint64_t message = 1; is_running; message++) {
        open_group(3, ATOMIC_REQUIRED, CODEC_FLOAT16);
        step_under_leader_0();
        AWAIT(pending_count == 0);
        testbed_run_for(1);
        averagers_recreate(0);
        for (unsigned peer = 0; peer < 3; peer++)
            memcpy(test_peers[peer].values, first_values[peer], sizeof first_values[peer]);
        step_under_leader_0();
        is_running = run_to_message(message);
        set_fault(KILL, 1, true);
        AWAIT(pending_count == 0);
        check_one_result(3, 0, KILL, "after a new averager", &seen);
        averagers_close();
    }
    cr_expect(seen.full > 0 && seen.partial > 0);
}

Test(agreement, an_old_state_that_is_left_alone_is_no_result_and_stays_old)
{
    for (unsigned first = 0; first < 2; first++) {
        averagers_open(&SIM_BACKEND, 2, SLOW_LINKS);
        test_options.tags_rounds = true;
        averagers_add_all(2, MIB);
        for (unsigned round = 0; round < 3; round++) {
            start_steps(2);
            AWAIT(pending_count == 0);
        }
        averagers_recreate(1);
        start_step(first, 1);
        testbed_run_for(1);
        start_step(!first, 1);
        await_allreduce(1);
        testbed_stop(0);
        AWAIT(pending_count == 0);
        expect_all(1, STEP_FAILED, 1);
        expect_contains(test_peers[1].cause, "no member with a weight and a recent state is left");
        cr_expect_eq(averager_status(test_peers[1].averager).revision, 0);
        averagers_close();
    }
}

Test(agreement, members_with_different_silence_timeouts_all_wait_for_a_slow_one)
{
    for (unsigned i = 0; i < 2 * 3; i++) {
        averagers_open(&SIM_BACKEND, 3, "hosts = [{count = 1, uplink = '500 kbit/s'}]");
        test_options.atomic = i % 2 ? ATOMIC_OFF : ATOMIC_AUTO;
        test_options.part_bytes = 2 * MIB;
        for (unsigned peer = 0; peer < 3; peer++) {
            test_options.silence_ns = (peer == i / 2 ? 2 : 600) * NS_PER_S;
            averagers_add(peer, 3 * MIB / 2);
        }
        start_steps(3);
        AWAIT(pending_count == 0);
        for (unsigned peer = 0; peer < 3; peer++)
            expect_all(peer, STEP_FULL, 1);
        averagers_close();
    }
}

Test(agreement, insisting_gives_the_same_bits_under_every_codec_and_unset_keeps_the_residue)
{
    for (enum codec codec = 0; codec < CODEC_COUNT; codec++) {
        for (enum atomic_setting atomic = ATOMIC_AUTO; atomic <= ATOMIC_OFF; atomic++) {
            open_group(3, atomic, codec);
            start_steps(3);
            AWAIT(pending_count == 0);
            bool is_same = atomic == ATOMIC_REQUIRED || codec == CODEC_NONE;
            cr_expect_eq(have_same_bits(0, 1) && have_same_bits(0, 2), is_same, "codec %d, atomic %d", codec, atomic);
            cr_expect_eq(test_peers[0].report.guarantee, atomic == ATOMIC_OFF ? GUARANTEE_NONE
                                                         : is_same            ? GUARANTEE_SAME_BITS
                                                                              : GUARANTEE_ATOMIC);
            cr_expect_lt(distance_to_mean_of_named(1), 0.2, "codec %d: %g", codec, distance_to_mean_of_named(1));
            averagers_close();
        }
    }
}

IN_BOTH_WORLDS(agreement, survivors_of_a_death_try_again_at_once)
{
    for (unsigned victim = 0; victim < 4; victim++) {
        averagers_open(backend, 4, "");
        test_options.planning = PLANNING_FLAT; // a survey would add its own time
        averagers_add_all(4, 2000000);
        start_steps(4);
        await_allreduce(victim);
        double killed_s = testbed_now_s();
        testbed_stop(victim);
        AWAIT(pending_count == 0);
        for (unsigned peer = 0; peer < 4; peer++) {
            // On sockets the step may be quick enough to have been staged already.
            if (peer == victim || (backend == &REAL_BACKEND && test_peers[peer].report.status == STEP_FULL))
                continue;
            expect_all(peer, STEP_PARTIAL, (6 - victim) / 3.0);
            cr_expect(test_peers[peer].report.retries == 1 && test_peers[peer].gathered[victim] == 'x');
            cr_expect(backend == &REAL_BACKEND || test_peers[peer].ended_s < killed_s + 0.2);
        }
        averagers_close();
    }
}

Test(agreement, a_minority_fails_if_it_insists_and_else_goes_on_and_says_so)
{
    for (enum atomic_setting atomic = ATOMIC_AUTO; atomic <= ATOMIC_REQUIRED; atomic++) {
        open_group(5, atomic, CODEC_NONE);
        start_steps(5);
        for (unsigned peer = 0; peer < 5; peer++)
            await_allreduce(peer);
        set_fault(CUT_OFF, 3, true);
        AWAIT(pending_count == 0);
        cr_expect_str_eq(test_peers[2].gathered, "xxooo");
        cr_expect(test_peers[2].report.guarantee == GUARANTEE_SAME_BITS && !test_peers[2].report.must_download);
        for (unsigned peer = 0; peer < 2; peer++) {
            const struct test_peer *each = &test_peers[peer];
            cr_expect(each->report.must_download && each->report.guarantee == GUARANTEE_NONE);
            expect_contains(each->cause, atomic == ATOMIC_AUTO ? "went on among themselves" : "verdict");
            cr_expect(atomic == ATOMIC_AUTO
                          ? each->report.status == STEP_PARTIAL && strcmp(each->gathered, "ooxxx") == 0 &&
                                distance_to_mean_of_named(peer) < 1e-6
                          : each->report.status == STEP_FAILED && is_untouched(peer));
        }
        set_fault(CUT_OFF, 3, false);
        testbed_run_for(300);
        start_download(0);
        AWAIT(pending_count == 0);
        cr_expect(have_same_bits(0, 2), "%s", test_peers[0].cause);
        averagers_close();
    }
}

Test(agreement, survivors_without_a_verdict_or_a_newer_donor_go_on_from_their_last_state)
{
    open_group(5, ATOMIC_REQUIRED, CODEC_NONE);
    start_steps(5);
    for (unsigned peer = 0; peer < 5; peer++)
        await_allreduce(peer);
    set_fault(KILL, 0x1c, true);
    AWAIT(pending_count == 0);
    cr_assert(test_peers[0].report.status == STEP_FAILED && test_peers[0].report.must_download);
    start_download(0);
    AWAIT(pending_count == 0);
    expect_contains(test_peers[0].cause, "goes on from its last committed one");
    cr_expect(is_untouched(0));
    start_steps(2);
    AWAIT(pending_count == 0);
    cr_expect(test_peers[0].report.status == STEP_FULL && have_same_bits(0, 1) && !is_untouched(0));
    averagers_close();
}

Test(agreement, a_member_that_sends_a_nan_is_left_out_of_every_value)
{
    averagers_open(&SIM_BACKEND, 3, SLOW_LINKS);
    averagers_add_all(3, 30 * 4096);
    start_steps(3);
    testbed_run_for(0.01); // it has checked its values
    for (size_t part = 5; part < 30; part += 10)
        test_peers[2].values[4096 * part] = NAN;
    AWAIT(pending_count == 0);
    expect_all(0, STEP_PARTIAL, 0.5);
    expect_all(1, STEP_PARTIAL, 0.5);
    expect_contains(test_peers[0].cause, "not finite");
    cr_expect(test_peers[2].report.status == STEP_FAILED && count_of(2, 2) == 30 * 4096 - 3);
    averagers_close();
}

Test(agreement, a_slow_member_is_named_and_with_a_timeout_left_behind)
{
    static const char *const LINKS[] = {"uplink", "downlink"};
    for (unsigned i = 0; i < 2 * 2 * 3; i++) {
        unsigned slow = i / 4, direction = i / 2 % 2;
        bool has_timeout = i % 2;
        char hosts[200];
        snprintf(hosts, sizeof hosts, "hosts = [%s{count = 1, %s = '1 Mbit/s'}]",
                 slow == 0   ? ""
                 : slow == 1 ? "{count = 1}, "
                             : "{count = 2}, ",
                 LINKS[direction]);
        averagers_open(&SIM_BACKEND, 4, hosts);
        test_options.allreduce_timeout_ns = has_timeout ? 5 * NS_PER_S : 0;
        averagers_add_all(4, MIB);
        start_steps(4);
        AWAIT(pending_count == 0);
        cr_expect_eq(test_peers[3].slowest, (int)slow, "case %u", i);
        expect_all(3, has_timeout ? STEP_PARTIAL : STEP_FULL, has_timeout ? (6 - slow) / 3.0 : 1.5);
        cr_expect(has_timeout == (test_peers[3].report.allreduce_ns - test_peers[3].report.survey_ns < 8 * NS_PER_S),
                  "case %u", i);
        averagers_close();
    }
    averagers_open(&SIM_BACKEND, 4, SLOW_LINKS);
    averagers_add_all(4, MIB);
    start_steps(4);
    AWAIT(pending_count == 0);
    cr_expect_eq(test_peers[3].slowest, -1);
    averagers_close();
}

Test(agreement, a_peer_that_insists_joins_no_group_that_cannot_be_atomic)
{
    for (unsigned first = 0; first < 2; first++) {
        averagers_open(&SIM_BACKEND, 3, "");
        for (unsigned peer = 0; peer < 3; peer++) {
            test_options.atomic = peer == 0 ? ATOMIC_REQUIRED : ATOMIC_OFF;
            averagers_add(peer, 100);
        }
        for (unsigned peer = 0; peer < 3; peer++) {
            start_step((first + peer) % 3, 1);
            testbed_run_for(0.1);
        }
        AWAIT(pending_count == 0);
        expect_all(0, STEP_FAILED, 0);
        expect_contains(test_peers[0].cause, "atomic");
        expect_all(1, STEP_FULL, 1.5);
        averagers_close();
    }
}

// The others then choose a coordinator, which may hear from one of them before it hears of the group.
Test(agreement, a_leader_that_is_left_out_costs_the_others_nothing)
{
    for (unsigned jitter_ms = 20; jitter_ms < 80; jitter_ms++) {
        char network[80];
        snprintf(network, sizeof network, "network = {rtt = '1 ms', jitter = '%u ms'}\n", jitter_ms);
        unsigned count = 3 + jitter_ms % 3;
        averagers_open(&SIM_BACKEND, count, network);
        for (unsigned peer = 0; peer < count; peer++) {
            test_options.part_bytes = peer ? KIB : 2 * KIB;
            averagers_add(peer, VALUES);
        }
        start_step(0, 1);
        testbed_run_for(0.5);
        for (unsigned peer = 1; peer < count; peer++)
            start_step(peer, 1);
        AWAIT(pending_count == 0);
        expect_all(0, STEP_FAILED, 0);
        for (unsigned peer = 1; peer < count; peer++) {
            expect_all(peer, STEP_PARTIAL, count / 2.0);
            cr_expect_eq(test_peers[peer].report.retries, 0, "%u ms: %s", jitter_ms, test_peers[peer].cause);
        }
        averagers_close();
    }
}

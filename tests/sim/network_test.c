// Checks the network and host models against closed-form results.
#include "sim/cubic.h"
#include "tests/support/testbed.h"
#include "tests/support/vectors.h"

#define CHUNK_BYTES (4 * MIB)
// Hosts are this fast so that only the network affects the time.
#define FAST_HOSTS "profile = {io_rate = '1 TB/s', message_time = 0, handshake_time = 0}\n"

#define expect_near(got, expected, share)                                                                              \
    cr_expect_float_eq(got, expected, (share) * (expected), "%g, for %g", (double)(got), (double)(expected))

struct transfer {
    struct world *sender, *receiver;
    handle stream, inbound;
    size_t left_bytes;
    double started_s, duration_s; // until the last byte has arrived
    bool closed;
};

static struct payload *shadow(size_t size)
{
    return payload_of_block(block_shadow(size, (float[SHADOW_PROBES]){0}), size);
}

static void pump(void *context)
{
    struct transfer *transfer = context;
    while (transfer->left_bytes) {
        size_t size = MIN(transfer->left_bytes, CHUNK_BYTES);
        struct payload *chunk = shadow(size);
        if (world_send(transfer->sender, transfer->stream, chunk) == SEND_FULL) {
            payload_release(chunk);
            return;
        }
        transfer->left_bytes -= size;
    }
    world_finish(transfer->sender, transfer->stream);
}

static void on_ended(void *context)
{
    struct transfer *transfer = context;
    transfer->duration_s = testbed_now_s() - transfer->started_s;
    world_finish(transfer->receiver, transfer->inbound);
}

static void on_closed(void *context, struct outcome outcome)
{
    cr_assert_eq(outcome.failure, FAILURE_NONE, "%s", outcome.detail);
    ((struct transfer *)context)->closed = true;
    testbed_wake();
}

static void on_sink_closed(void *context, struct outcome outcome)
{
    (void)context;
    (void)outcome;
}

static void sink(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {.ended = on_ended, .closed = on_sink_closed};
    struct transfer *transfer = context;
    transfer->inbound = request->id;
    world_accept(transfer->receiver, request->id,
                 &(struct stream_reader){&EVENTS, transfer, SIZE_MAX, 1000 * NS_PER_S});
}

static void begin(const char *tables)
{
    testbed_open(&SIM_BACKEND, 4, tables, NULL);
    for (unsigned peer = 0; peer < 4; peer++)
        testbed_start(peer);
}

static void start(struct transfer *transfer, unsigned from, unsigned to, double bytes)
{
    static const struct stream_events EVENTS = {.writable = pump, .closed = on_closed};
    const char *name = arena_print(&test_arena, "from %u", from);
    *transfer = (struct transfer){testbed.peers[from], testbed.peers[to], .left_bytes = (size_t)bytes,
                                  .started_s = testbed_now_s()};
    world_serve(transfer->receiver, name, HANDLER_STREAM, sink, transfer);
    transfer->stream = world_open(transfer->sender, testbed_introduce(from, to), name,
                                  &(struct stream_reader){&EVENTS, transfer, 1, 1000 * NS_PER_S});
    pump(transfer);
}

static double transfer_alone_s(const char *tables, double bytes)
{
    struct transfer transfer;
    begin(tables);
    start(&transfer, 0, 1, bytes);
    AWAIT(transfer.closed);
    testbed_close();
    return transfer.duration_s;
}

Test(network, one_link)
{
    expect_near(transfer_alone_s("network = {rtt = '10 ms', uplink = '100 Mbit/s'}", 100e6), 8.0, 0.05);
    expect_near(transfer_alone_s("network = {rtt = '10 ms', downlink = '20 Mbit/s'}", 10e6), 4.0, 0.05);
    expect_near(transfer_alone_s("profile.io_rate = '100 MB/s'", 1e9), 10.0, 0.05);
}

#define THREADED(keys) "profile = {io_rate = '100 MB/s', " keys "}\n"

Test(network, one_flow_has_the_cipher_of_all_io_threads_and_the_socket_of_one)
{
    expect_near(transfer_alone_s(THREADED("io_threads = 2, socket_rate = '250 MB/s'"), 1e9), 5.0, 0.02);
    expect_near(transfer_alone_s(THREADED("io_threads = 4, socket_rate = '250 MB/s'"), 1e9), 4.0, 0.02);
    expect_near(transfer_alone_s(THREADED("io_threads = 4, socket_rate = '1 MB/s'"), 1e9), 10.0, 0.02);
    expect_near(transfer_alone_s(THREADED("io_threads = 8, cores = 2"), 1e9), 5.0, 0.02);
    expect_near(transfer_alone_s(THREADED("io_threads = 8") "hosts = [{count = 1}, {count = 1, io_threads = 1}]", 1e9),
                10.0, 0.02);
}

Test(network, flows_share_the_io_threads_of_a_host)
{
    struct transfer transfers[3];
    begin(THREADED("io_threads = 4, socket_rate = '250 MB/s'"));
    for (unsigned i = 0; i < COUNT_OF(transfers); i++)
        start(&transfers[i], i + 1, 0, i == 0 ? 1.4e9 : 400e6);
    AWAIT(transfers[0].closed);
    // Three share 400 MB/s for 3 s, and the last then moves 1 GB at the rate of its socket.
    expect_near(transfers[1].duration_s, 3.0, 0.02);
    expect_near(transfers[0].duration_s, 7.0, 0.02);
    testbed_close();
}

Test(network, a_slowed_host_has_slower_sockets)
{
    for (unsigned slowed = 0; slowed < 2; slowed++) {
        struct transfer transfer;
        begin(THREADED("io_threads = 8, socket_rate = '250 MB/s'"));
        start(&transfer, 0, 1, 1e9);
        testbed_run_for(2);
        testbed.env->ops->slow(testbed.env, slowed, 2);
        AWAIT(transfer.closed);
        expect_near(transfer.duration_s, 2 + 500e6 / 125e6, 0.02);
        testbed_close();
    }
}

Test(network, two_flows_share_an_uplink_until_one_ends)
{
    struct transfer brief, lengthy;
    begin("network = {rtt = '10 ms', uplink = '100 Mbit/s'}");
    start(&brief, 0, 1, 50e6);
    start(&lengthy, 0, 2, 100e6);
    AWAIT(brief.closed && lengthy.closed);
    expect_near(brief.duration_s, 8.0, 0.05);
    expect_near(lengthy.duration_s, 12.0, 0.05);
    testbed_close();
}

Test(network, what_one_flow_cannot_use_of_a_region_link_goes_to_the_other)
{
    struct transfer weak, strong;
    begin("hosts = [{count = 1, region = 'eu', uplink = '20 Mbit/s'}, {count = 1, region = 'eu'}, {count = 2, region = "
          "'us'}]\n"
          "links = [{between = ['eu', 'us'], rtt = '10 ms', bandwidth = '100 Mbit/s'}]");
    start(&weak, 0, 2, 25e6);
    start(&strong, 3, 1, 100e6);
    AWAIT(weak.closed && strong.closed);
    expect_near(weak.duration_s, 10.0, 0.05);
    expect_near(strong.duration_s, 10.0, 0.05);
    testbed_close();
}

Test(network, a_window_or_loss_limits_a_long_path)
{
    expect_near(transfer_alone_s("network = {rtt = '100 ms', tcp_window = '1 MB'}", 500e6), 50.0, 0.05);
    expect_near(transfer_alone_s("network = {rtt = '100 ms', loss = 0.0001}", 100e6),
                100e6 / (1460 / 0.1 * 1.22 / 0.01), 0.05);
}

// At this loss CUBIC follows Reno, whose mean rate Mathis's formula gives.
Test(network, cubic_s_window_reacts_to_each_loss)
{
    expect_near(transfer_alone_s("network = {rtt = '20 ms', loss = 0.01, congestion = 'cubic'}", 100e6),
                100e6 / (1460 / 0.02 * 1.22 / 0.1), 0.1);
}

Test(network, cubic_fills_a_link_only_if_its_queue_holds_what_a_loss_takes_away)
{
    double deep_s = transfer_alone_s(
        "network = {rtt = '100 ms', uplink = '20 Mbit/s', congestion = 'cubic', queue_delay = '200 ms'}", 250e6);
    double shallow_s = transfer_alone_s(
        "network = {rtt = '100 ms', uplink = '20 Mbit/s', congestion = 'cubic', queue_delay = 0}", 250e6);
    expect_near(deep_s, 100.0, 0.02);
    // Without a queue the rate climbs from 0.7 of the link's, and lingers at 0.85 after fast convergence.
    expect_near(shallow_s, 100 / 0.85, 0.05);
}

#define CUBIC_LINKS(keys) "network = {rtt = '20 ms', congestion = 'cubic', " keys "}\n"

Test(network, acknowledgements_take_their_share_of_the_way_back)
{
    struct transfer there, back;
    double alone_s = transfer_alone_s(CUBIC_LINKS("uplink = '20 Mbit/s'"), 250e6);
    begin(CUBIC_LINKS("uplink = '20 Mbit/s'"));
    start(&there, 0, 1, 250e6);
    start(&back, 1, 0, 250e6);
    AWAIT(there.closed && back.closed);
    expect_near(there.duration_s, alone_s * (1 + 66.0 / (2 * 1514)), 0.005);
    testbed_close();
}

// Both windows are at their limit and fit the queue. With a wait of q, 1 MB / (0.02 s + q) + 1 MB / (0.2 s + q) is the
// link's 10 MB/s, so q is 0.1245 s, and the near flow has 6.92 MB/s.
Test(network, flows_share_a_queue_by_their_round_trips_but_their_own_uplink_equally)
{
    for (unsigned is_uplink = 0; is_uplink < 2; is_uplink++) {
        struct transfer near, far;
        begin(arena_print(
            &test_arena,
            CUBIC_LINKS(
                "tcp_window = '%s', queue_delay = '10 s'") "hosts = [{count = 1, %s = '80 Mbit/s'}, {count = 1}, "
                                                           "{count = 2, region = 'far'}]\n"
                                                           "links = [{between = ['default', 'far'], rtt = '200 ms'}]",
            is_uplink ? "2 MB" : "1 MB", is_uplink ? "uplink" : "downlink"));
        start(&near, is_uplink ? 0 : 1, is_uplink ? 1 : 0, 2e9);
        start(&far, is_uplink ? 0 : 2, is_uplink ? 2 : 0, 4e9);
        AWAIT(near.closed && far.closed);
        expect_near(near.duration_s, 2e9 / (is_uplink ? 5e6 : 6.92e6), 0.03);
        testbed_close();
    }
}

Test(network, hystart_ends_slow_start_when_a_queue_builds)
{
    struct cubic cubic = {0};
    cubic_watch_queue(&cubic, 8, 0.08, 1);
    cubic_watch_queue(&cubic, 100, 0.08, 0.009);
    cr_expect_eq(cubic_grow(&cubic, 100, 0.09), 200);
    cubic_watch_queue(&cubic, 200, 0.08, 0.011);
    expect_near(cubic_grow(&cubic, 200, 0.09), 210.0, 1e-9);
}

// Measured by Erben, Mayer and Jacobsen (2023) between Google Cloud's us-central1, europe-west1, asia-east1 and
// australia-southeast1.
Test(network, single_streams_between_continents)
{
    static const double RTT_MS_AND_MBIT_PER_S[][2] = {{103.11, 210.0}, {131.45, 163.1}, {157.09, 133.6},
                                                      {176.2, 117.0},  {253.1, 76.2},   {271.98, 69.3}};
    for (size_t i = 0; i < COUNT_OF(RTT_MS_AND_MBIT_PER_S); i++) {
        const char *tables =
            arena_print(&test_arena, "network = {rtt = '%g ms', tcp_window = '2.7 MB'}", RTT_MS_AND_MBIT_PER_S[i][0]);
        expect_near(8e3 / transfer_alone_s(tables, 1e9), RTT_MS_AND_MBIT_PER_S[i][1], 0.15);
    }
}

Test(network, slow_start_doubles_the_window_each_round_trip)
{
    // TCP sends 1, 2, 4, 8 and 16 first windows in five flights: four round trips and a half, after the handshake's
    // two.
    expect_near(transfer_alone_s(FAST_HOSTS "network.rtt = '100 ms'", 31 * 14600), 0.65, 0.05);
}

static enum failure last_failure;
static bool answered;

static void answer(void *context, const struct request *request)
{
    world_reply(context, request->id, shadow(1));
}

static void on_answer(void *context, struct outcome outcome, struct payload *reply)
{
    (void)context;
    (void)reply;
    last_failure = outcome.failure;
    answered = true;
    testbed_wake();
}

static double ping_s(unsigned from, unsigned to)
{
    double start_s = testbed_now_s();
    answered = false;
    world_serve(testbed.peers[to], "ping", HANDLER_CALL, answer, testbed.peers[to]);
    world_call(testbed.peers[from],
               &(struct call){testbed_introduce(from, to), "ping", shadow(1), 100 * NS_PER_S, .done = on_answer});
    AWAIT(answered);
    return testbed_now_s() - start_s;
}

#define EXPECT_PING(from, to, expected_s, share)                                                                       \
    do {                                                                                                               \
        double took_s = ping_s(from, to);                                                                              \
        expect_near(took_s, expected_s, share);                                                                        \
    } while (0)

Test(network, a_connection_costs_two_round_trips_once_and_hosts_charge_for_messages)
{
    begin("network.rtt = '100 ms'\nprofile = {message_time = '1 ms', handshake_time = '10 ms'}");
    EXPECT_PING(0, 1, 0.324, 0.001);
    EXPECT_PING(1, 0, 0.104, 0.001);
    testbed.env->ops->slow(testbed.env, 1, 10);
    EXPECT_PING(1, 0, 0.122, 0.001);
    testbed_close();
}

Test(network, a_peer_behind_nat_can_be_called_only_after_it_has_dialed)
{
    begin("hosts = [{count = 1}, {count = 1, reachable = false}]");
    EXPECT_PING(0, 1, 15.0, 0.01);
    cr_assert_eq(last_failure, FAILURE_UNREACHABLE);
    ping_s(1, 0);
    cr_assert(ping_s(0, 1) < 0.01 && !last_failure);
    ping_s(2, 1);
    cr_assert_eq(last_failure, FAILURE_UNREACHABLE);
    testbed_close();
}

Test(network, small_messages_wait_behind_bulk_data)
{
    struct transfer transfer;
    begin(FAST_HOSTS "network = {rtt = '10 ms', uplink = '10 Mbit/s'}");
    ping_s(0, 2);
    start(&transfer, 0, 1, 10e6);
    testbed_run_for(1);
    EXPECT_PING(0, 2, 0.010 + 65536 * 8 / 10e6, 0.05);
    EXPECT_PING(2, 3, 0.030, 0.05);
    AWAIT(transfer.closed);
    testbed_close();
}

Test(network, jitter_spreads_round_trips_and_loss_delays_some)
{
    begin(FAST_HOSTS "network = {rtt = '40 ms', jitter = '10 ms', loss = 0.05}");
    struct samples samples = {0};
    double delayed = 0;
    for (int i = 0; i < 2000; i++) {
        samples_add(&samples, ping_s(0, 1));
        delayed += samples.values.items[i] > 0.2;
    }
    expect_near(delayed / 2000, 1 - 0.95 * 0.95, 0.2);
    expect_near(samples_quantile(&samples, 0.45), 0.040, 0.02);
    expect_near(samples_quantile(&samples, 0), 0.030, 0.03);
    samples_free(&samples);
    testbed_close();
}

Test(network, a_partition_or_a_freeze_holds_a_transfer_up_for_as_long_as_it_lasts)
{
    for (int is_freeze = 0; is_freeze < 2; is_freeze++) {
        struct transfer transfer;
        struct partition partition = {.sides = arena_zeroed(&test_arena, 4 * sizeof *partition.sides)};
        partition.sides[0] = PARTITION_INSIDE;
        partition.sides[1] = PARTITION_OUTSIDE;
        begin("network.uplink = '100 Mbit/s'");
        start(&transfer, 0, 1, 100e6);
        for (int active = 1; active >= 0; active--) {
            testbed_run_for(active ? 2 : 30);
            if (is_freeze)
                testbed.env->ops->freeze(testbed.env, 1, active);
            else
                testbed.env->ops->partition(testbed.env, &partition, active);
        }
        AWAIT(transfer.closed);
        expect_near(transfer.duration_s, 38.0, 0.01);
        testbed_close();
    }
}

static unsigned requests_received;

static void count_and_answer(void *context, const struct request *request)
{
    requests_received++;
    answer(context, request);
}

Test(network, a_one_way_partition_lets_requests_through_and_holds_their_replies)
{
    struct partition partition = {.sides = arena_zeroed(&test_arena, 4 * sizeof *partition.sides), .one_way = true};
    partition.sides[0] = PARTITION_OUTSIDE;
    partition.sides[1] = PARTITION_INSIDE;
    begin("");
    ping_s(0, 1);
    testbed.env->ops->partition(testbed.env, &partition, true);
    answered = false;
    world_serve(testbed.peers[1], "count", HANDLER_CALL, count_and_answer, testbed.peers[1]);
    world_call(testbed.peers[0],
               &(struct call){testbed_introduce(0, 1), "count", shadow(1), 100 * NS_PER_S, .done = on_answer});
    testbed_run_for(10);
    cr_assert(requests_received == 1 && !answered);
    testbed.env->ops->partition(testbed.env, &partition, false);
    AWAIT(answered);
    cr_assert_eq(last_failure, FAILURE_NONE);
    testbed_close();
}

static unsigned jobs_left;

static void do_nothing(struct job *job, struct device_queue *queue)
{
    (void)job;
    (void)queue;
}

static void count_job(struct job *job, enum failure failure)
{
    (void)job;
    jobs_left -= !failure;
    testbed_wake();
}

Test(hosts, jobs_queue_for_cores_and_devices)
{
    static const struct {
        unsigned peer;
        bool on_device;
        double flops, bytes, expected_s;
    } CASES[] = {{0, false, 1e9, 0, 3}, {0, false, 1e9, 4e9, 6}, {0, true, 1e9, 0, 2.25}, {1, true, 1e9, 0, 0.5}};
    begin("profile = {cores = 4, core_speed = '1 GFLOP/s', memory_rate = '2 GB/s', job_time = 0}\n"
          "hosts = [{count = 1}, {count = 1, profile = {devices = 2, device_speed = '10 GFLOP/s', job_time = 0}}]");
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        struct job job = {
            do_nothing, count_job, "job", CASES[i].on_device, .flops = CASES[i].flops, .bytes = CASES[i].bytes};
        double start_s = testbed_now_s();
        for (jobs_left = 0; jobs_left < 9; jobs_left++)
            world_compute(testbed.peers[CASES[i].peer], &job);
        AWAIT(jobs_left == 0);
        expect_near(testbed_now_s() - start_s, CASES[i].expected_s, 0.001);
    }
    testbed_close();
}

// Tests of tensor offers, fetches and region pools in both worlds, and of the real world's transports.
#include "net/real/loop/workers.h"
#include "net/real/real_peer.h"
#include "net/real/transports/transports.h"
#include "net/transfer/transfer.h"
#include "scenarios/workloads/transfer_pattern.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define TIMEOUT_S 60
#define LARGE_BYTES (20 * MIB + 3)

static struct end {
    struct world *world;
    struct transfer_node *node;
    struct region_pool *pool;
    struct tensor_transport *transport;
} sender, receiver;
static struct device *gpu;

static struct tensor_transport *open_transport(enum tensor_transport_kind kind)
{
    struct error error;
    if (kind == TRANSPORT_TCP)
        return NULL;
    struct tensor_transport *transport =
        tensor_transport_open(kind, &(struct transport_site){gpu, .on_one_machine = true}, &error);
    if (!transport && kind == TRANSPORT_UCX && strstr(error.message, "this build has no UCX"))
        cr_skip_test("%s", error.message);
    cr_assert(transport, "%s", error.message);
    return transport;
}

static void start_end(struct end *end, unsigned peer, enum tensor_transport_kind kind)
{
    end->world = testbed_start(peer);
    if (kind >= TRANSPORT_CUDA_IPC) {
        struct loop *loop = real_peer_of(peer_of(end->world))->loop;
        workers_destroy(loop->workers);
        loop->workers = workers_create(&io_pool_loop_thread(&loop->io)->mailbox, gpu = emulated_gpu_open());
    }
    end->transport = open_transport(kind);
    end->node = transfer_start(end->world, TIMEOUT_S * NS_PER_S);
    end->pool = region_pool_open(end->world,
                                 &(struct region_pool_options){3 * LARGE_BYTES, gpu != NULL,
                                                               .transport = end == &sender ? end->transport : NULL});
}

static void begin(const struct run_backend *backend, const char *security, enum tensor_transport_kind kind)
{
    testbed_open(backend, 3, "", security);
    start_end(&sender, 0, kind);
    start_end(&receiver, 1, kind);
    testbed_introduce(1, 0);
}

static void close_end(struct end *end, unsigned peer)
{
    if (testbed.peers[peer])
        testbed_stop(peer);
    transfer_free(end->node);
    region_pool_close(end->pool);
    if (end->transport)
        end->transport->ops->close(end->transport);
    *end = (struct end){0};
}

static void finish(void)
{
    close_end(&sender, 0);
    close_end(&receiver, 1);
    testbed_close();
    device_close(gpu);
}

struct result {
    unsigned count;
    enum failure failure;
    char detail[640];
    struct region *region;
    struct tensor_layout layout;
};

static void on_region(void *context, struct outcome outcome, struct region *region)
{
    struct result *result = context;
    result->count++;
    result->failure = outcome.failure;
    snprintf(result->detail, sizeof result->detail, "%s", outcome.detail);
    result->region = region;
    testbed_wake();
}

static void on_fetched(void *context, struct outcome outcome, const struct tensor_layout *layout, struct region *region)
{
    if (layout)
        ((struct result *)context)->layout = *layout;
    on_region(context, outcome, region ? region_retain(region) : NULL);
}

#define AWAIT_RESULT(result, expected)                                                                                 \
    AWAIT((result).count > 0);                                                                                         \
    cr_assert_eq((result).failure, expected, "%s: %s", failure_name((result).failure), (result).detail)

static struct region *take(struct end *end, size_t size)
{
    struct result result = {0};
    region_take(end->pool, size, on_region, &result);
    AWAIT_RESULT(result, FAILURE_NONE);
    return result.region;
}

// Offers a tensor of random bytes that are seeded by its size.
static uint64_t offer(size_t size, const struct peer_id *to)
{
    struct region *region = take(&sender, size);
    if (!gpu)
        random_bytes(&(struct random){size}, region->block->data, size);
    uint64_t number = transfer_offer(sender.node, region, &(struct tensor_layout){DTYPE_INT8, 2, {1, size}}, to);
    region_release(region);
    return number;
}

static handle fetch(const struct payload *reference, struct result *result)
{
    *result = (struct result){0};
    handle id = transfer_fetch(
        receiver.node, &(struct fetch){reference, receiver.pool, receiver.transport, LARGE_BYTES, on_fetched, result});
    cr_assert_eq(result->count, 0, "a callback ran inside its call");
    return id;
}

static void expect_intact(struct result *result, size_t size)
{
    AWAIT_RESULT(*result, FAILURE_NONE);
    uint8_t *expected = allocate(size);
    random_bytes(&(struct random){size}, expected, size);
    cr_assert(result->layout.dtype == DTYPE_INT8 && result->layout.rank == 2 && result->layout.shape[1] == size);
    cr_assert(result->region->size == size && memcmp(result->region->block->data, expected, size) == 0, "size %zu",
              size);
    free(expected);
    if (result->region->pool)
        memset(result->region->block->data, 0, size);
    region_release(result->region);
}

static void fetch_until_released(const struct run_backend *backend, const char *security,
                                 enum tensor_transport_kind kind)
{
    static const size_t SIZES[] = {1, TRANSFER_INLINE_MAX_BYTES, TRANSFER_INLINE_MAX_BYTES + 1, MIB, LARGE_BYTES};
    begin(backend, security, kind);
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        uint64_t number = offer(SIZES[i], NULL);
        struct payload *reference = transfer_reference(sender.node, number);
        struct result results[4];
        for (size_t j = 0; j < COUNT_OF(results); j++)
            fetch(reference, &results[j]);
        for (size_t j = 0; j < COUNT_OF(results); j++)
            expect_intact(&results[j], SIZES[i]);
        transfer_release(sender.node, number);
        cr_assert_null(transfer_reference(sender.node, number));
        if (SIZES[i] > TRANSFER_INLINE_MAX_BYTES) {
            fetch(reference, results);
            AWAIT_RESULT(*results, FAILURE_REFUSED);
            expect_contains(results->detail, "released");
        }
        payload_release(reference);
    }
    finish();
}

IN_BOTH_WORLDS(transfer, a_tensor_is_fetched_until_it_is_released)
{
    fetch_until_released(backend, NULL, TRANSPORT_TCP);
}

Test(transfer_real, without_encryption)
{
    fetch_until_released(&REAL_BACKEND, "none", TRANSPORT_TCP);
}

Test(transfer_real, through_shared_memory)
{
    fetch_until_released(&REAL_BACKEND, NULL, TRANSPORT_SHM);
}

Test(transfer_real, by_a_hand_over)
{
    fetch_until_released(&REAL_BACKEND, NULL, TRANSPORT_SHM_HANDOVER);
}

Test(transfer_real, through_ucx)
{
    fetch_until_released(&REAL_BACKEND, NULL, TRANSPORT_UCX);
}

IN_BOTH_WORLDS(transfer, a_small_tensor_travels_in_its_reference_and_keeps_its_bytes)
{
    begin(backend, NULL, TRANSPORT_TCP);
    uint64_t number = offer(TRANSFER_INLINE_MAX_BYTES, NULL);
    struct payload *reference = transfer_reference(sender.node, number);
    transfer_release(sender.node, number);
    struct region *next = take(&sender, TRANSFER_INLINE_MAX_BYTES);
    memset(next->block->data, 0, next->size);
    region_release(next);
    struct result result;
    fetch(reference, &result);
    expect_intact(&result, TRANSFER_INLINE_MAX_BYTES);
    cr_assert_eq(testbed.env->thread_context->traffic.messages, 0);
    payload_release(reference);
    finish();
}

IN_BOTH_WORLDS(transfer, a_full_pool_makes_its_takers_wait_in_order_and_uses_its_regions_again)
{
    begin(backend, NULL, TRANSPORT_TCP);
    struct result results[8] = {0};
    handle requests[COUNT_OF(results)];
    for (size_t i = 0; i < COUNT_OF(results); i++)
        requests[i] = region_take(sender.pool, i == 5 ? 4 * LARGE_BYTES : LARGE_BYTES, on_region, &results[i]);
    AWAIT(results[0].count && results[1].count && results[2].count);
    world_cancel(sender.world, requests[3]);
    AWAIT_RESULT(results[3], FAILURE_CANCELLED);
    testbed_run_for(0.02);
    cr_assert_eq(results[4].count, 0);
    results[1].region->block->data[1] = 42;
    region_release(results[1].region);
    AWAIT_RESULT(results[4], FAILURE_NONE);
    cr_assert_eq(results[4].region->block->data[1], 42);
    // The next request is larger than the pool, so it waits until all regions are back, and later requests wait behind
    // it.
    region_release(results[0].region);
    region_release(results[2].region);
    testbed_run_for(0.02);
    cr_assert(results[5].count == 0 && results[6].count == 0);
    region_release(results[4].region);
    AWAIT_RESULT(results[5], FAILURE_NONE);
    testbed_stop(0);
    cr_assert(results[6].failure == FAILURE_STOPPED && results[7].count == 1 && !results[7].region);
    region_release(results[5].region);
    finish();
}

IN_BOTH_WORLDS(transfer, what_may_not_be_fetched_is_refused_with_the_reason)
{
    begin(backend, NULL, TRANSPORT_TCP);
    struct result result;
    struct payload *reference = transfer_reference(sender.node, offer(MIB, &testbed_start(2)->self));
    fetch(reference, &result);
    AWAIT_RESULT(result, FAILURE_REFUSED);
    expect_contains(result.detail, "never offered to this peer");
    result.count = 0;
    transfer_fetch(receiver.node, &(struct fetch){reference, receiver.pool, NULL, MIB - 1, on_fetched, &result});
    AWAIT_RESULT(result, FAILURE_TOO_LARGE);
    payload_release(reference);

    // A reference that is cut or damaged anywhere gives an error or a whole tensor.
    size_t sizes[] = {5, 2 * TRANSFER_INLINE_MAX_BYTES}, failures = 0;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        reference = transfer_reference(sender.node, offer(sizes[i], NULL));
        struct result *results = NEW_ARRAY(struct result, 2 * reference->size);
        for (size_t place = 0; place < 2 * reference->size; place++) {
            uint8_t *bytes;
            struct payload *damaged = payload_allocate(MIN(place, reference->size), &bytes);
            payload_read(reference, 0, bytes, damaged->size);
            if (place >= reference->size)
                bytes[place - reference->size] ^= 0x11;
            fetch(damaged, &results[place]);
            payload_release(damaged);
        }
        for (struct result *each = results; each < results + 2 * reference->size; each++) {
            AWAIT(each->count > 0);
            failures += each->failure != FAILURE_NONE;
            cr_assert(each->failure || each->region->size == tensor_layout_bytes(&each->layout));
            region_release(each->region);
        }
        free(results);
        payload_release(reference);
    }
    cr_assert_gt(failures, 150);
    finish();
}

IN_BOTH_WORLDS(transfer, a_fetch_can_be_cancelled_at_any_point_and_outlives_the_release)
{
    begin(backend, "none", TRANSPORT_TCP);
    uint64_t number = offer(LARGE_BYTES, NULL);
    struct payload *reference = transfer_reference(sender.node, number);
    struct result result;
    for (unsigned step = 0; step < 12; step++) {
        handle id = fetch(reference, &result);
        if (step > 0)
            testbed_run_for(1e-5 * (1 << step));
        bool was_pending = world_is_pending(receiver.world, id);
        world_cancel(receiver.world, id);
        AWAIT_RESULT(result, was_pending ? FAILURE_CANCELLED : FAILURE_NONE);
        region_release(result.region);
    }
    testbed_run_for(0.1);
    uint64_t sent_bytes = testbed.env->thread_context->traffic.bytes_sent;
    fetch(reference, &result);
    while (testbed.env->thread_context->traffic.bytes_sent < sent_bytes + MIB)
        testbed_run_for(1e-4);
    transfer_release(sender.node, number);
    expect_intact(&result, LARGE_BYTES);
    payload_release(reference);
    finish();
}

Test(transfer_sim, silence_fails_a_fetch_at_both_ends_by_the_deadline)
{
    for (unsigned frozen = 0; frozen < 2; frozen++) {
        begin(&SIM_BACKEND, NULL, TRANSPORT_TCP);
        struct region *region = take(&sender, LARGE_BYTES);
        struct payload *reference = transfer_reference(
            sender.node,
            transfer_offer(sender.node, region, &(struct tensor_layout){DTYPE_INT8, 1, {LARGE_BYTES}}, NULL));
        struct result result;
        fetch(reference, &result);
        testbed_run_for(0.015);
        unsigned idle_references = 2;
        cr_assert(result.count == 0 && region->references > idle_references);
        testbed.env->ops->freeze(testbed.env, frozen, true);
        testbed_run_for(TIMEOUT_S + 1);
        if (frozen == 0)
            cr_assert(result.count == 1 && result.failure == FAILURE_TIMEOUT);
        else
            cr_assert_eq(region->references, idle_references);
        region_release(region);
        payload_release(reference);
        finish();
    }
}

Test(transfer_real, a_transport_that_the_offer_lacks_is_refused_and_tcp_always_works)
{
    begin(&REAL_BACKEND, NULL, TRANSPORT_SHM);
    struct payload *reference = transfer_reference(sender.node, offer(MIB, NULL));
    struct result result;
    receiver.transport->ops->close(receiver.transport);
    receiver.transport = open_transport(TRANSPORT_SHM_HANDOVER);
    fetch(reference, &result);
    AWAIT_RESULT(result, FAILURE_REFUSED);
    expect_contains(result.detail, "through tcp and shm only");
    result.count = 0;
    transfer_fetch(receiver.node, &(struct fetch){reference, receiver.pool, NULL, LARGE_BYTES, on_fetched, &result});
    expect_intact(&result, MIB);
    payload_release(reference);
    finish();
}

Test(transfer_real, shm_opens_nothing_but_the_segment_that_was_meant)
{
    begin(&REAL_BACKEND, NULL, TRANSPORT_SHM);
    struct region *region = take(&sender, MIB), *longer = region_create_empty(MIB + 1);
    struct transport_handshake handshake = {0};
    struct error error;
    const struct tensor_transport_ops *ops = sender.transport->ops;
    struct transfer_side transfer_side = {sender.transport, region};
    cr_assert(ops->answer(&transfer_side, (struct span){0}, &handshake, &error));
    cr_assert(ops->attach(&transfer_side, span_of(handshake.bytes, handshake.size), &error));
    ops->detach(&transfer_side);
    cr_assert_not(ops->attach(&(struct transfer_side){sender.transport, longer},
                              span_of(handshake.bytes, handshake.size), &error));
    cr_assert_not(ops->attach(&transfer_side, span_of(handshake.bytes, handshake.size - 1), &error));
    handshake.bytes[0] ^= 1; // another key
    cr_assert_not(ops->attach(&transfer_side, span_of(handshake.bytes, handshake.size), &error));
    handshake.bytes[0] ^= 1;
    int32_t file = open(SOURCE_DIR "/README.md", O_RDONLY);
    memcpy(handshake.bytes + handshake.size - sizeof file, &file, sizeof file);
    cr_assert_not(ops->attach(&transfer_side, span_of(handshake.bytes, handshake.size), &error));
    expect_contains(error.message, "something else is there");
    close(file);
    region_release(region);
    region_release(longer);
    finish();
}

static void on_marked(struct pattern_job *pattern_job, const char *fault)
{
    (void)fault;
    pattern_job->done = NULL;
    testbed_wake();
}

static bool mark(void (*start)(struct world *, struct pattern_job *), struct region *region, uint64_t serial,
                 bool every_byte)
{
    struct pattern_job pattern_job = {.region = region, .serial = serial, .every_byte = every_byte, .done = on_marked};
    start(sender.world, &pattern_job);
    AWAIT(!pattern_job.done);
    return pattern_job.succeeded;
}

Test(transfer_sim, the_checks_of_the_workload_can_fail)
{
    begin(&SIM_BACKEND, NULL, TRANSPORT_TCP);
    static const size_t SIZES[] = {4, 21, 100003};
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        struct region *region = take(&sender, SIZES[i]);
        for (int every_byte = 0; every_byte < 2; every_byte++) {
            size_t places[] = {0, SIZES[i] - 1, every_byte ? SIZES[i] / 3 : SIZES[i] / 2};
            cr_assert(mark(pattern_fill, region, 7, every_byte) && mark(pattern_check, region, 7, every_byte));
            cr_assert_not(mark(pattern_check, region, 7, every_byte), "the stamp counts twice");
            cr_assert(mark(pattern_fill, region, 7, every_byte) && !mark(pattern_check, region, 8, every_byte));
            for (size_t j = 0; j < COUNT_OF(places); j++) {
                mark(pattern_fill, region, 7, every_byte);
                region->block->data[places[j]] ^= 1;
                cr_assert_not(mark(pattern_check, region, 7, every_byte), "byte %zu of %zu", places[j], SIZES[i]);
            }
        }
        region_release(region);
    }
    finish();
}

// In the tests below, the two peers are separate processes, and one is killed while the receiver fetches continuously.

static struct payload *fetched_reference;
static struct result latest_fetch;

static void fetch_again(void *context, struct outcome outcome, const struct tensor_layout *layout,
                        struct region *region)
{
    (void)context;
    if (layout) {
        latest_fetch.count += region->size == LARGE_BYTES;
        testbed_wake();
    } else if (outcome.detail) {
        on_region(&latest_fetch, outcome, NULL);
        return;
    }
    transfer_fetch(receiver.node,
                   &(struct fetch){fetched_reference, receiver.pool, receiver.transport, LARGE_BYTES, fetch_again});
}

static void on_reference(void *context, const struct request *request)
{
    fetched_reference = payload_retain(request->message);
    for (int i = 0; i < 2; i++)
        fetch_again(context, (struct outcome){0}, NULL, NULL);
}

static void on_call_ended(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    on_region(context, outcome, NULL);
}

static void be_receiver(int socket, enum tensor_transport_kind kind)
{
    start_end(&receiver, 1, kind);
    world_serve(receiver.world, "reference", HANDLER_CALL, on_reference, NULL);
    const struct buffer *addresses = &real_peer_of(peer_of(receiver.world))->addresses;
    cr_assert_gt(write(socket, &receiver.world->self, sizeof(struct peer_id)), 0);
    cr_assert_gt(write(socket, addresses->data, addresses->size), 0);
}

static void be_sender(int socket, enum tensor_transport_kind kind, struct result *call)
{
    struct peer_id other;
    uint8_t addresses[256];
    start_end(&sender, 0, kind);
    cr_assert_eq(read(socket, &other, sizeof other), sizeof other);
    ssize_t size = read(socket, addresses, sizeof addresses);
    real_peer_introduce(real_peer_of(peer_of(sender.world)), &other, span_of(addresses, (size_t)size));
    world_call(sender.world,
               &(struct call){&other, "reference", transfer_reference(sender.node, offer(LARGE_BYTES, NULL)), NEVER_NS,
                              .done = on_call_ended, .context = call});
}

static unsigned count_segments(void)
{
    return (unsigned)strtoul(shell_output("{ ls -l /proc/%1$d/fd; cat /proc/%1$d/maps; } | grep -cE "
                                          "'memfd:(apiary|emulated)|/dev/shm/ucx|SYSV' || true",
                                          getpid()),
                             NULL, 10);
}

static void kill_in_mid_transfer(enum tensor_transport_kind kind, bool kills_sender)
{
    int sockets[2];
    struct result call = {0};
    cr_assert_eq(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
    pid_t victim = fork();
    prctl(PR_SET_PDEATHSIG, victim ? 0 : SIGKILL);
    testbed_open(&REAL_BACKEND, 2, "", "none");
    if (kills_sender == !victim)
        be_sender(sockets[0], kind, &call);
    else
        be_receiver(sockets[1], kind);
    while (!victim) // NOLINT(bugprone-infinite-loop): until it is killed
        testbed_run(TIMEOUT_S);
    // Wait until the sender has sent a few tensors. Its messages are chunks over tcp, and keepalives otherwise.
    while (kills_sender ? latest_fetch.count < 3 : testbed.env->thread_context->traffic.messages < (kind ? 6 : 60))
        testbed_run(0.001);
    cr_assert(!latest_fetch.failure && !call.count, "%s%s", latest_fetch.detail, call.detail);
    cr_assert(kills_sender || kind != TRANSPORT_SHM || count_segments() > 0);
    double killed_s = testbed_now_s();
    kill(victim, SIGKILL);
    AWAIT(kills_sender ? latest_fetch.failure : call.failure);
    cr_assert_lt(testbed_now_s() - killed_s, TIMEOUT_S / 2.0, "it took a timeout to notice");
    waitpid(victim, NULL, 0);
    testbed_stop(kills_sender);
    payload_release(fetched_reference);
    finish();
    cr_assert_eq(count_segments(), 0);
}

TestSuite(transfer_kill, .init = shell_enter, .fini = shell_leave);

#define KILL_TESTS(name, kind)                                                                                         \
    Test(transfer_kill, the_sender_over_##name)                                                                        \
    {                                                                                                                  \
        kill_in_mid_transfer(kind, true);                                                                              \
    }                                                                                                                  \
    Test(transfer_kill, the_receiver_over_##name)                                                                      \
    {                                                                                                                  \
        kill_in_mid_transfer(kind, false);                                                                             \
    }

KILL_TESTS(tcp, TRANSPORT_TCP)
KILL_TESTS(shm, TRANSPORT_SHM)
KILL_TESTS(ucx, TRANSPORT_UCX)
KILL_TESTS(emulated_cuda_ipc, TRANSPORT_CUDA_IPC)
KILL_TESTS(emulated_nccl, TRANSPORT_NCCL)

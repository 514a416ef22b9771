// Tests a `real server` on loopback against clients that misbehave. After each offence, and while the offenders are
// still connected, a good client must be served and the server's memory must be within its bound.
#include "base/machine.h"
#include "net/dht/messages.h"
#include "net/moe/client.h"
#include "net/moe/messages.h"
#include "net/real/libp2p/framing.h"
#include "net/real/libp2p/multistream.h"
#include "net/real/real_peer.h"
#include "tests/support/raw_client.h"
#include "tests/support/shell.h"

#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define WIDTH 256
#define QUEUED_LIMIT_BYTES (32 * MIB)
// Freed blocks are kept for reuse by size, and the good client's own calls need some.
#define GROWTH_MAX_BYTES (3 * QUEUED_LIMIT_BYTES)
#define CALL_TIMEOUT_NS (30 * NS_PER_S)

static struct {
    pid_t process;
    uint16_t port;
    struct peer_id id;
    struct buffer addresses;
    size_t first_peak_bytes;
} server;
static struct loop *loop;
static struct real_peer *good_client; // connected from the start
static struct raw_identity offender;
static const uint8_t CALL_ID[CALL_ID_BYTES];

static size_t peak_bytes(void)
{
    return KIB * strtoul(shell_output("awk '/^VmHWM/ { print $2 }' /proc/%d/status", server.process), NULL, 10);
}

static struct real_peer *new_client(void)
{
    struct error error;
    struct real_peer *peer = real_peer_create(loop, &(struct real_peer_options){0}, &error);
    real_peer_introduce(peer, &server.id, buffer_span(&server.addresses));
    return peer;
}

static struct tensor batch_of(size_t rows)
{
    uint8_t *bytes;
    struct tensor batch = tensor_matrix(rows, WIDTH, payload_allocate(rows * WIDTH * sizeof(float), &bytes));
    random_floats(&(struct random){rows}, (float *)(void *)bytes, rows * WIDTH, 1);
    return batch;
}

static void on_answer(void *context, struct outcome outcome, const struct tensor_list *outputs)
{
    const struct tensor *batch = context;
    cr_assert(outputs, "the good client was not served: %s", outcome.detail);
    cr_assert(
        span_equal(payload_flatten(outputs->items[0].data, &test_arena), payload_flatten(batch->data, &test_arena)));
    loop_exit(loop);
}

// Makes one unary call and one streamed call.
static void expect_answers(struct real_peer *client)
{
    for (size_t rows = 3; rows < 10000; rows *= 1000) {
        struct tensor_list inputs = {{batch_of(rows)}, 1};
        expert_call(&client->core.world, &(struct expert_call){&server.id, "expert.0", FORWARD, &inputs, GIB,
                                                               CALL_TIMEOUT_NS, on_answer, inputs.items});
        loop_run(loop);
        tensor_list_clear(&inputs);
    }
}

static void on_stopped(void *context)
{
    loop_exit(context);
}

static void expect_service(void)
{
    struct real_peer *newcomer = new_client();
    expect_answers(good_client);
    expect_answers(newcomer);
    real_peer_stop(newcomer, on_stopped, loop);
    loop_run(loop);
    if (SANITIZED) // the sanitizer holds freed memory back, and adds its own
        return;
    size_t growth_bytes = peak_bytes() - server.first_peak_bytes;
    cr_log_info("the server's peak memory has grown by %zu MiB", growth_bytes / MIB);
    cr_assert_leq(growth_bytes, GROWTH_MAX_BYTES);
}

static void start_server(rlim_t descriptors)
{
    struct error error;
    struct multiaddr address;
    machine_raise_descriptor_limit();
    server.process = fork();
    if (server.process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (descriptors)
            setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors, descriptors});
        execlp(
            "bash", "bash", "-c",
            "exec real server --device cpu --expert_cls nop --hidden_dim 256 --max_queued_bytes 32MiB --io_threads 4 "
            "--stats_report_interval 0.1 >ready 2>log",
            NULL);
        _exit(127);
    }
    const char *text = shell_output("until grep -qs ^ready ready; do kill -0 %d || exit; sleep 0.02; done; "
                                    "printf %%s $(cut -d' ' -f2 ready)",
                                    server.process);
    cr_assert(multiaddr_parse(&address, &server.id, text, &error) && multiaddr_is_loopback(&address), "%s", text);
    server.port = address.port;
    address_list_add(&server.addresses, &address, 1);
    loop = loop_create(NULL, IO_THREADS_AUTO, &error);
    raw_identity_init(&offender);
    expect_answers(good_client = new_client());
    server.first_peak_bytes = peak_bytes();
}

// It takes a second signal to end the server's wait for the offenders' requests.
static void stop_server(void)
{
    int status = -1;
    while (server.process && waitpid(server.process, &status, WNOHANG) == 0) {
        kill(server.process, SIGTERM);
        usleep(50000);
    }
    shell_leave();
}

TestSuite(misbehaving_clients, .init = shell_enter, .fini = stop_server);

static void expect_in_log(const char *words)
{
    cr_expect_eq(shell("for _ in {1..1000}; do grep -q -e '%s' log && exit; sleep 0.02; done; exit 1", words).status, 0,
                 "the log lacks \"%s\"", words);
}

static void append_zeros(struct rope *rope, size_t size)
{
    static const uint8_t ZEROS[256 * KIB];
    rope_append_copy(rope, span_of(ZEROS, size));
}

Test(misbehaving_clients, garbage_at_every_layer)
{
    static const char *const NAMES[] = {MOE_FORWARD, MOE_BACKWARD_STREAM, MOE_INFO,         DHT_STORE, DHT_FIND,
                                        DHT_PING,    "/ipfs/kad/1.0.0",   "no such handler"};
    start_server(0);
    struct random random = {1};
    uint8_t garbage[3000];
    for (int round = 0; round < 40; round++) {
        struct span bytes = span_of(garbage, 1 + random_below(&random, sizeof garbage));
        random_bytes(&random, garbage, sizeof garbage);
        send(raw_client_dial(server.port), bytes.data, bytes.size, MSG_NOSIGNAL);
        send(raw_client_connect(server.port, &offender)->descriptor, bytes.data, bytes.size, MSG_NOSIGNAL);
        raw_client_send(raw_client_connect(server.port, &offender), bytes);
        struct raw_client *client = raw_client_connect(server.port, &offender);
        struct payload *message = payload_copy_of(bytes);
        for (size_t i = 0; i < 3 * COUNT_OF(NAMES); i++) {
            struct rope data = {0};
            if (i % 3 == 0)
                rope_append_copy(&data, bytes);
            else if (i % 3 == 1)
                framing_write_request(&data, CALL_ID, &server.id, NAMES[i / 3], message);
            else
                framing_write_marked(&data, (struct frame){FRAME_MESSAGE, message});
            raw_client_open(client, NAMES[i / 3], &data);
        }
        cr_assert(raw_client_ping(client), "garbage in one stream has cost the whole connection");
        payload_release(message);
    }
    expect_service();
}

Test(misbehaving_clients, calls_that_stop_in_mid_frame)
{
    start_server(0);
    struct rope data = {0};
    struct raw_client *few = raw_client_connect(server.port, &offender),
                      *many = raw_client_connect(server.port, &offender);
    for (int i = 0; i < 1000; i++) {
        rope_append_copy(&data, span_of("\0\0\0\0\0\0\0\1\0 and no more", 20));
        raw_client_open(few, MOE_FORWARD_STREAM, &data);
    }
    cr_assert(raw_client_ping(few));
    send(few->descriptor, "\xff\xff half a record", 16, MSG_NOSIGNAL);
    // This would be 1 GB, if the server took it all.
    bool is_open = true;
    for (int i = 0; is_open && i < 4000; i++) {
        delimited_write_length(&data, 4 * MIB);
        append_zeros(&data, 250 * KIB);
        is_open = raw_client_open(many, MOE_FORWARD, &data);
    }
    cr_assert(!is_open);
    expect_in_log("most of --max_queued_bytes");
    expect_service();
}

// This sends 40 MiB, none of which ever reaches yamux. No good client is tried: beside so many connections that each
// hold little, its streamed call would hold the most, and be refused.
Test(misbehaving_clients, records_that_stop_just_before_their_end)
{
    static const uint8_t PARTIAL[65000] = {0xff, 0xff};
    start_server(0);
    static struct raw_identity ids[4]; // one id may have only 256 connections
    for (struct raw_identity *id = ids; id < ids + COUNT_OF(ids); id++) {
        raw_identity_init(id);
        for (int i = 0; i < 160; i++)
            send(raw_client_connect(server.port, id)->descriptor, PARTIAL, sizeof PARTIAL, MSG_NOSIGNAL);
    }
    expect_in_log("most of --max_queued_bytes");
}

// Each piece lies in a different read block of the server's, and keeps that whole block alive.
Test(misbehaving_clients, pieces_that_pin_large_blocks)
{
    start_server(0);
    struct rope data = {0};
    struct raw_client *client = raw_client_connect(server.port, &offender);
    bool is_open = true;
    for (int i = 0; is_open && i < 1000; i++) {
        delimited_write_length(&data, 4 * MIB);
        append_zeros(&data, 20 * KIB);
        raw_client_open(client, MOE_FORWARD, &data);
        append_zeros(&data, 256 * KIB);
        is_open = raw_client_send_data(client, 0, UINT32_MAX, &data);
    }
    cr_assert(!is_open);
    expect_service();
}

static void on_stored(void *context, struct outcome outcome, struct payload *reply)
{
    cr_assert(reply, "%s", outcome.detail);
    loop_exit(context);
}

Test(misbehaving_clients, small_requests_for_large_replies_that_are_never_read)
{
    start_server(0);
    struct dht_id key = dht_id_of_text("large");
    struct store_item item = {
        {key, .value = span_of(arena_zeroed(&test_arena, MIB), MIB), machine_unix_time_s() + 600}};
    world_call(&good_client->core.world, &(struct call){&server.id, DHT_STORE, dht_write_store(NULL, &item, 1),
                                                        CALL_TIMEOUT_NS, .done = on_stored, .context = loop});
    loop_run(loop);
    struct payload *request = dht_write_find(NULL, &key, 1, false);
    struct raw_client *client = raw_client_connect(server.port, &offender);
    struct rope data = {0};
    for (int i = 0; i < 4000; i++) { // 4 GB of replies
        framing_write_request(&data, CALL_ID, &server.id, DHT_FIND, request);
        raw_client_open(client, DHT_FIND, &data);
    }
    expect_in_log("most of --max_queued_bytes");

    uint8_t pings[12 * 1000] = {0};
    for (size_t i = 0; i < sizeof pings; i += 12)
        memcpy(pings + i, (uint8_t[]){0, 2, 0, YAMUX_SYN}, 4);
    size_t sent_bytes = 0;
    for (client = raw_client_connect(server.port, &offender); raw_client_send(client, span_of(pings, sizeof pings));)
        cr_assert_lt(sent_bytes += sizeof pings, 200 * MIB);
    expect_service();
    payload_release(request);
}

Test(misbehaving_clients, huge_lengths_that_are_only_claimed)
{
    start_server(0);
    struct rope data = {0};
    struct raw_client *client = raw_client_connect(server.port, &offender);
    delimited_write_length(&data, 1000 * GIB);
    raw_client_open(client, MOE_FORWARD, &data);
    cr_assert_eq(raw_client_await_refusal(client), REFUSAL_BAD_FRAME);
    rope_append_copy(&data, span_of("\0\x7f\xff\xff\xff\xff\xff\xff\xff", 9));
    raw_client_open(client, MOE_FORWARD_STREAM, &data);
    cr_assert_eq(raw_client_await_refusal(client), REFUSAL_BAD_FRAME);
    expect_in_log("malformed or too large");

    // Each stream sends only the first kilobyte of the largest batch that the server takes. The claims total 16 GB.
    struct tensor claim = batch_of(1);
    claim.shape[0] = 16384;
    struct payload *chunk = moe_write("expert.0", &(struct tensor_list){{claim}, 1});
    for (int i = 0; i < 1000; i++) {
        framing_write_marked(&data, (struct frame){FRAME_MESSAGE, chunk});
        raw_client_open(client, MOE_FORWARD_STREAM, &data);
    }
    cr_assert(raw_client_ping(client));
    client = raw_client_connect(server.port, &offender);
    raw_client_send(client, span_of("\0\0\0\1\0\0\0\1\xff\xff\xff\xff", 12));
    cr_assert_eq(raw_client_await_refusal(client), -1);
    expect_service();
    payload_release(chunk);
    payload_release(claim.data);
}

Test(misbehaving_clients, thousands_of_idle_connections_and_streams)
{
    start_server(0);
    for (size_t i = MIN(3000, machine_raise_descriptor_limit() - 600); i > 0; i--)
        raw_client_dial(server.port);
    struct raw_client *client = NULL;
    for (int i = 0; i < 256; i++)
        cr_assert(raw_client_ping(client = raw_client_connect(server.port, &offender)));
    cr_assert_eq(raw_client_await_refusal(raw_client_connect(server.port, &offender)), REFUSAL_CONNECTIONS);
    for (uint32_t i = 0; i <= 8192; i++)
        raw_client_send_data(client, YAMUX_SYN, 2 * i + 1, &(struct rope){0});
    cr_assert_eq(raw_client_await_refusal(client), REFUSAL_STREAMS);
    expect_service();
}

Test(misbehaving_clients, its_descriptors_used_up_by_idle_and_by_stalled_connections)
{
    start_server(64);
    for (int i = 0; i < 500; i++)
        raw_client_dial(server.port);
    expect_service();
    struct rope data = {0};
    for (int i = 0; i < 70; i++) {
        struct raw_client *client = raw_client_connect(server.port, &offender);
        delimited_write_length(&data, 100);
        raw_client_open(client, MOE_FORWARD, &data);
        cr_assert(raw_client_ping(client));
    }
    expect_in_log("no descriptor left");
    expect_service();
}

// Tests DNS lookups against a name server of the test's own. No query reaches the system's servers.
#include "base/machine.h"
#include "net/real/real_peer.h"
#include "tests/support/name_server.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <stdlib.h>

#define OWN_SERVER "nameserver 127.0.0.1\n"

static struct real_peer *peer;

struct result {
    const char *text; // the addresses with blanks after them, or the fault; NULL until it has come
};

static void begin(void)
{
    shell_enter();
    write_file("resolv.conf", OWN_SERVER "search example\n");
    write_file("hosts", "127.0.0.1 localhost\n127.0.0.9 listed alias\n");
    setenv("CARES_HOSTS", "hosts", 1);
    unsetenv("LOCALDOMAIN");
    unsetenv("RES_OPTIONS");
    testbed_open(&REAL_BACKEND, 2, "", NULL);
    peer = real_peer_of(peer_of(testbed_start(0)));
    peer->resolver = (struct resolver){"resolv.conf", name_server_start()};
}

// Returns the names that the server was asked for.
static const char *finish(void)
{
    testbed_close();
    return name_server_stop();
}

TestSuite(resolver, .init = begin, .fini = shell_leave);

static void keep(struct result *result, const char *text)
{
    cr_assert_null(result->text, "it has completed twice");
    result->text = arena_print(&test_arena, "%s", text);
    testbed_wake();
}

static void on_resolved(void *context, const struct multiaddr *name, struct span addresses, const char *fault)
{
    (void)name;
    struct buffer text = {0};
    for (struct multiaddr address; address_list_next(&addresses, &address); buffer_append_byte(&text, ' '))
        multiaddr_print(&text, &address, NULL);
    cr_assert_neq(fault != NULL, text.size > 0);
    keep(context, fault ? fault : buffer_text(&text));
    buffer_free(&text);
}

static struct multiaddr address_of(const char *host, unsigned port)
{
    struct multiaddr address;
    struct error error;
    cr_assert(multiaddr_parse(&address, NULL, arena_print(&test_arena, "%s/tcp/%u", host, port), &error), "%s",
              error.message);
    return address;
}

static void start_lookup(struct result *result, const char *host)
{
    struct multiaddr name = address_of(host, 7);
    *result = (struct result){0};
    resolver_start(peer, &name, on_resolved, result);
    cr_assert_null(result->text, "it has completed inside the call");
}

static const char *look_up(const char *host)
{
    struct result result;
    start_lookup(&result, host);
    AWAIT(result.text);
    return result.text;
}

#define expect_lookup(host, expected)                                                                                  \
    do {                                                                                                               \
        const char *found = look_up(host);                                                                             \
        cr_expect_str_eq(found, expected, "%s: %s", host, found);                                                      \
    } while (0)

Test(resolver, each_kind_of_name_gives_its_kind_of_address)
{
    expect_lookup("/dns4/both.test", "/ip4/127.0.0.1/tcp/7 ");
    expect_lookup("/dns6/both.test", "/ip6/::1/tcp/7 ");
    expect_lookup("/dns/six.test", "/ip6/::1/tcp/7 ");
    const char *both = look_up("/dns/both.test");
    expect_contains(both, "/ip4/127.0.0.1/tcp/7 ");
    expect_contains(both, "/ip6/::1/tcp/7 ");
    finish();
}

Test(resolver, the_hosts_file_localhost_and_numbers_need_no_server)
{
    expect_lookup("/dns4/listed", "/ip4/127.0.0.9/tcp/7 ");
    expect_lookup("/dns/ALIAS", "/ip4/127.0.0.9/tcp/7 ");
    expect_lookup("/dns4/localhost", "/ip4/127.0.0.1/tcp/7 ");
    expect_lookup("/dns6/localhost", "/ip6/::1/tcp/7 ");
    expect_lookup("/dns4/127.0.0.3", "/ip4/127.0.0.3/tcp/7 ");
    write_file("hosts", "");
    expect_lookup("/dns4/localhost", "/ip4/127.0.0.1/tcp/7 ");
    cr_expect_str_eq(finish(), "");
}

Test(resolver, search_domains_and_ndots_apply_as_the_configuration_changes)
{
    write_file("resolv.conf", OWN_SERVER "search example test\n");
    expect_lookup("/dns4/four", "/ip4/127.0.0.1/tcp/7 ");
    expect_lookup("/dns4/four.a", "/ip4/127.0.0.1/tcp/7 ");
    write_file("resolv.conf", OWN_SERVER "search test\noptions ndots:2\n");
    expect_lookup("/dns4/four.b", "/ip4/127.0.0.1/tcp/7 ");
    expect_lookup("/dns4/four.test.", "/ip4/127.0.0.1/tcp/7 ");
    cr_expect_str_eq(finish(), "four.example four.test four.a four.a.example four.a.test four.b.test four.test ");
}

Test(resolver, a_lost_query_is_sent_again_and_a_truncated_answer_is_fetched_over_tcp)
{
    expect_lookup("/dns4/slow.test", "/ip4/127.0.0.1/tcp/7 ");
    expect_lookup("/dns4/long.test", "/ip4/127.0.0.1/tcp/7 ");
    cr_expect_str_eq(finish(), "slow.test slow.test long.test long.test ");
}

Test(resolver, a_failure_names_its_cause)
{
    expect_lookup("/dns/missing.test", "DNS does not know that name");
    expect_lookup("/dns6/four.test.", "that name has no IPv6 address");
    expect_lookup("/dns4/failing.test.", "every DNS server is unreachable, has failed or refuses to answer");
    expect_lookup("/dns4/silent.test.", "no DNS server answered in time");
    expect_contains(look_up("/dns4/a..b"), "the DNS lookup has failed: Misformatted");
    finish();
}

Test(resolver, a_lookup_ends_at_its_deadline_while_others_go_on)
{
    struct result brief, slow;
    start_lookup(&slow, "/dns4/slow.test");
    peer->resolver.timeout_ns = 50 * NS_PER_MS;
    start_lookup(&brief, "/dns/silent.test");
    AWAIT(brief.text);
    cr_expect_str_eq(brief.text, "no DNS server answered in time");
    cr_expect_null(slow.text);
    AWAIT(slow.text);
    cr_expect_str_eq(slow.text, "/ip4/127.0.0.1/tcp/7 ");
    cr_expect_null(peer->resolver.client);
    finish();
}

Test(resolver, a_peer_stops_without_waiting_for_the_server)
{
    struct result result;
    start_lookup(&result, "/dns/silent.test");
    testbed_run_for(0.02);
    double before_s = testbed_now_s();
    testbed_stop(0);
    cr_expect_lt(testbed_now_s() - before_s, 2);
    cr_expect_str_eq(result.text, outcome_of(FAILURE_STOPPED).detail);
    expect_contains(finish(), "silent.test");
}

static void echo(void *context, const struct request *request)
{
    world_reply(context, request->id, payload_copy_of(span_of_text("here")));
}

static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    keep(context, outcome.failure ? outcome.detail : "answered");
}

static void call_at(struct result *result, const struct peer_id *id, const char *host, unsigned port)
{
    struct buffer list = {0};
    struct multiaddr address = address_of(host, port);
    address_list_add(&list, &address, 1);
    real_peer_introduce(peer, id, buffer_span(&list));
    buffer_free(&list);
    world_call(&peer->core.world, &(struct call){id, "echo", payload_copy_of(span_of_text("there?")), 60 * NS_PER_S,
                                                 .done = on_reply, .context = result});
}

static struct result job_result;

static void do_nothing(struct job *job, struct device_queue *queue)
{
    (void)job;
    (void)queue;
}

static void on_job_done(struct job *job, enum failure failure)
{
    (void)job;
    keep(&job_result, failure ? "failed" : "done");
}

Test(resolver, jobs_and_other_dials_go_on_while_more_lookups_hang_than_there_are_workers)
{
    struct world *other = testbed_start(1);
    struct span addresses = buffer_span(&real_peer_of(peer_of(other))->addresses);
    struct multiaddr listener;
    cr_assert(address_list_next(&addresses, &listener));
    world_serve(other, "echo", HANDLER_CALL, echo, other);
    size_t count = machine_cores() + 2;
    struct result *hanging = ARENA_ARRAY(&test_arena, struct result, count), call = {0};
    for (size_t i = 0; i < count; i++) {
        struct peer_id id = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){(uint8_t)i, (uint8_t)(i >> 8)});
        call_at(&hanging[i], &id, "/dns4/silent.test.", listener.port);
    }
    testbed_run_for(0.02);
    struct job job = {.run = do_nothing, .done = on_job_done, .name = "nothing"};
    world_compute(&peer->core.world, &job);
    call_at(&call, &other->self, "/dns4/four.test", listener.port);
    AWAIT(job_result.text && call.text);
    cr_expect_str_eq(job_result.text, "done");
    cr_expect_str_eq(call.text, "answered");
    for (size_t i = 0; i < count; i++)
        cr_expect_null(hanging[i].text);
    AWAIT(hanging[0].text);
    expect_contains(hanging[0].text, "cannot connect to /dns4/silent.test./tcp/");
    expect_contains(hanging[0].text, "no DNS server answered in time");
    finish();
}

// Tests of the commands `real dht`, `real dht get` and `real dht put`, on loopback.
#include "tests/support/shell.h"

TestSuite(live_peer, .init = shell_enter, .fini = shell_leave);

// The shell function `peer NAME FLAGS...` starts a DHT peer and waits until it is ready. Its address is then in the
// file NAME.
#define PEERS                                                                                                          \
    "set -e; trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"                                                  \
    "peer() { real dht --host_maddrs /ip4/127.0.0.1/tcp/0 \"${@:2}\" >$1.out 2>$1.log &\n"                             \
    "  until grep -q ^ready $1.out; do kill -0 $!; sleep 0.02; done; cut -d' ' -f2 $1.out >$1; }\n"

Test(live_peer, a_value_put_through_one_peer_is_got_through_another)
{
    const json_t *value =
        shell_json(PEERS "peer a; peer b --initial_peers $(cat a) --refresh_period 50ms\n"
                         "real dht put votes '{\"step\": [7, null]}' --subkey x --initial_peers $(cat a)\n"
                         "real dht put --initial_peers $(cat b) votes hello --subkey y --lifetime 1h\n"
                         "until grep -q '1 nodes known.*1 keys' b.log; do sleep 0.02; done\n"
                         "kill %%1; wait %%1\n"
                         "real dht get votes --initial_peers $(sed s,ip4/127.0.0.1,dns4/localhost, b)");
    cr_assert(number_at(value, "entries.0.value.step.0") == 7 &&
              strcmp(text_at(value, "entries.1.value"), "hello") == 0);
    cr_assert_float_eq(number_at(value, "entries.1.expiration_time") - number_at(value, "entries.0.expiration_time"),
                       3300, 60);
}

Test(live_peer, a_refusal_says_why)
{
    struct shell_result result =
        shell(PEERS "peer a; put() { real dht put \"$@\" --initial_peers $(cat a) || echo $?; }\n"
                    "put key 1; put key 2 --lifetime 10s; put key 3 --lifetime 9000h; put key '{broken'\n"
                    "put signed 1 --sign --identity_path me.id\n"
                    "real dht get missing --initial_peers $(cat a) || echo $?");
    cr_assert_str_eq(result.output, "1\n1\n2\n1\n", "%s", result.errors);
    expect_contains(result.errors, "expires later");
    expect_contains(result.errors, "not JSON");
    expect_contains(result.errors, "no live value");
}

Test(live_peer, an_identity_file_keeps_the_id_and_is_private)
{
    cr_assert_str_eq(shell_output(PEERS
                                  "peer a --identity_path me.id; kill %%1; wait %%1; peer b --identity_path me.id\n"
                                  "test $(basename $(cat a)) = $(basename $(cat b)); stat -c %%a me.id"),
                     "600\n");
    write_file("broken.id", "not a key");
    expect_refusal(2, "real dht --identity_path broken.id --host_maddrs /ip4/127.0.0.1/tcp/0", "broken.id");
    cr_assert_str_eq(shell_output("cat broken.id"), "not a key");
}

// Upkeep alone would need a minute at least.
Test(live_peer, a_restarted_bootstrap_peer_leads_newcomers_to_the_old_records)
{
    shell_output(PEERS "peer a --identity_path a.id; peer b --initial_peers $(cat a)\n"
                       "real dht put key 7 --initial_peers $(cat a); kill -KILL %%1; wait %%1 || true; sleep 0.3\n"
                       "real dht --identity_path a.id --host_maddrs $(sed s,/p2p/.*,, a) >/dev/null 2>&1 &\n"
                       "until real dht get key --initial_peers $(cat a); do test $SECONDS -lt 40; sleep 0.1; done");
}

Test(live_peer, an_impostor_at_the_address_is_not_joined)
{
    struct shell_result result = shell(PEERS "peer a; peer b; real dht get key --join_timeout 10ms --initial_peers "
                                             "$(dirname $(cat a))/$(basename $(cat b))");
    cr_assert_eq(result.status, 1);
    expect_contains(result.errors, "cannot join");
}

Test(live_peer, flags_that_cannot_apply_are_refused_by_name)
{
    expect_refusal(2, "real dht --use_ipfs", "--use_ipfs");
    expect_refusal(2, "real dht --initial_peer x", "did you mean \"--initial_peers\"");
    expect_refusal(2, "real dht --initial_peers /ip4/127.0.0.1/tcp/1", "/p2p/");
    expect_refusal(2, "real dht get key", "--initial_peers");
}

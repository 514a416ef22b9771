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

Test(live_peer, an_announced_port_0_is_the_port_that_is_listened_on)
{
    const char *addresses = shell_output(
        PEERS "peer a --host_maddrs /ip4/127.0.0.2/tcp/0 --announce_maddrs /ip4/127.0.0.2/tcp/0 /dns4/localhost/tcp/0\n"
              "for address in $(cut -d' ' -f2- a.out); do real dht put $address 1 --initial_peers $address; done\n"
              "peer b --announce_maddrs /ip4/0.0.0.0/tcp/0; cat b.out");
    cr_assert(!strstr(addresses, "/0.0.0.0/") && !strstr(addresses, "/tcp/0/"), "%s", addresses);
    addresses = shell_output(PEERS "peer c --announce_maddrs /ip6/::/tcp/0; cat c.out c.log");
    expect_contains(addresses, "ready /ip4/127.0.0.1/");
    expect_contains(addresses, "skipped: cannot announce /ip6/::/tcp/0");
}

Test(live_peer, a_pasted_list_is_used_as_far_as_it_can_be)
{
    struct shell_result result = shell(
        PEERS "peer a --host_maddrs /ip4/127.0.0.1/udp/0/quic /ip4/192.0.2.1/tcp/0; cat a.log >&2\n"
              "good=$(cat a) id=$(basename $(cat a)); quic=/ip4/127.0.0.1/udp/4001/quic/p2p/$id\n"
              "put() { real dht put key$((++n)) 1 --join_timeout 2 --initial_peers \"$@\"; }\n"
              "put $quic $good; put \"[<Multiaddr $quic>, <Multiaddr $good>]\"; put \"['$quic',\" \"'$good']\"\n"
              "put \"$(cat a.out)\"; put \"[('127.0.0.1', $(cut -d/ -f5 a))]\" $quic\n"
              "put $(for host in {2..41}; do echo /ip4/127.0.0.$host/tcp/$(cut -d/ -f5 a)/p2p/$id; done) $good\n"
              "peer b --initial_peers $good nonsense --announce_maddrs /ip4/127.0.0.1/tcp/0/p2p/$id; cat b.log >&2\n"
              "put “$good”; put “$good”.; put $'\\xef\\xbb\\xbf'$good; put /ip4/127.0.0.1/tcp/1/ws/p2p/$id $good.\n"
              "put $quic $quic/x || echo $?");
    cr_assert_str_eq(result.output, "2\n", "%s", result.errors);
    expect_contains(result.errors, "skipped: address \"/ip4/127.0.0.1/udp/0/quic\"");
    expect_contains(result.errors, "skipped: cannot listen on /ip4/192.0.2.1/tcp/0");
    expect_contains(result.errors, "warning: skipped: address \"/ip4/127.0.0.1/udp/4001/quic/p2p/");
    expect_contains(result.errors, "\"/ws\" is not supported");
    expect_contains(result.errors, "skipped: \"nonsense\"");
    expect_contains(result.errors, "--initial_peers: none of the 2 can be used");
}

Test(live_peer, an_empty_setting_starts_with_a_warning)
{
    const char *logs = shell_output(PEERS "peer a --initial_peers '' --announce_maddrs; cat a.log\n"
                                          "peer b --initial_peers '' $(cat a) ''; ! grep empty b.log");
    expect_contains(logs, "warning: initial_peers is empty, so this peer starts a swarm of its own");
    expect_contains(logs, "announce_maddrs is empty");
    expect_refusal(2, "real dht --identity_path ''", "--identity_path: the value is empty");
}

Test(live_peer, an_identity_that_is_in_use_is_refused_and_a_peers_own_address_is_not)
{
    struct shell_result result = shell(
        PEERS "peer root; peer a --identity_path a.id --initial_peers $(cat root)\n"
              "for through in $(cat a root) 127.0.0.1:$(cut -d/ -f5 a) 127.0.0.1:$(cut -d/ -f5 root); do\n"
              "  timeout 10 real dht --identity_path a.id --initial_peers $through 2>log || test $? = 1\n"
              "  <log grep -c \"the identity in a.id is already taken by another peer, at $(sed s,/p2p/.*,, a)\"\n"
              "done; kill %%2; wait %%2\n"
              "peer again --identity_path a.id --host_maddrs $(sed s,/p2p/.*,, a) --initial_peers $(cat a root)");
    cr_assert(result.status == 0 && strcmp(result.output, "1\n1\n1\n1\n") == 0, "%s%s", result.output, result.errors);
}

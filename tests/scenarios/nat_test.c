// Tests whole runs with NATs and relays, and the commands' flags for them.
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

TestSuite(nat_run, .fini = expect_no_leaks);
TestSuite(nat_command, .init = shell_enter, .fini = shell_leave);

static double allreduce_s(unsigned peers, double values, const char *plan, const char *hosts)
{
    const json_t *run = run_scenario(
        &SIM_BACKEND,
        "workload = 'averaging'\npayload = 'shadow'\nhosts = [%s]\n"
        "network = {rtt = '40 ms', uplink = '20 Mbit/s', downlink = '20 Mbit/s'}\n"
        "params = {num_peers = %u, target_group_size = %u, num_rounds = 2, num_parameters = %g, plan = '%s'}",
        hosts, peers, peers, values, plan);
    cr_assert_str_eq(text_at(run, "status"), "ok", "%s", json_text_at(run, "error"));
    cr_expect(number_at(run, "metrics.step_success_rate") == 1 && number_at(run, "metrics.mean_group_size") == peers);
    return number_at(run, "metrics.mean_allreduce_time_s");
}

Test(nat_at_scale, peers_behind_cones_average_almost_as_fast_as_reachable_ones)
{
    double hidden_s = allreduce_s(32, 4e6, "auto", "{count = 32, nat = 'cone'}, {count = 1, relay = true}");
    cr_expect_lt(hidden_s, 1.25 * allreduce_s(32, 4e6, "auto", ""));
}

Test(nat_run, a_plan_keeps_tensors_off_a_slow_relay)
{
    const char *hosts = "{count = 5, nat = 'symmetric'}, {count = 3}, {count = 1, relay = true, uplink = '5 Mbit/s'}";
    double planned_s = allreduce_s(8, 4e6, "auto", hosts);
    cr_expect_lt(planned_s, allreduce_s(8, 4e6, "flat", hosts) / 3);
    cr_expect_lt(planned_s, 2 * allreduce_s(8, 4e6, "auto", ""));
}

Test(nat_run, hidden_peers_serve_the_dht_and_without_a_relay_are_clients)
{
    for (int has_relay = 0; has_relay < 2; has_relay++) {
        const json_t *run = run_scenario(&SIM_BACKEND,
                                         "workload = 'dht'\nparams = {num_peers = 20, num_experts = 16}\n"
                                         "hosts = [{count = 1, relay = %s}, {count = 10, nat = 'cone'}, "
                                         "{count = 9, nat = 'symmetric'}]",
                                         has_relay ? "true" : "false");
        cr_expect_eq(number_at(run, "metrics.get_success_rate"), 1);
        cr_expect_eq(number_at(run, "metrics.client_peers"), has_relay ? 0 : 19);
    }
}

Test(nat_command, what_cannot_work_is_refused)
{
    expect_refusal(2, "real dht --force_reachability unknown", "\"public\" or \"private\"");
    expect_refusal(2, "real dht --relay_service --no_listen", "needs a peer that listens");
    expect_refusal(2, "real dht --relay_max_bytes 1GB", "need relay_service");
    expect_refusal(2, "real dht --relay_service --relay_max_bytes 1KB", "64 KiB at least");
    expect_refusal(2, "real dht --relay_service --relay_max_circuits 0", "\"unlimited\"");
    expect_refusal(2, "real dht --trusted_relays 127.0.0.1:1", "/p2p/ID");
    expect_refusal(2, "real dht --nat_port_map", "host_maddrs"); // on loopback, so no router is asked
    write_file("a.toml", "workload = 'dht'\nhosts = [{count = 1, nat = 'cone', relay = true}]");
    expect_refusal(2, "sim --scenario a.toml", "a relay must be reachable");
    write_file("b.toml", "workload = 'dht'\nhosts = [{count = 1, nat = 'cone', reachable = false}]");
    expect_refusal(2, "sim --scenario b.toml", "set one of them");
}

Test(nat_command, allow_peers_holds_through_a_relay)
{
    struct shell_result result = shell(
        "trap 'kill $(jobs -p)' EXIT\n"
        "peer() { real dht \"${@:2}\" >$1.out 2>$1.log &\n"
        "  until grep -q ^ready $1.out; do kill -0 $!; sleep 0.02; done; cut -d' ' -f2 $1.out >$1; }\n"
        "peer relay --relay_service\n"
        "real dht id --identity_path friend.id | cat - relay >allowed\n"
        "peer hidden --no_listen --trusted_relays $(cat relay) --allow_peers allowed\n"
        "grep -q p2p-circuit hidden && real dht put key 1 --initial_peers $(cat hidden) --identity_path friend.id &&\n"
        "  ! real dht get key --initial_peers $(cat hidden) &&\n"
        "  ! real dht get key --initial_peers $(cat hidden) --identity_path friend.id --no_relay --join_timeout 0.1");
    cr_expect_eq(result.status, 0, "%s", result.errors);
    expect_contains(result.errors, "not in the other's --allow_peers");
    expect_contains(result.errors, "relays are switched off here");
}

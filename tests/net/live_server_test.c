// Tests of the commands `real server` and `real train`, on loopback.
#include "tests/support/shell.h"

TestSuite(live_server, .init = shell_enter, .fini = shell_leave);

// The shell function `serve NAME FLAGS...` starts a server and waits until it is ready. Its address is then in the file
// NAME, and its process id in $server.
#define SERVERS                                                                                                        \
    "set -e; trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"                                                  \
    "serve() { rm -f $1.out; real server --device cpu \"${@:2}\" >$1.out 2>$1.log & server=$!\n"                       \
    "  until grep -qs ^ready $1.out; do kill -0 $server || { cat $1.log >&2; exit 1; }; sleep 0.02; done; cut -d' ' "  \
    "-f2 $1.out >$1; }\n"                                                                                              \
    "train() { real train --grid_size 4 --k_best 2 --initial_peers $(cat $1) \"${@:2}\"; }\n"

Test(live_server, it_saves_on_sigterm_prunes_and_resumes_with_the_same_experts)
{
    const json_t *runs = shell_json(
        SERVERS
        "flags='--hidden_dim 16 --num_experts 3 --expert_pattern expert.[0:4] --checkpoint_dir a/saved "
        "--keep_checkpoints 2'\n"
        "serve first $flags --update_period 20ms; echo [; train first --num_steps 300; kill $server; wait $server\n"
        "serve second $flags; echo ,; train second --num_steps 1; kill $server; wait $server; echo ]");
    cr_assert_lt(number_at(runs, "0.final_loss"), number_at(runs, "0.initial_loss") / 2);
    // grep fails if it finds nothing, so two empty lists cannot pass.
    cr_assert_str_eq(shell_output("grep -o 'expert\\.[0-9]' first.log | sort"),
                     shell_output("grep -o 'expert\\.[0-9]' second.log | sort"));
    // The second trainer's gate is new, but the experts have learnt.
    cr_assert_lt(number_at(runs, "1.initial_loss"), number_at(runs, "0.initial_loss") * 0.8);
    cr_assert_str_eq(shell_output("for folder in a/saved/*; do ls $folder | wc -l; done"), "2\n2\n2\n");
}

Test(live_server, killed_while_it_saves_it_comes_back_with_a_whole_checkpoint)
{
    const char *partials = shell_output(
        SERVERS
        "for round in {1..12}; do\n"
        "  serve s --hidden_dim 256 --checkpoint_dir saved --update_period 10ms; before=$(echo saved/*/*.safetensors)\n"
        "  real train --grid_size 1 --hid_dim 256 --batch_size 1 --num_steps 1e6 --initial_peers $(cat s) >/dev/null "
        "2>&1 & trainer=$!\n"
        "  until [[ $(echo saved/*/*.safetensors) != \"$before\" ]]; do sleep 0.01; done\n"
        "  until [[ -e $(echo saved/*/*.partial-$server) ]]; do :; done; kill -KILL $server $trainer; wait || true\n"
        "  [[ -e $(echo saved/*/*.partial-$server) ]] && echo cut off && break\n"
        "done; serve s --hidden_dim 256 --checkpoint_dir saved; kill $server; wait $server; ls saved/expert.0 | grep "
        "-c partial || true");
    cr_assert_str_eq(partials, "cut off\n0\n");
}

Test(live_server, servers_share_a_grid_and_join_by_any_spelling_of_an_address)
{
    write_file("config.yml", "# as hivemind-server reads it\nhidden_dim: 16\nnum_experts: 3\nno_relay: "
                             "true\ncheckpoint_dir: null\noptimizer: none\nhost_maddrs:\n  - /ip4/127.0.0.1/tcp/0\n");
    const char *uids = shell_output(
        SERVERS
        "serve a --num_experts 1; port=$(cut -d/ -f5 a)\n"
        "serve b --initial_peers \"[('localhost', $port)]\"; serve c --initial_peers 127.0.0.1:$port --num_experts 1\n"
        "serve d --expert_prefix other --expert_offset 7 --no_network; grep -ho '^serving.* on ' ?.log");
    cr_assert_str_eq(uids, "serving expert.0 on \nserving expert.1, expert.2, expert.3 on \nserving expert.4 on "
                           "\nserving other.7, other.8, other.9 on \n");
}

Test(live_server, it_logs_throughput_and_serves_metrics)
{
    const char *page = shell_output(SERVERS "serve s --hidden_dim 16 --metrics_port 0 --stats_report_interval 50ms; "
                                            "train s --num_steps 10 --batch_size 7 >losses\n"
                                            "until grep -q 'samples/s forward' s.log; do sleep 0.02; done\n"
                                            "exec 3<>/dev/tcp/127.0.0.1/$(grep -o '[0-9]*/metrics' s.log | cut -d/ "
                                            "-f1); printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3");
    expect_contains(page, "# TYPE apiary_backward_samples_total counter\napiary_backward_samples_total 70\n");
}

Test(live_server, what_cannot_apply_is_refused_by_name)
{
    write_file("bad.yml", "hidden_dim: 16\nnum_expert: 2\n");
    write_file("torch.pt", "PK\x03\x04 and so on");
    static const char *const CASES[][2] = {
        {"--custom_module_path x.py", "apiary-server"},
        {"--use_auto_relay --no_relay", "relays, which are switched off"},
        {"-c bad.yml", "bad.yml:2"},
        {"--config bad.yml", "did you mean \"--num_experts\""},
        {"--expert_uids a.1 --num_experts 2", "in one way"},
        {"--expert_uids ../x.1", "no uid"},
        {"--expert_pattern 'e.[0:2]' --num_experts 3", "gives 2 uids"},
        {"--scheduler linear", "--num_warmup_steps"},
        {"--expert_cls transformer --hidden_dim 20", "multiple"},
        {"--compression zip", "float16"},
        {"--initial_peers \"[(__import__('os').system('touch ran'), 1)]\"", "neither"},
        {"--weights missing", "missing"},
        {"--checkpoint_dir bad.yml", "not a folder"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        expect_refusal(2, arena_print(&test_arena, "real server %s", CASES[i][0]), CASES[i][1]);
    expect_refusal(1, "real server --hidden_dim 8 --weights torch.pt", "torch.save");
    expect_refusal(1,
                   "real server --hidden_dim 16 --weights " SOURCE_DIR "/tests/compute/checkpoint_format_1.safetensors",
                   "is float32 [32, 8], and this expert's is float32 [64, 16]");
    expect_refusal(2, SERVERS "serve s --hidden_dim 8 --checkpoint_dir saved; real server --checkpoint_dir saved",
                   "another server");
}

Test(live_server, num_handlers_bounds_the_io_threads_of_a_flag_or_a_config_file)
{
    write_file("threads.yml", "io_threads: 5\n");
    cr_assert_str_eq(
        shell_output(SERVERS
                     "threads() { serve s --expert_cls nop --metrics_port 0 \"$@\"\n"
                     "  exec 3<>/dev/tcp/127.0.0.1/$(grep -oP 'http://[^:]*:\\K[0-9]+' s.log)\n"
                     "  printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; grep -oP '^apiary_io_threads \\K.*' <&3; }\n"
                     "threads --io_threads 7; threads --io_threads 7 --num_handlers 3\n"
                     "threads --num_handlers 1; threads -c threads.yml --num_handlers 9\n"
                     "threads -c threads.yml --io-threads=2"),
        "7\n3\n1\n5\n2\n");
}

Test(live_server, a_repeated_uid_is_served_once)
{
    cr_assert_str_eq(shell_output(SERVERS "serve s --hidden_dim 8 --expert_uids e.0 e.1 e.0 --expert_uids e.1\n"
                                          "grep -o '^serving.* on ' s.log"),
                     "serving e.0, e.1 on \n");
}

// It announces an address that nothing listens on, or has no port and finds no relay.
Test(live_server, a_server_that_nobody_can_reach_says_so_and_declares_nothing)
{
    struct shell_result result =
        shell(SERVERS "flags='--hidden_dim 8 --expert_uids e.0 --update_period 1h'; serve good $flags\n"
                      "get() { real dht get e.0 --initial_peers $(cat good); }; get >before\n"
                      "timeout 20 real server $flags --initial_peers $(cat good) --announce_maddrs "
                      "/ip4/127.0.0.2/tcp/$(cut -d/ -f5 good) || echo $?\n"
                      "get | cmp - before; serve hidden $flags --no_listen --use_auto_relay; cat hidden.log >&2");
    cr_assert(result.status == 0 && strcmp(result.output, "1\n") == 0, "%s%s", result.output, result.errors);
    expect_contains(result.errors, "error: nobody can reach this server");
    expect_contains(result.errors, "declares none until");
}

Test(live_server, sizes_past_the_machine_are_refused_at_once_with_the_estimate)
{
    expect_refusal(2, "timeout 10 real server --device cpu --num_experts 1000 --hidden_dim 65536",
                   "weights need about 125 TiB of memory");
    expect_refusal(2, "real train --batch_size 1e6 --hid_dim 4096 --k_best 1000 --grid_size 100x100",
                   "batches need about");
    expect_refusal(2, "timeout 10 real --preset nop --num_clients 1000000", "needs about");
}

Test(live_server, it_keeps_damaged_checkpoints_and_resumes_from_the_newest_sound_one)
{
    struct shell_result result = shell(
        SERVERS "flags='--hidden_dim 8 --checkpoint_dir saved --keep_checkpoints 1'; at=saved/expert.0/checkpoint\n"
                "run() { serve s $flags \"$@\"; kill $server; wait $server; cat s.log >&2; }; run\n"
                "cp ${at}_1.safetensors good; head -c -4 good >${at}_3.safetensors\n"
                "{ head -c -4 good; printf '\\xff\\xff\\xff\\xff'; } | tee nan >${at}_2.safetensors\n"
                "run --seed 2; ls saved/expert.0; cmp good ${at}_4.safetensors; cmp nan ${at}_2.safetensors.damaged\n"
                "cp nan ${at}_4.safetensors; timeout 10 real server $flags || echo $?; test -e ${at}_4.safetensors\n"
                "timeout 10 real server --hidden_dim 8 --weights nan || echo $?");
    cr_assert_str_eq(
        result.output,
        "checkpoint_2.safetensors.damaged\ncheckpoint_3.safetensors.damaged\ncheckpoint_4.safetensors\n1\n1\n", "%s%s",
        result.output, result.errors);
    expect_contains(result.errors, "holds a NaN; it is kept as saved/expert.0/checkpoint_2.safetensors.damaged");
    expect_contains(result.errors, "cut short; it is kept as");
    expect_contains(result.errors, "no sound checkpoint");
}

Test(live_server, a_checkpoint_whose_bytes_have_changed_is_damaged)
{
    struct shell_result result = shell(
        SERVERS
        "at=saved/expert.0/checkpoint\n"
        "run() { serve s --hidden_dim 8 --checkpoint_dir saved; kill $server; wait $server; cat s.log >&2; }; run\n"
        "{ head -c -400 ${at}_1.safetensors; head -c 400 /dev/zero; } >${at}_2.safetensors\n"
        "LC_ALL=C sed 's/ffn.bias/ffn.bjas/' ${at}_1.safetensors >${at}_3.safetensors\n"
        "run; cmp ${at}_{1,4}.safetensors; serve edited --hidden_dim 8 --weights ${at}_2.safetensors.damaged");
    cr_assert_eq(result.status, 0, "%s", result.errors);
    expect_contains(result.errors, "its checksum; it is kept as saved/expert.0/checkpoint_2");
    expect_contains(result.errors, "its checksum; it is kept as saved/expert.0/checkpoint_3");
}

Test(live_server, an_empty_value_in_a_config_file_is_named)
{
    write_file("empty.yml", "hidden_dim: 8\ninitial_peers: \"\"\ncheckpoint_dir:\nweights: null\n");
    const char *log = shell_output(SERVERS "serve s -c empty.yml; cat s.log");
    expect_contains(log, "initial_peers is empty, so this peer starts a swarm of its own");
    expect_contains(log, "empty.yml:3: checkpoint_dir is empty");
    cr_expect_null(strstr(log, "weights"));
    write_file("open.yml", "allow_peers:\n");
    expect_refusal(2, "timeout 10 real server -c open.yml", "--allow_peers: the value is empty");
}

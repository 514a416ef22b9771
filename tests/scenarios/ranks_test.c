// Tests runs that a launcher spreads over several processes, and sweeps that are divided into shards.
#include "tests/support/shell.h"

#include <unistd.h>

TestSuite(ranks, .init = shell_enter, .fini = shell_leave);

// `rank R N ARGUMENTS` runs one rank, and `launch N ARGUMENTS` runs all of them. Each script has its own loopback
// address.
#define LAUNCHER                                                                                                       \
    "export MASTER_ADDR=127.$(($$ / 65536 + 1)).$(($$ / 256 & 255)).$(($$ & 255)) MASTER_PORT=29500\n"                 \
    "rank() { RANK=$1 WORLD_SIZE=$2 exec real \"${@:3}\"; }\n"                                                         \
    "launch() { for ((r = 1; r < $1; r++)); do rank $r \"$@\" & done; (rank 0 \"$@\"); s=$?; wait; return $s; }\n"
#define SMALL "--num_clients 5 --num_experts 2 --hid_dim 64 --batch_size 8"

Test(ranks, the_dht_is_one_swarm_and_one_recorded_run)
{
    const json_t *run = shell_json(LAUNCHER "launch 4 --preset dht_32peers --join_concurrency 8 --json");
    cr_assert(number_at(run, "metrics.stores") == 768 && number_at(run, "metrics.store_success_rate") == 1);
    cr_assert(number_at(run, "metrics.gets") == 256 && number_at(run, "metrics.get_success_rate") == 1);
    cr_assert(number_at(run, "metrics.node_survival_rate") == 1 && number_at(run, "metrics.ranks") == 4);
    run = shell_json("results show --json");
    cr_assert(number_at(run, "run_id") == 1 && json_array_size(at(run, "samples.get_s")) == 8);
    expect_contains(text_at(run, "machine"), "ranks 0-3 on ");
}

Test(ranks, faults_reach_the_peers_of_other_ranks)
{
    write_file("s.toml", "workload = 'dht'\nparams = {num_peers = 20, wait_before_read = '1 s'}\n"
                         "faults = [{kind = 'crash', phase = 'wait', peers = '3-4'}, "
                         "{kind = 'restart', phase = 'wait', peers = '7, 8', duration = '10 ms'}]");
    const json_t *run = shell_json(LAUNCHER "launch 3 --scenario s.toml --json");
    cr_assert(number_at(run, "metrics.peers_struck") == 4 && number_at(run, "metrics.node_survival_rate") == 0.9);
    cr_assert(number_at(run, "metrics.get_success_rate") == 1 && number_at(run, "metrics.failures_unreachable") > 0);
}

Test(ranks, the_figures_of_all_clients_and_trainers_add_up)
{
    const json_t *run = shell_json(LAUNCHER "launch 4 --preset ffn_forward " SMALL " --device cpu --json");
    cr_assert(number_at(run, "metrics.samples") == 5 * 16 * 8 && number_at(run, "metrics.checked_replies") == 5 * 16);
    cr_assert(number_at(run, "metrics.messages") == 2 * 5 * 17 && strstr(text_at(run, "device"), "cpu"));
    run = shell_json(LAUNCHER "launch 3 --preset mixture_16servers --num_servers 4 --num_steps 20 --device cpu --json");
    cr_assert(number_at(run, "metrics.steps") == 40 && number_at(run, "metrics.expert_failure_rate") == 0);
    cr_assert_lt(number_at(run, "metrics.final_loss"), number_at(run, "metrics.initial_loss"));
}

Test(ranks, peers_of_all_ranks_reach_the_exact_mean)
{
#define AVERAGING "--preset averaging_16peers --hid_size 16 --compression none --spawn_dtime 0 --json"
    const json_t *run = shell_json(LAUNCHER "launch 3 " AVERAGING " --num_rounds 2");
    cr_assert(number_at(run, "metrics.steps") == 32 && number_at(run, "metrics.step_success_rate") == 1);
    cr_assert(number_at(run, "metrics.max_error") < 1e-5 && number_at(run, "metrics.rounds_to_1e-9") == 2);
    cr_assert_eq(number_at(run, "metrics.diverged_steps"), 0);
    run = shell_json(LAUNCHER "launch 4 " AVERAGING " --num_peers 4 --duration 300ms --compute_time 20ms");
    cr_assert(number_at(run, "metrics.steps") >= 4 && number_at(run, "metrics.step_success_rate") == 1);
}

Test(ranks, a_transfer_between_two_machines_takes_only_what_can_cross)
{
    const json_t *run = shell_json(LAUNCHER "launch 2 --preset transfer --sizes 4B,1MB --num_transfers 3 --json");
    cr_assert(number_at(run, "metrics.tcp-1MB-latency_test") > 0 && number_at(run, "metrics.ranks") == 2);
    cr_assert_null(json_object_get(at(run, "metrics"), "shm-1MB-latency_test"));
}

Test(ranks, each_launcher_s_variables_are_read_and_a_sweep_meets_anew_for_each_run)
{
    static const char *const NAMES[][2] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                           {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
                                           {"PMI_RANK", "PMI_SIZE"}};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        cr_expect_str_eq(shell_output(LAUNCHER "for r in 1 0; do %s=$r %s=2 real --preset dht_32peers --sweep "
                                               "num_peers=4,5 --rendezvous $MASTER_ADDR:7777 --json & done | grep -c "
                                               "'\"ok\".*\"ranks\": *2'",
                                      NAMES[i][0], NAMES[i][1]),
                         "2\n");
}

Test(ranks, one_that_never_arrives_is_named)
{
    expect_refusal(
        1, LAUNCHER "rank 2 4 --preset dht_32peers 2>/dev/null & (rank 0 4 --preset dht_32peers --rank_timeout 2s)",
        "ranks 1, 3 of 4 did not arrive");
    cr_assert_str_eq(text_at(shell_json("results show --json"), "status"), "failed");
    expect_refusal(1, LAUNCHER "rank 1 2 --preset dht_32peers --rank_timeout 0.5s", "did not find rank 0");
    expect_refusal(1, LAUNCHER "rank 1 2 --preset dht_32peers --seed 5 & rank 0 2 --preset dht_32peers",
                   "rank 1 has another scenario");
}

Test(ranks, one_that_dies_or_falls_silent_is_named)
{
    // The server's rank prints its device once all ranks have connected.
#define ENDLESS "--preset nop " SMALL " --num_batches_per_client 1e9 --rank_timeout 3s"
#define STRIKE(signal)                                                                                                 \
    LAUNCHER ": >said; rank 0 3 " ENDLESS " & lead=$!; rank 1 3 " ENDLESS " & victim=$!; rank 2 3 " ENDLESS            \
             " 2>said &\n"                                                                                             \
             "until grep -q . said; do sleep 0.02; done; kill -" signal " $(pgrep -P $victim)\n"                       \
             "wait $lead; s=$?; kill -KILL $victim; wait; exit $s"
    expect_refusal(1, STRIKE("KILL"), "rank 1, on ");
    expect_refusal(1, STRIKE("STOP"), "has been silent for 3");
    expect_contains(text_at(shell_json("results show --json"), "error"), "rank 1, on ");
}

Test(ranks, bad_launches_are_refused)
{
    static const char *const CASES[][2] = {
        {"RANK=1 WORLD_SIZE=2 real --preset nop", "--rendezvous HOST:PORT"},
        {"RANK=2 WORLD_SIZE=2 real --preset nop", "ranks count from 0"},
        {"RANK=one WORLD_SIZE=2 real --preset nop", "RANK is \"one\""},
        {"RANK=0 WORLD_SIZE=2 real --preset nop --rendezvous localhost", "HOST:PORT"},
        {"RANK=0 WORLD_SIZE=3 real --preset minimalistic --rendezvous localhost:1", "3 ranks for 2 peers"},
        {"real --preset nop --rendezvous localhost:1", "needs ranks"},
        {"sim --preset nop --rendezvous localhost:1", "belongs to `real`"},
        {"sim --preset nop --repeat 4 --shard 4/4", "from 0 to N - 1"},
        {"SLURM_ARRAY_TASK_ID=1 SLURM_ARRAY_TASK_MIN=1 SLURM_ARRAY_TASK_MAX=7 SLURM_ARRAY_TASK_COUNT=3 "
         "sim --preset nop --repeat 4",
         "gaps"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        expect_refusal(2, CASES[i][0], CASES[i][1]);
}

Test(ranks, merged_shards_are_the_whole_sweep)
{
#define SWEEP "sim --preset dht_32peers --sweep num_peers=6,7,8,9 --repeat 2"
#define ROWS "results query --csv 'select seed, fingerprint from runs order by sweep_index' --db "
    shell_output(SWEEP " --db whole.db && " SWEEP " --db 0.db --shard 0/3\n"
                       "export SLURM_ARRAY_TASK_MIN=1 SLURM_ARRAY_TASK_MAX=3 SLURM_ARRAY_TASK_COUNT=3\n"
                       "for id in 2 3; do SLURM_ARRAY_TASK_ID=$id " SWEEP " --db $id.db; done\n"
                       "results merge 0.db 2.db 3.db --db merged.db");
    cr_assert_str_eq(shell_output(ROWS "whole.db | grep -cE '^[12],[0-9a-f]{8}'"), "8\n");
    cr_assert_str_eq(shell_output(ROWS "merged.db"), shell_output(ROWS "whole.db"));
}

Test(ranks, the_run_records_the_most_io_threads_of_any_rank_and_those_of_the_server)
{
    const json_t *run = shell_json(LAUNCHER "launch 3 --preset nop " SMALL " --io_threads 5 --device cpu --json");
    cr_assert(number_at(run, "metrics.io_threads") == 5 && number_at(run, "metrics.server_io_threads") == 2);
}

#define TINY "real --preset nop --num_clients 1 --num_experts 1 --hid_dim 8 --batch_size 1 --num_batches_per_client 1"

Test(ranks, a_count_without_a_rank_runs_alone_with_a_note)
{
    expect_refusal(0, "WORLD_SIZE=2 " TINY, "WORLD_SIZE is set, but RANK is not, so this process runs alone");
    expect_refusal(0, "WORLD_SIZE= RANK= PMI_SIZE=2 PMI_RANK= SLURM_ARRAY_TASK_ID= " TINY " --repeat 2", "runs alone");
    expect_refusal(2, "WORLD_SIZE=2 " TINY " --rendezvous localhost:1", "but RANK is not");
    expect_refusal(2, "WORLD_SIZE=2 PMI_SIZE=3 PMI_RANK=1 " TINY, "rank 1 of 3");
}

Test(ranks, a_rank_that_is_bound_to_one_core_warns)
{
    if (sysconf(_SC_NPROCESSORS_ONLN) < 2)
        cr_skip_test("it needs two processors");
    expect_refusal(0,
                   "core=$(grep -oP 'Cpus_allowed_list:\\s*\\K[0-9]+' /proc/self/status)\n"
                   "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 taskset -c $core " TINY,
                   "--bind-to none");
}

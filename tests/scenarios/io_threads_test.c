// Tests the --io_threads flag of every command.
#include "base/machine.h"
#include "tests/support/shell.h"

TestSuite(io_threads_flag, .init = shell_enter, .fini = shell_leave);

#define ECHOES "real --preset nop --device cpu --num_clients 8 --num_batches_per_client 2 --batch_size 64 --json"

static void expect_threads(const char *command, double of_run, double of_server)
{
    const json_t *run = shell_json("%s", command);
    cr_expect_eq(number_at(run, "metrics.io_threads"), of_run, "%s", command);
    cr_expect_eq(number_at(run, "metrics.server_io_threads"), of_server, "%s", command);
}

Test(io_threads_flag, a_real_run_records_its_threads_and_num_handlers_bounds_the_server_s)
{
    expect_threads(ECHOES " --io_threads 3", 3, 3);
    expect_threads(ECHOES " --io_threads 7", 7, 4);
    expect_threads(ECHOES " --io-threads=7 --num_handlers 1", 7, 1);
    expect_threads(ECHOES " --num_handlers 99", MIN(machine_cores(), 16), MIN(machine_cores(), 16));
}

Test(io_threads_flag, auto_follows_the_affinity_mask)
{
    expect_threads("taskset --cpu-list $(grep -oP 'Cpus_allowed_list:\\s*\\K[0-9]+' /proc/self/status) " ECHOES
                   " --io_threads auto",
                   1, 1);
}

Test(io_threads_flag, a_sweep_varies_it_in_both_worlds)
{
    static const char *const PROGRAMS[] = {"sim", "real"};
    for (size_t i = 0; i < COUNT_OF(PROGRAMS); i++) {
        const json_t *runs =
            shell_json("echo [$(%s --preset dht_32peers --num_peers 4 --sweep io_threads=3,auto --json | paste -sd,)]",
                       PROGRAMS[i]);
        cr_expect(number_at(runs, "0.params.io_threads") == 3 && number_at(runs, "0.metrics.io_threads") == 3);
        cr_expect_str_eq(text_at(runs, "1.params.io_threads"), "auto");
    }
}

Test(io_threads_flag, every_command_offers_it_and_refuses_a_wrong_count)
{
    static const char *const COMMANDS[] = {"sim --preset nop", "real --preset nop", "real dht",     "real dht get",
                                           "real dht put",     "real server",       "real average", "real train"};
    static const char *const WRONG[] = {"0", "257", "-1", "1.5", "many"};
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++) {
        expect_contains(shell_output("%s --help", COMMANDS[i]), "--io_threads N|auto");
        expect_refusal(2, arena_print(&test_arena, "%s --io_threads", COMMANDS[i]), "needs a value");
        // The timeout is needed because a peer that accepted the count would run forever.
        for (size_t j = 0; j < COUNT_OF(WRONG); j++)
            expect_refusal(2, arena_print(&test_arena, "timeout 10 %s --io_threads=%s", COMMANDS[i], WRONG[j]),
                           arena_print(&test_arena,
                                       "--io_threads: \"%s\" is neither auto nor a whole number from 1 to 256",
                                       WRONG[j]));
    }
}

// Tests of the results database: concurrent and killed writers, a full disk, foreign files and an old schema.
#include "results/database.h"
#include "tests/support/shell.h"

#include <sys/wait.h>
#include <unistd.h>

TestSuite(database, .init = shell_enter, .fini = shell_leave);

#define TINY "sim --preset dht_32peers --num_peers 4 --num_experts 4"

static double query_number(const char *sql)
{
    return number_at(shell_json("results query --json \"select (%s) as n\"", sql), "n");
}

static void expect_consistent(void)
{
    cr_assert_str_eq(shell_output("results query --csv 'pragma integrity_check'"), "integrity_check\nok\n");
    cr_assert_eq(
        query_number("select count(*) from runs where status = 'ok' and id not in (select run_id from series intersect "
                     "select run_id from metrics)"),
        0);
}

Test(database, sixteen_writers_lose_no_run)
{
    shell_output(
        "for writer in {1..16}; do " TINY
        " --repeat 4 >/dev/null & writers+=($!); done; for writer in ${writers[@]}; do wait $writer || exit; done");
    cr_assert_eq(query_number("select count(*) from runs"), 64);
    expect_consistent();
}

Test(database, stays_consistent_whenever_its_writer_is_killed)
{
    shell_output(TINY "; for delay in {10..49}; do " TINY
                      " --repeat 100000 --fresh & sleep 0.0$delay; kill -KILL $!; wait; done; true");
    expect_consistent();
}

Test(database, a_half_written_run_is_rolled_back_by_the_next_reader)
{
    shell_output(TINY);
    pid_t writer = fork();
    if (writer == 0) {
        struct error error;
        sqlite3 *database = database_open("results.db", DATABASE_WRITE, &error);
        _exit(sqlite3_exec(database, "BEGIN; UPDATE runs SET label = 'half'; DELETE FROM metrics", NULL, NULL, NULL) ||
              sqlite3_db_cacheflush(database));
    }
    int status;
    cr_assert(waitpid(writer, &status, 0) == writer && status == 0 && access("results.db-journal", F_OK) == 0);
    cr_assert_eq(query_number("select count(label) from runs"), 0);
    expect_consistent();
}

static void execute(const char *path, const char *sql)
{
    sqlite3 *database;
    cr_assert(sqlite3_open(path, &database) == SQLITE_OK && sqlite3_exec(database, sql, NULL, NULL, NULL) == SQLITE_OK);
    sqlite3_close(database);
}

Test(database, an_unusable_file_is_refused_before_the_run_and_left_untouched)
{
    write_file("notes.db", "my notes, which are longer than a header of SQLite's is not\n");
    execute("foreign.db", "CREATE TABLE runs (x)");
    shell_output(TINY " --db newer.db");
    execute("newer.db", "PRAGMA user_version = 99");
    const char *before = shell_output("sha256sum *.db*");
    static const char *const CASES[][2] = {{"notes.db", "not a database"}, {"foreign.db", "not one of Apiary's"},
                                           {"newer.db", "version 99"},     {"no/such/folder.db", "No such file"},
                                           {".", "not a regular file"},    {"/proc/apiary.db", "/proc/apiary.db"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        expect_refusal(2, arena_print(&test_arena, "sim --preset dht_100k --db %s", CASES[i][0]), CASES[i][1]);
        expect_refusal(2, arena_print(&test_arena, "results list --db %s", CASES[i][0]), CASES[i][1]);
    }
    expect_refusal(2, "results list", "results.db");
    cr_assert_str_eq(shell_output("sha256sum *.db*"), before);
}

Test(database, results_are_printed_when_the_disk_is_full)
{
    shell_output(TINY);
    // A limit on the size of files stands in for a full disk: the database cannot grow.
    struct shell_result result = shell("(ulimit -f $(($(stat -c %%s results.db) / 1024)); " TINY
                                       " --label $(printf %%020000d 0) --json) | cut -c1-300");
    cr_assert_eq(result.status, 1);
    expect_contains(result.errors, "was not recorded");
    expect_contains(result.output, "{\"run_id\": null");
    cr_assert_eq(query_number("select count(*) from runs"), 1);
    expect_consistent();
}

Test(database, schema_version_1_is_migrated_and_takes_more_runs)
{
    shell_output("cp " SOURCE_DIR "/tests/results/version_1.sqlite results.db && chmod u+w results.db");
    const json_t *run = shell_json("results show 2 --json");
    cr_assert(number_at(run, "params.num_peers") == 8 && number_at(run, "metrics.gets") == 256 &&
              json_array_size(at(run, "samples.get_s")) == 8);
    cr_assert_str_eq(text_at(run, "label"), "kept");
    cr_assert_eq(number_at(shell_json("sim --scenario <(results show 2 --toml) --json"), "run_id"), 4);
    cr_assert_eq(query_number("select user_version from pragma_user_version"), SCHEMA_VERSION);
}

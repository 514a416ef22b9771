// Tests that a finished run is never lost, whatever keeps the database from taking it.
#include "results/database.h"
#include "tests/support/shell.h"

TestSuite(unsaved_runs, .init = shell_enter, .fini = shell_leave);

#define TINY "sim --preset dht_32peers --num_peers 4 --num_experts 4"
#define IMPATIENT "APIARY_DB_TIMEOUT=50ms "
// Runs the command that the message gives.
#define IMPORT_AS_TOLD "eval \"$(grep -o 'results import [^`]*' message | sort -u)\""

// Closing the connection releases the lock.
static sqlite3 *hold_lock(const char *sql)
{
    sqlite3 *database;
    cr_assert(sqlite3_open("results.db", &database) == SQLITE_OK &&
              sqlite3_exec(database, sql, NULL, NULL, NULL) == SQLITE_OK);
    return database;
}

static double count_whole_runs(void)
{
    return number_at(shell_json("results query --json 'select count(*) as n from runs where id in (select run_id from "
                                "series intersect select run_id from samples intersect select run_id from metrics)'"),
                     "n");
}

Test(unsaved_runs, a_lock_of_any_kind_loses_no_run_and_no_sweep)
{
    static const char *const LOCKS[] = {"BEGIN; SELECT * FROM runs", "BEGIN IMMEDIATE", "BEGIN EXCLUSIVE"};
    shell_output(TINY);
    for (size_t i = 0; i < COUNT_OF(LOCKS); i++) {
        sqlite3 *holder = hold_lock(LOCKS[i]);
        cr_expect_eq(shell(IMPATIENT TINY " 2>message").status, 1);
        cr_expect_eq(shell(IMPATIENT TINY " --repeat 2 2>>message").status, 1);
        sqlite3_close(holder);
        expect_contains(shell_output("cat message"), "database is locked");
        shell_output(IMPORT_AS_TOLD " && " IMPORT_AS_TOLD);
        cr_assert_eq(count_whole_runs(), 1 + 3 * (double)(i + 1), "%s", LOCKS[i]);
    }
    expect_refusal(2, "APIARY_DB_TIMEOUT=soon " TINY, "APIARY_DB_TIMEOUT");
}

Test(unsaved_runs, a_full_disk_loses_no_run)
{
    shell_output(TINY);
    // A limit on the size of files stands in for a full disk: the database cannot grow.
    const char *limit = "ulimit -f $(($(stat -c %s results.db) / 1024))";
    cr_assert_eq(shell("(%s; " TINY " --label $(printf %%020000d 0)) 2>message", limit).status, 1);
    shell_output(IMPORT_AS_TOLD);
    cr_assert_eq(count_whole_runs(), 2);

    // Now no file takes the run either, and none is left with half of it.
    cr_assert_eq(
        shell("rm unsaved-*; (%s; HOME=. " TINY " --label $(printf %%0100000d 0) 2>&1) | cat >message", limit).status,
        1);
    shell_output("grep '^{' message | results import && ! ls unsaved-*");
    cr_assert_eq(count_whole_runs(), 3);
}

// The run waits for a reader of its trace, which first takes the database's folder away. That stops root too, whom a
// read-only folder would not.
Test(unsaved_runs, a_folder_that_can_no_longer_be_written_loses_no_run)
{
    struct shell_result result =
        shell("mkdir 'a b' && mkfifo trace && { " TINY " --db 'a b/results.db' --trace trace 2>message & } && "
              "cat trace >/dev/null && until [ -s 'a b/results.db' ] && [ ! -e 'a b/results.db-journal' ] && "
              "[ -n \"$(pgrep -P $!)\" ]; do sleep 0.01; done; mv 'a b' gone; cat trace >/dev/null; wait $!");
    cr_assert_eq(result.status, 1);
    shell_output("mv gone 'a b' && " IMPORT_AS_TOLD " && mv 'a b/results.db' .");
    cr_assert_eq(count_whole_runs(), 1);
}

// Tests that every program reports output that it could not write.
#include "base/files.h"
#include "base/text.h"
#include "tests/support/shell.h"

TestSuite(failed_output, .init = shell_enter, .fini = shell_leave);

#define TINY " --preset dht_32peers --num_peers 4 --num_experts 4"

Test(failed_output, to_standard_output)
{
    const char *commands =
        "sim" TINY "|sim" TINY " --json|sim" TINY " --repeat 2|sim --list|sim --help|sim --version|sim explore --help|"
        "real" TINY " --json|real --help|real dht --help|real dht get --help|real dht id --identity_path a.id|"
        "real average --help|real server --help|real train --help|real calibrate --help|real survey --help|"
        "results --help|results --version|results list|results list --json|results show|results compare 1 2|"
        "results query 'select 1'|results export|results report -";
    for (int i = 0; text_choice_at(commands, i).data; i++) {
        const char *command = arena_text(&test_arena, text_choice_at(commands, i));
        struct shell_result result = shell("%s >/dev/full", command);
        cr_expect(result.status != 0 && strstr(result.errors, "cannot write") && strstr(result.errors, "No space left"),
                  "%s: status %d, and:\n%s", command, result.status, result.errors);
    }
    expect_refusal(1, "sim" TINY " --json --label closed >&-", "cannot write to standard output: Bad file descriptor");
    expect_contains(shell_output("results list"), "closed");
}

Test(failed_output, to_a_file)
{
    shell_output("sim" TINY " && ln -s /dev/full full");
    expect_refusal(2, "results report full", "cannot write full: No space left");
    expect_refusal(2, "ulimit -f 1; results report", "cannot write report.html: File too large");
    expect_refusal(2, "sim" TINY " --trace full", "cannot write the trace full");
    expect_refusal(1, "ulimit -f 200; sim --preset averaging_16peers --trace t.json", "cannot write the trace t.json");
}

// Models, checkpoints and profiles are written by file_replace.
Test(failed_output, to_a_device_in_place_of_a_file)
{
    struct error error;
    shell_output("ln -s /dev/full full");
    cr_assert_not(file_replace("full", (struct span[]){span_of_text("text")}, 1, &error));
    expect_contains(error.message, "No space left");
    shell_output("test -L full");
}

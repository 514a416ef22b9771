// The layout that docs/architecture.md promises.
#include "tests/support/shell.h"

TestSuite(layout, .init = shell_enter, .fini = shell_leave);

#define CHECK_ORDER SOURCE_DIR "/tests/checks/folder_order.sh"
#define LINKS BINARY_DIR "/generated/target_links.txt"

Test(layout, folders_include_and_link_only_those_before_them)
{
    cr_assert_str_eq(shell_output(CHECK_ORDER " " SOURCE_DIR " " LINKS " || echo failed"), "");
}

Test(layout, the_check_sees_an_include_a_link_and_a_folder_against_the_order)
{
    const char *found =
        shell_output("mkdir -p tree/{docs,net/dht,sim,extra} && cp " SOURCE_DIR "/docs/architecture.md tree/docs\n"
                     "echo '#include \"sim/model.h\"' >tree/net/dht/get.c\n"
                     "echo '#include \"net/world.h\"' | tee tree/sim/allowed.c >tree/extra/new.c\n"
                     "{ grep -v '^apiary_api ' " LINKS "; echo 'apiary_net_real apiary_results'; } >links\n" CHECK_ORDER
                     " tree links || echo failed");
    cr_assert_str_eq(found, "there is no target apiary_api\n"
                            "extra/new.c:1 includes net/world.h, and docs/architecture.md does not list both folders\n"
                            "net/dht/get.c:1 includes sim/model.h, but sim comes after net\n"
                            "the target apiary_net_real links apiary_results, but results comes after net\n"
                            "failed\n");
}

Test(layout, the_top_of_scenarios_holds_only_presets)
{
    cr_assert_str_eq(shell_output("find " SOURCE_DIR "/scenarios -maxdepth 1 -type f -not -name '*.toml'"), "");
}

// Whether a payload has bytes is known to payloads and jobs alone.
Test(layout, protocols_do_not_ask_for_shadows)
{
    cr_assert_str_eq(
        shell_output("cd " SOURCE_DIR "/net && ls -d averaging dht moe transfer >/dev/null && "
                     "{ grep -rin shadow averaging dht moe transfer training/{diloco,lineage,sync}.c || true; }"),
        "");
}

// Tests the README's commands, the links in the docs, and each command's help.
#include "tests/support/shell.h"

TestSuite(manual, .init = shell_enter, .fini = shell_leave);

// Those that need Python, or never end, are in tests/interop.
Test(manual, the_quick_commands_of_the_readme_work)
{
    const char *output =
        shell_output("set -e; sed -nE 's,^\\./run ((sim|results) .*),\\1,p' " SOURCE_DIR "/README.md >commands\n"
                     "test $(wc -l <commands) -ge 3; . ./commands");
    expect_contains(output, "dht_32peers");
    expect_contains(output, "* best");
}

Test(manual, every_link_has_its_file_and_heading_and_the_readme_lists_every_page)
{
    cr_assert_str_eq(
        shell_output(
            "cd " SOURCE_DIR "; grep -qP '\\]\\(docs/' README.md || echo 'no link is found'\n"
            "for page in README.md docs/*.md; do\n"
            "  [[ $page == README.md ]] || grep -qF \"($page)\" README.md || echo \"$page is not listed\"\n"
            "  grep -oP '\\]\\(\\K(?!https?:)[^)]+' $page | while IFS=# read -r file heading; do\n"
            "    target=$(dirname $page)/${file:-$(basename $page)}\n"
            "    [[ -e $target ]] && { [[ -z $heading ]] ||\n"
            "      sed -nE 's/^#+ //p' $target | tr 'A-Z ' a-z- | tr -cd 'a-z0-9_\\n-' | grep -qx $heading; } ||\n"
            "      echo \"$page links to $file#$heading\"\n"
            "  done\n"
            "done"),
        "");
}

Test(manual, every_help_fits_a_terminal_and_shows_an_example)
{
    cr_assert_str_eq(
        shell_output(
            "for command in sim 'sim explore' real results real\\ {dht,server,train,average,calibrate,survey} \\\n"
            "    real\\ dht\\ {get,put,id} results\\ {list,show,query,compare,export,merge,report,import}; do\n"
            "  $command --help >help || echo \"$command fails\"\n"
            "  grep -qE '^  (ssh|sim|real|results) ' help || echo \"$command has no example\"\n"
            "  (($(wc -L <help) <= 120 && $(wc -l <help) <= 70)) || echo \"$command: $(wc -lL <help)\"\n"
            "done"),
        "");
}

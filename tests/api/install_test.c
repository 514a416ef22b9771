// Tests what `cmake --install` installs, as a user outside the source tree would use it.
#include "tests/support/shell.h"

static void install(void)
{
    shell_enter();
    if (SANITIZED)
        cr_skip_test("a sanitized library needs sanitized programs");
    shell_output("cmake --install " BINARY_DIR " --prefix $PWD/prefix");
}

TestSuite(install, .init = install, .fini = shell_leave);

Test(install, the_c_example_builds_both_ways_and_averages)
{
    write_file("CMakeLists.txt",
               "cmake_minimum_required(VERSION 3.22)\nproject(Example C)\nfind_package(Apiary 0.1 REQUIRED)\n"
               "add_executable(average average.c)\ntarget_link_libraries(average Apiary::apiary)\n");
    cr_assert_str_eq(
        shell_output("set -e; cp " SOURCE_DIR "/examples/average.c .\n"
                     "export PKG_CONFIG_PATH=$(dirname $(find $PWD/prefix -name apiary.pc))\n"
                     "cc -std=c99 -Wall -Wextra -pedantic average.c $(pkg-config --cflags --libs apiary) -o average\n"
                     "(cmake -B made -G Ninja -DCMAKE_PREFIX_PATH=$PWD/prefix && cmake --build made) >&2\n"
                     "made/average 1 >first & until [ -s first ]; do kill -0 $!; sleep 0.02; done\n"
                     "LD_LIBRARY_PATH=$PKG_CONFIG_PATH/.. ./average 3 $(head -1 first) >second 2>said; wait $!\n"
                     "tail --quiet --lines +2 first second; cat said"),
        "2 2 2 2\n2 2 2 2\n");
}

Test(install, the_library_exports_the_headers_functions_and_nothing_else)
{
    const char *declared = shell_output(
        "grep -hv '^ *//\\|^typedef' prefix/include/apiary*.h | grep -o 'apiary_[a-z_]*(' | tr -d '(' | sort");
    expect_contains(declared, "apiary_step\n");
    cr_assert_str_eq(shell_output("nm -D --defined-only --just-symbols $(find prefix -name libapiary.so) | sort"),
                     declared);
}

static const char *completions_of(const char *words)
{
    return shell_output("PATH=$PWD/prefix/bin:$PATH; source prefix/share/bash-completion/completions/real\n"
                        "COMP_WORDS=(%s); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _apiary; echo \"${COMPREPLY[*]}\"",
                        words);
}

Test(install, the_shell_completes_commands_flags_and_presets)
{
    cr_expect_str_eq(completions_of("results com"), "compare\n");
    cr_expect_str_eq(completions_of("real a"), "average\n");
    cr_expect_str_eq(completions_of("sim e"), "explore\n");
    cr_expect_str_eq(completions_of("real dht p"), "put\n");
    cr_expect_str_eq(completions_of("real dht put --life"), "--lifetime\n");
    cr_expect_str_eq(completions_of("sim --preset dht_3"), "dht_32peers\n");
    cr_expect_str_eq(completions_of("sim --preset averaging_16peers --target"), "--target_group_size\n");
}

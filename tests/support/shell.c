#include "tests/support/shell.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static char folder[] = "/tmp/apiary-test-XXXXXX";

void shell_enter(void)
{
    cr_assert(mkdtemp(folder) && chdir(folder) == 0);
    setenv("PATH", arena_print(&test_arena, BINARY_DIR "/bin:%s", getenv("PATH")), 1);
    unsetenv("APIARY_DB");
    // Criterion marks its worker processes with this variable.
    unsetenv("BXFI_MAP");
}

void shell_leave(void)
{
    cr_assert_eq(system(arena_print(&test_arena, "rm -rf '%s'", folder)), 0);
}

void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    cr_assert(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s", path);
}

static const char *read_text(const char *path)
{
    struct buffer buffer = {0};
    struct error error;
    cr_assert(buffer_read_file(&buffer, path, GIB, &error), "%s", error.message);
    const char *text = arena_text(&test_arena, buffer_span(&buffer));
    buffer_free(&buffer);
    return text;
}

static struct shell_result run(bool must_succeed, const char *format, va_list arguments)
{
    char *command;
    cr_assert_geq(vasprintf(&command, format, arguments), 0);
    write_file(".script", command);
    // The limit ends the script's whole process group, should it hang.
    int status = system("timeout --kill-after 5 240 bash -o pipefail .script >.output 2>.errors </dev/null");
    struct shell_result result = {WEXITSTATUS(status), read_text(".output"), read_text(".errors")};
    cr_assert(!must_succeed || result.status == 0, "`%s` exited with %d:\n%s", command, result.status, result.errors);
    free(command);
    return result;
}

#define RUN(result, must_succeed, format)                                                                              \
    va_list arguments;                                                                                                 \
    va_start(arguments, format);                                                                                       \
    struct shell_result result = run(must_succeed, format, arguments);                                                 \
    va_end(arguments)

struct shell_result shell(const char *format, ...)
{
    RUN(result, false, format);
    return result;
}

const char *shell_output(const char *format, ...)
{
    RUN(result, true, format);
    return result.output;
}

json_t *shell_json(const char *format, ...)
{
    static json_t *kept;
    RUN(result, true, format);
    kept = kept ? kept : json_array();
    json_t *value = json_loads(result.output, JSON_DECODE_ANY, NULL);
    cr_assert(value, "this is not one JSON value:\n%s", result.output);
    json_array_append_new(kept, value);
    return value;
}

void expect_refusal(int status, const char *command, const char *words)
{
    struct shell_result result = shell("%s", command);
    cr_expect(result.status == status && strstr(result.errors, words),
              "`%s` should exit with %d and say \"%s\"; it exited with %d:\n%s", command, status, words, result.status,
              result.errors);
}

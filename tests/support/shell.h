// Runs the programs as a user would, with bash, in a temporary folder of the test's own.
#pragma once

#include "tests/support/vectors.h"

struct shell_result {
    int status;
    const char *output, *errors; // they live until the test ends
};

// Use these as a suite's .init and .fini.
void shell_enter(void);
void shell_leave(void);

PRINTF_LIKE(1) struct shell_result shell(const char *format, ...);
// Returns the command's standard output. The command must succeed.
PRINTF_LIKE(1) const char *shell_output(const char *format, ...);
// Like shell_output, but parses the output as JSON.
PRINTF_LIKE(1) json_t *shell_json(const char *format, ...);
// The command must exit with that status, and print `words` on standard error.
void expect_refusal(int status, const char *command, const char *words);
void write_file(const char *path, const char *text);

#define expect_contains(text, words) cr_expect(strstr(text, words), "\"%s\" is not in:\n%s", words, text)

// The wheel's programs are started as `apiary sim`, and so on. Help and messages name them as the user has to type
// them.
#pragma once

#include "base/error.h"

#include <stdio.h>

// What stands before the program's name in argv[0], such as "apiary ", or else `otherwise`.
const char *command_name_prefix(const char *otherwise);

// Copies `text`, and puts that prefix before each `sim`, `real` or `results` that begins a command: in an indented
// line, in backquotes or after a pipe. It cuts what does not fit, and returns the whole length, as snprintf does.
size_t command_name_expand(char *output, size_t size, const char *text);

// printf with those prefixes.
PRINTF_LIKE(1) void command_name_printf(const char *format, ...);

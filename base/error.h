// Error messages. A function that can fail returns false or NULL and fills the caller's `struct error`.
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

struct error {
    char message[640];
};

PRINTF_LIKE(2) void error_set(struct error *error, const char *format, ...);
// Puts "<context>: " before the message.
PRINTF_LIKE(2) void error_prefix(struct error *error, const char *format, ...);
PRINTF_LIKE(2) void error_append(struct error *error, const char *format, ...);

// These set or prefix the message and evaluate to false, for `return FAIL(error, "...")`.
#define FAIL(error, ...) (error_set((error), __VA_ARGS__), false)
#define FAIL_WITHIN(error, ...) (error_prefix((error), __VA_ARGS__), false)

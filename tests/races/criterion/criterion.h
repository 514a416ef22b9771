// A stand-in for the part of Criterion that the threaded tests use. Criterion itself cannot start under
// ThreadSanitizer: it maps its memory at addresses that the sanitizer keeps for itself.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

struct plain_test {
    const char *suite, *name; // the name is NULL for a suite's own entry
    void (*body)(void);
    void (*init)(void), (*fini)(void);
    struct plain_test *next;
};

void plain_register(struct plain_test *test);
// The format starts with a space, so that it is never empty.
void plain_fail(const char *file, int line, const char *condition, const char *format, ...);
_Noreturn void plain_end(bool is_skipped);

#define PLAIN_ENTRY(symbol, ...)                                                                                       \
    __attribute__((constructor)) static void register_##symbol(void)                                                   \
    {                                                                                                                  \
        static struct plain_test test = {__VA_ARGS__};                                                                 \
        plain_register(&test);                                                                                         \
    }
#define TestSuite(suite, ...) PLAIN_ENTRY(suite, #suite, __VA_ARGS__) struct plain_test
#define Test(suite, name, ...)                                                                                         \
    static void suite##_##name(void);                                                                                  \
    PLAIN_ENTRY(suite##_##name, #suite, #name, suite##_##name, __VA_ARGS__)                                            \
    static void suite##_##name(void)

#define cr_expect(holds, ...) ((holds) ? (void)0 : plain_fail(__FILE__, __LINE__, #holds, " " __VA_ARGS__))
#define cr_assert(holds, ...)                                                                                          \
    ((holds) ? (void)0 : (plain_fail(__FILE__, __LINE__, #holds, " " __VA_ARGS__), plain_end(false)))
#define cr_assert_fail(...) cr_assert(false, __VA_ARGS__)
#define cr_log_info(...) (void)0
#define cr_skip_test(...) plain_end(true)

#define cr_assert_eq(a, b, ...) cr_assert((a) == (b), __VA_ARGS__)
#define cr_assert_neq(a, b, ...) cr_assert((a) != (b), __VA_ARGS__)
#define cr_assert_lt(a, b, ...) cr_assert((a) < (b), __VA_ARGS__)
#define cr_assert_leq(a, b, ...) cr_assert((a) <= (b), __VA_ARGS__)
#define cr_assert_gt(a, b, ...) cr_assert((a) > (b), __VA_ARGS__)
#define cr_assert_geq(a, b, ...) cr_assert((a) >= (b), __VA_ARGS__)
#define cr_assert_not(a, ...) cr_assert(!(a), __VA_ARGS__)
#define cr_assert_null(a, ...) cr_assert(!(a), __VA_ARGS__)
#define cr_assert_not_null(a, ...) cr_assert(a, __VA_ARGS__)
#define cr_assert_str_eq(a, b, ...) cr_assert(strcmp(a, b) == 0, __VA_ARGS__)
#define cr_assert_str_neq(a, b, ...) cr_assert(strcmp(a, b) != 0, __VA_ARGS__)
#define cr_assert_arr_eq(a, b, size, ...) cr_assert(memcmp(a, b, size) == 0, __VA_ARGS__)
#define cr_assert_float_eq(a, b, most, ...) cr_assert(fabs((double)(a) - (b)) <= (most), __VA_ARGS__)
#define cr_expect_eq(a, b, ...) cr_expect((a) == (b), __VA_ARGS__)
#define cr_expect_neq(a, b, ...) cr_expect((a) != (b), __VA_ARGS__)
#define cr_expect_lt(a, b, ...) cr_expect((a) < (b), __VA_ARGS__)
#define cr_expect_leq(a, b, ...) cr_expect((a) <= (b), __VA_ARGS__)
#define cr_expect_gt(a, b, ...) cr_expect((a) > (b), __VA_ARGS__)
#define cr_expect_geq(a, b, ...) cr_expect((a) >= (b), __VA_ARGS__)
#define cr_expect_not(a, ...) cr_expect(!(a), __VA_ARGS__)
#define cr_expect_null(a, ...) cr_expect(!(a), __VA_ARGS__)
#define cr_expect_not_null(a, ...) cr_expect(a, __VA_ARGS__)
#define cr_expect_str_eq(a, b, ...) cr_expect(strcmp(a, b) == 0, __VA_ARGS__)
#define cr_expect_str_neq(a, b, ...) cr_expect(strcmp(a, b) != 0, __VA_ARGS__)
#define cr_expect_float_eq(a, b, most, ...) cr_expect(fabs((double)(a) - (b)) <= (most), __VA_ARGS__)

// Tests that protocol code reaches the world through net/world.h alone, by reading the symbols of its compiled objects.
#include "tests/support/shell.h"

TestSuite(seam, .init = shell_enter, .fini = shell_leave);

#define FORBIDDEN                                                                                                      \
    "'^_*(socket|socketpair|connect|accept4?|bind|listen|send(to|msg)?|recv(from|msg)?|readv?|writev?|p?poll|p?"       \
    "select|"                                                                                                          \
    "epoll_.*|getaddrinfo|time|clock(_.*)?|gettimeofday|timespec_get|(u|nano)?sleep|timer(fd)?_.*|pthread_.*|thrd_.*|" \
    "mtx_.*|sem_.*|fork|syscall|GOMP_.*|rand|random|getrandom|RAND_.*|event_.*|ev(buffer|conn|dns|util).*|"            \
    "bufferevent_.*|"                                                                                                  \
    "cu[A-Z].*|cuda.*|cublas.*|nccl.*|dnnl_.*|machine_.*|thread_.*|scheduler_.*|loop_.*|real_.*|channel_.*|f?printf(_" \
    "chk)?|log_.*)$'"

static const char *forbidden_symbols(const char *library)
{
    return shell_output("nm --undefined-only --format=just-symbols " BINARY_DIR "/%s >symbols && test -s symbols && "
                        "{ grep -E " FORBIDDEN " symbols || true; }",
                        library);
}

Test(seam, protocols_refer_to_no_socket_clock_thread_or_device)
{
    cr_assert_str_eq(forbidden_symbols("libapiary_net.a"), "");
    cr_assert_str_eq(forbidden_symbols("libapiary_net_wire.a"), "");
}

Test(seam, the_check_sees_them_in_the_real_world)
{
    const char *symbols = forbidden_symbols("libapiary_net_real.a");
    expect_contains(symbols, "socket\n");
    expect_contains(symbols, "event_add\n");
    expect_contains(symbols, "pthread_");
    expect_contains(symbols, "machine_monotonic_ns\n");
}

Test(seam, protocols_have_no_variables_of_their_own)
{
    cr_assert_str_eq(
        shell_output("objdump --syms " BINARY_DIR "/libapiary_net.a >symbols && "
                     "{ grep -E ' O \\.(bss|data|data\\.rel|data\\.rel\\.local)\\s' symbols | grep -v asan || true; }"),
        "");
}

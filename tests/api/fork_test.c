// Tests that a forked child keeps none of its parent's ports and connections.
#include "api/apiary.h"
#include "base/machine.h"
#include "base/units.h"
#include "tests/support/shell.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static apiary_peer_info info_of(apiary_peer *peer)
{
    apiary_peer_info info = {sizeof info};
    apiary_peer_describe(peer, &info);
    return info;
}

// The child lives until `lifeline` is closed.
static pid_t fork_idle_child(int *lifeline)
{
    int ends[2];
    char byte = 0;
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    pid_t child = fork();
    close(ends[child != 0]);
    if (child == 0)
        _exit(write(ends[1], &byte, 1) != 1 || read(ends[1], &byte, 1) != 0);
    cr_assert_eq(read(ends[0], &byte, 1), 1);
    *lifeline = ends[0];
    return child;
}

Test(forks, a_peer_that_ends_beside_its_child_is_seen_to_end_and_frees_its_port)
{
    apiary_peer *first = apiary_peer_start(NULL, NULL);
    char *address = arena_print(&test_arena, "%s", info_of(first).addresses);
    apiary_peer *second = apiary_peer_start(&(apiary_peer_options){sizeof(apiary_peer_options), address}, NULL);
    apiary_task *join = apiary_join(second);
    cr_assert_eq(apiary_wait(join, 100), APIARY_DONE);
    apiary_release(join);
    int lifeline, status;
    pid_t child = fork_idle_child(&lifeline);
    apiary_peer_stop(first);
    for (int64_t deadline_ns = machine_monotonic_ns() + 10 * NS_PER_S; info_of(second).connections; usleep(1000))
        cr_assert_lt(machine_monotonic_ns(), deadline_ns, "the connections are still open");
    apiary_peer_stop(second);
    *strstr(address, "/p2p/") = '\0';
    apiary_error error = {""};
    first = apiary_peer_start(&(apiary_peer_options){sizeof(apiary_peer_options), .host_maddrs = address}, &error);
    cr_assert(first, "%s", error.message);
    apiary_peer_stop(first);
    close(lifeline);
    cr_assert(waitpid(child, &status, 0) == child && status == 0);
}

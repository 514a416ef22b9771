// The mean time for 4 bytes to go to another process over loopback TCP and back, with nothing but blocking calls.
#include "base/log.h"
#include "base/machine.h"
#include "base/units.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define WARM_UP_TRIPS 100
#define TIMED_TRIPS 2000

static bool pass(int descriptor, bool receives)
{
    char bytes[4] = {0};
    return (receives ? recv(descriptor, bytes, sizeof bytes, MSG_WAITALL)
                     : send(descriptor, bytes, sizeof bytes, MSG_NOSIGNAL)) == sizeof bytes;
}

static bool make_trips(int descriptor, int count)
{
    while (count > 0 && pass(descriptor, false) && pass(descriptor, true))
        count--;
    return count == 0;
}

static bool connect_pair(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    return listener >= 0 && ends[0] >= 0 && bind(listener, any, size) == 0 && listen(listener, 1) == 0 &&
           getsockname(listener, any, &size) == 0 && connect(ends[0], any, size) == 0 &&
           (ends[1] = accept(listener, NULL, NULL)) >= 0 &&
           setsockopt(ends[0], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
           setsockopt(ends[1], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0;
}

int main(void)
{
    int ends[2];
    pid_t echo = connect_pair(ends) ? fork() : -1;
    if (echo < 0) {
        log_error("cannot set up two processes: %s", strerror(errno));
        return EXIT_FAILED;
    }
    close(ends[echo != 0]);
    if (echo == 0) {
        while (pass(ends[1], true) && pass(ends[1], false))
            continue;
        return EXIT_DONE;
    }
    bool made = make_trips(ends[0], WARM_UP_TRIPS);
    int64_t started_ns = machine_monotonic_ns();
    made = made && make_trips(ends[0], TIMED_TRIPS);
    printf("{\"round_trip_s\": %.9f}\n", to_seconds(machine_monotonic_ns() - started_ns) / TIMED_TRIPS);
    close(ends[0]);
    waitpid(echo, NULL, 0);
    return made ? EXIT_DONE : EXIT_FAILED;
}

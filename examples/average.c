// Averages four numbers with one other process.
//
//   cc average.c $(pkg-config --cflags --libs apiary) -o average
//   ./average 1            prints an address, and waits
//   ./average 3 ADDRESS    both print 2 2 2 2
#include <apiary.h>
#include <stdio.h>
#include <stdlib.h>

static bool succeeds(apiary_task *task)
{
    bool is_done = apiary_wait(task, APIARY_FOREVER) == APIARY_DONE;
    if (!is_done)
        fprintf(stderr, "%s\n", apiary_message(task));
    apiary_release(task);
    return is_done;
}

static bool average(apiary_peer *peer, float value)
{
    float values[] = {value, value, value, value};
    apiary_tensor tensor = {values, (int64_t[]){2, 2}, 2};
    apiary_averager_options options = {.size = sizeof options, .prefix = "example", .target_group_size = 2};
    apiary_step_options step = {.size = sizeof step, .timeout_s = 60};
    apiary_error error;
    apiary_averager *averager = apiary_averager_create(peer, &options, &tensor, 1, &error);
    bool averaged = averager && succeeds(apiary_step(averager, 1.0, &step));
    if (averaged)
        printf("%g %g %g %g\n", values[0], values[1], values[2], values[3]);
    else if (!averager)
        fprintf(stderr, "%s\n", error.message);
    apiary_averager_close(averager); // while `values` is still valid
    return averaged;
}

int main(int count, char **arguments)
{
    apiary_peer_options options = {.size = sizeof options, .initial_peers = count > 2 ? arguments[2] : NULL};
    apiary_error error = {"usage: average NUMBER [ADDRESS]"};
    apiary_peer *peer = count > 1 ? apiary_peer_start(&options, &error) : NULL;
    if (!peer) {
        fprintf(stderr, "%s\n", error.message);
        return 2;
    }
    apiary_peer_info info = {.size = sizeof info};
    apiary_peer_describe(peer, &info);
    printf("%s\n", info.addresses);
    fflush(stdout);
    bool averaged = succeeds(apiary_join(peer)) && average(peer, strtof(arguments[1], NULL));
    apiary_peer_stop(peer);
    return averaged ? 0 : 1;
}

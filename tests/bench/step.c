// One of two peers that time steps through libapiary: bench_step VALUES STEPS [ADDRESS]. step.py is its twin.
// It prints its address, and then the seconds that each step took.
#include "api/apiary.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void finish(apiary_task *task)
{
    if (apiary_wait(task, APIARY_FOREVER) != APIARY_DONE) {
        fprintf(stderr, "%s\n", apiary_message(task));
        exit(1);
    }
    apiary_release(task);
}

int main(int count, char **arguments)
{
    if (count < 3)
        return 2;
    int64_t size = strtoll(arguments[1], NULL, 10);
    apiary_peer *peer = apiary_peer_start(&(apiary_peer_options){sizeof(apiary_peer_options), arguments[3]}, NULL);
    float *values = peer ? malloc((size_t)size * sizeof *values) : NULL;
    if (!values)
        return 1;
    for (int64_t i = 0; i < size; i++)
        values[i] = (float)count;
    finish(apiary_join(peer));
    apiary_averager *averager =
        apiary_averager_create(peer, &(apiary_averager_options){sizeof(apiary_averager_options), "step", 2},
                               &(apiary_tensor){values, &size, 1}, 1, NULL);
    apiary_peer_info info = {sizeof info};
    apiary_peer_describe(peer, &info);
    printf("%s\n", info.addresses);
    fflush(stdout);
    for (long steps = strtol(arguments[2], NULL, 10); steps > 0; steps--) {
        double started_s = now_s();
        finish(apiary_step(averager, 1, &(apiary_step_options){sizeof(apiary_step_options), .timeout_s = 100}));
        printf("%f\n", now_s() - started_s);
    }
    apiary_peer_stop(peer);
    bool is_mean = values[0] == 3.5F && values[size - 1] == 3.5F;
    free(values);
    return !is_mean;
}

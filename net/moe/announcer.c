#include "net/moe/announcer.h"

static timer_fn declare;

static void on_declared(void *context, const enum dht_verdict *verdicts, size_t count)
{
    struct announcer *announcer = context;
    const char *problem = NULL;
    // Servers share prefix keys, so losing to another server's newer entry is not a problem.
    for (size_t i = 0; i < count; i++)
        if (verdicts[i] != DHT_STORED && verdicts[i] != DHT_SUPERSEDED && verdicts[i] != DHT_REFUSED)
            problem = dht_verdict_text(verdicts[i]);
    world_after(dht_world(announcer->dht), announcer->period_ns, declare, announcer);
    announcer->declared(announcer, problem);
}

static void declare(void *context, enum failure failure)
{
    struct announcer *announcer = context;
    if (failure || announcer->is_stopped)
        return;
    struct world *world = dht_world(announcer->dht);
    double lifetime_s =
        announcer->lifetime_s > 0 ? announcer->lifetime_s : MAX(2 * to_seconds(announcer->period_ns), 3);
    experts_declare(announcer->dht, announcer->uids, announcer->count, &world->self,
                    world_unix_time_s(world) + lifetime_s, on_declared, announcer);
}

void announcer_start(struct announcer *announcer)
{
    declare(announcer, FAILURE_NONE);
}

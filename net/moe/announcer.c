#include "net/moe/announcer.h"

static timer_fn declare;

static void on_declared(void *context, const enum dht_verdict *verdicts, size_t count)
{
    struct herald *herald = context;
    const char *problem = NULL;
    // Another server's newer entry under a shared prefix is as it should be.
    for (size_t i = 0; i < count; i++)
        if (verdicts[i] != DHT_STORED && verdicts[i] != DHT_SUPERSEDED && verdicts[i] != DHT_REFUSED)
            problem = dht_verdict_text(verdicts[i]);
    world_after(dht_world(herald->dht), herald->period_ns, declare, herald);
    herald->declared(herald, problem);
}

static void declare(void *context, enum failure failure)
{
    struct herald *herald = context;
    if (failure || herald->is_silenced)
        return;
    struct world *world = dht_world(herald->dht);
    double lifetime_s = herald->lifetime_s > 0 ? herald->lifetime_s : MAX(2 * to_seconds(herald->period_ns), 3);
    experts_declare(herald->dht, herald->uids, herald->count, &world->self, world_unix_time_s(world) + lifetime_s,
                    on_declared, herald);
}

void herald_start(struct herald *herald)
{
    declare(herald, FAILURE_NONE);
}

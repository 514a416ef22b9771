#include "net/moe/announcer.h"

#define CUT_OFF_POLL_NS NS_PER_S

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
    bool was_cut_off = announcer->is_cut_off;
    announcer->is_cut_off = announcer->nat && nat_is_cut_off(announcer->nat);
    if (announcer->is_cut_off) {
        world_after(world, CUT_OFF_POLL_NS, declare, announcer);
        if (!was_cut_off)
            announcer->declared(announcer,
                                "nobody can reach this server, so it declares none until it is dialed or has a relay");
        return;
    }
    double lifetime_s =
        announcer->lifetime_s > 0 ? announcer->lifetime_s : MAX(2 * to_seconds(announcer->period_ns), 3);
    experts_declare(announcer->dht, announcer->uids, announcer->count, &world->self,
                    world_unix_time_s(world) + lifetime_s, on_declared, announcer);
}

void announcer_start(struct announcer *announcer)
{
    declare(announcer, FAILURE_NONE);
}

const char *announcer_obstacle(struct nat *nat)
{
    if (!nat_is_cut_off(nat) || nat_seeks_relays(nat))
        return NULL;
    return "nobody can reach this server, so it does not declare its experts. Open its port and check host_maddrs and "
           "announce_maddrs, or serve through a relay with use_auto_relay. force_reachability public skips this check";
}

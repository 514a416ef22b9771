#include "scenarios/runner/faults.h"

#include "scenarios/runner/ledger.h"
#include "scenarios/runner/run.h"
#include "scenarios/runner/trace.h"

#include <stdlib.h>

struct victim {
    struct fault *fault;
    uint32_t peer, incarnation;
    bool is_affected;
    int64_t released_ns;  // 0 until it has been
    struct task recovery; // brings the peer back after churn
};

struct fault {
    struct fault_engine *engine;
    const struct fault_spec *spec;
    struct random random;
    struct task start, end, churn;
    bool started;
    int64_t phase_started_ns, started_ns;
    ARRAY(struct victim) victims;
    size_t next_event; // an index into the churn trace
    struct partition partition;
};

struct fault_engine {
    struct run *run;
    struct scheduler *scheduler;
    struct fault *faults;
    size_t count;
    double *slowdowns; // by peer; NULL until a host is slowed
    uint64_t peers_struck;
};

bool fault_works_anywhere(const struct fault_spec *spec)
{
    return spec->kind == FAULT_CRASH || spec->kind == FAULT_RESTART || (spec->kind == FAULT_CHURN && !spec->silent);
}

static bool applies(const struct fault *fault)
{
    return fault_works_anywhere(fault->spec) || fault->engine->run->env->ops->freeze;
}

static void choose_victims(struct fault *fault)
{
    struct run *run = fault->engine->run;
    const struct fault_spec *spec = fault->spec;
    bool drawn = spec->count != UNSET_COUNT || !isnan(spec->share), named = spec->hosts || spec->peers;
    size_t population = 0;
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++) {
        if (named && !peer_set_has(&spec->named, peer))
            continue;
        population++;
        // Partitions and slowdowns apply to a host, so they also affect a peer that starts on it later.
        bool exposed =
            spec->kind == FAULT_PARTITION || spec->kind == FAULT_SLOW ||
            (spec->kind == FAULT_CHURN ? run->peers[peer].state != PEER_NOT_STARTED : run_peer_is_up(run, peer));
        if (exposed && !((drawn || !named) && run->scenario->workload->is_fault_exempt(run->scenario->params, peer)))
            *ARRAY_APPEND(fault->victims) = (struct victim){.fault = fault, .peer = peer};
    }
    if (!drawn)
        return;
    size_t wanted = isnan(spec->share) ? spec->count : (size_t)(spec->share * (double)population + 0.5);
    wanted = MIN(wanted, fault->victims.count);
    for (size_t i = 0; i < wanted; i++) {
        struct victim *picked = &fault->victims.items[i + random_below(&fault->random, fault->victims.count - i)];
        struct victim displaced = fault->victims.items[i];
        fault->victims.items[i] = *picked;
        *picked = displaced;
    }
    fault->victims.count = wanted;
}

static void change_speed(struct fault_engine *engine, uint32_t peer, double factor, bool slower)
{
    struct run_env *env = engine->run->env;
    if (!engine->slowdowns)
        engine->slowdowns = NEW_ARRAY(double, engine->run->scenario->peer_count);
    double *slowdown = &engine->slowdowns[peer];
    *slowdown = slower ? MAX(*slowdown, 1) * factor : MAX(*slowdown / factor, 1);
    trace_mark(engine->run->trace, peer, slower ? "slow" : "full speed");
    env->ops->slow(env, peer, *slowdown);
    ledger_set_slowdown(engine->run->ledger, peer, *slowdown);
}

// After a restart or a freeze the machine is still rented.
static bool takes_machine_away(const struct fault_spec *spec)
{
    return spec->kind == FAULT_CRASH || spec->kind == FAULT_CHURN;
}

static void inject(struct victim *victim, bool permanent)
{
    struct fault_engine *engine = victim->fault->engine;
    const struct fault_spec *spec = victim->fault->spec;
    victim->is_affected = true;
    victim->incarnation = engine->run->peers[victim->peer].incarnations;
    engine->peers_struck++;
    if (takes_machine_away(spec))
        ledger_set_rented(engine->run->ledger, victim->peer, false);
    if (spec->kind == FAULT_SLOW)
        change_speed(engine, victim->peer, spec->factor, true);
    else if (spec->kind == FAULT_PARTITION)
        trace_mark(engine->run->trace, victim->peer, "partition");
    else if (spec->kind == FAULT_FREEZE || spec->silent)
        run_peer_freeze(engine->run, victim->peer, permanent);
    else
        run_peer_crash(engine->run, victim->peer, permanent);
}

static void undo(struct victim *victim)
{
    struct fault_engine *engine = victim->fault->engine;
    const struct fault_spec *spec = victim->fault->spec;
    victim->is_affected = false;
    victim->released_ns = run_now_ns(engine->run);
    if (takes_machine_away(spec))
        ledger_set_rented(engine->run->ledger, victim->peer, true);
    if (spec->silent) // another machine takes the place of the one that vanished
        run_peer_crash(engine->run, victim->peer, false);
    if (spec->kind == FAULT_SLOW)
        change_speed(engine, victim->peer, spec->factor, false);
    else if (spec->kind == FAULT_PARTITION)
        trace_mark(engine->run->trace, victim->peer, "healed");
    else if (spec->kind == FAULT_FREEZE)
        run_peer_thaw(engine->run, victim->peer, victim->incarnation);
    else
        run_peer_revive(engine->run, victim->peer);
}

static void recover(struct task *task)
{
    undo(CONTAINER_OF(task, struct victim, recovery));
}

static void await_departure(struct fault *fault)
{
    scheduler_after(fault->engine->scheduler, &fault->churn,
                    to_ns(random_exponential(&fault->random, 1 / fault->spec->rate_per_s)));
}

static void depart_at_random(struct task *task)
{
    struct fault *fault = CONTAINER_OF(task, struct fault, churn);
    size_t first = random_below(&fault->random, fault->victims.count);
    await_departure(fault);
    for (size_t i = 0; i < fault->victims.count; i++) {
        struct victim *victim = &fault->victims.items[(first + i) % fault->victims.count];
        if (!victim->is_affected && run_peer_is_alive(fault->engine->run, victim->peer)) {
            victim->recovery.run = recover;
            scheduler_after(fault->engine->scheduler, &victim->recovery, to_ns(fault->spec->downtime_s));
            inject(victim, isinf(fault->spec->downtime_s));
            return;
        }
    }
}

static bool slot_is_taken_again(const struct fault *fault, uint32_t slot)
{
    for (size_t i = fault->next_event; i < fault->spec->trace.count; i++)
        if (fault->spec->trace.items[i].slot == slot)
            return true;
    return isfinite(fault->spec->duration_s);
}

// If the swarm has more peers than the trace has slots, several peers follow each slot.
static void set_slot(struct fault *fault, uint32_t slot, bool taken)
{
    for (size_t i = slot; i < fault->victims.count && !fault->engine->run->finished; i += fault->spec->trace_slots) {
        struct victim *victim = &fault->victims.items[i];
        if (taken && victim->is_affected)
            undo(victim);
        else if (!taken && !victim->is_affected)
            inject(victim, !slot_is_taken_again(fault, slot));
    }
}

static void await_event(struct fault *fault)
{
    const struct fault_spec *spec = fault->spec;
    if (fault->next_event == spec->trace.count || fault->engine->run->finished)
        return;
    double elapsed_s = (spec->trace.items[fault->next_event].time_s - spec->trace.items[0].time_s) / spec->speedup;
    scheduler_at(fault->engine->scheduler, &fault->churn, time_after(fault->started_ns, to_ns(elapsed_s)));
}

static void follow_trace(struct task *task)
{
    struct fault *fault = CONTAINER_OF(task, struct fault, churn);
    const struct churn_event *event = &fault->spec->trace.items[fault->next_event++];
    set_slot(fault, event->slot, event->joins);
    await_event(fault);
}

// Applies all events of the trace's first instant together. A slot that is empty then starts with its peers down.
static void start_trace(struct fault *fault)
{
    const struct fault_spec *spec = fault->spec;
    bool *taken = NEW_ARRAY(bool, spec->trace_slots);
    const struct churn_event *events = spec->trace.items;
    for (; fault->next_event < spec->trace.count && events[fault->next_event].time_s == events[0].time_s;
         fault->next_event++)
        taken[events[fault->next_event].slot] = events[fault->next_event].joins;
    for (uint32_t slot = 0; slot < spec->trace_slots; slot++)
        set_slot(fault, slot, taken[slot]);
    free(taken);
    await_event(fault);
}

static void start_partition(struct fault *fault)
{
    struct run *run = fault->engine->run;
    fault->partition.one_way = fault->spec->one_way;
    fault->partition.sides = allocate(run->scenario->peer_count * sizeof *fault->partition.sides);
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++)
        fault->partition.sides[peer] = !fault->spec->other_hosts || peer_set_has(&fault->spec->others, peer)
                                           ? PARTITION_OUTSIDE
                                           : PARTITION_UNAFFECTED;
    for (size_t i = 0; i < fault->victims.count; i++)
        fault->partition.sides[fault->victims.items[i].peer] = PARTITION_INSIDE;
    run->env->ops->partition(run->env, &fault->partition, true);
}

static void start_fault(struct task *task)
{
    struct fault *fault = CONTAINER_OF(task, struct fault, start);
    const struct fault_spec *spec = fault->spec;
    struct run *run = fault->engine->run;
    fault->started = true;
    fault->started_ns = run_now_ns(run);
    choose_victims(fault);
    if (fault->victims.count == 0) {
        run_warn(run, "the fault of %s found no peer to strike", spec->origin);
        return;
    }
    scheduler_after(fault->engine->scheduler, &fault->end, to_ns(spec->duration_s));
    if (spec->kind == FAULT_PARTITION)
        start_partition(fault);
    if (spec->trace.count)
        start_trace(fault);
    else if (spec->kind == FAULT_CHURN)
        await_departure(fault);
    for (size_t i = 0; spec->kind != FAULT_CHURN && i < fault->victims.count && !run->finished; i++)
        inject(&fault->victims.items[i], isinf(spec->duration_s));
}

static void end_fault(struct task *task)
{
    struct fault *fault = CONTAINER_OF(task, struct fault, end);
    struct run *run = fault->engine->run;
    scheduler_cancel(fault->engine->scheduler, &fault->churn);
    if (fault->spec->kind == FAULT_PARTITION)
        run->env->ops->partition(run->env, &fault->partition, false);
    // Peers that left through churn at a rate are not released here: each has its own recovery timer.
    for (size_t i = 0; isnan(fault->spec->rate_per_s) && i < fault->victims.count && !run->finished; i++)
        if (fault->victims.items[i].is_affected)
            undo(&fault->victims.items[i]);
}

struct fault_engine *faults_create(struct run *run)
{
    struct fault_engine *engine = NEW(struct fault_engine);
    *engine = (struct fault_engine){
        .run = run, .scheduler = &run->env->thread_context->scheduler, .count = run->scenario->faults.count};
    engine->faults = NEW_ARRAY(struct fault, engine->count);
    for (size_t i = 0; i < engine->count; i++) {
        const struct fault_spec *spec = &run->scenario->faults.items[i];
        engine->faults[i] = (struct fault){.engine = engine,
                                           .spec = spec,
                                           .random = random_stream(run->scenario->seed, "fault", i),
                                           .start.run = start_fault,
                                           .end.run = end_fault,
                                           .churn.run = spec->trace.count ? follow_trace : depart_at_random};
    }
    return engine;
}

void faults_begin_phase(struct fault_engine *engine, int phase)
{
    for (struct fault *fault = engine->faults; fault < engine->faults + engine->count; fault++) {
        if (fault->spec->phase != phase || !applies(fault) || engine->run->finished)
            continue;
        fault->phase_started_ns = engine->run->phase_started_ns;
        // When the join phase begins no peer has started yet, so its faults always go through the scheduler.
        if (fault->spec->at_s > 0 || phase == 0)
            scheduler_after(engine->scheduler, &fault->start, to_ns(fault->spec->at_s));
        else
            start_fault(&fault->start);
    }
}

bool faults_will_revive(const struct fault_engine *engine)
{
    for (const struct fault *fault = engine->faults; fault < engine->faults + engine->count; fault++)
        if (task_is_scheduled(&fault->end) || (fault->spec->trace.count && task_is_scheduled(&fault->churn)))
            return true;
    return false;
}

static bool was_held(const struct victim *victim, int64_t since_ns)
{
    return victim->is_affected || (victim->released_ns && victim->released_ns >= since_ns);
}

bool faults_have_separated(const struct fault_engine *engine, uint32_t peer, uint32_t other, int64_t since_ns)
{
    for (const struct fault *fault = engine->faults; fault < engine->faults + engine->count; fault++) {
        const struct partition *partition = &fault->partition;
        if (partition->sides && was_held(fault->victims.items, since_ns) &&
            partition->sides[peer] != partition->sides[other] && partition->sides[peer] != PARTITION_UNAFFECTED &&
            partition->sides[other] != PARTITION_UNAFFECTED)
            return true;
    }
    return false;
}

bool faults_have_held(const struct fault_engine *engine, uint32_t peer, unsigned kinds, int64_t since_ns)
{
    for (const struct fault *fault = engine->faults; fault < engine->faults + engine->count; fault++)
        for (size_t i = 0; kinds >> fault->spec->kind & 1 && i < fault->victims.count; i++)
            if (fault->victims.items[i].peer == peer && was_held(&fault->victims.items[i], since_ns))
                return true;
    return false;
}

uint64_t faults_peers_struck(const struct fault_engine *engine)
{
    return engine->peers_struck;
}

void faults_end(struct fault_engine *engine)
{
    struct run *run = engine->run;
    for (struct fault *fault = engine->faults; fault < engine->faults + engine->count; fault++) {
        scheduler_cancel(engine->scheduler, &fault->start);
        scheduler_cancel(engine->scheduler, &fault->end);
        scheduler_cancel(engine->scheduler, &fault->churn);
        for (size_t i = 0; i < fault->victims.count; i++)
            scheduler_cancel(engine->scheduler, &fault->victims.items[i].recovery);
        if (!fault->started && applies(fault) && run->status == RUN_OK && run_is_rank_zero(run))
            run_warn(run,
                     "the fault of %s never happened: the run ended %s after the start of its phase, and it was due "
                     "after %s",
                     fault->spec->origin,
                     unit_format(UNIT_SECONDS, to_seconds(run_now_ns(run) - fault->phase_started_ns)).text,
                     unit_format(UNIT_SECONDS, fault->spec->at_s).text);
    }
}

void faults_free(struct fault_engine *engine)
{
    for (struct fault *fault = engine->faults; fault < engine->faults + engine->count; fault++) {
        list_remove(&fault->partition.link);
        free(fault->partition.sides);
        free(fault->victims.items);
    }
    free(engine->faults);
    free(engine->slowdowns);
    free(engine);
}

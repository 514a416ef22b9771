// Checks the incremental max-min solver against a direct implementation of the definition.
#include "base/random.h"
#include "sim/max_min_solver.h"

#include <criterion/criterion.h>
#include <math.h>

#define DIRECT_FLOW_RESOURCES 7
#define RESOURCES 24
#define FLOWS 60

static struct shared_resource resources[RESOURCES];
static struct flow flows[FLOWS];
static bool active[FLOWS];

static long double claim(size_t flow)
{
    return flows[flow].weight * flows[flow].priority;
}

static bool uses(size_t flow, size_t resource)
{
    for (unsigned i = 0; active[flow] && i < flows[flow].use_count; i++)
        if (flows[flow].uses[i].resource == &resources[resource])
            return true;
    return false;
}

// Follows the definition of max-min fairness: all open flows rise together, and each stops at its cap or when one of
// its resources is full. One with a weight counts as so many, and `rates` has the rate of each of those,
// divided by its priority.
static void solve_exactly(long double rates[FLOWS])
{
    bool open[FLOWS];
    memcpy(open, active, sizeof open);
    for (long double level = 0; memchr(open, true, sizeof open);) {
        long double limits[FLOWS];
        for (size_t flow = 0; flow < FLOWS; flow++)
            limits[flow] = flows[flow].cap / claim(flow);
        for (size_t resource = 0; resource < RESOURCES; resource++) {
            long double left = resources[resource].capacity, rising = 0;
            for (size_t flow = 0; flow < FLOWS; flow++) {
                left -= uses(flow, resource) && !open[flow] ? rates[flow] * claim(flow) : 0;
                rising += uses(flow, resource) && open[flow] ? claim(flow) : 0;
            }
            for (size_t flow = 0; flow < FLOWS; flow++)
                if (open[flow] && uses(flow, resource))
                    limits[flow] = MIN(limits[flow], left / rising);
        }
        level = INFINITY;
        for (size_t flow = 0; flow < FLOWS; flow++)
            level = open[flow] ? MIN(level, limits[flow]) : level;
        for (size_t flow = 0; flow < FLOWS; flow++) {
            rates[flow] = open[flow] ? level : rates[flow];
            open[flow] &= limits[flow] > level;
        }
    }
}

// Half of the rates come from a few values, so that ties are common.
static double draw_rate(struct random *random)
{
    return random_below(random, 2) ? 1e6 * (double)(1 + random_below(random, 4)) : 1e3 + 1e9 * random_fraction(random);
}

static void change_something(struct solver *solver, struct random *random)
{
    size_t index = random_below(random, FLOWS), kind = random_below(random, 4);
    struct flow *flow = &flows[index];
    if (kind == 0) {
        resources[index % RESOURCES].capacity = draw_rate(random);
        solver_touch(solver, &resources[index % RESOURCES]);
    } else if (kind == 1 && active[index]) {
        flow->cap = draw_rate(random);
        solver_touch(solver, flow->uses[0].resource);
    } else if (active[index]) {
        solver_remove(solver, flow);
        active[index] = false;
    } else {
        *flow = (struct flow){.cap = random_below(random, 2) ? INFINITY : draw_rate(random)};
        flow->weight = index % 2 ? 1 : 1 + (uint32_t)index % 15;
        flow->priority = index % 3 ? 1 : 0.05 + 4 * random_fraction(random);
        size_t place = random_below(random, RESOURCES),
               count = 1 + random_below(random, kind == 2 ? 2 : DIRECT_FLOW_RESOURCES);
        for (size_t i = 0; i < count; i++, place += 1 + random_below(random, 2))
            flow_use(flow, &resources[place % RESOURCES]);
        solver_add(solver, flow);
        active[index] = true;
    }
}

Test(solver, agrees_with_the_exact_one_after_every_change)
{
    size_t partial_solves = 0;
    for (uint64_t seed = 1; seed <= 20; seed++) {
        struct random random = random_stream(seed, "solver", 0);
        struct solver solver = {0};
        memset(active, 0, sizeof active);
        for (size_t i = 0; i < RESOURCES; i++)
            shared_resource_init(&resources[i], draw_rate(&random));
        for (int step = 0; step < 100; step++) {
            for (uint64_t changes = 1 + random_below(&random, 3); changes > 0; changes--)
                change_something(&solver, &random);
            solver_solve(&solver);
            long double rates[FLOWS] = {0};
            size_t flowing = 0;
            solve_exactly(rates);
            for (size_t flow = 0; flow < FLOWS; flow++) {
                flowing += active[flow];
                rates[flow] *= claim(flow);
                if (active[flow] && fabsl(flows[flow].rate - rates[flow]) > 1e-9 * rates[flow])
                    cr_assert_fail("seed %d, step %d: %g for %Lg", (int)seed, step, flows[flow].rate, rates[flow]);
            }
            partial_solves += solver.flows.count < flowing;
        }
        solver_free(&solver);
        for (size_t i = 0; i < RESOURCES; i++)
            shared_resource_free(&resources[i]);
    }
    cr_assert_gt(partial_solves, 200, "it should often get by without looking at every flow");
}

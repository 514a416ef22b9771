#include "sim/max_min_solver.h"

#include <math.h>
#include <stdlib.h>

void shared_resource_init(struct shared_resource *resource, double capacity)
{
    *resource = (struct shared_resource){.capacity = capacity, .unclaimed = capacity};
}

void shared_resource_free(struct shared_resource *resource)
{
    free(resource->users.items);
}

void flow_use(struct flow *flow, struct shared_resource *resource)
{
    flow->uses[flow->use_count++] = (struct flow_use){.resource = resource};
}

void solver_touch(struct solver *solver, struct shared_resource *resource)
{
    *ARRAY_APPEND(solver->changed) = resource;
}

void solver_add(struct solver *solver, struct flow *flow)
{
    flow->weight = MAX(flow->weight, 1);
    flow->priority = flow->priority > 0 ? flow->priority : 1;
    for (unsigned i = 0; i < flow->use_count; i++) {
        struct shared_resource *resource = flow->uses[i].resource;
        flow->uses[i].place = resource->users.count;
        *ARRAY_APPEND(resource->users) = (struct resource_user){flow, i};
        resource->user_count += flow->weight;
    }
    solver_touch(solver, flow->uses[0].resource);
}

void solver_remove(struct solver *solver, struct flow *flow)
{
    for (unsigned i = 0; i < flow->use_count; i++) {
        struct shared_resource *resource = flow->uses[i].resource;
        struct resource_user last = resource->users.items[--resource->users.count];
        resource->users.items[flow->uses[i].place] = last;
        last.flow->uses[last.use].place = flow->uses[i].place;
        resource->user_count -= flow->weight;
        resource->unclaimed += flow->rate;
        solver_touch(solver, resource);
    }
    flow->rate = 0;
    flow->capped = false;
}

void solver_estimate(struct flow *flow)
{
    double rate = flow->cap;
    for (unsigned i = 0; i < flow->use_count; i++) {
        const struct shared_resource *resource = flow->uses[i].resource;
        rate =
            MIN(rate, MAX(flow->rate + resource->unclaimed, resource->capacity / resource->user_count * flow->weight));
    }
    for (unsigned i = 0; i < flow->use_count; i++)
        flow->uses[i].resource->unclaimed -= rate - flow->rate;
    flow->rate = rate;
    flow->capped = rate == flow->cap;
}

static double claim_of(const struct flow *flow)
{
    return flow->weight * flow->priority;
}

static void reach_resource(struct solver *solver, struct shared_resource *resource)
{
    if (resource->epoch == solver->epoch)
        return;
    resource->epoch = solver->epoch;
    resource->unclaimed = resource->capacity;
    resource->open_flows = resource->user_count;
    resource->open_claims = 0;
    *ARRAY_APPEND(solver->resources) = resource;
}

static void collect_component(struct solver *solver)
{
    solver->epoch++;
    solver->resources.count = solver->flows.count = 0;
    for (size_t i = 0; i < solver->changed.count; i++)
        reach_resource(solver, solver->changed.items[i]);
    solver->changed.count = 0;
    for (size_t i = 0; i < solver->resources.count; i++) {
        struct shared_resource *resource = solver->resources.items[i];
        for (size_t user = 0; user < resource->users.count; user++) {
            struct flow *flow = resource->users.items[user].flow;
            resource->open_claims += claim_of(flow);
            if (flow->epoch == solver->epoch)
                continue;
            flow->epoch = solver->epoch;
            flow->open = true;
            *ARRAY_APPEND(solver->flows) = flow;
            for (unsigned j = 0; j < flow->use_count; j++)
                reach_resource(solver, flow->uses[j].resource);
        }
    }
}

static double fair_share(const struct shared_resource *resource)
{
    return MAX(resource->unclaimed, 0) / resource->open_claims;
}

static void settle_flow(struct solver *solver, struct flow *flow, double rate, bool capped)
{
    flow->open = false;
    flow->rate = rate;
    flow->capped = capped;
    heap_remove(&solver->caps, &flow->node);
    for (unsigned i = 0; i < flow->use_count; i++) {
        flow->uses[i].resource->unclaimed -= rate;
        flow->uses[i].resource->open_flows -= flow->weight;
        flow->uses[i].resource->open_claims -= claim_of(flow);
    }
}

// Fixing a flow's rate can only raise the fair share of a resource. So a stale heap key is too low, and is corrected
// when it reaches the top.
static struct shared_resource *find_tightest(struct solver *solver)
{
    for (const struct heap_entry *first; (first = heap_first(&solver->shares));) {
        struct shared_resource *resource = CONTAINER_OF(first->node, struct shared_resource, node);
        if (resource->open_flows == 0)
            heap_remove(&solver->shares, &resource->node);
        else if (heap_key_of_double(fair_share(resource)) > first->key)
            heap_set(&solver->shares, &resource->node, heap_key_of_double(fair_share(resource)));
        else
            return resource;
    }
    return NULL;
}

static double cap_of_each(const struct flow *flow)
{
    return flow->cap / claim_of(flow);
}

static void rank_caps(struct solver *solver)
{
    for (size_t i = 0; i < solver->flows.count; i++) {
        struct flow *flow = solver->flows.items[i];
        if (flow->open && isfinite(flow->cap))
            heap_set(&solver->caps, &flow->node, heap_key_of_double(cap_of_each(flow)));
    }
}

void solver_solve(struct solver *solver)
{
    collect_component(solver);
    for (size_t i = 0; i < solver->resources.count; i++) {
        struct shared_resource *resource = solver->resources.items[i];
        if (resource->open_flows)
            heap_set(&solver->shares, &resource->node, heap_key_of_double(fair_share(resource)));
    }
    // Caps often bind no flow, or only those that are left last. So they are ranked only once the lowest is reached.
    double unranked_cap = INFINITY;
    for (size_t i = 0; i < solver->flows.count; i++)
        unranked_cap = MIN(unranked_cap, cap_of_each(solver->flows.items[i]));
    for (struct shared_resource *tightest; (tightest = find_tightest(solver));) {
        double share = fair_share(tightest);
        if (unranked_cap < share) {
            rank_caps(solver);
            unranked_cap = INFINITY;
        }
        const struct heap_entry *lowest_cap = heap_first(&solver->caps);
        if (lowest_cap && lowest_cap->key < heap_key_of_double(share)) {
            struct flow *flow = CONTAINER_OF(lowest_cap->node, struct flow, node);
            settle_flow(solver, flow, flow->cap, true);
            continue;
        }
        for (size_t user = 0; user < tightest->users.count; user++) {
            struct flow *flow = tightest->users.items[user].flow;
            if (flow->open)
                settle_flow(solver, flow, share * claim_of(flow), false);
        }
    }
    for (size_t i = 0; i < solver->resources.count; i++) {
        struct shared_resource *resource = solver->resources.items[i];
        resource->full = isfinite(resource->capacity) && resource->unclaimed <= resource->capacity * 1e-9;
    }
}

void solver_free(struct solver *solver)
{
    free(solver->changed.items);
    free(solver->resources.items);
    free(solver->flows.items);
    heap_free(&solver->shares);
    heap_free(&solver->caps);
}

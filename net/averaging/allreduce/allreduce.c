#include "base/text.h"
#include "net/averaging/allreduce/tree.h"

#include <stdlib.h>

void allreduce_lose(struct allreduce *allreduce, size_t member, const char *role, const char *cause)
{
    group_lose(allreduce->group, member, "%s%s", role, cause);
    monitor_notify(allreduce);
}

void allreduce_stage(struct allreduce *allreduce, size_t part, struct part_answer answer)
{
    staging_put(allreduce->plan.staging, part, answer);
    if (staging_is_complete(allreduce->plan.staging))
        monitor_notify(allreduce);
}

void describe_bad_tensor(struct error *cause, const struct part *part, const struct tensor *tensor)
{
    struct span theirs = text_choice_at(CODEC_NAMES, tensor->codec), own = text_choice_at(CODEC_NAMES, part->codec);
    if (tensor_count(tensor) != part->count)
        error_set(
            cause,
            "its part has %zu values in the codec %.*s, and this peer's has %zu in %.*s: all members need the same "
            "compression and part_size_bytes",
            tensor_count(tensor), (int)theirs.size, theirs.data, part->count, (int)own.size, own.data);
    else
        error_set(cause, "it sent values that are not finite%s",
                  tensor->codec == CODEC_FLOAT16 ? ", or too large for float16" : "");
}

void allreduce_release(struct allreduce *allreduce)
{
    if (--allreduce->pending > 0)
        return;
    struct allreduce_status status = allreduce_status(allreduce->service);
    allreduce->context->network.connections.count = 0; // the senders note theirs anew
    for (size_t i = 0; i < allreduce->group->count; i++)
        if (allreduce->members[i].sender)
            sender_free(allreduce->members[i].sender);
    if (allreduce->reducer)
        reducer_free(allreduce->reducer);
    if (allreduce->tree)
        tree_free(allreduce->tree);
    allreduce->service->running = NULL;
    const struct allreduce_events *events = allreduce->events;
    void *owner = allreduce->owner;
    monitor_stop(allreduce);
    events->done(owner, status);
}

struct allreduce_status allreduce_status(const struct allreduce_service *service)
{
    struct allreduce_status status = service->running->status;
    status.slowest = monitor_slowest(service->running);
    return status;
}

void allreduce_cancel(struct allreduce_service *service)
{
    static const char CAUSE[] = "this peer gave up";
    struct allreduce *allreduce = service->running;
    if (allreduce && allreduce->tree)
        tree_cancel(allreduce->tree);
    for (size_t member = 0; allreduce && member < allreduce->group->count; member++) {
        world_cancel(service->context->world, allreduce->members[member].farewell);
        if (allreduce->members[member].sender)
            sender_drop_reducer(allreduce->members[member].sender, CAUSE);
        if (allreduce->reducer && member != allreduce->group->own)
            reducer_drop_sender(allreduce->reducer, member, CAUSE);
    }
}

static void start_flat(struct allreduce *allreduce)
{
    const struct allreduce_plan *plan = &allreduce->plan;
    const struct group *group = plan->group;
    // Each member starts with the one after itself, so that they do not all dial the first at once.
    for (size_t step = 1; step < group->count; step++) {
        size_t member = (group->own + step) % group->count;
        if (plan->ends[member] > first_part_of(allreduce, member))
            allreduce->members[member].sender = sender_start(allreduce, member);
        else if (plan->is_leaving && group->members[member].mode != MODE_CLIENT)
            allreduce->members[member].farewell = farewell_send(allreduce, member);
    }
    if (plan->ends[group->own] > first_part_of(allreduce, group->own))
        allreduce->reducer = reducer_start(allreduce);
    for (size_t member = 0; plan->is_leaving && allreduce->reducer && member < group->count; member++)
        if (member != group->own && group->members[member].is_apiary)
            reducer_drop_sender(allreduce->reducer, member, "it has left the group");
}

void allreduce_start(struct allreduce_service *service, const struct allreduce_plan *plan,
                     const struct allreduce_events *events, void *owner)
{
    struct group *group = plan->group;
    struct allreduce *allreduce = service->running = NEW(struct allreduce);
    *allreduce = (struct allreduce){service,
                                    service->context,
                                    *plan,
                                    group,
                                    .pending = 1,
                                    .members = NEW_ARRAY(struct member_progress, group->count),
                                    .bundles = bundles_choose_limits(service->context, plan),
                                    .events = events,
                                    .owner = owner};
    monitor_start(allreduce);
    if (step_plan_has_trees(plan->measured))
        allreduce->tree = tree_start(allreduce);
    else
        start_flat(allreduce);
    routing_route_early_streams(service);
    allreduce_release(allreduce);
}

void allreduce_expect(struct allreduce_service *service, enum allreduce_outlook outlook, struct span group_id)
{
    service->outlook = outlook;
    service->group_id = group_id;
    routing_route_early_streams(service);
}

bool allreduce_holds_streams(const struct allreduce_service *service)
{
    LIST_EACH (incoming, &service->early_streams, struct incoming_stream, link)
        if (incoming->is_apiary)
            return true;
    return false;
}

struct allreduce_service *allreduce_service_create(struct averaging_context *context)
{
    struct allreduce_service *service = NEW(struct allreduce_service);
    service->context = context;
    list_init(&service->early_streams);
    if (context->options.mode != MODE_CLIENT)
        world_serve(context->world, context->reduce_handler, HANDLER_STREAM, routing_handle_stream, service);
    return service;
}

void allreduce_service_retire(struct allreduce_service *service)
{
    world_serve(service->context->world, service->context->reduce_handler, HANDLER_STREAM, NULL, NULL);
}

void allreduce_service_free(struct allreduce_service *service)
{
    free(service);
}

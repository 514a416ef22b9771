#include "net/averaging/allreduce/internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void allreduce_lose(struct allreduce *allreduce, size_t member, const char *format, ...)
{
    struct group *group = allreduce->group;
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (!group->members[member].loss)
        group->members[member].loss = arena_print(&group->arena, "%s", cause);
    allreduce->report.status = STEP_PARTIAL;
}

void allreduce_release(struct allreduce *allreduce)
{
    if (--allreduce->pending > 0)
        return;
    struct allreduce ended = *allreduce;
    for (size_t i = 0; i < ended.senders.count; i++)
        sender_free(ended.senders.items[i]);
    if (ended.reducer)
        reducer_free(ended.reducer);
    free(ended.senders.items);
    free(allreduce);
    ended.service->running = NULL;
    if (ended.report.status == STEP_PARTIAL && !ended.has_changed_values)
        ended.report.status = STEP_FAILED;
    ended.done(ended.owner, ended.report);
}

void allreduce_cancel(struct allreduce_service *service)
{
    static const char CAUSE[] = "this peer gave up";
    struct allreduce *allreduce = service->running;
    if (!allreduce)
        return;
    for (size_t i = 0; i < allreduce->senders.count; i++)
        sender_drop_reducer(allreduce->senders.items[i], CAUSE);
    for (size_t member = 0; allreduce->reducer && member < allreduce->group->count; member++)
        if (member != allreduce->group->own)
            reducer_drop_sender(allreduce->reducer, member, CAUSE);
}

void allreduce_start(struct allreduce_service *service, struct group *group, const size_t *ends, double weight,
                     allreduce_done_fn *done, void *owner)
{
    struct allreduce *allreduce = service->running = NEW(struct allreduce);
    *allreduce =
        (struct allreduce){service, service->context, group, ends, weight, .pending = 1, .done = done, .owner = owner};
    // Each member starts with the one after itself, so that they do not all dial the first at once.
    for (size_t step = 1; step < group->count; step++) {
        size_t member = (group->own + step) % group->count;
        if (ends[member] > first_part_of(allreduce, member))
            *ARRAY_APPEND(allreduce->senders) = sender_start(allreduce, member);
    }
    if (ends[group->own] > first_part_of(allreduce, group->own))
        allreduce->reducer = reducer_start(allreduce);
    reducer_route_early_streams(service);
    allreduce_release(allreduce);
}

void allreduce_expect(struct allreduce_service *service, bool is_expected)
{
    service->is_expected = is_expected;
    if (!is_expected)
        reducer_route_early_streams(service);
}

struct allreduce_service *allreduce_service_create(struct averaging_context *context)
{
    struct allreduce_service *service = NEW(struct allreduce_service);
    *service = (struct allreduce_service){context};
    list_init(&service->early_streams);
    if (context->options.mode != MODE_CLIENT)
        world_serve(context->world, context->reduce_handler, HANDLER_STREAM, reducer_handle_stream, service);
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

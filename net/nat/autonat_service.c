#include "net/nat/autonat_service.h"

#include "base/varint.h"
#include "net/nat/messages.h"
#include "net/nat/ping.h"

#include <stdlib.h>

#define WINDOW_NS (60 * NS_PER_S)
#define REQUESTS_MAX 256
#define REQUESTS_PER_PEER_MAX 4
#define DIALS_MAX 4
#define IDLE_TIMEOUT_NS (15 * NS_PER_S)

struct autonat_service {
    struct world *world;
    int64_t window_started_ns;
    ARRAY(struct peer_id) askers; // one for each request in this window
};

struct dial_back {
    struct inquiry *inquiry;
    struct span address; // a list of one, within the inquiry's addresses
};

struct inquiry {
    struct autonat_service *service;
    handle stream;
    struct peer_id asker;
    struct addresses addresses;
    struct dial_back dials[DIALS_MAX];
    unsigned dialing;
    bool has_asked, has_closed;
};

static void answer(struct inquiry *inquiry, enum autonat_status status, struct span address)
{
    struct world *world = inquiry->service->world;
    world_send(world, inquiry->stream,
               autonat_write(&(struct autonat_message){true, status, .addresses = addresses_of(address)}));
    world_finish(world, inquiry->stream);
}

static void free_if_over(struct inquiry *inquiry)
{
    if (inquiry->has_closed && inquiry->dialing == 0)
        free(inquiry);
}

// Only the first answer is sent, since that finishes the stream. A peer without ping has been reached all the same.
static void on_dialed(void *context, struct outcome outcome, struct payload *reply)
{
    struct dial_back *dial = context;
    struct inquiry *inquiry = dial->inquiry;
    inquiry->dialing--;
    if (reply || outcome.failure == FAILURE_UNSUPPORTED)
        answer(inquiry, AUTONAT_OK, dial->address);
    else if (inquiry->dialing == 0)
        answer(inquiry, AUTONAT_DIAL_FAILED, (struct span){0});
    free_if_over(inquiry);
}

static bool admit(struct autonat_service *service, const struct peer_id *asker)
{
    int64_t now_ns = world_now_ns(service->world);
    if (now_ns - service->window_started_ns >= WINDOW_NS) {
        service->window_started_ns = now_ns;
        service->askers.count = 0;
    }
    size_t own = 0;
    for (size_t i = 0; i < service->askers.count; i++)
        own += peer_id_equal(&service->askers.items[i], asker);
    if (service->askers.count >= REQUESTS_MAX || own >= REQUESTS_PER_PEER_MAX)
        return false;
    *ARRAY_APPEND(service->askers) = *asker;
    return true;
}

static void dial_back(struct inquiry *inquiry, struct span offered)
{
    struct world *world = inquiry->service->world;
    inquiry->addresses = addresses_of(world_addresses_as_seen(world, &inquiry->asker, offered));
    struct span rest = addresses_span(&inquiry->addresses), address;
    for (struct span before = rest; inquiry->dialing < DIALS_MAX && varint_take_delimited(&rest, &address);
         before = rest) {
        struct dial_back *dial = &inquiry->dials[inquiry->dialing++];
        *dial = (struct dial_back){inquiry, span_of(before.data, before.size - rest.size)};
        ping_once(world, &inquiry->asker, dial->address, on_dialed, dial);
    }
}

static void on_request(void *context, struct payload *bytes)
{
    struct inquiry *inquiry = context;
    struct autonat_message request;
    inquiry->has_asked = true;
    if (!autonat_read(&request, bytes) || request.is_response || !peer_id_equal(&request.peer, &inquiry->asker)) {
        answer(inquiry, AUTONAT_BAD_REQUEST, (struct span){0});
        return;
    }
    if (admit(inquiry->service, &inquiry->asker))
        dial_back(inquiry, addresses_span(&request.addresses));
    if (inquiry->dialing == 0)
        answer(inquiry, AUTONAT_REFUSED, (struct span){0});
}

static void on_ended(void *context)
{
    struct inquiry *inquiry = context;
    if (!inquiry->has_asked)
        world_cancel(inquiry->service->world, inquiry->stream);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    ((struct inquiry *)context)->has_closed = true;
    free_if_over(context);
}

static void on_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_request, on_ended, NULL, on_closed};
    struct inquiry *inquiry = NEW(struct inquiry);
    *inquiry = (struct inquiry){context, request->id, *request->from};
    world_accept(inquiry->service->world, request->id, &(struct stream_reader){&EVENTS, inquiry, 1, IDLE_TIMEOUT_NS});
}

struct autonat_service *autonat_service_create(struct world *world)
{
    struct autonat_service *service = NEW(struct autonat_service);
    service->world = world;
    return service;
}

void autonat_service_switch(struct autonat_service *service, bool is_on)
{
    world_serve(service->world, AUTONAT_PROTOCOL, HANDLER_STREAM, is_on ? on_stream : NULL, service);
}

void autonat_service_free(struct autonat_service *service)
{
    free(service->askers.items);
    free(service);
}

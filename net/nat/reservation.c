#include "net/nat/reservation.h"

#include "net/nat/ping.h"
#include "net/nat/query.h"

#define REQUEST_TIMEOUT_NS (5 * NS_PER_S)
#define PING_PERIOD_NS (3 * NS_PER_S)
#define PING_TIMEOUT_NS (8 * NS_PER_S)
#define TIMEOUT_ROUND_TRIPS 8
// The expiry is by the relay's clock, which may be wrong.
#define RENEWAL_MIN_S 10.0
#define RENEWAL_MAX_S 1800.0

static void end(struct reservation *reservation, enum failure failure, const char *detail)
{
    if (reservation->failure)
        return;
    reservation->failure = failure;
    error_set(&reservation->detail, "%s", detail);
    const handle operations[] = {reservation->request, reservation->renewal, reservation->pings, reservation->pause};
    for (size_t i = 0; i < COUNT_OF(operations); i++)
        world_cancel(reservation->world, operations[i]);
}

static void release(struct reservation *reservation)
{
    if (--reservation->pending > 0)
        return;
    reservation->is_held = false;
    reservation->has_ended = true;
    reservation->changed(reservation);
}

static void send_ping(struct reservation *reservation)
{
    reservation->awaited_bytes = PING_BYTES;
    world_send(reservation->world, reservation->pings, ping_block());
}

static void on_pause_over(void *context, enum failure failure)
{
    if (!failure)
        send_ping(context);
    release(context);
}

static void on_echo(void *context, struct payload *bytes)
{
    struct reservation *reservation = context;
    if (bytes->size == 0 || bytes->size > reservation->awaited_bytes) {
        end(reservation, FAILURE_MALFORMED, "it answers a ping wrongly");
        return;
    }
    world_grant(reservation->world, reservation->pings, bytes->size);
    reservation->awaited_bytes -= bytes->size;
    if (reservation->awaited_bytes > 0 || reservation->failure)
        return;
    reservation->pending++;
    reservation->pause = world_after(reservation->world, PING_PERIOD_NS, on_pause_over, reservation);
}

static void on_pings_closed(void *context, struct outcome outcome)
{
    end(context, outcome.failure ? outcome.failure : FAILURE_DISCONNECTED,
        outcome.failure ? outcome.detail : "it has stopped answering pings");
    release(context);
}

static void hold(struct reservation *reservation)
{
    static const struct stream_events EVENTS = {.message = on_echo, .closed = on_pings_closed};
    reservation->is_held = true;
    reservation->held_since_ns = world_now_ns(reservation->world);
    reservation->pending++;
    reservation->pings = world_open(reservation->world, &reservation->relay, PING_PROTOCOL,
                                    &(struct stream_reader){&EVENTS, reservation, PING_BYTES, PING_TIMEOUT_NS,
                                                            .round_trips = TIMEOUT_ROUND_TRIPS, .avoids_relays = true});
    send_ping(reservation);
    reservation->changed(reservation);
}

static void request(struct reservation *reservation);

static void on_renewal_due(void *context, enum failure failure)
{
    struct reservation *reservation = context;
    if (!failure && !reservation->failure)
        request(reservation);
    release(reservation);
}

static void on_answer(void *context, struct outcome outcome, struct payload *bytes)
{
    struct reservation *reservation = context;
    struct relay_message answer;
    if (outcome.failure == FAILURE_UNSUPPORTED) {
        end(reservation, outcome.failure, "it is no relay; it needs --relay_service");
    } else if (outcome.failure) {
        end(reservation, outcome.failure, outcome.detail);
    } else if (!hop_read(&answer, bytes) || answer.type != RELAY_STATUS) {
        end(reservation, FAILURE_MALFORMED, outcome_of(FAILURE_MALFORMED).detail);
    } else if (answer.status != RELAY_OK) {
        end(reservation, FAILURE_REFUSED, answer.reason);
    } else if (!reservation->failure) {
        double renewal_s = ((double)answer.expiry_unix_s - world_unix_time_s(reservation->world)) / 2;
        reservation->pending++;
        reservation->renewal = world_after(reservation->world, to_ns(MIN(MAX(renewal_s, RENEWAL_MIN_S), RENEWAL_MAX_S)),
                                           on_renewal_due, reservation);
        if (!reservation->is_held)
            hold(reservation);
    }
    release(reservation);
}

static void request(struct reservation *reservation)
{
    reservation->pending++;
    reservation->request =
        query_start(reservation->world,
                    &(struct call){&reservation->relay, HOP_PROTOCOL, hop_write(&(struct relay_message){RELAY_RESERVE}),
                                   REQUEST_TIMEOUT_NS, .done = on_answer, .context = reservation,
                                   .round_trips = TIMEOUT_ROUND_TRIPS},
                    (struct span){0});
}

void reservation_start(struct reservation *reservation)
{
    reservation->held_since_ns = NEVER_NS;
    request(reservation);
}

void reservation_cancel(struct reservation *reservation)
{
    end(reservation, FAILURE_CANCELLED, outcome_of(FAILURE_CANCELLED).detail);
}

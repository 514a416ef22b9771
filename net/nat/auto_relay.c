#include "net/nat/auto_relay.h"

#include "net/marks.h"
#include "net/nat/reservation.h"

#include <stdlib.h>

#define PREFERRED_MAX 32
#define DISCOVERED_MAX 32
#define FIRST_BAN_NS NS_PER_S
#define LONGEST_BAN_NS (60 * NS_PER_S)
#define FIRST_SEARCH_PAUSE_NS (100 * NS_PER_MS)
#define LONGEST_SEARCH_PAUSE_NS (5 * NS_PER_S)

struct ban {
    struct peer_id peer;
    int64_t until_ns, duration_ns;
};

struct auto_relay {
    struct world *world;
    struct random random;
    struct reservation places[RELAYS_MAX]; // one that has ended is free
    struct peer_id preferred[PREFERRED_MAX];
    size_t preferred_count;
    struct ban bans[PREFERRED_MAX + DISCOVERED_MAX];
    bool wants_relays;
    handle search;
    int64_t search_pause_ns;
    struct error failure;
    void (*changed)(void *context);
    void *context;
};

// Returns the peer's ban, or else the one that ends first.
static struct ban *ban_for(struct auto_relay *self, const struct peer_id *peer)
{
    struct ban *first = self->bans;
    for (struct ban *ban = self->bans; ban < self->bans + COUNT_OF(self->bans); ban++) {
        if (peer_id_equal(&ban->peer, peer))
            return ban;
        first = ban->until_ns < first->until_ns ? ban : first;
    }
    return first;
}

static void ban_relay(struct auto_relay *self, const struct reservation *ended)
{
    int64_t now_ns = world_now_ns(self->world);
    struct ban *ban = ban_for(self, &ended->relay);
    bool fails_again = peer_id_equal(&ban->peer, &ended->relay) && ended->held_since_ns > now_ns - LONGEST_BAN_NS;
    int64_t duration_ns = ended->failure == FAILURE_REFUSED || ended->failure == FAILURE_UNSUPPORTED ? LONGEST_BAN_NS
                          : fails_again ? MIN(2 * ban->duration_ns, LONGEST_BAN_NS)
                                        : FIRST_BAN_NS;
    *ban = (struct ban){ended->relay, now_ns + duration_ns, duration_ns};
}

static bool is_candidate(struct auto_relay *self, const struct peer_id *peer)
{
    for (size_t i = 0; i < RELAYS_MAX; i++)
        if (!self->places[i].has_ended && peer_id_equal(&self->places[i].relay, peer))
            return false;
    const struct ban *ban = ban_for(self, peer);
    return !peer_id_equal(peer, &self->world->self) &&
           !(peer_id_equal(&ban->peer, peer) && ban->until_ns > world_now_ns(self->world));
}

// Peers that have never failed come before those that have, so that two dead favourites cannot take turns for ever.
static bool choose(struct auto_relay *self, struct peer_id *chosen)
{
    struct peer_id discovered[DISCOVERED_MAX];
    size_t count = world_peers_serving(self->world, HOP_PROTOCOL, discovered, DISCOVERED_MAX);
    size_t first = count ? random_below(&self->random, count) : 0;
    int64_t best_ns = NEVER_NS;
    for (size_t i = 0; i < self->preferred_count + count; i++) {
        const struct peer_id *peer =
            i < self->preferred_count ? &self->preferred[i] : &discovered[(first + i) % MAX(count, 1)];
        const struct ban *ban = ban_for(self, peer);
        int64_t banned_until_ns = peer_id_equal(&ban->peer, peer) ? ban->until_ns : 0;
        if (banned_until_ns < best_ns && is_candidate(self, peer)) {
            best_ns = banned_until_ns;
            *chosen = *peer;
        }
    }
    return best_ns != NEVER_NS;
}

static void fill_places(struct auto_relay *self);

static void on_reservation_changed(struct reservation *reservation)
{
    struct auto_relay *self = reservation->owner;
    if (reservation->failure == FAILURE_STOPPED)
        return;
    if (reservation->has_ended && reservation->failure != FAILURE_CANCELLED) {
        mark_if(reservation->held_since_ns != NEVER_NS, MARK_RELAY_LOST);
        // That an initial peer is no relay says less than why a relay has failed.
        if (reservation->failure != FAILURE_UNSUPPORTED || !self->failure.message[0])
            error_set(&self->failure, "%s: %s", peer_id_to_text(&reservation->relay).text, reservation->detail.message);
        ban_relay(self, reservation);
        self->search_pause_ns = FIRST_SEARCH_PAUSE_NS;
    }
    fill_places(self);
    self->changed(self->context);
}

static void on_search_due(void *context, enum failure failure)
{
    if (!failure)
        fill_places(context);
}

static void fill_places(struct auto_relay *self)
{
    world_cancel(self->world, self->search);
    for (struct reservation *place = self->places; self->wants_relays && place < self->places + RELAYS_MAX; place++) {
        struct peer_id relay;
        if (!place->has_ended)
            continue;
        if (!choose(self, &relay)) {
            self->search = world_after(self->world, self->search_pause_ns, on_search_due, self);
            self->search_pause_ns = MIN(2 * self->search_pause_ns, LONGEST_SEARCH_PAUSE_NS);
            return;
        }
        *place = (struct reservation){self->world, relay, on_reservation_changed, self};
        reservation_start(place);
    }
}

struct auto_relay *auto_relay_create(struct world *world, void (*changed)(void *context), void *context)
{
    struct auto_relay *self = NEW(struct auto_relay);
    self->world = world;
    self->random = world_random(world, "relays");
    self->changed = changed;
    self->context = context;
    for (size_t i = 0; i < RELAYS_MAX; i++)
        self->places[i].has_ended = true;
    return self;
}

void auto_relay_free(struct auto_relay *auto_relay)
{
    free(auto_relay);
}

void auto_relay_prefer(struct auto_relay *auto_relay, const struct peer_id *peers, size_t count)
{
    for (size_t i = 0; i < count && auto_relay->preferred_count < PREFERRED_MAX; i++)
        if (!peer_id_is_among(&peers[i], auto_relay->preferred, auto_relay->preferred_count))
            auto_relay->preferred[auto_relay->preferred_count++] = peers[i];
    memset(auto_relay->bans, 0, sizeof auto_relay->bans);
    fill_places(auto_relay);
}

void auto_relay_want(struct auto_relay *auto_relay, bool wants_relays)
{
    if (wants_relays == auto_relay->wants_relays)
        return;
    auto_relay->wants_relays = wants_relays;
    auto_relay->search_pause_ns = FIRST_SEARCH_PAUSE_NS;
    for (size_t i = 0; !wants_relays && i < RELAYS_MAX; i++)
        if (!auto_relay->places[i].has_ended)
            reservation_cancel(&auto_relay->places[i]);
    fill_places(auto_relay);
}

struct auto_relay_status auto_relay_status(const struct auto_relay *auto_relay)
{
    struct auto_relay_status status = {.failure = auto_relay->failure.message};
    for (const struct reservation *place = auto_relay->places; place < auto_relay->places + RELAYS_MAX; place++) {
        if (place->is_held)
            status.relays[status.count++] = place->relay;
        status.is_reserving |= !place->is_held && !place->has_ended;
    }
    return status;
}

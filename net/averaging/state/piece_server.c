// The donor's side of apiary_pieces (fetch.h): it sends a snapshot's manifest, says which pieces it has, introduces the
// peers that download the same, and answers requests for pieces in their order.
#include "net/averaging/liveness.h"
#include "net/averaging/messages.h"
#include "net/averaging/state/donor.h"
#include "net/averaging/state/fetch.h"
#include "net/marks.h"
#include "net/wire/fields.h"
#include "net/wire/proto.h"
#include "net/wire/state.pb-c.h"

#include <stdlib.h>

#define REQUEST_CREDIT_BYTES (64 * KIB)
#define FELLOWS_MAX 8
#define HELD_PER_MESSAGE_MAX 8192
// News of pieces is gathered for this long. A stream that yields to a step looks as often whether that is over.
#define FLUSH_NS (50 * NS_PER_MS)
// Another peer's shorter timeout must not keep this one busy with keepalives.
#define FOLLOWED_SILENCE_MIN_NS (100 * NS_PER_MS)

struct piece_stream {
    struct donor *donor;
    struct list link;
    struct lease lease;
    struct peer_id peer;
    handle stream, ticker, flush_timer;
    struct peer_watch watch;
    int64_t silence_ns; // the shorter of the two peers'; 0 before the first message
    ARRAY(uint32_t) requests;
    size_t answered, announced; // of the requests, and of the snapshot's held pieces
    bool owes_manifest, owes_fellows, has_announced_all;
    bool is_fetching, serves, is_closed;
};

static struct world *world_of(const struct piece_stream *self)
{
    return self->donor->context->world;
}

static void free_if_over(struct piece_stream *self)
{
    if (!self->is_closed || self->ticker || self->flush_timer)
        return;
    free(self->requests.items);
    free(self);
}

// `data` may be NULL. False if the stream has no room, or has closed.
static bool send_reply(struct piece_stream *self, Pb__PieceReply *fields, const struct payload *data)
{
    fields->current_revision = self->donor->keys->revision;
    fields->is_reducing = self->donor->cache.lock->writer_is_busy;
    fields->period_ns = self->donor->period_ns;
    struct rope rope = {0};
    struct buffer bytes = {0};
    proto_append(&bytes, &fields->base);
    rope_append_copy(&rope, buffer_span(&bytes));
    buffer_free(&bytes);
    if (data) {
        field_append_header(&rope, PIECE_FIELD_DATA, data->size);
        rope_append_payload(&rope, data);
    }
    struct payload *message = rope_take(&rope, rope.size);
    enum send_result result = world_send(world_of(self), self->stream, message);
    if (result == SEND_FULL)
        payload_release(message);
    return result == SEND_QUEUED;
}

// Draws some of the other downloads of this snapshot that serve.
static void add_fellows(const struct piece_stream *self, Pb__PieceReply *fields, struct arena *arena)
{
    const struct piece_stream *drawn[FELLOWS_MAX];
    size_t seen = 0;
    LIST_EACH (other, &self->donor->piece_streams, struct piece_stream, link) {
        if (!other->serves || other->lease.entry != self->lease.entry || peer_id_equal(&other->peer, &self->peer))
            continue;
        size_t place = seen < FELLOWS_MAX ? seen : random_below(&self->donor->context->random, seen + 1);
        seen++;
        if (place < FELLOWS_MAX)
            drawn[place] = other;
    }
    fields->fellows = ARENA_ARRAY(arena, Pb__Fellow *, fields->n_fellows = MIN(seen, FELLOWS_MAX));
    for (size_t i = 0; i < fields->n_fellows; i++) {
        Pb__Fellow *fellow = fields->fellows[i] = ARENA_ARRAY(arena, Pb__Fellow, 1);
        pb__fellow__init(fellow);
        fellow->peer = proto_bytes(peer_id_span(&drawn[i]->peer));
        fellow->address_hint = proto_bytes(arena_copy(arena, world_address_hint(world_of(self), &drawn[i]->peer)));
    }
}

static bool has_news(const struct piece_stream *self)
{
    const struct snapshot *snapshot = self->lease.entry->snapshot;
    return self->lease.is_primary &&
           (self->owes_manifest || self->owes_fellows ||
            (!self->has_announced_all && (snapshot_is_complete(snapshot) || self->announced < snapshot->held_count)));
}

static bool send_news(struct piece_stream *self)
{
    const struct cache_entry *entry = self->lease.entry;
    const struct snapshot *snapshot = entry->snapshot;
    struct arena arena = {0};
    Pb__PieceReply fields = PB__PIECE_REPLY__INIT;
    fields.revision = entry->revision;
    fields.round = entry->round;
    fields.has_all = snapshot_is_complete(snapshot);
    fields.n_held = fields.has_all ? 0 : MIN(snapshot->held_count - self->announced, HELD_PER_MESSAGE_MAX);
    fields.held = snapshot->held + self->announced;
    if (self->owes_fellows)
        add_fellows(self, &fields, &arena);
    bool is_sent = send_reply(self, &fields, self->owes_manifest ? snapshot->manifest : NULL);
    if (is_sent) {
        self->owes_manifest = self->owes_fellows = false;
        self->has_announced_all = fields.has_all;
        self->announced += fields.n_held;
    }
    arena_free(&arena);
    return is_sent;
}

// While this peer averages, only the oldest download's first connection competes with its step for the link.
static bool must_yield(const struct piece_stream *self)
{
    if (!self->donor->cache.lock->writer_is_busy)
        return false;
    LIST_EACH (other, &self->donor->piece_streams, struct piece_stream, link)
        if (other->is_fetching)
            return other != self;
    return false;
}

static timer_fn on_flush_due;

static void flush_soon(struct piece_stream *self)
{
    if (!self->flush_timer)
        self->flush_timer = world_after(world_of(self), FLUSH_NS, on_flush_due, self);
}

static void send_pieces(struct piece_stream *self)
{
    for (; self->answered < self->requests.count; self->answered++) {
        const struct snapshot *snapshot = self->lease.entry->snapshot;
        Pb__PieceReply fields = PB__PIECE_REPLY__INIT;
        fields.piece = 1 + self->requests.items[self->answered];
        if (must_yield(self)) {
            flush_soon(self);
            return;
        }
        mark_if(!snapshot_is_complete(snapshot), MARK_FELLOW_SERVES);
        if (!send_reply(self, &fields, snapshot->data[fields.piece - 1]))
            return;
    }
    self->requests.count = self->answered = 0;
}

static void flush(void *context)
{
    struct piece_stream *self = context;
    if (!self->lease.entry)
        return;
    while (has_news(self))
        if (!send_news(self))
            return;
    send_pieces(self);
}

static void on_flush_due(void *context, enum failure failure)
{
    struct piece_stream *self = context;
    self->flush_timer = 0;
    if (!failure)
        flush(self);
    free_if_over(self);
}

static void on_lease_changed(struct lease *lease, const char *refusal)
{
    struct piece_stream *self = CONTAINER_OF(lease, struct piece_stream, lease);
    if (refusal)
        world_refuse(world_of(self), self->stream, refusal);
    else if (lease->is_primary && snapshot_is_complete(lease->entry->snapshot))
        flush(self);
    else if (lease->is_primary)
        flush_soon(self);
}

static timer_fn tick;

static void schedule_tick(struct piece_stream *self)
{
    int64_t silence_ns = self->silence_ns ? self->silence_ns : self->donor->context->options.silence_ns;
    self->ticker = world_after(world_of(self), silence_ns / CHECKS_PER_TIMEOUT * CHECKS_PER_KEEPALIVE, tick, self);
}

// The other side echoes each keepalive.
static void tick(void *context, enum failure failure)
{
    struct piece_stream *self = context;
    int64_t timeout_ns = DONOR_SILENCE_FACTOR * self->donor->context->options.silence_ns;
    self->ticker = 0;
    if (self->is_closed || failure == FAILURE_STOPPED) {
        free_if_over(self);
        return;
    }
    if (peer_watch_is_silent(&self->watch, world_of(self), &self->peer, timeout_ns, EVIDENCE_BULK))
        world_cancel(world_of(self), self->stream);
    else if (!failure && self->silence_ns && (self->lease.entry || cache_is_working(&self->donor->cache)))
        averaging_show_life(world_of(self), self->stream);
    schedule_tick(self);
}

// Returns NULL, or why the stream is refused.
static const char *open_stream(struct piece_stream *self, const Pb__PieceRequest *request)
{
    struct donor *donor = self->donor;
    self->silence_ns = MIN(donor->context->options.silence_ns, MAX(request->silence_ns, FOLLOWED_SILENCE_MIN_NS));
    if (self->silence_ns < donor->context->options.silence_ns)
        world_cancel(world_of(self), self->ticker); // its callback starts it again, at the new pace
    self->owes_manifest = request->digest.len == 0;
    self->lease.is_primary = request->is_primary || self->owes_manifest;
    self->lease.awaits_step = request->awaits_step;
    donor->upload_count += self->lease.is_primary;
    if (!donor_is_sharing(donor))
        return "it does not share its state";
    if (self->owes_manifest)
        cache_lease_current(&donor->cache, &self->lease);
    else if (!cache_lease_digest(&donor->cache, &self->lease, proto_span(request->digest)))
        return "it no longer has that state";
    return NULL;
}

static const char *take_request(struct piece_stream *self, const Pb__PieceRequest *request)
{
    const struct cache_entry *entry = self->lease.entry;
    for (size_t i = 0; i < request->n_pieces; i++) {
        if (!entry || request->pieces[i] >= entry->snapshot->piece_count || !entry->snapshot->data[request->pieces[i]])
            return "it does not have that piece";
        if (self->requests.count - self->answered >= PIECE_REQUESTS_MAX || self->requests.count >= 2 * PIECES_MAX)
            return "too many pieces were asked for at once";
        *ARRAY_APPEND(self->requests) = request->pieces[i];
    }
    if (!request->is_fetching || self->is_fetching || !self->lease.is_primary || !entry)
        return NULL;
    self->is_fetching = true;
    self->serves = request->serves;
    // A peer that is still downloading has found its own fellows, which need no second introduction.
    self->owes_fellows = snapshot_is_complete(entry->snapshot);
    if (self->serves && entry->fellow_came)
        entry->fellow_came(entry->context, &self->peer);
    return NULL;
}

static void on_message(void *context, struct payload *message)
{
    struct piece_stream *self = context;
    peer_watch_reset(&self->watch, world_of(self));
    world_grant(world_of(self), self->stream, message->size);
    if (message->size == 0)
        return;
    struct arena arena = {0};
    const Pb__PieceRequest *request = proto_unpack_payload(&pb__piece_request__descriptor, message, &arena);
    const char *refusal = !request ? "the request is malformed" : self->silence_ns ? NULL : open_stream(self, request);
    refusal = refusal ? refusal : take_request(self, request);
    if (refusal)
        world_refuse(world_of(self), self->stream, refusal);
    else if (request->n_pieces && self->lease.entry)
        send_pieces(self);
    if (!refusal && (!request->n_pieces || self->owes_fellows))
        flush(self);
    arena_free(&arena);
}

static void on_ended(void *context)
{
    struct piece_stream *self = context;
    world_finish(world_of(self), self->stream);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct piece_stream *self = context;
    self->is_closed = true;
    self->donor->upload_count -= self->lease.is_primary;
    list_remove(&self->link);
    cache_release(&self->donor->cache, &self->lease);
    world_cancel(world_of(self), self->ticker);
    world_cancel(world_of(self), self->flush_timer);
    free_if_over(self);
}

void piece_server_handle(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_ended, flush, on_closed};
    struct piece_stream *self = NEW(struct piece_stream);
    *self = (struct piece_stream){context, .lease.changed = on_lease_changed, .peer = *request->from,
                                  .stream = request->id};
    list_append(&self->donor->piece_streams, &self->link);
    peer_watch_reset(&self->watch, world_of(self));
    schedule_tick(self);
    world_accept(world_of(self), request->id, &(struct stream_reader){&EVENTS, self, REQUEST_CREDIT_BYTES, NEVER_NS});
}

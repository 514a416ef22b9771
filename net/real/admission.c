#include "net/real/admission.h"

#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/stream.h"

#include <stdio.h>
#include <stdlib.h>

// Averaging opens up to 64 connections in each direction.
#define CONNECTIONS_PER_PEER_MAX 256
#define STALLED_NS (2 * NS_PER_S)
// count_queued frees at least 1/8 of the limit, so at least that much traffic passes before it must count again.
#define HEADROOM_DIVISOR 8

static const struct {
    const char *for_remote, *for_log;
} REFUSALS[] = {
    {"this peer's id is not in the other's --allow_peers", "not in --allow_peers"},
    {"the other peer has 256 connections with this one, and takes no more", "over 256 connections"},
    {"the other peer has 8192 open calls on this connection, and takes no more", "over 8192 calls on one connection"},
    {"the other peer is past its --max_queued_bytes, and held the most for this connection",
     "most of --max_queued_bytes"},
    {"the other peer found the message malformed or too large", "a message that is malformed or too large"},
    {"the other peer is out of descriptors, and this connection had stalled", "stalled, with no descriptor left"},
    {"the other peer's message would pass the relay's limit of bytes for a circuit; use a relay with a higher one",
     "a message past the relay's limit"},
};

const char *refusal_text(uint32_t code)
{
    return code >= REFUSAL_NOT_LISTED && code < REFUSAL_END ? REFUSALS[code - REFUSAL_NOT_LISTED].for_remote : NULL;
}

bool admission_allows(const struct admission *admission, const struct peer_id *other)
{
    return admission->allowed.ids.count == 0 || peer_list_has(&admission->allowed, other);
}

enum refusal admission_check_inbound(struct real_peer *peer, const struct peer_id *other)
{
    struct remote *remote = address_book_find(peer, other);
    size_t connections = 0;
    if (remote)
        LIST_EACH (connection, &remote->connections, struct connection, in_remote_or_dial)
            connections++;
    return !admission_allows(&peer->admission, other) ? REFUSAL_NOT_LISTED
           : connections >= CONNECTIONS_PER_PEER_MAX  ? REFUSAL_CONNECTIONS
                                                      : REFUSAL_NONE;
}

void admission_record_refusal(struct admission *admission, enum refusal refusal, const struct peer_id *other)
{
    admission->refusals++;
    admission->last_refusal = refusal;
    admission->last_refused = *other;
    admission->refused_ns = world_now_ns(&CONTAINER_OF(admission, struct real_peer, admission)->core.world);
}

void admission_describe(const struct admission *admission, char *text, size_t capacity)
{
    *text = '\0';
    if (admission->refusals)
        snprintf(text, capacity, "%s: %s", peer_id_to_text(&admission->last_refused).text,
                 REFUSALS[admission->last_refusal - REFUSAL_NOT_LISTED].for_log);
}

// A short slice keeps a whole read block alive, so it is charged its share of that block.
static size_t weight_of(const struct slice *slices, size_t count)
{
    size_t bytes = 0;
    for (const struct slice *slice = slices; count > 0; slice++, count--)
        bytes += MAX(slice->size, MIN(slice->block->capacity, READ_BLOCK_BYTES) / slice->block->references);
    return bytes;
}

static size_t rope_weight(const struct rope *rope)
{
    return rope->size ? weight_of(rope->slices + rope->first, rope->end - rope->first) : 0;
}

// Outgoing bytes count only if they are answers. The protocols themselves must bound the requests that this peer makes,
// and what it sends in streams with credit.
static size_t stream_weight(const struct stream *stream)
{
    const struct channel *channel = stream->channel;
    size_t bytes = STREAM_OVERHEAD_BYTES + rope_weight(&stream->yamux.incoming);
    if (!channel || stream_holds_answers(stream))
        bytes += stream->yamux.outgoing.size;
    for (size_t i = channel ? channel->inbox_next : 0; channel && i < channel->inbox.count; i++)
        bytes +=
            MESSAGE_OVERHEAD_BYTES + weight_of(channel->inbox.items[i]->slices, channel->inbox.items[i]->slice_count);
    return bytes;
}

static size_t connection_weight(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    size_t bytes = connection->reader.partial_bytes + connection->output.size;
    TABLE_EACH (stream, &connection->yamux.streams, struct yamux_stream)
        bytes += stream_weight(CONTAINER_OF(stream, struct stream, yamux));
    pthread_mutex_unlock(&connection->lock);
    return bytes;
}

static void count_queued(struct real_peer *peer)
{
    struct admission *admission = &peer->admission;
    struct heap heaviest = {0};
    struct weighed {
        struct heap_node node;
        struct connection *connection;
    } *all = NEW_ARRAY(struct weighed, peer->connection_count), *next = all;
    size_t total = 0;
    LIST_EACH (connection, &peer->connections, struct connection, in_peer) {
        if (connection->fault || connection->upgrade)
            continue;
        size_t bytes = connection_weight(connection);
        total += bytes;
        next->connection = connection;
        heap_set(&heaviest, &next++->node, -(int64_t)bytes);
    }
    while (total > admission->queued_limit_bytes - admission->queued_limit_bytes / HEADROOM_DIVISOR) {
        struct heap_entry first = *heap_first(&heaviest);
        struct connection *connection = CONTAINER_OF(first.node, struct weighed, node)->connection;
        heap_remove(&heaviest, first.node);
        total -= (size_t)-first.key;
        connection_refuse(connection, REFUSAL_QUEUED_BYTES, &connection->remote->id);
    }
    admission->queued_bound_bytes = total;
    heap_free(&heaviest);
    free(all);
}

// An exact count is slow, so it waits until enough bytes have come that the limit could have been reached.
void admission_add_queued(struct real_peer *peer, size_t bytes)
{
    if ((peer->admission.queued_bound_bytes += bytes) > peer->admission.queued_limit_bytes)
        count_queued(peer);
}

// A connection has stalled if all of its streams have waited for the other side since `since_ns`. Our own outbound
// calls never count as stalled, since they may well take long, and nor do requests that this peer is working on.
static bool has_stalled(struct connection *connection, int64_t since_ns)
{
    bool is_busy = false;
    pthread_mutex_lock(&connection->lock);
    TABLE_EACH (stream, &connection->yamux.streams, struct yamux_stream) {
        const struct channel *channel = CONTAINER_OF(stream, struct stream, yamux)->channel;
        is_busy |= channel && (channel->progress_ns > since_ns || !channel_awaits_remote(channel) ||
                               (!channel->inbound && channel->name[0] != '/'));
    }
    pthread_mutex_unlock(&connection->lock);
    return !is_busy;
}

static bool evict_stalled(struct real_peer *peer)
{
    int64_t since_ns = scheduler_now_ns(&peer->loop->thread_context.scheduler) - STALLED_NS;
    LIST_EACH (connection, &peer->connections, struct connection, in_peer) {
        if (!connection->dialed && connection->users && !connection->fault && has_stalled(connection, since_ns)) {
            connection_refuse(connection, REFUSAL_STALLED, &connection->remote->id);
            return true;
        }
    }
    return false;
}

// A connection that has only just become idle is most likely a new one in its handshake, so it is evicted last.
bool admission_evict_one(struct real_peer *peer)
{
    const struct connection *idle = LIST_FIRST(&peer->loop->idle_connections, struct connection, in_idle);
    bool is_long_idle =
        idle && idle->idle_since_ns < scheduler_now_ns(&peer->loop->thread_context.scheduler) - STALLED_NS;
    return (!is_long_idle && evict_stalled(peer)) || connections_evict_one(peer->loop);
}

#include "net/real/real_peer.h"

#include "base/machine.h"
#include "net/real/addresses/address_book.h"
#include "net/real/addresses/address_text.h"
#include "net/real/addresses/interfaces.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/dialer.h"
#include "net/real/libp2p/identify.h"
#include "net/real/libp2p/kademlia.h"
#include "net/real/libp2p/listener.h"
#include "net/real/libp2p/stream.h"
#include "net/real/loop/workers.h"
#include "net/real/nat/paths.h"
#include "net/real/nat/port_map.h"

#include <errno.h>
#include <openssl/rand.h>
#include <stdlib.h>

#define LOCAL_ROUND_TRIP_SAMPLES 8

static void submit_job(struct job_operation *job)
{
    if (job->job->is_brief) {
        job->job->run(job->job, NULL);
        job_finished(job);
    } else {
        workers_submit(real_peer_of(job->operation.peer)->loop->workers, job);
    }
}

static bool withdraw_job(struct job_operation *job)
{
    return workers_withdraw(real_peer_of(job->operation.peer)->loop->workers, job);
}

static double read_unix_time_s(struct peer *core)
{
    (void)core;
    return machine_unix_time_s();
}

static struct span address_hint(struct peer *core, const struct peer_id *other)
{
    const struct remote *remote = address_book_find(real_peer_of(core), other);
    return remote ? remote_best_addresses(remote) : (struct span){0};
}

static void learn_address(struct peer *core, const struct peer_id *other, struct span hint)
{
    if (hint.size == 0)
        return;
    struct remote *remote = address_book_get(real_peer_of(core), other);
    if (remote->dial && remote_lacks_any(remote, hint))
        dialer_wake(real_peer_of(core), remote);
    remote_add_unverified(remote, hint);
}

// A SYN waits in this host's own queues too, and the typical round trip learns of those only late. The fastest of a few
// busy connections bounds them. Returns 0 if no connection is busy.
static int64_t local_round_trip_ns(struct real_peer *peer)
{
    int64_t shortest_ns = 0;
    unsigned samples = 0;
    LIST_EACH (connection, &peer->connections, struct connection, in_peer) {
        int64_t round_trip_ns = connection->users ? connection_stats(connection).round_trip_ns : 0;
        if (round_trip_ns == 0)
            continue;
        shortest_ns = shortest_ns ? MIN(shortest_ns, round_trip_ns) : round_trip_ns;
        if (++samples == LOCAL_ROUND_TRIP_SAMPLES)
            break;
    }
    return shortest_ns;
}

static struct link_stats link_stats(struct peer *core, const struct peer_id *other)
{
    struct remote *remote = address_book_find(real_peer_of(core), other);
    if (!remote)
        return (struct link_stats){0};
    struct link_stats total = {.round_trip_ns = dialer_round_trip_ns(real_peer_of(core), remote)};
    LIST_EACH (connection, &remote->connections, struct connection, in_remote_or_dial) {
        struct link_stats stats = connection_stats(connection);
        total.is_loopback |= stats.is_loopback;
        total.received_bytes += stats.received_bytes;
        total.delivered_bytes += stats.delivered_bytes;
        total.round_trip_ns = MAX(total.round_trip_ns, stats.round_trip_ns);
    }
    if (total.round_trip_ns == 0 && remote->dial) {
        int64_t local_ns = local_round_trip_ns(real_peer_of(core)),
                typical_ns = world_typical_round_trip_ns(&core->world);
        total.round_trip_ns = MAX(local_ns, typical_ns);
    }
    return total;
}

static const struct world_backend WORLD_BACKEND = {
    .open = stream_open,
    .send = stream_send,
    .resume = stream_resume,
    .receive_into = stream_receive_into,
    .detach = stream_detach,
    .submit = submit_job,
    .withdraw = withdraw_job,
    .unix_time_s = read_unix_time_s,
    .address_hint = address_hint,
    .learn_address = learn_address,
    .link_stats = link_stats,
    .watch = liveness_watch,
    .paths = &REAL_PATHS,
};

static void destroy(struct real_peer *peer)
{
    listeners_close(peer);
    address_book_free(peer);
    peer_list_free(&peer->admission.allowed);
    noise_credentials_free(&peer->credentials);
    identity_free(&peer->identity);
    buffer_free(&peer->addresses);
    buffer_free(&peer->scratch);
    announced_free(&peer->announced);
    free(peer);
}

static bool set_up_admission(struct admission *admission, const struct real_peer_options *options, struct error *error)
{
    admission->queued_limit_bytes =
        options->queued_limit_bytes ? options->queued_limit_bytes : QUEUED_LIMIT_DEFAULT_BYTES;
    if (admission->queued_limit_bytes < QUEUED_LIMIT_MIN_BYTES)
        return FAIL(error, "max_queued_bytes must be %zu MiB at least", QUEUED_LIMIT_MIN_BYTES / MIB);
    if (options->allowed_path && options->allow_plaintext)
        return FAIL(error,
                    "allow_peers needs encryption: with the security \"none\", any peer could claim a listed id");
    return !options->allowed_path || peer_list_read(&admission->allowed, options->allowed_path, error) ||
           FAIL_WITHIN(error, "allow_peers");
}

// One list often serves several hosts, of which some lack IPv6 or an address. A port that is taken stays an error.
static bool open_listeners(struct real_peer *peer, const struct real_peer_options *options, struct error *error)
{
    struct multiaddr address;
    for (struct span rest = options->listen; address_list_next(&rest, &address);) {
        if (listener_open(peer, &address, error))
            continue;
        if (errno != EAFNOSUPPORT && errno != EADDRNOTAVAIL)
            return false;
        address_note_skipped(options->skipped, error);
    }
    return options->listen.size == 0 || !list_is_empty(&peer->listeners);
}

static bool set_up(struct real_peer *peer, const struct real_peer_options *options, struct error *error)
{
    if (options->identity_path ? !identity_open(&peer->identity, options->identity_path, error)
                               : !identity_generate(&peer->identity, error))
        return false;
    if (!noise_credentials_init(&peer->credentials, &peer->identity, cipher_speeds_here()))
        return FAIL(error, "OpenSSL cannot make the keys for Noise");
    if (!open_listeners(peer, options, error))
        return false;
    announced_name(peer, options->announce, options->skipped);
    announced_update(peer);
    return !options->maps_port || port_map_start(peer, error);
}

struct real_peer *real_peer_create(struct loop *loop, const struct real_peer_options *options, struct error *error)
{
    uint64_t seeds[2];
    if (RAND_bytes((uint8_t *)seeds, sizeof seeds) != 1) {
        error_set(error, "OpenSSL has no random numbers");
        return NULL;
    }
    struct real_peer *peer = NEW(struct real_peer);
    peer_init(&peer->core, &loop->thread_context, &WORLD_BACKEND, seeds[0]);
    peer->random.state = seeds[1];
    peer->loop = loop;
    peer->allow_plaintext = options->allow_plaintext;
    peer->shuns_relays = options->shuns_relays;
    list_init(&peer->listeners);
    list_init(&peer->connections);
    list_init(&peer->dials);
    list_init(&peer->remotes_by_age);
    if (!set_up_admission(&peer->admission, options, error) || !set_up(peer, options, error)) {
        destroy(peer);
        return NULL;
    }
    peer->core.world.self = peer->identity.id;
    peer->core.world.device_queues = loop->device_queues;
    identify_serve(peer);
    kademlia_serve(peer, peer->addresses.size > 0);
    peer->awaits_discovery = peer->is_discoverable = options->discoverable;
    if (options->follows_interfaces)
        interfaces_follow(peer);
    return peer;
}

static void on_core_stopped(void *context)
{
    struct real_peer *peer = context;
    stopped_fn *stopped = peer->stopped;
    void *stopped_context = peer->stopped_context;
    dials_abandon(peer);
    destroy(peer);
    stopped(stopped_context);
}

void real_peer_stop(struct real_peer *peer, stopped_fn *stopped, void *context)
{
    peer->stopped = stopped;
    peer->stopped_context = context;
    peer_stop(&peer->core, on_core_stopped, peer);
    interfaces_stop_following(peer);
    listeners_close(peer);
    for (struct connection *connection; (connection = LIST_FIRST(&peer->connections, struct connection, in_peer));)
        connection_close(connection);
    port_map_stop(peer);
}

void real_peer_introduce(struct real_peer *peer, const struct peer_id *other, struct span addresses)
{
    struct remote *remote = address_book_get(peer, other);
    remote->serves_kademlia = true;
    remote_add_given(remote, addresses);
}

struct peer_id real_peer_resolve_placeholder(struct real_peer *peer, const struct peer_id *placeholder)
{
    return address_book_get(peer, placeholder)->answered_as;
}

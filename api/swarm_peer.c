#include "api/swarm_peer.h"

#include "api/task.h"
#include "api/traversal.h"
#include "net/dht/messages.h"

#include <stdlib.h>

#define DEFAULT_HOST_MADDRS "/ip4/127.0.0.1/tcp/0"
#define PROBE_PAUSE_NS (500 * NS_PER_MS)

// An unset shell variable gives an empty list, which would otherwise pass for a choice.
static void warn_if_empty(struct swarm_peer *self, const char *name, const char *text, const char *consequence)
{
    if (text && address_text_is_empty(text))
        buffer_print(&self->warnings, "%s%s is empty, so %s", self->warnings.size ? "\n" : "", name, consequence);
}

static bool read_options(struct swarm_peer *self, const apiary_peer_options *options, struct buffer *listen,
                         struct buffer *announce, struct error *error)
{
    self->dht_options = dht_default_options();
    if (options->initial_peers && !initial_peers_parse(&self->initial, options->initial_peers, &self->warnings, error))
        return FAIL_WITHIN(error, "initial_peers");
    if (options->client_mode && self->initial.peers.count == 0)
        return FAIL(error, "a client needs initial_peers, to say which swarm");
    if (options->signs_records && !options->identity_path)
        return FAIL(error, "signing needs an identity_path, or nobody could ever write those records again");
    bool has_hosts = options->host_maddrs && !address_text_is_empty(options->host_maddrs);
    bool listens = !options->client_mode && !options->no_listen;
    warn_if_empty(self, "initial_peers", options->initial_peers, "this peer starts a swarm of its own");
    warn_if_empty(self, "trusted_relays", options->trusted_relays, "it names no relay");
    if (listens) {
        warn_if_empty(self, "host_maddrs", options->host_maddrs, "this peer listens on loopback only");
        warn_if_empty(self, "announce_maddrs", options->announce_maddrs, "this peer announces where it listens");
    }
    if (listens &&
        !address_list_parse(listen, has_hosts ? options->host_maddrs : DEFAULT_HOST_MADDRS, &self->warnings, error))
        return FAIL_WITHIN(error, "host_maddrs");
    if (listens && options->announce_maddrs &&
        !address_list_parse(announce, options->announce_maddrs, &self->warnings, error))
        return FAIL_WITHIN(error, "announce_maddrs");
    return io_threads_check(options->io_threads, error) &&
           timeout_read("join_timeout", options->join_timeout_s, &self->dht_options.join_timeout_ns, error) &&
           timeout_read("wait_timeout", options->wait_timeout_s, &self->dht_options.call_timeout_ns, error);
}

// Callers may hold an earlier text for as long as the peer lives, so each different one is kept.
static const char *describe_addresses(struct swarm_peer *self)
{
    struct buffer text = {0};
    struct multiaddr address;
    for (struct span rest = buffer_span(&self->peer->addresses); address_list_next(&rest, &address);) {
        if (text.size)
            buffer_append_byte(&text, ' ');
        multiaddr_print(&text, &address, &self->peer->identity.id);
    }
    size_t index = 0;
    while (index < self->address_texts.count && strcmp(self->address_texts.items[index], buffer_text(&text)) != 0)
        index++;
    if (index == self->address_texts.count)
        *ARRAY_APPEND(self->address_texts) = duplicate_text(buffer_text(&text));
    buffer_free(&text);
    return self->address_texts.items[index];
}

static bool accept_any(const struct dht_validator *self, const struct dht_record *record)
{
    (void)self;
    (void)record;
    return true;
}

const struct dht_validator ACCEPTS_ALL = {accept_any};

bool swarm_peer_open(struct swarm_peer *self, const apiary_peer_options *options, bool outside_dht,
                     struct device *device, struct error *error)
{
    struct buffer listen = {0}, announce = {0};
    *self = (struct swarm_peer){0};
    if (read_options(self, options, &listen, &announce, error) &&
        (self->loop = loop_create(device, (unsigned)options->io_threads, error)))
        self->peer =
            real_peer_create(self->loop,
                             &(struct real_peer_options){.listen = buffer_span(&listen),
                                                         .announce = buffer_span(&announce),
                                                         .identity_path = options->identity_path,
                                                         .allow_plaintext = options->allow_plaintext,
                                                         .allowed_path = options->allow_peers,
                                                         .queued_limit_bytes = options->max_queued_bytes,
                                                         .follows_interfaces = true,
                                                         .shuns_relays = options->no_relay,
                                                         .maps_port = options->nat_port_map,
                                                         .skipped = &self->warnings,
                                                         .discoverable = !options->client_mode && !outside_dht},
                             error);
    buffer_free(&listen);
    buffer_free(&announce);
    if (!self->peer || !(self->nat = traversal_start(self->peer, options, &self->warnings, error)) ||
        !signature_validator_init(&self->signatures, options->signs_records ? self->peer->identity.key : NULL, error))
        return false;
    self->identity_path = options->identity_path ? duplicate_text(options->identity_path) : NULL;
    self->validators[0] = &self->signatures.validator;
    self->validators[1] = &ACCEPTS_ALL;
    self->dht_options.validators = self->validators;
    self->dht_options.validator_count = COUNT_OF(self->validators);
    self->dht_options.client = options->client_mode || outside_dht;
    self->dht = dht_create(&self->peer->core.world, &self->dht_options);
    buffer_print(&self->id_text, "%s", peer_id_to_text(&self->peer->identity.id).text);
    return true;
}

// What was skipped may be why the join has failed, so a failure names it too.
static void report_join(void *context, struct dht_joined joined)
{
    struct swarm_peer *self = context;
    struct buffer text = {0};
    const char *own = joined.error ? joined.error : joined.warning;
    buffer_print(&text, "%s%s%s", own ? own : "", own && self->warnings.size ? "\n" : "", buffer_text(&self->warnings));
    const char *message = text.size ? buffer_text(&text) : NULL;
    self->joined(self->context, joined.error ? (struct dht_joined){message} : (struct dht_joined){NULL, message});
    buffer_free(&text);
}

static timer_fn probe_ids;

static void join_if_ids_are_known(struct swarm_peer *self)
{
    struct world *world = dht_world(self->dht);
    struct peer_id *ids = NEW_ARRAY(struct peer_id, self->initial.peers.count);
    size_t count = 0;
    for (size_t i = 0; i < self->initial.peers.count; i++) {
        const struct initial_peer *peer = &self->initial.peers.items[i];
        ids[count] = peer->id.size ? peer->id : real_peer_resolve_placeholder(self->peer, &peer->id);
        if (ids[count].size)
            real_peer_introduce(self->peer, &ids[count++], buffer_span(&peer->addresses));
    }
    if (count > 0 || self->initial.peers.count == 0)
        nat_join(self->nat, self->dht, ids, count, report_join, self);
    else if (world_now_ns(world) < self->join_deadline_ns)
        world_after(world, PROBE_PAUSE_NS, probe_ids, self);
    else
        report_join(self, (struct dht_joined){self->probe_failure.message});
    free(ids);
}

static void on_probed(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct swarm_peer *self = context;
    if (outcome.failure)
        error_set(&self->probe_failure, "%s", outcome.detail);
    if (--self->pending_probes > 0)
        return;
    if (self->peer)
        join_if_ids_are_known(self);
    else
        report_join(self, (struct dht_joined){outcome_of(FAILURE_STOPPED).detail});
}

// Pings the initial peers that were given without an id. Any call would do, since the handshake reveals the id.
static void probe_ids(void *context, enum failure failure)
{
    struct swarm_peer *self = context;
    self->pending_probes = 1;
    for (size_t i = 0; !failure && i < self->initial.peers.count; i++) {
        const struct initial_peer *peer = &self->initial.peers.items[i];
        if (peer->id.size)
            continue;
        self->pending_probes++;
        real_peer_introduce(self->peer, &peer->id, buffer_span(&peer->addresses));
        world_call(dht_world(self->dht),
                   &(struct call){&peer->id, DHT_PING, dht_write_ping(NULL, false), self->dht_options.call_timeout_ns,
                                  .done = on_probed, .context = self});
    }
    on_probed(self, outcome_of(failure), NULL);
}

static void on_twin_searched(struct twin_search *search, const char *address)
{
    struct swarm_peer *self = CONTAINER_OF(search, struct swarm_peer, twin_search);
    struct error error;
    if (!self->peer) {
        report_join(self, (struct dht_joined){outcome_of(FAILURE_STOPPED).detail});
        if (self->has_stopped)
            loop_exit(self->loop);
    } else if (address) {
        error_set(&error,
                  "the identity in %s is already taken by another peer, at %s; stop that one, or give each peer an "
                  "identity_path of its own",
                  self->identity_path, address);
        report_join(self, (struct dht_joined){error.message});
    } else {
        probe_ids(self, FAILURE_NONE);
    }
}

void swarm_peer_join(struct swarm_peer *self, dht_joined_fn *joined, void *context)
{
    self->joined = joined;
    self->context = context;
    self->join_deadline_ns = world_now_ns(dht_world(self->dht)) + self->dht_options.join_timeout_ns;
    self->twin_search = (struct twin_search){on_twin_searched, self->dht_options.call_timeout_ns};
    struct error error;
    if (!self->identity_path || self->initial.peers.count == 0)
        probe_ids(self, FAILURE_NONE);
    else if (!twin_search_start(&self->twin_search, self->peer, &self->initial, &error))
        report_join(self, (struct dht_joined){error.message});
}

apiary_peer_info swarm_peer_describe(struct swarm_peer *self)
{
    struct dht_status status = dht_status(self->dht);
    apiary_peer_info info = {sizeof(apiary_peer_info),
                             buffer_text(&self->id_text),
                             describe_addresses(self),
                             buffer_text(&self->signatures.owner),
                             status.client,
                             status.nodes,
                             status.silent_peers,
                             self->peer->connection_count,
                             status.keys,
                             status.bytes,
                             status.cached_keys,
                             self->peer->admission.refusals,
                             .io_threads = self->loop->io_thread_count};
    admission_describe(&self->peer->admission, info.last_refusal, sizeof info.last_refusal);
    traversal_describe(&info, self->nat, self->peer);
    return info;
}

static void on_stopped(void *context)
{
    struct swarm_peer *self = context;
    self->has_stopped = true;
    if (!self->twin_search.scout)
        loop_exit(self->loop);
}

void swarm_peer_stop(struct swarm_peer *self)
{
    twin_search_stop(&self->twin_search);
    if (self->peer)
        real_peer_stop(self->peer, on_stopped, self);
    self->peer = NULL;
}

void swarm_peer_close(struct swarm_peer *self)
{
    if (self->peer) {
        swarm_peer_stop(self);
        loop_run(self->loop);
    }
    if (self->dht)
        dht_free(self->dht);
    nat_free(self->nat);
    if (self->loop)
        loop_destroy(self->loop);
    signature_validator_free(&self->signatures);
    initial_peers_free(&self->initial);
    buffer_free(&self->id_text);
    buffer_free(&self->warnings);
    free(self->identity_path);
    for (size_t i = 0; i < self->address_texts.count; i++)
        free(self->address_texts.items[i]);
    free(self->address_texts.items);
}

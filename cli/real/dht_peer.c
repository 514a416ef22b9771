// `real dht`: runs a long-lived DHT node, such as a bootstrap node. It replaces hivemind-dht.
#include "base/command_name.h"
#include "base/log.h"
#include "cli/real/library_peer.h"
#include "cli/real/subcommands.h"

#include <stdio.h>

static const char USAGE[] =
    "Runs a peer of hivemind's DHT until SIGINT or SIGTERM. Without --initial_peers it starts a swarm.\n"
    "Once it has joined, it prints \"ready\" and its addresses on standard output.\n"
    "\n"
    "  real dht --host_maddrs /ip4/0.0.0.0/tcp/31337 --identity_path peer.id\n"
    "  real dht get --help\n"
    "  real dht put --help\n"
    "  real dht id --help\n"
    "\n"
    "  --refresh_period TIME        between status lines (30 s)\n";

struct dht_peer {
    struct library_peer library_peer;
    double status_period_s;
    size_t reported_refusals;
};

static void print_status(struct dht_peer *peer)
{
    apiary_peer_info info = library_peer_describe(&peer->library_peer);
    peer_report_refusals(&info, &peer->reported_refusals);
    log_info("%s: %zu nodes known, %zu silent; %zu connections; %zu keys in %s, %zu cached; %s",
             info.is_client ? "client" : "serving", info.known_peers, info.silent_peers, info.connections,
             info.stored_keys, unit_format(UNIT_BYTES, (double)info.stored_bytes).text, info.cached_keys, info.reached);
}

static bool read_flag(struct dht_peer *peer, struct arguments *arguments, struct error *error)
{
    if (is_peer_flag(arguments))
        return peer_flags_read(&peer->library_peer.flags, arguments, error);
    if (arguments_is(arguments, "refresh_period"))
        return arguments_quantity(arguments, UNIT_SECONDS, 0.01, 1e9, &peer->status_period_s, error);
    return arguments_reject(arguments, PEER_FLAGS "|refresh_period", error);
}

static int serve(struct dht_peer *peer, struct arguments arguments)
{
    struct peer_flags *flags = &peer->library_peer.flags;
    struct error error;
    // After a power cut, a bootstrap node must keep trying until its initial peers are back.
    flags->options.join_timeout_s = 600;
    while (arguments_next(&arguments)) {
        if (arguments_is_help(&arguments)) {
            command_name_printf(
                "%s%s\nIt listens on loopback by default, and tries its initial peers for 10 minutes.\n", USAGE,
                PEER_FLAGS_HELP);
            return EXIT_DONE;
        }
        if (!read_flag(peer, &arguments, &error))
            return log_exit(EXIT_BAD_INPUT, &error);
    }
    if (!library_peer_start(&peer->library_peer, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    if (flags->initial_peers.size)
        log_info("joining, for up to %s", unit_format(UNIT_SECONDS, flags->options.join_timeout_s).text);
    if (!library_peer_join(&peer->library_peer))
        return peer->library_peer.signal ? EXIT_DONE : EXIT_FAILED;
    apiary_peer_info info = library_peer_describe(&peer->library_peer);
    peer_print_ready(&info, false);
    do
        print_status(peer);
    while (library_peer_pause(&peer->library_peer, peer->status_period_s));
    return EXIT_DONE;
}

int dht_peer_main(char **arguments)
{
    struct dht_peer peer = {.status_period_s = 30};
    int status = serve(&peer, (struct arguments){.rest = arguments});
    library_peer_stop(&peer.library_peer, status); // a signal is the normal way to end, so `status` is kept
    return status;
}

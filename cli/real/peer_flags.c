#include "cli/real/peer_flags.h"

#include "base/io_threads.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/real/run/backend.h"
#include "net/real/addresses/address_text.h"

#include <stdio.h>
#include <stdlib.h>

#define LOOPBACK_ONLY "it has a loopback address only; other machines need --host_maddrs /ip4/0.0.0.0/tcp/PORT"

const char PEER_FLAGS_HELP[] =
    "  --initial_peers ADDRESS...   members of the swarm, as /ip4/HOST/tcp/PORT/p2p/ID; or HOST:PORT\n"
    "  --host_maddrs ADDRESS...     where to listen, as /ip4/HOST/tcp/PORT\n"
    "  --announce_maddrs ADDRESS... what to tell others instead, as behind a forwarded port\n"
    "  --identity_path FILE         keeps the peer's id; it is created if need be\n"
    "  --client_mode                dial out only, and store nothing for others\n"
    "  --join_timeout TIME          how long to keep trying the initial peers\n"
    "  --wait_timeout TIME          how long to wait for one answer (5 s)\n"
    "  --security noise|none        none is used only with peers that also ask for it\n"
    "  --allow_peers FILE           talk only to the peer ids in it; `real dht id` prints one\n"
    "  --max_queued_bytes SIZE      of unfinished requests and unread answers, in all (2 GiB)\n"
    "  --io_threads N|auto          for sockets and encryption; auto is one for each core, up to 16\n" NAT_FLAGS_HELP;

bool is_peer_flag(const struct arguments *arguments)
{
    return text_choice_index(PEER_FLAGS, arguments->name) >= 0;
}

static bool looks_like_address(const char *word)
{
    const char *port = strrchr(word, ':');
    return word[strspn(word, "['\"")] == '/' || (port && port[1] && !port[1 + strspn(port + 1, "0123456789")]);
}

// An empty list, such as [], adds nothing, but sets `option` so that the library can warn of it.
static bool read_addresses(struct peer_flags *flags, struct buffer *list, const char **option,
                           struct arguments *arguments, struct error *error)
{
    *option = "";
    // After the first value, a word that does not look like an address may be the command's operand.
    for (bool is_first = true;
         arguments_has_value(arguments) && (is_first || !flags->has_operands || looks_like_address(*arguments->rest));
         is_first = false) {
        const char *text;
        if (!arguments_text(arguments, &text, error))
            return false;
        if (!address_text_is_empty(text))
            buffer_print(list, " %s", text);
    }
    return true;
}

// The library parses the addresses later. They are also parsed here, so that an error can name its flag.
static bool finish_addresses(const char *flag, struct buffer *list, const char **option, bool are_peers,
                             struct error *error)
{
    if (list->size)
        *option = buffer_text(list);
    struct initial_peers peers = {0};
    struct buffer addresses = {0};
    bool valid = are_peers ? initial_peers_parse(&peers, buffer_text(list), NULL, error)
                           : address_list_parse(&addresses, buffer_text(list), NULL, error);
    initial_peers_free(&peers);
    buffer_free(&addresses);
    return valid || FAIL_WITHIN(error, "--%s", flag);
}

bool io_threads_flag_read(struct arguments *arguments, uint64_t *wanted, struct error *error)
{
    const char *text;
    return arguments_text(arguments, &text, error) &&
           (io_threads_parse(text, wanted, error) || FAIL_WITHIN(error, "--io_threads"));
}

bool peer_flags_read(struct peer_flags *flags, struct arguments *arguments, struct error *error)
{
    apiary_peer_options *options = &flags->options;
    const char *text;
    bool ignored;
    if (arguments_is(arguments, "initial_peers"))
        return read_addresses(flags, &flags->initial_peers, &options->initial_peers, arguments, error);
    if (arguments_is(arguments, "host_maddrs"))
        return read_addresses(flags, &flags->host_maddrs, &options->host_maddrs, arguments, error);
    if (arguments_is(arguments, "announce_maddrs"))
        return read_addresses(flags, &flags->announce_maddrs, &options->announce_maddrs, arguments, error);
    if (arguments_is(arguments, "trusted_relays"))
        return read_addresses(flags, &flags->trusted_relays, &options->trusted_relays, arguments, error);
    if (text_choice_index(NAT_FLAGS, arguments->name) >= 0)
        return nat_flags_read(options, arguments, error);
    if (arguments_is(arguments, "identity_path"))
        return arguments_path(arguments, &options->identity_path, error);
    if (arguments_is(arguments, "security"))
        return arguments_text(arguments, &text, error) && security_parse(text, &options->allow_plaintext, error);
    if (arguments_is(arguments, "allow_peers"))
        return arguments_path(arguments, &options->allow_peers, error);
    if (arguments_is(arguments, "max_queued_bytes")) {
        double bytes = 0;
        bool valid = arguments_quantity(arguments, UNIT_BYTES, 1, 1e15, &bytes, error);
        options->max_queued_bytes = valid ? (size_t)bytes : 0;
        return valid;
    }
    if (arguments_is(arguments, "io_threads")) {
        uint64_t count = IO_THREADS_AUTO;
        bool valid = io_threads_flag_read(arguments, &count, error);
        options->io_threads = count;
        return valid;
    }
    if (arguments_is(arguments, "client_mode"))
        return arguments_switch(arguments, &options->client_mode, error);
    if (arguments_is(arguments, "join_timeout"))
        return arguments_quantity(arguments, UNIT_SECONDS, 1e-3, 1e9, &options->join_timeout_s, error);
    if (arguments_is(arguments, "wait_timeout"))
        return arguments_quantity(arguments, UNIT_SECONDS, 1e-3, 1e9, &options->wait_timeout_s, error);
    if (arguments_is(arguments, "use_ipfs"))
        return FAIL(error,
                    "--use_ipfs is not supported: Apiary does not join the public IPFS network; give --initial_peers");
    // --increase_file_limit is accepted and ignored, since Apiary always raises the limit.
    return arguments_switch(arguments, &ignored, error);
}

bool peer_flags_finish(struct peer_flags *flags, struct error *error)
{
    flags->options.size = sizeof flags->options;
    if (!finish_addresses("initial_peers", &flags->initial_peers, &flags->options.initial_peers, true, error) ||
        !finish_addresses("host_maddrs", &flags->host_maddrs, &flags->options.host_maddrs, false, error) ||
        !finish_addresses("announce_maddrs", &flags->announce_maddrs, &flags->options.announce_maddrs, false, error) ||
        !finish_addresses("trusted_relays", &flags->trusted_relays, &flags->options.trusted_relays, true, error))
        return false;
    return !flags->options.client_mode || flags->initial_peers.size ||
           FAIL(error, "--initial_peers is needed, to say which swarm");
}

void peer_flags_free(struct peer_flags *flags)
{
    buffer_free(&flags->initial_peers);
    buffer_free(&flags->host_maddrs);
    buffer_free(&flags->announce_maddrs);
    buffer_free(&flags->trusted_relays);
}

static void list_non_loopback(const char *addresses, struct buffer *non_loopback)
{
    char *copy = duplicate_text(addresses), *rest = copy;
    struct multiaddr address;
    struct peer_id id;
    struct error ignored;
    for (const char *word; (word = strsep(&rest, " "));)
        if (multiaddr_parse(&address, &id, word, &ignored) && !multiaddr_is_loopback(&address))
            buffer_print(non_loopback, " %s", word);
    free(copy);
}

void peer_print_ready(const apiary_peer_info *info, bool outside_dht)
{
    struct buffer non_loopback = {0};
    list_non_loopback(info->addresses, &non_loopback);
    if (outside_dht)
        log_info("listening, without a DHT, at %s", info->addresses);
    else if (info->is_client)
        log_info("joined as a client, with the id %s%s", info->id,
                 *info->addresses && !non_loopback.size ? "\n" LOOPBACK_ONLY : "");
    else if (info->relays)
        log_info("joined, with the id %s; it is %s", info->id, info->reached);
    else if (non_loopback.size)
        log_info("to join this swarm, use --initial_peers%s", buffer_text(&non_loopback));
    else
        log_info("to join this swarm from this machine, use --initial_peers %s\n" LOOPBACK_ONLY, info->addresses);
    printf("ready%s%s\n", *info->addresses ? " " : "", info->addresses);
    fflush(stdout);
    buffer_free(&non_loopback);
}

void peer_report_refusals(const apiary_peer_info *info, size_t *reported)
{
    if (info->refusals == *reported + 1)
        log_warning("refused %s", info->last_refusal);
    else if (info->refusals > *reported)
        log_warning("refused %s (the last of %zu refusals)", info->last_refusal, info->refusals - *reported);
    *reported = info->refusals;
}

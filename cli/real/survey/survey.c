// `real survey`: measures the user's machines and the network between them, and writes a scenario for `sim`.
#include "base/command_name.h"
#include "base/files.h"
#include "base/log.h"
#include "cli/common/launcher.h"
#include "cli/real/calibrate/calibrate.h"
#include "cli/real/subcommands.h"
#include "cli/real/survey/follower.h"
#include "cli/real/survey/leader.h"
#include "cli/real/survey/scenario_text.h"

#include <math.h>
#include <signal.h>

#define FLAGS "machines|output|name|duration|max_bytes|calibration|device|rendezvous|rank_timeout|help|" PEER_FLAGS
#define RANK_TIMEOUT_S 60
// Starting each machine by hand takes longer than a launcher does.
#define ARRIVAL_BY_HAND_S 600

static const char USAGE[] =
    "Measures your machines and the network between them, and writes a scenario for `sim`. Start it once on each\n"
    "machine, by hand or with srun, mpirun or torchrun, and keep them idle meanwhile.\n"
    "\n"
    "  real survey --machines 3 --output ours.toml       # on the first, which prints its address\n"
    "  real survey --initial_peers ADDRESS               # on each of the others\n"
    "  sim --scenario ours.toml --num_parameters 1e8\n"
    "\n"
    "The first machine decides these:\n"
    "  --machines N                 how many take part, itself included; under a launcher, its ranks do\n"
    "  --output FILE                default: standard output\n"
    "  --duration TIME              of one measurement of a rate (2 s), or 30 round trips; twice that for one "
    "connection\n"
    "  --max_bytes SIZE             after which such a measurement ends early (500 MB)\n"
    "  --calibration TIME           for each machine's costs, as in `real calibrate` (10 s); 0 skips it\n"
    "\n"
    "Each machine has its own:\n"
    "  --name TEXT                  in the scenario; default: the host name\n"
    "  --device NAME                to calibrate: auto, cpu, cuda or cuda:N\n"
    "  --rendezvous HOST:PORT       under a launcher, where rank 0 waits; default: $MASTER_ADDR and $MASTER_PORT\n"
    "  --rank_timeout TIME          for a machine to arrive (60 s, or 10 min by hand), and of its silence (60 s)\n";

struct survey_command {
    struct loop_peer loop_peer;
    struct member member;
    struct follower follower;
    struct leader *leader;
    struct leader_options options;
    struct launch launch;
    const char *output, *rendezvous, *device;
    double machines, rank_timeout_s; // 0 unless given
    bool help;
};

static bool read_flag(struct survey_command *command, struct arguments *arguments, struct error *error)
{
    struct leader_options *options = &command->options;
    const char **text = arguments_is(arguments, "output")       ? &command->output
                        : arguments_is(arguments, "name")       ? &command->member.name
                        : arguments_is(arguments, "device")     ? &command->device
                        : arguments_is(arguments, "rendezvous") ? &command->rendezvous
                                                                : NULL;
    if (text)
        return arguments_text(arguments, text, error);
    if (is_peer_flag(arguments))
        return peer_flags_read(&command->loop_peer.flags, arguments, error);
    if (arguments_is(arguments, "machines"))
        return arguments_quantity(arguments, UNIT_COUNT, 2, SURVEY_MACHINES_MAX, &command->machines, error);
    if (arguments_is(arguments, "duration"))
        return arguments_quantity(arguments, UNIT_SECONDS, 0.01, SURVEY_SECONDS_MAX, &options->duration_s, error);
    if (arguments_is(arguments, "max_bytes"))
        return arguments_quantity(arguments, UNIT_BYTES, 1e6, SURVEY_BYTES_MAX, &options->most_bytes, error);
    if (arguments_is(arguments, "calibration"))
        return arguments_quantity(arguments, UNIT_SECONDS, 0, SURVEY_SECONDS_MAX, &options->calibration_s, error);
    if (arguments_is(arguments, "rank_timeout"))
        return arguments_quantity(arguments, UNIT_SECONDS, 0.1, 1e6, &command->rank_timeout_s, error);
    command->help = arguments_is_help(arguments);
    return command->help || arguments_reject(arguments, FLAGS, error);
}

// Unlike other peers, those of a survey listen on all interfaces, unless they meet on loopback.
static void listen_like(struct buffer *host_maddrs, struct multiaddr meeting, uint16_t port)
{
    if (!multiaddr_is_loopback(&meeting))
        meeting = (struct multiaddr){meeting.kind == HOST_IP6 ? HOST_IP6 : HOST_IP4};
    meeting.port = port;
    if (host_maddrs->size == 0)
        multiaddr_print(host_maddrs, &meeting, NULL);
}

// Rank 0 listens at the rendezvous as a peer, and is the others' initial peer.
static bool meet_under_launcher(struct survey_command *command, struct error *error)
{
    const struct launch *launch = &command->launch;
    struct peer_flags *flags = &command->loop_peer.flags;
    const char *host = strcmp(launch->host, "localhost") == 0 ? "127.0.0.1" : launch->host;
    struct multiaddr meeting;
    if (flags->initial_peers.size || (command->machines && command->machines != launch->rank_count))
        return FAIL(error, "a launcher has started %u ranks, so leave --initial_peers and --machines out",
                    launch->rank_count);
    if (launch->rank_count > SURVEY_MACHINES_MAX)
        return FAIL(error, "a survey has %d machines at most; start one rank on each", SURVEY_MACHINES_MAX);
    if (!address_of_host(&meeting, host, launch->port, error))
        return FAIL_WITHIN(error, "the rendezvous");
    listen_like(&flags->host_maddrs, meeting, launch->rank == 0 ? launch->port : 0);
    if (launch->rank > 0)
        buffer_print(&flags->initial_peers, strchr(host, ':') ? "[%s]:%u" : "%s:%u", host, launch->port);
    command->machines = launch->rank_count;
    command->member.rank = launch->rank;
    return true;
}

static bool leads(struct survey_command *command)
{
    return address_text_is_empty(buffer_text(&command->loop_peer.flags.initial_peers));
}

static bool meet_by_hand(struct survey_command *command, struct error *error)
{
    struct peer_flags *flags = &command->loop_peer.flags;
    struct multiaddr meeting = {HOST_IP4};
    struct initial_peers given = {0};
    bool follows = !leads(command);
    if (!follows && !command->machines)
        return FAIL(error, "give --machines N on the first machine and --initial_peers on the others, or start one "
                           "rank on each with a launcher");
    bool valid = !follows || (initial_peers_parse(&given, buffer_text(&flags->initial_peers), NULL, error) &&
                              (given.peers.count == 1 || FAIL(error, "--initial_peers takes only the first machine")));
    if (valid && follows) {
        struct span addresses = buffer_span(&given.peers.items[0].addresses);
        while (address_list_next(&addresses, &meeting) && multiaddr_is_loopback(&meeting))
            continue;
    }
    initial_peers_free(&given);
    listen_like(&flags->host_maddrs, meeting, 0);
    return valid;
}

static bool prepare(struct survey_command *command, struct error *error)
{
    if (!device_choice_parse(&command->member.device, command->device, error))
        return FAIL_WITHIN(error, "--device");
    if (!launcher_read(&command->launch, command->rendezvous, error))
        return false;
    bool is_launched = command->launch.rank_count > 1;
    if (!(is_launched ? meet_under_launcher(command, error) : meet_by_hand(command, error)))
        return false;
    apiary_peer_options *peer = &command->loop_peer.flags.options;
    if (leads(command) && (peer->client_mode || peer->no_listen))
        return FAIL(error, "the first machine must listen, since the others dial it");
    double silence_s = command->rank_timeout_s ? command->rank_timeout_s : RANK_TIMEOUT_S;
    peer->join_timeout_s = peer->join_timeout_s || !is_launched ? peer->join_timeout_s : silence_s;
    command->member.loop_peer = &command->loop_peer;
    command->member.silence_ns = to_ns(silence_s);
    command->options.arrival_s = is_launched || command->rank_timeout_s ? silence_s : ARRIVAL_BY_HAND_S;
    command->options.machine_count = (size_t)command->machines;
    return !leads(command) || !command->output || calibrate_check_output(command->output, error);
}

// Loopback addresses are of use only if there are no others.
static void print_invitation(const struct survey_command *command)
{
    const struct real_peer *peer = command->loop_peer.self.peer;
    struct buffer texts[2] = {0}; // by whether they are on loopback
    struct span addresses = buffer_span(&peer->addresses);
    for (struct multiaddr address; address_list_next(&addresses, &address);) {
        struct buffer *text = &texts[multiaddr_is_loopback(&address)];
        buffer_append_byte(text, ' ');
        multiaddr_print(text, &address, &peer->identity.id);
    }
    log_info("waiting for %zu more; on each, run `real survey --initial_peers%s`", command->options.machine_count - 1,
             buffer_text(&texts[texts[0].size == 0]));
    buffer_free(&texts[0]);
    buffer_free(&texts[1]);
}

static void on_joined(struct loop_peer *loop_peer)
{
    struct survey_command *command = CONTAINER_OF(loop_peer, struct survey_command, loop_peer);
    if (!leads(command)) {
        follower_start(&command->follower, &command->member);
        return;
    }
    command->leader = leader_start(&command->member, &command->options);
    if (command->launch.rank_count < 2)
        print_invitation(command);
}

static int write_scenario(const struct survey_command *command, const struct findings *findings)
{
    size_t present = findings_count_present(findings);
    if (present < 2 || !findings->machines[0].is_present) {
        log_error("no scenario: it takes the first machine and at least one other");
        return EXIT_FAILED;
    }
    struct buffer text = {0};
    struct error error;
    survey_write_scenario(findings, &text);
    bool saved = command->output && file_replace(command->output, (struct span[]){buffer_span(&text)}, 1, &error);
    if (saved)
        log_info("wrote %s, with %zu of %zu machines; give it to `sim --scenario`", command->output, present,
                 findings->machine_count);
    else
        fputs(buffer_text(&text), stdout);
    buffer_free(&text);
    if (command->output && !saved)
        return log_exit(EXIT_FAILED, &error);
    return leader_has_gaps(command->leader) ? EXIT_FAILED : EXIT_DONE;
}

static int survey(struct survey_command *command, struct arguments arguments)
{
    struct error error;
    while (!command->help && arguments_next(&arguments))
        if (!read_flag(command, &arguments, &error))
            return log_exit(EXIT_BAD_INPUT, &error);
    if (command->help) {
        command_name_printf("%s%s", USAGE, PEER_FLAGS_HELP);
        return EXIT_DONE;
    }
    if (!prepare(command, &error) || !loop_peer_open(&command->loop_peer, NULL, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    int status = loop_peer_run(&command->loop_peer, on_joined);
    const struct findings *findings = command->leader ? leader_findings(command->leader) : NULL;
    return findings ? write_scenario(command, findings) : status;
}

int survey_main(char **arguments)
{
    struct survey_command command = {.loop_peer.status_on_signal = 128 + SIGINT,
                                     .options = {.calibration_s = 10, .duration_s = 2, .most_bytes = 500e6},
                                     .device = "auto"};
    int status = survey(&command, (struct arguments){.rest = arguments});
    loop_peer_close(&command.loop_peer);
    leader_free(command.leader);
    member_free(&command.member);
    return status;
}

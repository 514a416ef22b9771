// The program `sim`: runs a scenario in the simulator, or dispatches to `sim explore`.
#include "base/standard_output.h"
#include "cli/common/command.h"
#include "cli/sim/explore.h"
#include "sim/backend.h"

// Options for jemalloc, if it is linked. A large swarm is millions of small objects that are accessed at random, so it
// needs huge pages. Freed memory is never returned to the system, since that would split those pages.
__attribute__((visibility("default"))) const char *malloc_conf = "thp:always,metadata_thp:always,dirty_decay_ms:-1";

static const char USAGE[] =
    "Simulates a swarm and records the run.\n"
    "\n"
    "  sim --preset dht_32peers --num_peers 1000 --set network.rtt=40ms\n"
    "  sim explore --help\n"
    "\n"
    "  --profile NAME       what work costs on every host: default, t4, a100, h100, hivemind-t4 or a file\n"
    "  --io_threads N|auto  of every host, whatever its profile says; auto is one for each of its cores, up to 16\n"
    "  --stock              the peers behave as hivemind's do, and cost what they cost\n"
    "  --explain            prints the hosts and links as understood, and the least time of an all-reduce; runs "
    "nothing\n"
    "  --colocated          all peers share one such machine, as in a local run of `real`\n";

int main(int count, char **arguments)
{
    standard_output_watch();
    bool explores = count > 1 && strcmp(arguments[1], "explore") == 0;
    return standard_output_finish(explores ? explore_main(arguments + 2)
                                           : command_main(&SIM_BACKEND, USAGE, arguments + (count > 0)));
}

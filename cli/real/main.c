// The program `real`: dispatches to a subcommand, or else runs a scenario over real sockets.
#include "base/machine.h"
#include "base/standard_output.h"
#include "cli/common/command.h"
#include "cli/real/run/backend.h"
#include "cli/real/subcommands.h"

static const char USAGE[] =
    "Runs a swarm on this machine, over real sockets, and records the run.\n"
    "\n"
    "  real --preset ffn_forward --num_clients 8\n"
    "\n"
    "To join a live swarm instead, see the --help of `real dht`, `real average`, `real server` and `real train`.\n"
    "`real calibrate` measures this machine for `sim`, and `real survey` several with their network.\n"
    "\n"
    "  --device NAME        auto, cpu, cuda or cuda:N; cuda:N,M spreads the experts\n"
    "  --precision NAME     fp32, tf32 or bf16: of a GPU's matrix products\n"
    "  --security NAME      noise, or none for no encryption\n"
    "  --io_threads N|auto  of each process, for sockets and encryption; auto is one for each core, up to 16\n";

static bool is_word(const char *argument, const char *word)
{
    return argument && strcmp(argument, word) == 0;
}

static int dispatch(char **arguments)
{
    if (is_word(arguments[0], "average"))
        return average_main(arguments + 1);
    if (is_word(arguments[0], "calibrate"))
        return calibrate_main(arguments + 1);
    if (is_word(arguments[0], "server"))
        return server_main(arguments + 1);
    if (is_word(arguments[0], "survey"))
        return survey_main(arguments + 1);
    if (is_word(arguments[0], "train"))
        return train_main(arguments + 1);
    if (!is_word(arguments[0], "dht"))
        return command_main(&REAL_BACKEND, USAGE, arguments);
    if (is_word(arguments[1], "id"))
        return dht_id_main(arguments + 2);
    if (is_word(arguments[1], "get"))
        return dht_get_main(arguments + 2);
    return is_word(arguments[1], "put") ? dht_put_main(arguments + 2) : dht_peer_main(arguments + 1);
}

int main(int count, char **arguments)
{
    standard_output_watch();
    machine_raise_descriptor_limit();
    return standard_output_finish(dispatch(arguments + (count > 0)));
}

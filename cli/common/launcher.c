#include "cli/common/launcher.h"

#include "base/log.h"
#include "base/machine.h"

#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_PORT 29500
#define RANKS_MAX 16384

// The environment variables of torchrun, Open MPI, PMI and Slurm. The first match wins, so under `srun torchrun` the
// inner launcher does. Slurm's count is that of the job step: a batch script has SLURM_PROCID too, but only srun
// creates a step.
static const struct {
    const char *rank, *count;
} LAUNCHERS[] = {
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};

// Images and job templates often leave a variable empty, where they mean none.
const char *launcher_variable(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

bool parse_whole_number(const char **text, uint32_t *number)
{
    size_t digits = strspn(*text, "0123456789");
    *number = (uint32_t)strtoul(*text, NULL, 10);
    *text += digits;
    return digits > 0 && digits <= 9;
}

bool launcher_read_number(const char *variable, uint32_t *number, struct error *error)
{
    const char *text = launcher_variable(variable), *rest = text;
    if (!text)
        return FAIL(error, "%s is not set", variable);
    return (parse_whole_number(&rest, number) && !*rest) ||
           FAIL(error, "%s is \"%s\", which is not a whole number", variable, text);
}

static bool set_rendezvous_address(struct launch *launch, struct span host, uint32_t port, struct error *error)
{
    if (host.size >= 2 && host.data[0] == '[' && host.data[host.size - 1] == ']')
        host = span_of(host.data + 1, host.size - 2);
    if (host.size == 0 || host.size >= sizeof launch->host || port == 0 || port > UINT16_MAX)
        return FAIL(error, "the ranks need a host and a port from 1 to 65535 to meet at");
    snprintf(launch->host, sizeof launch->host, "%.*s", (int)host.size, host.data);
    launch->port = (uint16_t)port;
    return true;
}

static bool read_rendezvous_address(struct launch *launch, const char *rendezvous, struct error *error)
{
    uint32_t port = DEFAULT_PORT;
    if (rendezvous) {
        const char *colon = strrchr(rendezvous, ':'), *rest = colon ? colon + 1 : "";
        if (!colon || !parse_whole_number(&rest, &port) || *rest)
            return FAIL(error, "--rendezvous takes HOST:PORT, as in node01:29500; \"%s\" is not that", rendezvous);
        return set_rendezvous_address(launch, span_of(rendezvous, (size_t)(colon - rendezvous)), port, error);
    }
    const char *host = launcher_variable("MASTER_ADDR"), *agent = getenv("TORCHELASTIC_USE_AGENT_STORE");
    if (!host)
        return FAIL(error,
                    "this is rank %u of %u, and it does not know where rank 0 is; give --rendezvous HOST:PORT, or set "
                    "MASTER_ADDR and MASTER_PORT",
                    launch->rank, launch->rank_count);
    if (launcher_variable("MASTER_PORT") && !launcher_read_number("MASTER_PORT", &port, error))
        return false;
    // torchrun's own store already listens at MASTER_PORT, so use the next port.
    return set_rendezvous_address(launch, span_of_text(host), port + (agent && strcmp(agent, "True") == 0), error);
}

static void warn_of_binding(const struct launch *launch)
{
    if (machine_is_bound_to_one_core())
        log_warning("rank %u is bound to one core, which all of its threads must share; give mpirun --bind-to none, or "
                    "srun --cpus-per-task N",
                    launch->rank);
}

bool launcher_read(struct launch *launch, const char *rendezvous, struct error *error)
{
    launch->rank = 0;
    launch->rank_count = 1;
    struct error unranked = {""};
    for (size_t i = 0; i < COUNT_OF(LAUNCHERS); i++) {
        if (!launcher_variable(LAUNCHERS[i].count))
            continue;
        if (!launcher_variable(LAUNCHERS[i].rank)) {
            error_set(&unranked, "%s is set, but %s is not", LAUNCHERS[i].count, LAUNCHERS[i].rank);
            continue;
        }
        if (!launcher_read_number(LAUNCHERS[i].rank, &launch->rank, error) ||
            !launcher_read_number(LAUNCHERS[i].count, &launch->rank_count, error))
            return false;
        if (launch->rank >= launch->rank_count || launch->rank_count > RANKS_MAX)
            return FAIL(error, "%s is %u and %s is %u; ranks count from 0, and there are %d at most", LAUNCHERS[i].rank,
                        launch->rank, LAUNCHERS[i].count, launch->rank_count, RANKS_MAX);
        warn_of_binding(launch);
        return launch->rank_count == 1 || read_rendezvous_address(launch, rendezvous, error);
    }
    if (unranked.message[0] && rendezvous)
        return FAIL(error, "--rendezvous needs ranks, and %s", unranked.message);
    if (unranked.message[0])
        log_info("%s, so this process runs alone", unranked.message);
    return !rendezvous || FAIL(error, "--rendezvous needs ranks: start this under srun, mpirun or torchrun "
                                      "--no-python, or set RANK and WORLD_SIZE");
}

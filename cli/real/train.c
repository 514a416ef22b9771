// `real train`: runs the trainer of the mixture workload against the experts of a live swarm.
#include "base/command_name.h"
#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/real/field_flags.h"
#include "cli/real/loop_peer.h"
#include "cli/real/subcommands.h"
#include "results/record.h"
#include "scenarios/workloads/trainer.h"

#include <signal.h>

struct train_command {
    struct loop_peer loop_peer;
    const char *expert_prefix;
    uint64_t seed;
    struct trainer_params trainer;
    struct trainer *running;
};

static const struct field FIELDS[] = {
    {TYPED_FIELD("expert_prefix", FIELD_TEXT, struct train_command, expert_prefix), .fallback = "expert"},
    {COUNT_FIELD("seed", struct train_command, seed), .fallback = "1"},
    TRAINER_FIELDS(struct train_command),
    {0},
};

static void on_done(void *context, const char *error)
{
    struct train_command *command = context;
    struct trainer_stats figures = trainer_stats(command->running);
    if (!error && isnan(figures.final_loss)) {
        trainer_train(command->running, command->trainer.num_steps);
        return;
    }
    if (error && command->loop_peer.self.peer)
        log_error("%s", error);
    json_t *line = json_pack("{s:o, s:o, s:I, s:I, s:I, s:I}", "initial_loss", json_plain_number(figures.initial_loss),
                             "final_loss", json_plain_number(figures.final_loss), "steps", (json_int_t)figures.steps,
                             "failed_steps", (json_int_t)figures.failed_steps, "calls",
                             (json_int_t)figures.counts.calls, "failed_calls", (json_int_t)figures.counts.failed_calls);
    record_print_json(line);
    json_decref(line);
    loop_peer_stop(&command->loop_peer, error ? EXIT_FAILED : EXIT_DONE);
}

static void on_joined(struct loop_peer *loop_peer)
{
    static const struct trainer_events EVENTS = {.done = on_done};
    struct train_command *command = CONTAINER_OF(loop_peer, struct train_command, loop_peer);
    command->running = trainer_create(loop_peer->self.dht, command->expert_prefix, &command->trainer, command->seed,
                                      world_random(loop_peer_world(loop_peer), "batches").state, &EVENTS, command);
    trainer_measure(command->running);
}

// A row has its input, target and output, and an answer from each of its experts.
static bool check_memory(const struct trainer_params *params, struct error *error)
{
    double row_bytes = (double)((3 + params->k_best) * params->hid_dim * sizeof(float));
    return machine_check_memory("the batches", (double)params->batch_size * row_bytes, "lower --batch_size or --k_best",
                                error);
}

static int train(struct train_command *command, struct arguments arguments)
{
    struct error error;
    const char *faulty_key;
    fields_unset(FIELDS, command);
    bool valid = fields_read(FIELDS, NULL, command, &error);
    while (valid && arguments_next(&arguments)) {
        if (arguments_is_help(&arguments)) {
            command_name_printf(
                "Fits a small synthetic task through the ffn experts of a live swarm, and prints its losses as JSON.\n"
                "That changes the experts' weights.\n\n"
                "  real train --expert_prefix ffn --grid_size 8x8 --hid_dim 512 --initial_peers ...\n\n");
            field_flags_print(FIELDS);
            command_name_printf("\n%s", PEER_FLAGS_HELP);
            return EXIT_DONE;
        }
        valid = is_peer_flag(&arguments) ? peer_flags_read(&command->loop_peer.flags, &arguments, &error)
                                         : field_flag_read(FIELDS, command, &arguments, PEER_FLAGS, &error);
    }
    if (!valid || !trainer_params_prepare(&command->trainer, &faulty_key, &error) ||
        !check_memory(&command->trainer, &error) || !loop_peer_open(&command->loop_peer, NULL, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    return loop_peer_run(&command->loop_peer, on_joined);
}

int train_main(char **arguments)
{
    struct train_command command = {0};
    command.loop_peer.flags.options.client_mode = true;
    command.loop_peer.status_on_signal = 128 + SIGINT;
    int status = train(&command, (struct arguments){.rest = arguments});
    if (command.running)
        trainer_free(command.running);
    loop_peer_close(&command.loop_peer);
    return status;
}

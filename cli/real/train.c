// `real train`: the mixture workload's trainer, against the experts of a live swarm.
#include "base/json.h"
#include "base/log.h"
#include "cli/real/field_flags.h"
#include "cli/real/loop_peer.h"
#include "cli/real/subcommands.h"
#include "results/record.h"
#include "scenarios/workloads/trainer.h"

#include <signal.h>

struct train_command {
    struct member member;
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
    struct trainer_figures figures = trainer_figures(command->running);
    if (!error && isnan(figures.final_loss)) {
        trainer_train(command->running, command->trainer.num_steps);
        return;
    }
    if (error && command->member.self.peer)
        log_error("%s", error);
    json_t *line = json_pack("{s:o, s:o, s:I, s:I, s:I, s:I}", "initial_loss", json_plain_number(figures.initial_loss),
                             "final_loss", json_plain_number(figures.final_loss), "steps", (json_int_t)figures.steps,
                             "failed_steps", (json_int_t)figures.failed_steps, "calls",
                             (json_int_t)figures.counts.calls, "failed_calls", (json_int_t)figures.counts.failed_calls);
    record_print_json(line);
    json_decref(line);
    member_stop(&command->member, error ? EXIT_FAILED : EXIT_DONE);
}

static void on_joined(struct member *member)
{
    static const struct trainer_events EVENTS = {.done = on_done};
    struct train_command *command = CONTAINER_OF(member, struct train_command, member);
    command->running = trainer_create(member->self.dht, command->expert_prefix, &command->trainer, command->seed,
                                      world_random(member_world(member), "batches").state, &EVENTS, command);
    trainer_measure(command->running);
}

static int train(struct train_command *command, struct arguments arguments)
{
    struct error error;
    const char *faulty_key;
    fields_unset(FIELDS, command);
    bool valid = fields_read(FIELDS, NULL, command, &error);
    while (valid && arguments_next(&arguments)) {
        if (arguments_is_help(&arguments)) {
            printf(
                "Fits a small synthetic task through the ffn experts of a live swarm, and prints its losses as JSON.\n"
                "That changes the experts' weights.\n\n"
                "  real train --expert_prefix ffn --grid_size 8x8 --hid_dim 512 --initial_peers ...\n\n");
            field_flags_print(FIELDS);
            printf("\n%s", PEER_FLAGS_HELP);
            return EXIT_DONE;
        }
        valid = peer_flags_take(&arguments) ? peer_flags_read(&command->member.flags, &arguments, &error)
                                            : field_flag_read(FIELDS, command, &arguments, PEER_FLAGS, &error);
    }
    if (!valid || !trainer_params_prepare(&command->trainer, &faulty_key, &error) ||
        !member_open(&command->member, NULL, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    return member_run(&command->member, on_joined);
}

int train_main(char **arguments)
{
    struct train_command command = {0};
    command.member.flags.options.client_mode = true;
    command.member.status_on_signal = 128 + SIGINT;
    int status = train(&command, (struct arguments){.rest = arguments});
    if (command.running)
        trainer_free(command.running);
    member_close(&command.member);
    return status;
}

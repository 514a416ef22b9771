// `real server`: serves and trains experts for a live swarm.
#include "base/log.h"
#include "base/machine.h"
#include "base/text.h"
#include "cli/real/server/checkpoints.h"
#include "cli/real/server/prometheus.h"
#include "cli/real/server/saver.h"
#include "cli/real/server/server_settings.h"
#include "cli/real/subcommands.h"
#include "net/moe/announcer.h"

#include <unistd.h>

#define DRAIN_LIMIT_NS (60 * NS_PER_S)
#define DRAIN_POLL_NS (20 * NS_PER_MS)

struct server_command {
    struct loop_peer loop_peer;
    struct server_settings settings;
    struct device *device;
    struct uid_choice choice;
    struct expert_server *server;
    struct announcer announcer;
    struct saver saver;
    struct prometheus metrics;
    struct batch_counts last_reported;
    size_t reported_refusals;
    int folder_lock;
    enum {
        STARTING,
        SERVING,
        DRAINING,
        SAVING_LAST
    } state;
    bool printed_ready;
    int64_t drain_deadline_ns;
};

static void after(struct server_command *command, double delay_s, timer_fn *then)
{
    world_after(loop_peer_world(&command->loop_peer), to_ns(delay_s), then, command);
}

static void report_throughput(void *context, enum failure failure)
{
    struct server_command *command = context;
    if (failure)
        return;
    struct server_status status = expert_server_status(command->server);
    const struct batch_counts *now = &status.counts, *before = &command->last_reported;
    double interval_s = command->settings.stats_report_interval_s;
    double forward = (double)(now->rows[FORWARD] - before->rows[FORWARD]),
           backward = (double)(now->rows[BACKWARD] - before->rows[BACKWARD]);
    uint64_t batches =
        now->batches[FORWARD] + now->batches[BACKWARD] - before->batches[FORWARD] - before->batches[BACKWARD];
    apiary_peer_info info = swarm_peer_describe(&command->loop_peer.self);
    log_info(
        "%s samples/s forward and %s backward, in batches of %s; the device is %.0f%% busy; %zu requests in hand; %s",
        unit_format(UNIT_NUMBER, forward / interval_s).text, unit_format(UNIT_NUMBER, backward / interval_s).text,
        unit_format(UNIT_NUMBER, (forward + backward) / (double)MAX(batches, 1)).text,
        MIN(100 * to_seconds(now->busy_ns - before->busy_ns) / interval_s, 100), status.requests, info.reached);
    command->last_reported = *now;
    peer_report_refusals(&info, &command->reported_refusals);
    after(command, interval_s, report_throughput);
}

static void write_metrics(struct prometheus *endpoint, struct buffer *text)
{
    struct server_command *command = CONTAINER_OF(endpoint, struct server_command, metrics);
    struct server_status status =
        command->server ? expert_server_status(command->server) : (struct server_status){.refusals = 0};
    prometheus_add(text, "apiary_experts", "Experts that are served.",
                   command->state == SERVING ? (double)command->choice.uids.count : 0);
    prometheus_add(text, "apiary_forward_samples_total", "Samples through a forward pass.",
                   (double)status.counts.rows[FORWARD]);
    prometheus_add(text, "apiary_backward_samples_total", "Samples through a backward pass.",
                   (double)status.counts.rows[BACKWARD]);
    prometheus_add(text, "apiary_forward_batches_total", "Forward batches.", (double)status.counts.batches[FORWARD]);
    prometheus_add(text, "apiary_backward_batches_total", "Backward batches.", (double)status.counts.batches[BACKWARD]);
    prometheus_add(text, "apiary_refused_requests_total", "Requests answered with an error.", (double)status.refusals);
    prometheus_add(text, "apiary_requests", "Requests in hand.", (double)status.requests);
    prometheus_add(text, "apiary_held_bytes", "Their size.", (double)status.held_bytes);
    prometheus_add(text, "apiary_device_busy_seconds_total", "Time with a batch on the device.",
                   to_seconds(status.counts.busy_ns));
    prometheus_add(text, "apiary_device_peak_bytes", "The most device memory in use so far.",
                   (double)device_peak_bytes(command->device));
    prometheus_add(text, "apiary_checkpoints_total", "Checkpoints written.", (double)command->saver.saves);
    prometheus_add(text, "apiary_failed_checkpoints_total", "Checkpoints that could not be written.",
                   (double)command->saver.failures);
    prometheus_add(text, "apiary_io_threads", "The most I/O threads that it uses.",
                   command->loop_peer.self.loop->io_thread_count);
    prometheus_add(text, "apiary_dht_nodes", "Nodes in the routing table.",
                   (double)dht_status(command->loop_peer.self.dht).nodes);
}

static void save_periodically(void *context, enum failure failure)
{
    struct server_command *command = context;
    if (failure || command->state != SERVING)
        return;
    saver_run(&command->saver);
    after(command, command->settings.update_period_s, save_periodically);
}

static void on_saver_idle(struct saver *saver)
{
    struct server_command *command = CONTAINER_OF(saver, struct server_command, saver);
    if (command->state == SAVING_LAST)
        loop_peer_stop(&command->loop_peer, saver->pass_failed ? EXIT_FAILED : EXIT_DONE);
}

static void drain(void *context, enum failure failure)
{
    struct server_command *command = context;
    size_t requests = expert_server_status(command->server).requests;
    if (failure)
        return;
    if (requests && world_now_ns(loop_peer_world(&command->loop_peer)) < command->drain_deadline_ns) {
        after(command, to_seconds(DRAIN_POLL_NS), drain);
        return;
    }
    if (requests)
        log_warning("%zu requests did not finish in time", requests);
    command->state = SAVING_LAST;
    if (command->settings.checkpoint_dir)
        saver_run(&command->saver);
    else
        on_saver_idle(&command->saver);
}

// The first signal starts draining the requests. A second one ends that wait, but the final checkpoint is still saved.
static void on_signal(struct loop_peer *loop_peer)
{
    struct server_command *command = CONTAINER_OF(loop_peer, struct server_command, loop_peer);
    if (command->state == STARTING)
        loop_peer_stop(loop_peer, EXIT_DONE);
    command->drain_deadline_ns =
        command->state == SERVING ? world_now_ns(loop_peer_world(loop_peer)) + DRAIN_LIMIT_NS : 0;
    if (command->state != SERVING)
        return;
    log_info("stopping, after %zu requests that are in hand", expert_server_status(command->server).requests);
    command->state = DRAINING;
    command->announcer.is_stopped = true;
    expert_server_drain(command->server);
    drain(command, FAILURE_NONE);
}

static void on_declared(struct announcer *announcer, const char *problem)
{
    struct server_command *command = CONTAINER_OF(announcer, struct server_command, announcer);
    if (command->state != SERVING)
        return;
    if (problem)
        log_warning("not all experts could be declared: %s", problem);
    if (!command->printed_ready)
        loop_peer_print_ready(&command->loop_peer);
    command->printed_ready = true;
}

static void fail_to_start(struct server_command *command, const char *error)
{
    if (command->loop_peer.self.peer)
        log_error("%s", error);
    loop_peer_stop(&command->loop_peer, EXIT_FAILED);
}

static void on_experts_ready(void *context, const char *error)
{
    struct server_command *command = context;
    const struct server_settings *settings = &command->settings;
    const char *const *uids = command->choice.uids.items;
    size_t count = command->choice.uids.count;
    if (error) {
        fail_to_start(command, error);
        return;
    }
    struct buffer names = {0};
    for (size_t i = 0; i < MIN(count, 16); i++)
        buffer_print(&names, "%s%s", i ? ", " : "", uids[i]);
    buffer_print(&names, "%s on ", count > 16 ? " and more" : "");
    device_describe(command->device, &names);
    struct span precision = text_choice_at(PRECISION_NAMES, (int)command->device->precision);
    log_info("serving %s, in %.*s", buffer_text(&names), (int)precision.size, precision.data);
    buffer_free(&names);
    command->state = SERVING;
    command->saver =
        (struct saver){loop_peer_world(&command->loop_peer), command->server, settings->checkpoint_dir, uids, count,
                       settings->keep_checkpoints,           on_saver_idle};
    command->announcer = (struct announcer){
        command->loop_peer.self.dht, uids, count, to_ns(settings->update_period_s), settings->expiration_s, on_declared,
        command->loop_peer.self.nat};
    after(command, settings->stats_report_interval_s, report_throughput);
    if (settings->checkpoint_dir)
        save_periodically(command, FAILURE_NONE);
    if (settings->no_network)
        on_declared(&command->announcer, NULL);
    else
        announcer_start(&command->announcer);
}

static bool restore(void *context, size_t index, struct expert *expert, struct device_queue *queue, struct error *error)
{
    const struct server_command *command = context;
    return checkpoints_restore(command->settings.checkpoint_dir, command->settings.weights,
                               command->choice.uids.items[index], expert, queue, error);
}

static void on_uids_chosen(struct uid_choice *choice, const char *error)
{
    struct server_command *command = CONTAINER_OF(choice, struct server_command, choice);
    if (error || !command->loop_peer.self.peer) {
        fail_to_start(command, error);
        return;
    }
    struct expert_server_options options = command->settings.options;
    options.uids = choice->uids.items;
    options.expert_count = choice->uids.count;
    options.restore = restore;
    command->server = expert_server_start(loop_peer_world(&command->loop_peer), &options, on_experts_ready, command);
}

static void reuse_uid(void *choice, const char *uid)
{
    uid_choice_reuse(choice, uid);
}

static void on_joined(struct loop_peer *loop_peer)
{
    struct server_command *command = CONTAINER_OF(loop_peer, struct server_command, loop_peer);
    const struct server_settings *settings = &command->settings;
    const char *obstacle = settings->no_network ? NULL : announcer_obstacle(loop_peer->self.nat);
    if (obstacle) {
        fail_to_start(command, obstacle);
        return;
    }
    command->choice = (struct uid_choice){settings->uid_rule, loop_peer->self.dht, on_uids_chosen};
    for (size_t i = 0; i < settings->expert_uids.count; i++)
        *ARRAY_APPEND(command->choice.uids) = settings->expert_uids.items[i];
    if (settings->expert_offset != UNSET_COUNT)
        uid_choice_number(&command->choice, settings->expert_offset);
    if (settings->checkpoint_dir)
        checkpoints_list(settings->checkpoint_dir, reuse_uid, &command->choice);
    uid_choice_start(&command->choice);
}

static bool open_all(struct server_command *command, struct error *error)
{
    const struct server_settings *settings = &command->settings;
    if (settings->weights && access(settings->weights, R_OK) != 0)
        return FAIL(error, "--weights: cannot read %s", settings->weights);
    if (!(command->device = device_open(settings->device_choice, error)))
        return false;
    if (settings->device_choice.kind == CHOOSE_AUTO)
        log_info("device: %s, since %s", command->device->name, error->message);
    // Only the weights count, since an optimizer takes its memory at the first backward pass, which may never come.
    double weights_bytes = (double)settings->num_experts * (double)expert_parameter_bytes(&settings->options.spec);
    if (!command->device->is_gpu &&
        !machine_check_memory("the experts' weights", weights_bytes, "lower --num_experts or --hidden_dim", error))
        return false;
    if (!loop_peer_open(&command->loop_peer, command->device, error) ||
        (settings->checkpoint_dir && (command->folder_lock = checkpoints_lock(settings->checkpoint_dir, error)) < 0))
        return false;
    if (settings->metrics_port == UNSET_COUNT)
        return true;
    if (!prometheus_open(&command->metrics, command->loop_peer.self.loop->events, settings->metrics_host,
                         (unsigned)settings->metrics_port, error))
        return false;
    log_info("metrics at http://%s:%u/metrics", settings->metrics_host, command->metrics.port);
    return true;
}

int server_main(char **arguments)
{
    struct server_command command = {.metrics.write = write_metrics, .folder_lock = -1};
    struct error error;
    int status = EXIT_DONE;
    command.loop_peer.on_signal = on_signal;
    if (!server_settings_read(&command.settings, &command.loop_peer, arguments, &error) ||
        (!command.settings.help && !open_all(&command, &error)))
        status = log_exit(EXIT_BAD_INPUT, &error);
    else if (command.settings.help)
        server_settings_print_help();
    else
        status = loop_peer_run(&command.loop_peer, on_joined);
    prometheus_close(&command.metrics);
    expert_server_free(command.server);
    loop_peer_close(&command.loop_peer);
    device_close(command.device);
    if (command.folder_lock >= 0)
        close(command.folder_lock);
    saver_free(&command.saver);
    uid_choice_free(&command.choice);
    server_settings_free(&command.settings);
    return status;
}

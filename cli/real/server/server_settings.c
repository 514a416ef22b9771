#include "cli/real/server/server_settings.h"

#include "base/command_name.h"
#include "base/io_threads.h"
#include "base/text.h"
#include "cli/real/field_flags.h"
#include "net/moe/directory.h"
#include "net/real/addresses/multiaddr.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define DEFAULT_CONFIG "config.yml"

#define S struct server_settings
#define TEXT_FIELD(name) TYPED_FIELD(#name, FIELD_TEXT, S, name)
#define WHOLE_FIELD(name) COUNT_FIELD(#name, S, name)
static const struct field FIELDS[] = {
    {WHOLE_FIELD(num_experts), .least = 1, .most = 1e6, .help = "default 1"},
    {TEXT_FIELD(expert_pattern),
     .help = "draws their uids, as in ffn.[0:16].[0:16], passing over those that the swarm has"},
    {"expert_uids", FIELD_OTHER, .help = "their uids, in place of those two"},
    {TEXT_FIELD(expert_prefix), .help = "with no pattern, uids are PREFIX.N; default expert"},
    {WHOLE_FIELD(expert_offset), .most = 9e8, .help = "the first N; by default, the first that are free"},
    {TYPED_FIELD("expert_cls", FIELD_CHOICE, S, expert_cls), .choices = EXPERT_KINDS, .fallback = "ffn"},
    {WHOLE_FIELD(hidden_dim), .fallback = "1024", .least = 1, .most = 65536},
    {WHOLE_FIELD(seed), .fallback = "1", .help = "of the first weights"},
    {TEXT_FIELD(weights), .help = "without a checkpoint: a file, a model's folder, or a folder of UID.safetensors"},
    {TEXT_FIELD(checkpoint_dir), .help = "saves there every update_period and at the end, and resumes from there"},
    {WHOLE_FIELD(keep_checkpoints), .fallback = "3", .least = 1},
    {TYPED_FIELD("optimizer", FIELD_CHOICE, S, optimizer), .choices = OPTIMIZER_KINDS, .fallback = "adam"},
    {TYPED_FIELD("no_optimizer", FIELD_BOOL, S, no_optimizer)},
    {QUANTITY_FIELD("learning_rate", S, learning_rate, UNIT_NUMBER), .least = 1e-12,
     .help = "default 0.001 for adam, 0.01 for sgd"},
    {TYPED_FIELD("scheduler", FIELD_CHOICE, S, scheduler), .choices = "none|linear", .fallback = "none"},
    {WHOLE_FIELD(num_warmup_steps)},
    {WHOLE_FIELD(num_training_steps), .least = 1},
    {QUANTITY_FIELD("clip_grad_norm", S, clip_grad_norm, UNIT_NUMBER), .least = 1e-12},
    {TYPED_FIELD("compression", FIELD_CHOICE, S, compression), .choices = CODEC_NAMES, .fallback = "none"},
    {WHOLE_FIELD(min_batch_size), .fallback = "1", .least = 1, .help = "a smaller batch waits up to 1 s for more"},
    {WHOLE_FIELD(max_batch_size), .fallback = "16384", .least = 1, .most = 4e7},
    {QUANTITY_FIELD("memory_limit", S, memory_limit_bytes, UNIT_BYTES), .fallback = "1 GiB", .least = 1,
     .help = "of waiting requests"},
    {WHOLE_FIELD(num_handlers), .least = 1, .help = "at most this many I/O threads, whatever --io_threads says"},
    {TEXT_FIELD(device), .fallback = "auto", .help = "or cpu, cuda, cuda:N; cuda:N,M spreads the experts"},
    {TEXT_FIELD(precision), .fallback = "fp32", .help = "or tf32, bf16: of a GPU's matrix products"},
    {QUANTITY_FIELD("update_period", S, update_period_s, UNIT_SECONDS), .fallback = "30 s", .least = 0.01,
     .most = 86400},
    {QUANTITY_FIELD("expiration", S, expiration_s, UNIT_SECONDS), .least = 0.1,
     .help = "of its DHT records; default two periods"},
    {QUANTITY_FIELD("stats_report_interval", S, stats_report_interval_s, UNIT_SECONDS), .fallback = "60 s",
     .least = 0.01},
    {WHOLE_FIELD(metrics_port), .most = 65535, .help = "serves Prometheus metrics there; 0 takes a free port"},
    {TEXT_FIELD(metrics_host), .fallback = "127.0.0.1"},
    {TEXT_FIELD(host), .help = "an IP address to listen on; default 127.0.0.1"},
    {WHOLE_FIELD(port), .most = 65535, .help = "default: a free one"},
    {WHOLE_FIELD(network_port), .most = 65535, .help = "a further port to listen on"},
    {WHOLE_FIELD(root_port), .most = 65535, .help = "another"},
    {TYPED_FIELD("no_network", FIELD_BOOL, S, no_network), .help = "no DHT"},
    {"config", FIELD_OTHER, .help = "or -c: a YAML file of these flags; default " DEFAULT_CONFIG ", if there is one"},
    {0},
};
#undef S

void server_settings_print_help(void)
{
    command_name_printf(
        "Serves and trains experts, in place of hivemind-server, until SIGINT or SIGTERM.\n"
        "Once they can be found, it prints \"ready\" and its addresses on standard output.\n\n"
        "  real server --num_experts 4 --expert_pattern 'ffn.[0:8].[0:8]' --hidden_dim 512 --checkpoint_dir saved\n\n");
    field_flags_print(FIELDS);
    command_name_printf("\n%s", PEER_FLAGS_HELP);
}

// hivemind takes a repeated uid once.
static void add_uid(struct server_settings *settings, const char *uid)
{
    for (size_t i = 0; i < settings->expert_uids.count; i++)
        if (strcmp(uid, settings->expert_uids.items[i]) == 0)
            return;
    *ARRAY_APPEND(settings->expert_uids) = uid;
}

static bool read_flag(struct server_settings *settings, struct loop_peer *loop_peer, struct arguments *arguments,
                      struct error *error)
{
    const char *text;
    if (arguments_is(arguments, "config") || strcmp(arguments->typed, "-c") == 0)
        return arguments_text(arguments, &text, error);
    if (arguments_is(arguments, "custom_module_path"))
        return FAIL(
            error,
            "--custom_module_path needs Python, so give the same flags to apiary-server, which the Python package has; "
            "this program's classes are " EXPERT_KINDS);
    if (arguments_is(arguments, "client_mode"))
        return FAIL(error, "--client_mode cannot apply: nobody could reach the experts");
    if (is_peer_flag(arguments))
        return peer_flags_read(&loop_peer->flags, arguments, error);
    if (!arguments_is(arguments, "expert_uids"))
        return field_flag_read(FIELDS, settings, arguments, PEER_FLAGS, error);
    do {
        if (!arguments_text(arguments, &text, error))
            return false;
        add_uid(settings, text);
    } while (arguments_has_value(arguments));
    return true;
}

// Returns the flag's value on the command line: "" if it has no value, and NULL if the flag is absent.
static const char *find_flag(char **words, const char *name, const char *short_form)
{
    const char *value = NULL;
    struct error ignored;
    for (struct arguments arguments = {.rest = words}; arguments_next(&arguments);)
        if ((arguments_is(&arguments, name) || strcmp(arguments.typed, short_form) == 0) &&
            !arguments_text(&arguments, &value, &ignored))
            value = "";
    return value;
}

// A flag on the command line overrides the same key in the config file.
static bool read_config(struct server_settings *settings, struct loop_peer *loop_peer, char **command_line,
                        struct error *error)
{
    const char *path = find_flag(command_line, "config", "-c");
    if (path ? !*path : access(DEFAULT_CONFIG, F_OK) != 0)
        return true;
    path = path ? path : DEFAULT_CONFIG;
    if (!config_file_read(&settings->config, path, error))
        return false;
    for (size_t i = 0; i < settings->config.entries.count; i++) {
        struct arguments arguments = {.rest = settings->config.entries.items[i].words};
        arguments_next(&arguments);
        if (find_flag(command_line, arguments.name, arguments.typed))
            continue;
        if (!read_flag(settings, loop_peer, &arguments, error) ||
            (*arguments.rest && !FAIL(error, "--%s cannot take \"%s\"", arguments.name, *arguments.rest)))
            return FAIL_WITHIN(error, "%s:%u", path, settings->config.entries.items[i].line);
    }
    return true;
}

static bool check_uids(struct server_settings *settings, struct error *error)
{
    bool has_numbering = settings->expert_prefix || settings->expert_offset != UNSET_COUNT;
    if ((settings->expert_uids.count &&
         (settings->expert_pattern || has_numbering || settings->num_experts != UNSET_COUNT)) ||
        (settings->expert_pattern && has_numbering))
        return FAIL(error, "name the experts in one way: --expert_uids, or --num_experts with --expert_pattern, or "
                           "with --expert_prefix and --expert_offset");
    for (size_t i = 0; i < settings->expert_uids.count; i++) {
        const char *uid = settings->expert_uids.items[i];
        if (!expert_uid_is_valid(uid) || strchr(uid, '/'))
            return FAIL(error, "--expert_uids: \"%s\" is no uid; that is a word, and then numbers after dots", uid);
    }
    if (settings->num_experts == UNSET_COUNT)
        settings->num_experts = MAX(settings->expert_uids.count, 1);
    settings->uid_rule = (struct uid_rule){settings->expert_pattern, settings->expert_prefix, settings->num_experts};
    return settings->expert_uids.count || uid_rule_check(&settings->uid_rule, error);
}

static bool add_listeners(const struct server_settings *settings, struct loop_peer *loop_peer, struct error *error)
{
    const uint64_t ports[] = {settings->port, settings->network_port, settings->root_port};
    const char *host = !settings->host || strcmp(settings->host, "localhost") == 0 ? "127.0.0.1" : settings->host;
    bool has_further_port = settings->network_port != UNSET_COUNT || settings->root_port != UNSET_COUNT;
    bool needs_one = settings->host || (has_further_port && loop_peer->flags.host_maddrs.size == 0);
    for (size_t i = 0; i < COUNT_OF(ports); i++) {
        struct multiaddr address;
        if (ports[i] == UNSET_COUNT && !(i == 0 && needs_one))
            continue;
        if (!address_of_host(&address, host, ports[i] == UNSET_COUNT ? 0 : ports[i], error) ||
            (multiaddr_is_name(&address) && !FAIL(error, "\"%s\" is not an IP address", host)))
            return FAIL_WITHIN(error, "--host");
        buffer_append_byte(&loop_peer->flags.host_maddrs, ' ');
        multiaddr_print(&loop_peer->flags.host_maddrs, &address, NULL);
    }
    return true;
}

static double or_zero(double value)
{
    return isnan(value) ? 0 : value;
}

static bool derive_options(struct server_settings *settings, struct error *error)
{
    bool is_scheduled = settings->scheduler == 1;
    if (is_scheduled && (settings->num_warmup_steps == UNSET_COUNT || settings->num_training_steps == UNSET_COUNT))
        return FAIL(error, "--scheduler linear needs --num_warmup_steps and --num_training_steps");
    if (settings->min_batch_size > settings->max_batch_size)
        return FAIL(error, "--min_batch_size is above --max_batch_size");
    if (settings->expiration_s <= settings->update_period_s)
        return FAIL(error, "--expiration must be longer than --update_period, or the experts would vanish in between");
    struct optimizer_spec optimizer = {settings->no_optimizer ? OPTIMIZER_NONE : settings->optimizer,
                                       or_zero(settings->learning_rate), or_zero(settings->clip_grad_norm),
                                       is_scheduled ? settings->num_warmup_steps : 0,
                                       is_scheduled ? settings->num_training_steps : 0};
    settings->expiration_s = or_zero(settings->expiration_s);
    settings->options = (struct expert_server_options){
        .spec = {(enum expert_kind)settings->expert_cls, settings->hidden_dim, settings->seed, .optimizer = optimizer,
                 .input_codec = (enum codec)settings->compression},
        .max_batch_rows = settings->max_batch_size,
        .min_batch_rows = settings->min_batch_size,
        .held_bytes_limit = (size_t)settings->memory_limit_bytes};
    return expert_spec_check(&settings->options.spec, error) &&
           (device_choice_parse(&settings->device_choice, settings->device, error) || FAIL_WITHIN(error, "--device")) &&
           device_choice_set_precision(&settings->device_choice, settings->precision, error);
}

bool server_settings_read(struct server_settings *settings, struct loop_peer *loop_peer, char **command_line,
                          struct error *error)
{
    *settings = (struct server_settings){.help = find_flag(command_line, "help", "-h") != NULL};
    fields_unset(FIELDS, settings);
    if (settings->help)
        return true;
    if (!fields_read(FIELDS, NULL, settings, error) || !read_config(settings, loop_peer, command_line, error))
        return false;
    for (struct arguments arguments = {.rest = command_line}; arguments_next(&arguments);)
        if (!read_flag(settings, loop_peer, &arguments, error))
            return false;
    if (settings->no_network && loop_peer->flags.initial_peers.size)
        return FAIL(error, "--no_network and --initial_peers contradict each other");
    loop_peer->is_outside_dht = settings->no_network;
    // An unset num_handlers is UNSET_COUNT, which is larger than any count and so sets no limit.
    size_t *io_threads = &loop_peer->flags.options.io_threads;
    *io_threads = io_threads_resolve_within((unsigned)*io_threads, settings->num_handlers);
    return check_uids(settings, error) && derive_options(settings, error) && add_listeners(settings, loop_peer, error);
}

void server_settings_free(struct server_settings *settings)
{
    free(settings->expert_uids.items);
    config_file_free(&settings->config);
}

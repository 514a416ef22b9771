// `real average`: averages a model file with the other peers of a prefix.
#include "base/command_name.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/text.h"
#include "cli/real/field_flags.h"
#include "cli/real/library_peer.h"
#include "cli/real/model_file.h"
#include "cli/real/subcommands.h"
#include "net/averaging/averager.h"
#include "net/wire/pack.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const char USAGE[] =
    "Averages the float32, float16 and bfloat16 tensors of a safetensors file with those of other peers, and writes "
    "the\n"
    "result to another file. Without --initial_peers it starts a swarm, and prints the address to join.\n"
    "\n"
    "  real average --tensors mine.safetensors --out mean.safetensors --target_group_size 2 --initial_peers ...\n"
    "\n"
    "With --auxiliary it reduces for the groups of a prefix until it is stopped, and needs only the tensors' shapes.\n"
    "\n"
    "  real average --auxiliary --shapes shapes.json --prefix my_run --host_maddrs /ip4/0.0.0.0/tcp/31337\n"
    "\n";

// After a failure an auxiliary peer waits so long, since the cause may still be there.
#define AUXILIARY_PAUSE_S 1

struct average_command {
    const char *tensors, *shapes, *out, *prefix, *class_name, *initial_group_bits, *connections_per_peer,
        *tensor_compression;
    uint64_t target_group_size, min_group_size, num_rounds, part_size_bytes, compression_threshold;
    double weight, bandwidth, min_matchmaking_time_s, timeout_s, silence_timeout_s, allreduce_timeout_s;
    int compression, small_compression, atomic, plan;
    bool allow_partial, auxiliary, tag_rounds, requires_grad;

    struct library_peer library_peer;
    struct model_file model;
    apiary_averager *averager;
    // the packed hash of the tensors' names, which the members of a group exchange as `gather` data
    struct buffer names;
};

#define C struct average_command
static const struct field FIELDS[] = {
    {TYPED_FIELD("tensors", FIELD_TEXT, C, tensors),
     .help = "the file to average, or a model's folder; it is never changed"},
    {TYPED_FIELD("out", FIELD_TEXT, C, out), .help = "the file or the new folder to write, whole or not at all"},
    {TYPED_FIELD("prefix", FIELD_TEXT, C, prefix), .fallback = "average", .help = "peers with the same one meet"},
    {QUANTITY_FIELD("weight", C, weight, UNIT_NUMBER), .fallback = "1", .most = 1e29, .help = "of this peer's values"},
    {COUNT_FIELD("target_group_size", C, target_group_size), .least = 2, .most = GROUP_MEMBERS_MAX,
     .help = "begin as soon as so many have met"},
    {COUNT_FIELD("min_group_size", C, min_group_size), .fallback = "2", .least = 2, .most = GROUP_MEMBERS_MAX,
     .help = "never begin with fewer"},
    {QUANTITY_FIELD("min_matchmaking_time", C, min_matchmaking_time_s, UNIT_SECONDS), .fallback = "15 s", .least = 1e-3,
     .most = 1e7, .help = "how long to wait for more"},
    {QUANTITY_FIELD("timeout", C, timeout_s, UNIT_SECONDS), .fallback = "10 min", .least = 1e-3,
     .help = "for finding a group"},
    {QUANTITY_FIELD("silence_timeout", C, silence_timeout_s, UNIT_SECONDS), .fallback = "10 s", .least = 1e-3,
     .most = 1e7, .help = "drop a member when no data has moved for this long"},
    {QUANTITY_FIELD("allreduce_timeout", C, allreduce_timeout_s, UNIT_SECONDS), .least = 1e-3, .most = 1e7,
     .help = "after this long, go on without the slowest member"},
    {TYPED_FIELD("atomic", FIELD_CHOICE, C, atomic), .choices = ATOMIC_NAMES, .fallback = "auto",
     .help = "all or nothing: auto if all members can, true to insist on the same bits, or false"},
    {TYPED_FIELD("plan", FIELD_CHOICE, C, plan), .choices = PLANNING_NAMES, .fallback = "auto",
     .help = "auto measures the network and takes trees where they are faster; flat, or trees"},
    {TYPED_FIELD("compression", FIELD_CHOICE, C, compression), .choices = CODEC_NAMES, .fallback = "none"},
    {COUNT_FIELD("compression_threshold", C, compression_threshold), .least = 1,
     .help = "tensors of fewer values get --small_compression"},
    {TYPED_FIELD("small_compression", FIELD_CHOICE, C, small_compression), .choices = CODEC_NAMES, .fallback = "none"},
    {TYPED_FIELD("tensor_compression", FIELD_TEXT, C, tensor_compression),
     .help = "codecs by name, as in '*.running_var=none,head.*=float16'; the first match counts"},
    {TYPED_FIELD("connections_per_peer", FIELD_TEXT, C, connections_per_peer), .fallback = "auto"},
    {QUANTITY_FIELD("bandwidth", C, bandwidth, UNIT_NUMBER),
     .help = "in any unit that all peers use; 0 leaves the reducing to the others"},
    {COUNT_FIELD("num_rounds", C, num_rounds), .fallback = "1", .least = 1,
     .help = "for more peers than one group holds"},
    {TYPED_FIELD("initial_group_bits", FIELD_TEXT, C, initial_group_bits), .help = "where on the grid to start"},
    {TYPED_FIELD("allow_partial", FIELD_BOOL, C, allow_partial), .fallback = "false",
     .help = "write the result even if a member was lost"},
    {TYPED_FIELD("auxiliary", FIELD_BOOL, C, auxiliary), .fallback = "false",
     .help = "only reduce for others, until stopped; of --tensors it reads the header alone"},
    {TYPED_FIELD("shapes", FIELD_TEXT, C, shapes),
     .help = "for --auxiliary: a JSON file such as [[768, 3072], [3072]]"},
    {TYPED_FIELD("tag_rounds", FIELD_BOOL, C, tag_rounds), .fallback = "false",
     .help = "meet only peers of the same round; --num_rounds above 1 implies it"},
    {COUNT_FIELD("part_size_bytes", C, part_size_bytes), .fallback = "524288", .least = 4,
     .help = "as the others have it"},
    {TYPED_FIELD("requires_grad", FIELD_BOOL, C, requires_grad), .fallback = "false", .help = "as the others have it"},
    {TYPED_FIELD("class_name", FIELD_TEXT, C, class_name), .help = "the others' subclass, such as GradientAverager"},
    {0},
};
#undef C

static bool is_empty_folder(const char *path)
{
    DIR *folder = opendir(path);
    size_t count = 0;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count == 2; // . and ..
}

static bool check_not_a_shard(const struct average_command *command, struct error *error)
{
    const struct model_folder *folder = &command->model.folder;
    struct arena arena = {0};
    struct stat in, out;
    bool is_shard = false;
    for (size_t i = 0; i < folder->shards.count && stat(command->out, &out) == 0; i++)
        is_shard |= stat(arena_print(&arena, "%s/%s", folder->path, folder->shards.items[i].name), &in) == 0 &&
                    in.st_dev == out.st_dev && in.st_ino == out.st_ino;
    arena_free(&arena);
    return !is_shard || FAIL(error, "--out is a file of --tensors, which is never changed");
}

// Checks the paths up front, so that the other peers do not spend time on a result that cannot be written.
static bool check_files(const struct average_command *command, struct error *error)
{
    struct stat in, out;
    if (!command->tensors || !command->out)
        return FAIL(error, "--tensors and --out are needed; --help has an example");
    bool exists = stat(command->out, &out) == 0;
    if (exists && stat(command->tensors, &in) == 0 && in.st_dev == out.st_dev && in.st_ino == out.st_ino)
        return FAIL(error, "--out is the same file as --tensors, which is never changed");
    bool writes_folder = model_file_writes_folder(command->tensors, command->out);
    if (exists && writes_folder && !is_empty_folder(command->out))
        return FAIL(error, "--out: %s exists; name a new folder, or a file that ends in .safetensors", command->out);
    if (exists && !writes_folder && !S_ISREG(out.st_mode))
        return FAIL(error, "--out: %s is not a file", command->out);
    char *path = duplicate_text(command->out);
    bool is_writable = access(dirname(path), W_OK | X_OK) == 0 ||
                       FAIL(error, "--out: cannot write %s: %s", command->out, strerror(errno));
    free(path);
    return is_writable;
}

static bool read_model(struct average_command *command, struct error *error)
{
    if (!command->auxiliary && command->shapes)
        return FAIL(error, "--shapes gives no values, so it is only for --auxiliary");
    if (!command->auxiliary)
        return check_files(command, error) && model_file_read(&command->model, command->tensors, error) &&
               check_not_a_shard(command, error);
    if (command->out)
        return FAIL(error, "an auxiliary peer gets no result, so leave --out out");
    if (command->num_rounds > 1)
        return FAIL(error,
                    "an auxiliary peer serves until it is stopped; for others with --num_rounds, give --tag_rounds");
    if (!command->tensors == !command->shapes)
        return FAIL(error, "--auxiliary needs either --tensors or --shapes");
    if (command->shapes && command->tensor_compression)
        return FAIL(error, "--tensor_compression needs the names of --tensors, and --shapes has none");
    return command->shapes ? model_file_read_shapes(&command->model, command->shapes, error)
                           : model_file_read_header(&command->model, command->tensors, error);
}

static const char *codec_name(struct average_command *command, int codec)
{
    return arena_text(&command->model.arena, text_choice_at(CODEC_NAMES, codec));
}

// Applies one PATTERN=CODEC to those of the named tensors that have no codec yet.
static bool apply_rule(char *rule, const char **names, const char **codecs, size_t count, struct error *error)
{
    char *equals = strrchr(rule, '=');
    int choice;
    if (!equals)
        return FAIL(error, "\"%s\" is not PATTERN=CODEC", rule);
    *equals = '\0';
    const char *pattern = text_trim(rule), *codec = text_trim(equals + 1);
    bool has_match = false;
    for (size_t i = 0; i < count; i++) {
        bool matches = fnmatch(pattern, names[i], 0) == 0;
        codecs[i] = matches && !codecs[i] ? codec : codecs[i];
        has_match |= matches;
    }
    return text_choose(CODEC_NAMES, codec, &choice, error) &&
           (has_match || FAIL(error, "no averaged tensor has a name like \"%s\"", pattern));
}

// Replaces the options' choice of codecs with a list, in which tensors that no rule names keep the codec that they had.
static bool choose_codecs_by_name(struct average_command *command, apiary_averager_options *options,
                                  struct error *error)
{
    struct model_file *model = &command->model;
    const char **names = ARENA_ARRAY(&model->arena, const char *, model->file.tensors.count);
    const char **codecs = ARENA_ARRAY(&model->arena, const char *, model->file.tensors.count);
    size_t *sizes = ARENA_ARRAY(&model->arena, size_t, model->file.tensors.count), count = 0;
    for (size_t i = 0; i < model->file.tensors.count; i++) {
        const struct named_tensor *each = &model->file.tensors.items[i];
        names[count] = each->name;
        sizes[count] = tensor_count(&each->tensor);
        count += model_file_averages(&each->tensor);
    }
    for (char *rest = arena_print(&model->arena, "%s", command->tensor_compression); rest;)
        if (!apply_rule(strsep(&rest, ","), names, codecs, count, error))
            return FAIL_WITHIN(error, "--tensor_compression");
    size_t threshold = options->compression_threshold;
    if (!threshold && command->compression > CODEC_FLOAT16)
        threshold = SMALL_TENSOR_VALUES + 1;
    for (size_t i = 0; i < count; i++)
        if (!codecs[i])
            codecs[i] = codec_name(command, sizes[i] < threshold ? command->small_compression : command->compression);
    options->tensor_compressions = codecs;
    options->compression = options->small_compression = NULL;
    options->compression_threshold = 0;
    return true;
}

static bool create_averager(struct average_command *command, struct error *error)
{
    static const apiary_atomic SETTINGS[] = {
        [ATOMIC_AUTO] = APIARY_ATOMIC_AUTO, [ATOMIC_REQUIRED] = APIARY_ATOMIC_TRUE, [ATOMIC_OFF] = APIARY_ATOMIC_FALSE};
    bool has_threshold = command->compression_threshold != UNSET_COUNT;
    if (!has_threshold && command->small_compression != CODEC_NONE)
        return FAIL(error, "--small_compression needs --compression_threshold");
    unsigned connections;
    if (!averager_parse_connections(command->connections_per_peer, &connections, error))
        return FAIL_WITHIN(error, "--connections_per_peer");
    apiary_error cause;
    apiary_averager_options options = {
        .size = sizeof options,
        .prefix = command->prefix,
        .target_group_size = command->target_group_size == UNSET_COUNT ? 0 : command->target_group_size,
        .min_group_size = command->min_group_size,
        .initial_group_bits = command->initial_group_bits,
        .compression = codec_name(command, command->compression),
        .connections_per_peer = connections,
        .bandwidth = isnan(command->bandwidth) ? 0 : command->bandwidth,
        .min_matchmaking_time_s = command->min_matchmaking_time_s,
        .withholds_state = true,
        .tags_rounds = command->tag_rounds || command->num_rounds > 1,
        .part_size_bytes = command->part_size_bytes,
        .requires_grad = command->requires_grad,
        .class_name = command->class_name,
        .auxiliary = command->auxiliary,
        .has_no_values = command->auxiliary,
        .plan = arena_text(&command->model.arena, text_choice_at(PLANNING_NAMES, command->plan)),
        .silence_timeout_s = command->silence_timeout_s,
        .atomic = SETTINGS[command->atomic],
        .owns_no_parts = command->bandwidth == 0,
        .allreduce_timeout_s = isnan(command->allreduce_timeout_s) ? 0 : command->allreduce_timeout_s,
        .compression_threshold = has_threshold ? command->compression_threshold : 0,
        .small_compression = has_threshold ? codec_name(command, command->small_compression) : NULL,
    };
    if (command->tensor_compression && !choose_codecs_by_name(command, &options, error))
        return false;
    command->averager = apiary_averager_create(command->library_peer.peer, &options, command->model.tensors.items,
                                               command->model.tensors.count, &cause);
    return command->averager || FAIL(error, "%s", cause.message);
}

// The averaging protocol compares only the tensors' shapes, so their names are compared here. A member whose `gather`
// data is not a hash of names, such as a stock hivemind peer, is trusted.
static bool names_agree(const struct average_command *command, size_t *member_count)
{
    const apiary_member *member;
    for (*member_count = 0; (member = apiary_member_at(command->library_peer.task, *member_count)); ++*member_count) {
        if (member->gather.size == command->names.size && memcmp(member->gather.data, command->names.data, 2) == 0 &&
            memcmp(member->gather.data, command->names.data, command->names.size) != 0) {
            log_error("the tensors of %s have the same shapes but other names, so nothing is written", member->id);
            return false;
        }
    }
    return true;
}

static void log_step_info(const struct average_command *command, apiary_status status)
{
    static const char *const GUARANTEES[] = {
        [APIARY_GUARANTEE_NONE] = "not atomic: after a loss, members may hold different values",
        [APIARY_GUARANTEE_ATOMIC] =
            "atomic: all survivors hold the mean of exactly themselves, each with its own rounding",
        [APIARY_GUARANTEE_SAME_BITS] = "atomic: all survivors hold the mean of exactly themselves, with the same bits"};
    apiary_step_info info = {sizeof info};
    apiary_step_describe(command->library_peer.task, &info);
    if (status == APIARY_DONE || status == APIARY_PARTIAL)
        log_info("the step was %s", GUARANTEES[info.guarantee]);
    if (*info.plan)
        log_info("the plan: %s", info.plan);
    if (info.retries)
        log_info("it abandoned %zu %s after a loss", info.retries, info.retries == 1 ? "attempt" : "attempts");
    if (info.slowest)
        log_info("the slowest member, %s, held the group up", info.slowest->id);
    const char *own_id = library_peer_describe(&command->library_peer).id;
    const apiary_member *member;
    for (size_t i = 0; (member = apiary_member_at(command->library_peer.task, i)); i++) {
        const char *name = strcmp(member->id, own_id) == 0 ? "this peer" : member->id;
        if (member->is_stale)
            log_warning("the state of %s was %" PRIu64 " rounds old, so it had the weight 0", name,
                        member->rounds_behind);
        else if (member->rounds_behind)
            log_info("the state of %s was a round old, and still counted", name);
    }
    if (info.must_download)
        log_warning("other members may have a result that this peer lacks: copy their file, or average again");
}

static bool take_step(struct average_command *command)
{
    apiary_step_options options = {
        sizeof options, {command->names.data, command->names.size}, .timeout_s = command->timeout_s};
    int64_t started_ns = machine_monotonic_ns();
    log_info("looking for a group under the prefix %s, for up to %s", command->prefix,
             unit_format(UNIT_SECONDS, command->timeout_s).text);
    apiary_status status =
        library_peer_await(&command->library_peer, apiary_step(command->averager, command->weight, &options));
    const char *cause = apiary_message(command->library_peer.task);
    size_t member_count;
    if (status == APIARY_PENDING || !names_agree(command, &member_count))
        return false;
    if (status == APIARY_DONE)
        log_info("averaged in a group of %zu, after %s", member_count,
                 unit_format(UNIT_SECONDS, to_seconds(machine_monotonic_ns() - started_ns)).text);
    else if (status != APIARY_PARTIAL)
        log_error("nothing was averaged: %s", cause);
    else if (command->allow_partial)
        log_warning("the average is partial: %s", cause);
    else
        log_error("the average is partial, and only --allow_partial writes that: %s", cause);
    log_step_info(command, status);
    return status == APIARY_DONE || (status == APIARY_PARTIAL && command->allow_partial);
}

// Returns after a signal. It gathers nothing, so that no member compares names with it.
static void serve(struct average_command *command)
{
    struct library_peer *peer = &command->library_peer;
    apiary_step_options options = {sizeof options, .timeout_s = command->timeout_s};
    log_info("reducing for the groups under the prefix %s", command->prefix);
    for (apiary_status status; (status = library_peer_await(peer, apiary_step(command->averager, 0, &options)));) {
        apiary_step_info info = {sizeof info};
        apiary_step_describe(peer->task, &info);
        if (status == APIARY_DONE)
            log_info("helped for %s: %s", unit_format(UNIT_SECONDS, info.allreduce_s).text, info.plan);
        else
            log_warning("%s: %s", status == APIARY_PARTIAL ? "a step was partial" : "nothing was reduced",
                        apiary_message(peer->task));
        if (status != APIARY_DONE && status != APIARY_PARTIAL)
            library_peer_pause(peer, AUXILIARY_PAUSE_S);
    }
}

static int average(struct average_command *command)
{
    struct error error;
    if (!read_model(command, &error) || !library_peer_start(&command->library_peer, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    if (!library_peer_join(&command->library_peer))
        return EXIT_FAILED;
    if (!create_averager(command, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    apiary_peer_info info = library_peer_describe(&command->library_peer);
    peer_print_ready(&info, false);
    if (command->auxiliary) {
        serve(command);
        return EXIT_DONE;
    }
    pack_binary(&command->names, span_of(command->model.names_digest, sizeof command->model.names_digest));
    for (uint64_t round = 0; round < command->num_rounds; round++)
        if (!take_step(command))
            return EXIT_FAILED;
    if (!model_file_write(&command->model, command->out, &error))
        return log_exit(EXIT_FAILED, &error);
    log_info("wrote %s: %zu tensors averaged, %zu kept as they were", command->out, command->model.tensors.count,
             command->model.file.tensors.count - command->model.tensors.count);
    return EXIT_DONE;
}

// --atomic has three values, and can also be written as a switch.
static bool read_flag(struct average_command *command, struct arguments *arguments, struct error *error)
{
    bool is_on = strcmp(arguments->name, "atomic") == 0;
    if ((is_on || strcmp(arguments->name, "no_atomic") == 0) && !arguments_has_value(arguments)) {
        command->atomic = is_on ? ATOMIC_REQUIRED : ATOMIC_OFF;
        return true;
    }
    return is_peer_flag(arguments) ? peer_flags_read(&command->library_peer.flags, arguments, error)
                                   : field_flag_read(FIELDS, command, arguments, PEER_FLAGS, error);
}

static int parse_and_run(struct average_command *command, struct arguments arguments)
{
    struct error error;
    fields_unset(FIELDS, command);
    bool valid = fields_read(FIELDS, NULL, command, &error);
    while (valid && arguments_next(&arguments)) {
        if (arguments_is_help(&arguments)) {
            command_name_printf("%s", USAGE);
            field_flags_print(FIELDS);
            command_name_printf("\n%s", PEER_FLAGS_HELP);
            return EXIT_DONE;
        }
        valid = read_flag(command, &arguments, &error);
    }
    return valid ? average(command) : log_exit(EXIT_BAD_INPUT, &error);
}

int average_main(char **arguments)
{
    struct average_command command = {0};
    int status =
        library_peer_stop(&command.library_peer, parse_and_run(&command, (struct arguments){.rest = arguments}));
    model_file_free(&command.model);
    buffer_free(&command.names);
    return status;
}

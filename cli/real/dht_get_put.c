// `real dht get` and `real dht put`: join a live swarm in client mode, read or store one DHT value, and exit.
#include "base/command_name.h"
#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/real/library_peer.h"
#include "cli/real/subcommands.h"
#include "net/wire/pack.h"
#include "net/wire/pack_json.h"
#include "results/record.h"

#include <stdio.h>

#define PUT_FLAGS "subkey|lifetime|text|sign"

static const char GET_USAGE[] =
    "Prints the newest value of a key as one line of JSON; the exit status is 1 if there is none.\n"
    "\n"
    "  real dht get expert.0 --initial_peers /ip4/192.0.2.1/tcp/31337/p2p/Qm...\n"
    "\n"
    "A dictionary has \"entries\" in place of \"value\", each with its subkey.\n\n";

static const char PUT_USAGE[] =
    "Stores a value; the exit status is 1, with the reason, if the swarm refuses it.\n"
    "\n"
    "  real dht put progress '{\"step\": 7}' --subkey trainer1 --lifetime 10min --initial_peers ...\n"
    "\n"
    "The value is JSON, or else taken as text. {\"$hex\": \"00ff\"} is bytes, and {\"$tuple\": [1, 2]} a tuple.\n"
    "\n"
    "  --subkey TEXT                store it as that entry of the key's dictionary\n"
    "  --lifetime TIME              default 5 min\n"
    "  --text                       take the value as text, even if it is JSON\n"
    "  --sign                       sign it with --identity_path, so that nobody else can overwrite it\n";

struct dht_command {
    struct library_peer library_peer;
    bool is_put, is_text;
    const char *operands[2], *subkey;
    double lifetime_s;
    struct buffer value;
};

static json_t *entry_to_json(const apiary_entry *entry)
{
    struct span subkey = span_of(entry->subkey.data, entry->subkey.size);
    return json_pack("{s:o*, s:o, s:o}", "subkey", subkey.size ? unpack_to_json(subkey) : NULL, "value",
                     unpack_to_json(span_of(entry->value.data, entry->value.size)), "expiration_time",
                     json_plain_number(entry->expiration_s));
}

static void print_value(const char *key, const apiary_task *found)
{
    json_t *line = json_pack("{s:o}", "key", json_text(key)), *entries = json_array();
    double expiration_s = 0;
    for (const apiary_entry *entry; (entry = apiary_entry_at(found, json_array_size(entries)));) {
        json_array_append_new(entries, entry_to_json(entry));
        expiration_s = MAX(expiration_s, entry->expiration_s);
    }
    if (apiary_entry_at(found, 0)->subkey.size)
        json_object_update_new(
            line, json_pack("{s:O, s:o}", "entries", entries, "expiration_time", json_plain_number(expiration_s)));
    else
        json_object_update(line, json_array_get(entries, 0));
    record_print_json(line);
    json_decref(entries);
    json_decref(line);
}

static bool get(struct dht_command *command)
{
    struct library_peer *library_peer = &command->library_peer;
    if (library_peer_await(library_peer, apiary_get(library_peer->peer, command->operands[0], true)) != APIARY_DONE)
        return false;
    bool found = apiary_entry_at(library_peer->task, 0);
    if (found)
        print_value(command->operands[0], library_peer->task);
    else
        log_error("the swarm has no live value under \"%s\"", command->operands[0]);
    return found;
}

static bool put(struct dht_command *command)
{
    struct library_peer *library_peer = &command->library_peer;
    struct buffer subkey = {0}, name = {0};
    buffer_print(&name, "%s%s", command->subkey ? command->subkey : "", library_peer_describe(library_peer).owner);
    if (library_peer->flags.options.signs_records)
        pack_binary(&subkey, buffer_span(&name));
    else if (command->subkey)
        pack_text(&subkey, buffer_span(&name));
    apiary_status status = library_peer_await(
        library_peer, apiary_store(library_peer->peer, command->operands[0], (apiary_bytes){subkey.data, subkey.size},
                                   (apiary_bytes){command->value.data, command->value.size},
                                   machine_unix_time_s() + command->lifetime_s));
    if (status == APIARY_DONE)
        log_info("stored for %s", unit_format(UNIT_SECONDS, command->lifetime_s).text);
    else if (status != APIARY_PENDING)
        log_error("not stored: %s", apiary_message(library_peer->task));
    buffer_free(&subkey);
    buffer_free(&name);
    return status == APIARY_DONE;
}

static bool read_argument(struct dht_command *command, struct arguments *arguments, struct error *error)
{
    const char **operand = &command->operands[command->operands[0] && command->is_put];
    if (!arguments->name[0] && !*operand) {
        *operand = arguments->typed;
        return true;
    }
    if (is_peer_flag(arguments))
        return peer_flags_read(&command->library_peer.flags, arguments, error);
    if (command->is_put && arguments_is(arguments, "subkey"))
        return arguments_text(arguments, &command->subkey, error);
    if (command->is_put && arguments_is(arguments, "lifetime"))
        return arguments_quantity(arguments, UNIT_SECONDS, 0, 1e12, &command->lifetime_s, error);
    if (command->is_put && (arguments_is(arguments, "text") || arguments_is(arguments, "sign")))
        return arguments_switch(arguments,
                                arguments_is(arguments, "text") ? &command->is_text
                                                                : &command->library_peer.flags.options.signs_records,
                                error);
    return arguments_reject(arguments, command->is_put ? PEER_FLAGS "|" PUT_FLAGS : PEER_FLAGS, error);
}

// Packs the value as msgpack. Invalid JSON that starts like a list or an object is reported as a mistake, and not
// stored as text.
static bool pack_value(struct dht_command *command, struct error *error)
{
    const char *text = command->operands[1];
    json_error_t problem;
    json_t *value = command->is_text ? NULL : json_loads(text, JSON_DECODE_ANY, &problem);
    if (!value && !command->is_text && (*text == '{' || *text == '['))
        return FAIL(error, "the value is not JSON: %s; --text stores it as it is", problem.text);
    value = value ? value : json_string(text);
    bool packed = value ? pack_from_json(&command->value, value, error)
                        : FAIL(error, "the value is not UTF-8; write bytes as {\"$hex\": \"...\"}");
    json_decref(value);
    return packed;
}

static bool prepare(struct dht_command *command, struct error *error)
{
    if (!command->operands[command->is_put])
        return FAIL(error,
                    command->is_put ? "a key and a value are needed: %sreal dht put KEY VALUE"
                                    : "a key is needed: %sreal dht get KEY",
                    command_name_prefix(""));
    if (command->library_peer.flags.options.signs_records && !command->library_peer.flags.options.identity_path)
        return FAIL(error, "--sign needs --identity_path, or nobody could ever write that entry again");
    return (!command->is_put || pack_value(command, error)) && library_peer_start(&command->library_peer, error);
}

static int parse_and_run(struct dht_command *command, struct arguments arguments)
{
    struct error error;
    while (arguments_next(&arguments)) {
        if (arguments_is_help(&arguments)) {
            command_name_printf("%s%s", command->is_put ? PUT_USAGE : GET_USAGE, PEER_FLAGS_HELP);
            return EXIT_DONE;
        }
        if (!read_argument(command, &arguments, &error))
            return log_exit(EXIT_BAD_INPUT, &error);
    }
    if (!prepare(command, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    return library_peer_join(&command->library_peer) && (command->is_put ? put : get)(command) ? EXIT_DONE
                                                                                               : EXIT_FAILED;
}

static int get_or_put_main(char **arguments, bool is_put)
{
    struct dht_command command = {
        .library_peer.flags = {.options = {.client_mode = true, .join_timeout_s = 5}, .has_operands = true},
        .is_put = is_put,
        .lifetime_s = 300};
    int status =
        library_peer_stop(&command.library_peer, parse_and_run(&command, (struct arguments){.rest = arguments}));
    buffer_free(&command.value);
    return status;
}

int dht_get_main(char **arguments)
{
    return get_or_put_main(arguments, false);
}

int dht_put_main(char **arguments)
{
    return get_or_put_main(arguments, true);
}

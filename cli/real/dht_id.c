// `real dht id`: prints the peer id in an identity file, for use in an allow list (--allow_peers).
#include "base/arguments.h"
#include "base/command_name.h"
#include "base/log.h"
#include "cli/real/subcommands.h"
#include "net/real/libp2p/identity.h"

#include <stdio.h>

static const char USAGE[] = "Prints the peer id in an identity file, which is created if need be.\n"
                            "\n"
                            "  real dht id --identity_path peer.id >>allowed.txt\n";

int dht_id_main(char **words)
{
    struct identity identity = {0};
    struct error error;
    const char *path = NULL;
    for (struct arguments arguments = {.rest = words}; arguments_next(&arguments);) {
        if (arguments_is_help(&arguments)) {
            command_name_printf("%s", USAGE);
            return EXIT_DONE;
        }
        if (!(arguments_is(&arguments, "identity_path") ? arguments_text(&arguments, &path, &error)
                                                        : arguments_reject(&arguments, "identity_path", &error)))
            return log_exit(EXIT_BAD_INPUT, &error);
    }
    if (!(path ? identity_open(&identity, path, &error) : FAIL(&error, "--identity_path is needed")))
        return log_exit(EXIT_BAD_INPUT, &error);
    puts(peer_id_to_text(&identity.id).text);
    identity_free(&identity);
    return EXIT_DONE;
}

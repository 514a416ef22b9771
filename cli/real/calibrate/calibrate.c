// `real calibrate`: measures this machine, and writes a profile for `sim`.
#include "base/arguments.h"
#include "base/command_name.h"
#include "base/files.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/real/calibrate/measurements.h"
#include "cli/real/run/backend.h"
#include "cli/real/subcommands.h"
#include "compute/cpu/device_open.h"
#include "scenarios/loader/sections.h"

#include <errno.h>
#include <libgen.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char USAGE[] = "Measures what work costs on this machine, and writes a profile for `sim`. Keep the\n"
                            "machine idle meanwhile.\n"
                            "\n"
                            "  real calibrate --output host.toml\n"
                            "  sim --preset ffn_forward --profile host.toml --colocated\n"
                            "\n"
                            "  --output FILE        default: standard output\n"
                            "  --duration TIME      to spend on timings (10 s); more is steadier\n"
                            "  --device NAME        auto, cpu, cuda or cuda:N\n"
                            "  --security NAME      noise, or none for no encryption\n";

struct calibrate_options {
    const char *output, *security;
    struct device_choice device;
    double duration_s;
    bool allow_plaintext, help;
};

static bool read_flags(struct calibrate_options *options, char **list, struct error *error)
{
    const char *device = "auto";
    for (struct arguments arguments = {.rest = list}; arguments_next(&arguments);) {
        const char **text = arguments_is(&arguments, "output")     ? &options->output
                            : arguments_is(&arguments, "device")   ? &device
                            : arguments_is(&arguments, "security") ? &options->security
                                                                   : NULL;
        if (arguments_is_help(&arguments))
            options->help = true;
        else if (!(text ? arguments_text(&arguments, text, error)
                   : arguments_is(&arguments, "duration")
                       ? arguments_quantity(&arguments, UNIT_SECONDS, 0.1, 3600, &options->duration_s, error)
                       : arguments_reject(&arguments, "output|duration|device|security|help", error)))
            return false;
    }
    if (!device_choice_parse(&options->device, device, error))
        return FAIL_WITHIN(error, "--device");
    return security_parse(options->security, &options->allow_plaintext, error);
}

static bool check_output(const char *path, struct error *error)
{
    char *copy = duplicate_text(path);
    bool is_writable = access(dirname(copy), W_OK) == 0 || FAIL(error, "cannot write %s: %s", path, strerror(errno));
    free(copy);
    return is_writable;
}

// Takes ownership of the device. NULL means that opening it failed, and that `error` is set.
static bool measure_and_close(struct calibration *calibration, struct device *device, struct error *error)
{
    if (!device)
        return false;
    bool measured = measure_device(calibration, device, error);
    device_close(device);
    return measured;
}

// A field that was not measured is left out of the profile, and so keeps its default.
static void write_profile(const struct host_profile *profile, struct buffer *text)
{
    for (const struct field *field = PROFILE_FIELDS; field->name; field++) {
        double value = field_number(field, profile);
        if (!isfinite(value))
            continue;
        if (field->type == FIELD_COUNT)
            buffer_print(text, "%s = %.0f\n", field->name, value);
        else if (field->unit == UNIT_BITS_PER_S)
            buffer_print(text, "%s = \"%.0f MB/s\"\n", field->name, ceil(value / 8e6));
        else
            buffer_print(text, "%s = \"%s\"\n", field->name, unit_format(field->unit, value).text);
    }
}

static bool measure_all(struct calibration *calibration, struct device *accelerator, struct error *error)
{
    log_info("measuring matrix products");
    if ((accelerator && !measure_and_close(calibration, accelerator, error)) ||
        !measure_and_close(calibration, device_open((struct device_choice){CHOOSE_CPU}, error), error))
        return false;
    log_info("measuring memory, the codecs and the cipher");
    measure_host(calibration);
    log_info("measuring messages, connections and loopback");
    return measure_bytes(calibration, error) && measure_calls(calibration, error) &&
           measure_loopback(calibration, error);
}

static bool measure(const struct calibrate_options *options, struct device *accelerator, struct buffer *text,
                    struct error *error)
{
    struct calibration calibration = {.timing_ns = to_ns(options->duration_s / TOTAL_TIMINGS),
                                      .allow_plaintext = options->allow_plaintext};
    fields_unset(PROFILE_FIELDS, &calibration.profile);
    calibration.profile.cores = machine_cores();
    bool measured = measure_all(&calibration, accelerator, error);
    buffer_print(text, "# Measured by `real calibrate --security %s` on\n# ", options->security);
    machine_describe(text);
    buffer_print(text, "\n%s", buffer_text(&calibration.remarks));
    write_profile(&calibration.profile, text);
    buffer_free(&calibration.remarks);
    return measured;
}

int calibrate_main(char **arguments)
{
    struct calibrate_options options = {.security = "noise", .duration_s = 10};
    struct error error;
    if (!read_flags(&options, arguments, &error) || (options.output && !check_output(options.output, &error)))
        return log_exit(EXIT_BAD_INPUT, &error);
    if (options.help) {
        command_name_printf("%s", USAGE);
        return EXIT_DONE;
    }
    struct device_choice cuda = options.device;
    cuda.kind = CHOOSE_CUDA;
    struct device *accelerator = options.device.kind == CHOOSE_CPU ? NULL : device_open(cuda, &error);
    if (!accelerator && options.device.kind == CHOOSE_CUDA)
        return log_exit(EXIT_BAD_INPUT, &error);
    struct buffer text = {0};
    bool measured = measure(&options, accelerator, &text, &error);
    bool saved =
        measured && options.output && file_replace(options.output, (struct span[]){buffer_span(&text)}, 1, &error);
    if (saved)
        log_info("wrote %s; give it to `sim --profile`", options.output);
    else if (measured)
        fputs(buffer_text(&text), stdout);
    buffer_free(&text);
    return saved || (measured && !options.output) ? EXIT_DONE : log_exit(EXIT_FAILED, &error);
}

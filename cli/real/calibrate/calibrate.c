// `real calibrate`: measures this machine, and writes a profile for `sim`.
#include "cli/real/calibrate/calibrate.h"

#include "base/arguments.h"
#include "base/command_name.h"
#include "base/files.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/samples.h"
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

// A virtual machine can be a third slower for seconds on end. Passes spread each constant's timings over the whole
// duration, if that is long enough for them.
#define PASSES_MAX 3
#define TIMING_MIN_NS (20 * NS_PER_MS)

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

struct calibrate_flags {
    struct calibrate_options options;
    const char *output, *security;
    bool help;
};

static bool read_flags(struct calibrate_flags *flags, char **list, struct error *error)
{
    struct calibrate_options *options = &flags->options;
    const char *device = "auto";
    for (struct arguments arguments = {.rest = list}; arguments_next(&arguments);) {
        const char **text = arguments_is(&arguments, "output")     ? &flags->output
                            : arguments_is(&arguments, "device")   ? &device
                            : arguments_is(&arguments, "security") ? &flags->security
                                                                   : NULL;
        if (arguments_is_help(&arguments))
            flags->help = true;
        else if (!(text ? arguments_text(&arguments, text, error)
                   : arguments_is(&arguments, "duration")
                       ? arguments_quantity(&arguments, UNIT_SECONDS, 0.1, 3600, &options->duration_s, error)
                       : arguments_reject(&arguments, "output|duration|device|security|help", error)))
            return false;
    }
    if (!device_choice_parse(&options->device, device, error))
        return FAIL_WITHIN(error, "--device");
    return security_parse(flags->security, &options->allow_plaintext, error);
}

bool calibrate_check_output(const char *path, struct error *error)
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

void calibrate_write_profile(const struct host_profile *profile, struct buffer *text)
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

static bool measure_once(struct calibration *calibration, struct device *accelerator, struct error *error)
{
    if ((accelerator && !measure_device(calibration, accelerator, error)) ||
        !measure_and_close(calibration, device_open((struct device_choice){CHOOSE_CPU}, error), error))
        return false;
    measure_host(calibration);
    return measure_bytes(calibration, error) && measure_calls(calibration, error) &&
           measure_loopback(calibration, error);
}

static void take_medians(struct host_profile *profile, const struct host_profile *passes, size_t count)
{
    for (const struct field *field = PROFILE_FIELDS; field->name; field++) {
        if (field->type != FIELD_QUANTITY || !isfinite(field_number(field, profile)))
            continue;
        struct samples values = {0};
        for (size_t pass = 0; pass < count; pass++)
            samples_add(&values, field_number(field, &passes[pass]));
        double median = samples_median(&values);
        memcpy((char *)profile + field->offset, &median, sizeof median);
        samples_free(&values);
    }
}

// Takes ownership of the accelerator, which may be NULL. The remarks are those of the last pass.
static bool measure_all(struct calibration *calibration, struct device *accelerator, struct error *error)
{
    struct host_profile passes[PASSES_MAX];
    size_t count = calibration->timing_ns >= PASSES_MAX * TIMING_MIN_NS ? PASSES_MAX : 1;
    bool measured = true;
    calibration->timing_ns /= (int64_t)count;
    for (size_t pass = 0; measured && pass < count; pass++) {
        log_info("measuring matrix products, memory, codecs, messages and connections: pass %zu of %zu", pass + 1,
                 count);
        calibration->remarks.size = 0;
        measured = measure_once(calibration, accelerator, error);
        passes[pass] = calibration->profile;
    }
    if (measured)
        take_medians(&calibration->profile, passes, count);
    if (accelerator)
        device_close(accelerator);
    return measured;
}

// A GPU is needed only if it was asked for by name.
static bool open_accelerator(struct device_choice choice, struct device **accelerator, struct error *error)
{
    struct device_choice cuda = choice;
    cuda.kind = CHOOSE_CUDA;
    *accelerator = choice.kind == CHOOSE_CPU ? NULL : device_open(cuda, error);
    return *accelerator || choice.kind != CHOOSE_CUDA;
}

static struct calibration begin_calibration(const struct calibrate_options *options)
{
    struct calibration calibration = {.timing_ns = to_ns(options->duration_s / TOTAL_TIMINGS),
                                      .allow_plaintext = options->allow_plaintext};
    fields_unset(PROFILE_FIELDS, &calibration.profile);
    calibration.profile.cores = machine_cores();
    return calibration;
}

bool calibrate_profile(const struct calibrate_options *options, struct host_profile *profile, struct error *error)
{
    struct calibration calibration = begin_calibration(options);
    struct device *accelerator;
    bool measured =
        open_accelerator(options->device, &accelerator, error) && measure_all(&calibration, accelerator, error);
    *profile = calibration.profile;
    buffer_free(&calibration.remarks);
    return measured;
}

static bool measure(const struct calibrate_flags *flags, struct device *accelerator, struct buffer *text,
                    struct error *error)
{
    struct calibration calibration = begin_calibration(&flags->options);
    bool measured = measure_all(&calibration, accelerator, error);
    buffer_print(text, "# Measured by `real calibrate --security %s` on\n# ", flags->security);
    machine_describe(text);
    buffer_print(text, "\n%s", buffer_text(&calibration.remarks));
    calibrate_write_profile(&calibration.profile, text);
    buffer_free(&calibration.remarks);
    return measured;
}

int calibrate_main(char **arguments)
{
    struct calibrate_flags flags = {.security = "noise", .options.duration_s = 10};
    struct error error;
    if (!read_flags(&flags, arguments, &error) || (flags.output && !calibrate_check_output(flags.output, &error)))
        return log_exit(EXIT_BAD_INPUT, &error);
    if (flags.help) {
        command_name_printf("%s", USAGE);
        return EXIT_DONE;
    }
    struct device *accelerator;
    if (!open_accelerator(flags.options.device, &accelerator, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    struct buffer text = {0};
    bool measured = measure(&flags, accelerator, &text, &error);
    bool saved = measured && flags.output && file_replace(flags.output, (struct span[]){buffer_span(&text)}, 1, &error);
    if (saved)
        log_info("wrote %s; give it to `sim --profile`", flags.output);
    else if (measured)
        fputs(buffer_text(&text), stdout);
    buffer_free(&text);
    return saved || (measured && !flags.output) ? EXIT_DONE : log_exit(EXIT_FAILED, &error);
}

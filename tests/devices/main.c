// device-check: runs the suite on one device, or times it.
#include "base/arguments.h"
#include "base/log.h"
#include "compute/cpu/device_open.h"
#include "tests/devices/suite.h"
#include "tests/devices/timings.h"

#include <stdio.h>

// Automake and CTest use this exit status for a skipped test.
#define EXIT_SKIPPED 77

static const char USAGE[] =
    "Compares a device with the plain reference. Exits with 0 if all agrees, 1 if not, and 77 if it cannot be opened.\n"
    "\n"
    "  --device NAME     cpu, cuda (the default), cuda:N or cuda:N,M\n"
    "  --precision NAME  fp32, tf32 or bf16\n"
    "  --only WORD       the cases whose names contain it\n"
    "  --quick           small sizes only\n"
    "  --time            time the operations instead, on --rows N (8192) of the hidden size --hidden N (1024)\n";

struct request {
    const char *device, *precision;
    struct suite_options suite;
    bool times, wants_help;
    double rows, hidden;
    size_t passed, failed;
};

static bool read_flag(struct request *request, struct arguments *arguments, struct error *error)
{
    if (arguments_is(arguments, "device"))
        return arguments_text(arguments, &request->device, error);
    if (arguments_is(arguments, "precision"))
        return arguments_text(arguments, &request->precision, error);
    if (arguments_is(arguments, "only"))
        return arguments_text(arguments, &request->suite.only, error);
    if (arguments_is(arguments, "quick"))
        return arguments_switch(arguments, &request->suite.is_quick, error);
    if (arguments_is(arguments, "time"))
        return arguments_switch(arguments, &request->times, error);
    if (arguments_is(arguments, "rows"))
        return arguments_quantity(arguments, UNIT_COUNT, 16, 65536, &request->rows, error);
    if (arguments_is(arguments, "hidden"))
        return arguments_quantity(arguments, UNIT_COUNT, 16, 8192, &request->hidden, error) &&
               (expert_spec_check(&(struct expert_spec){EXPERT_TRANSFORMER, (size_t)request->hidden}, error) ||
                FAIL_WITHIN(error, "--hidden"));
    if (arguments_is_help(arguments))
        return arguments_switch(arguments, &request->wants_help, error);
    return arguments_reject(arguments, "device|precision|only|quick|time|rows|hidden|help", error);
}

static void print_case(void *context, const char *name, size_t trials, const char *failure)
{
    struct request *request = context;
    *(failure ? &request->failed : &request->passed) += 1;
    if (failure)
        printf("  FAILED  %s: %s\n", name, failure);
    else
        printf("  passed  %s (%zu trials)\n", name, trials);
}

static bool check_device(struct request *request, struct device *device, struct error *error)
{
    printf("%s, %s\n", device->name, request->precision);
    if (device->blas_path)
        printf("cuBLAS: %s\n", device->blas_path);
    if (request->times)
        return timings_print(device, (size_t)request->rows, (size_t)request->hidden, error);
    suite_run(device, &request->suite);
    return request->passed + request->failed > 0 || FAIL(error, "no case has \"%s\" in its name", request->suite.only);
}

int main(int count, char **all_arguments)
{
    struct request request = {
        "cuda", "fp32", {.report = print_case, .context = &request}, .rows = 8192, .hidden = 1024};
    struct device_choice choice;
    struct error error;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (struct arguments arguments = {.rest = all_arguments + (count > 0)}; arguments_next(&arguments);)
        if (!read_flag(&request, &arguments, &error))
            return log_exit(EXIT_BAD_INPUT, &error);
    if (request.wants_help)
        return fputs(USAGE, stdout) < 0;
    if (!device_choice_parse(&choice, request.device, &error) ||
        !device_choice_set_precision(&choice, request.precision, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    choice.kind = choice.kind == CHOOSE_AUTO ? CHOOSE_CUDA : choice.kind; // a fallback would pass in its place
    struct device *devices = device_open(choice, &error);
    if (!devices) {
        printf("SKIPPED: %s\n", error.message);
        return EXIT_SKIPPED;
    }
    bool has_run = true;
    for (struct device *device = devices; device && has_run; device = device->next)
        has_run = check_device(&request, device, &error);
    device_close(devices);
    if (!has_run)
        return log_exit(EXIT_FAILED, &error);
    if (!request.times)
        printf("%zu passed, %zu failed\n", request.passed, request.failed);
    return request.failed ? EXIT_FAILED : EXIT_DONE;
}

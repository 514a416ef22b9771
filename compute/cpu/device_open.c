#include "compute/cpu/device_open.h"

#include "base/machine.h"
#include "compute/cpu/cpu.h"

struct device *device_open(struct device_choice choice, struct error *error)
{
    error->message[0] = '\0';
    struct device *device = choice.kind == CHOOSE_CPU ? NULL : device_open_gpus(choice, error);
    if (device && choice.kind == CHOOSE_AUTO)
        error_set(error, "it is the first GPU, and it works");
    if (device || choice.kind == CHOOSE_CUDA)
        return device;
    if (choice.precision != PRECISION_FP32)
        error_append(error, "; it computes in fp32, whatever --precision says");
    return cpu_device_open(machine_cores(), row_kernels_at(0));
}

void device_describe(const struct device *device, struct buffer *text)
{
    for (; device; device = device->next)
        buffer_print(text, "%s%s", device->name, device->next ? ", " : "");
}

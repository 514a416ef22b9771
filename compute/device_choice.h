// Parsing --device and --precision, and opening GPUs. Unlike cpu/device_open.h, it does not depend on oneDNN.
#pragma once

#include "compute/device.h"

#define CHOSEN_GPUS_MAX 32

struct device_choice {
    enum {
        CHOOSE_AUTO,
        CHOOSE_CPU,
        CHOOSE_CUDA
    } kind;
    int indices[CHOSEN_GPUS_MAX];
    size_t index_count; // 0 for the first GPU
    enum precision precision;
};

// Accepts "auto", "cpu", "cuda", or numbered GPUs, as in "cuda:1" and "cuda:0,2".
bool device_choice_parse(struct device_choice *choice, const char *text, struct error *error);
// Call it after device_choice_parse. `text` is the value of --precision, or NULL if that flag was not given.
bool device_choice_set_precision(struct device_choice *choice, const char *text, struct error *error);
// Opens all the chosen GPUs, as a list linked through `next`. If any fails, it opens none and returns NULL.
struct device *device_open_gpus(struct device_choice choice, struct error *error);

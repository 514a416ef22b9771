// One run of a case, at one shape, on one device.
#pragma once

#include "base/random.h"
#include "tests/devices/suite.h"

struct shape {
    size_t rows, width;
    bool is_large;
};

enum contents {
    CONTENTS_FLOATS,
    CONTENTS_HALVES,
    CONTENTS_BYTES
};

// Something to compare: all of an allocation, inputs and margins too, or a result that came to the host.
struct exhibit {
    enum contents contents;
    uint8_t *host, *on_device;
    size_t bytes;
};

struct trial {
    struct device_queue *queue;
    const struct device_ops *ops;
    size_t rows, width;
    unsigned variant;
    size_t margin; // values before and after each array; 1 makes it misaligned
    struct random random;
    ARRAY(struct exhibit) exhibits;
    bool has_failed;
    struct error error;
};

struct suite_case {
    const char *name;
    void (*run)(struct trial *trial);
    unsigned variants;
    const struct shape *shapes; // up to one with no rows
    double tolerance;           // as a share of the largest value of an array, or of 1; 0 asks for the same bits
    bool multiplies;            // so that it also runs, with more tolerance, at the lower precisions
    bool ignores_margin;
};

// Each up to a case with no name.
extern const struct suite_case OPERATION_CASES[], EXPERT_CASES[];

// These give arrays on the device, which live until the trial ends. Without room there, the program ends.
void *trial_upload(struct trial *trial, enum contents contents, const void *values, size_t count);
// Uniform in [low, high).
float *trial_floats(struct trial *trial, size_t count, float low, float high);
// NaNs, for an output that must not be read.
float *trial_unset(struct trial *trial, size_t count);
// Room on the host, to be filled by the end of the trial.
void *trial_result(struct trial *trial, enum contents contents, size_t bytes);

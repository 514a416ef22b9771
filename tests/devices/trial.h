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

// An array to compare with the reference's: all of an allocation, inputs and margins too, or a result that came to the
// host.
struct compared_array {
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
    ARRAY(struct compared_array) arrays;
    bool has_failed;
    struct error error;
};

struct suite_case {
    const char *name;
    void (*run)(struct trial *trial);
    unsigned variants;
    const struct shape *shapes; // ends with a shape that has no rows
    double tolerance;           // as a share of the largest value of an array, or of 1; 0 asks for the same bits
    bool multiplies;            // if set, the case also runs at the lower precisions, with more tolerance
    bool ignores_margin;
};

// Each list ends with a case that has no name.
extern const struct suite_case OPERATION_CASES[], EXPERT_CASES[];

// These return arrays on the device, which live until the trial ends. Without room there, the program ends.
void *trial_upload(struct trial *trial, enum contents contents, const void *values, size_t count);
// Uniform in [low, high).
float *trial_floats(struct trial *trial, size_t count, float low, float high);
// Fills the array with NaNs, for an output that must not be read.
float *trial_unset(struct trial *trial, size_t count);
// Returns host memory to be compared, which the case must fill by the end of the trial.
void *trial_result(struct trial *trial, enum contents contents, size_t bytes);

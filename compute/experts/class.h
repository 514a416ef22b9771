// An expert class: its parameters, its mask and its computation. Each class is written once, with layers.h.
#pragma once

#include "compute/expert.h"

// A parameter's sizes are multiples of the hidden size. This special value means the inner width, which is four times
// the hidden size unless the spec sets it.
#define INNER 255

struct parameter {
    const char *name; // as in PyTorch's state_dict
    uint8_t rows;
    uint8_t columns; // 0 for a vector
    double fan_in;   // values start uniform within ±1 / sqrt(fan_in), or as `constant` if this is 0
    float constant;
};

#define LINEAR_PARAMETERS(stem, inputs, outputs)                                                                       \
    {stem ".weight", outputs, inputs, inputs},                                                                         \
    {                                                                                                                  \
        stem ".bias", outputs, 0, inputs                                                                               \
    }
#define NORM_PARAMETERS(stem, width)                                                                                   \
    {stem ".weight", width, .constant = 1},                                                                            \
    {                                                                                                                  \
        stem ".bias", width                                                                                            \
    }

enum mask_kind {
    MASK_NONE,
    MASK_OF_ELEMENTS,  // int64, of the input's shape
    MASK_OF_POSITIONS, // bool [samples, positions], for an input [samples, positions, hidden]
};

struct pass;

struct expert_class {
    const struct parameter *parameters;
    size_t parameter_count;
    enum mask_kind mask;
    double delay_s; // for each batch
    // Returns the output, or in a backward pass the input's gradient. It is NULL in a class that is the identity.
    float *(*run)(struct pass *pass);
};

extern const struct expert_class FFN_CLASS, FFN_2020_CLASS, DET_DROPOUT_CLASS, TRANSFORMER_CLASS;

const struct expert_class *class_of(const struct expert_spec *spec);
// Returns the spec with the sizes that are really computed, which for a shadow expert are far smaller.
struct expert_spec spec_as_computed(const struct expert_spec *spec);
size_t spec_size(const struct expert_spec *spec, unsigned multiple);
size_t parameter_floats(const struct expert_spec *spec, size_t index);
// Returns the parameter's offset in floats among all parameters. Passing the parameter count gives their total size.
size_t parameter_offset(const struct expert_spec *spec, size_t index);

// This is counted in floats. Every matrix starts on a 256-byte boundary, which suits vector loads and cuBLAS.
#define MATRIX_ALIGNMENT 64

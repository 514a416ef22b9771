// What `real calibrate` shares with `real survey`.
#pragma once

#include "base/buffer.h"
#include "compute/cpu/device_open.h"
#include "scenarios/loader/topology.h"

struct calibrate_options {
    struct device_choice device;
    double duration_s;
    bool allow_plaintext;
};

// Measures this machine, and blocks meanwhile. What it does not measure is unset in the profile.
bool calibrate_profile(const struct calibrate_options *options, struct host_profile *profile, struct error *error);
// Writes a line for each key that is set. The others keep their defaults.
void calibrate_write_profile(const struct host_profile *profile, struct buffer *text);
// Fails if the file could not be written, which is better known before measuring.
bool calibrate_check_output(const char *path, struct error *error);

// The micro-benchmarks of `real calibrate`. Each fills in its part of the host profile, and may add remarks about other
// things that it measured.
#pragma once

#include "base/buffer.h"
#include "compute/device.h"
#include "scenarios/loader/topology.h"

// Roughly how many timings all micro-benchmarks take together, warm-ups included. --duration is divided by it.
#define TOTAL_TIMINGS 125

struct loop;

struct calibration {
    struct host_profile profile; // `cores` is set before any measurement
    struct buffer remarks;       // TOML comment lines for the top of the profile
    int64_t timing_ns;           // the minimum duration of one timing
    bool allow_plaintext;
};

// Measures matrix products at several batch sizes, on the CPU or on a GPU.
bool measure_device(struct calibration *calibration, struct device *device, struct error *error);
// Measures memory bandwidth, the codecs and the cipher.
void measure_host(struct calibration *calibration);
// Measures streams between two peers: the rates of one I/O thread, and how many I/O threads this machine can run at
// that rate.
bool measure_bytes(struct calibration *calibration, struct error *error);
// Measures messages, connections, the DHT's handlers and jobs. Call it after measure_bytes, whose result it uses.
bool measure_calls(struct calibration *calibration, struct error *error);
bool measure_loopback(struct calibration *calibration, struct error *error);

// Does some work, and returns how many units (bytes, messages, jobs) it processed.
typedef double trial_fn(void *context);
// Returns the seconds for one unit of the trial's work: the median of several timings, after one to warm up.
double seconds_per_unit(const struct calibration *calibration, trial_fn *trial, void *context);
struct real_peer *start_on_loopback(struct loop *loop, bool allow_plaintext, struct error *error);

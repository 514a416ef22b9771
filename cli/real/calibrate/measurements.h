// The micro-benchmarks of `real calibrate`. Each fills in its part of the profile, and may add remarks on what else it
// saw.
#pragma once

#include "base/buffer.h"
#include "compute/device.h"
#include "scenarios/loader/topology.h"

// About as many as all the micro-benchmarks take together, with their warming up.
#define TIMINGS_IN_ALL 122

struct loop;

struct survey {
    struct host_profile profile; // its count of cores is set from the start
    struct buffer remarks;       // as comments of TOML
    int64_t timing_ns;           // the least that one timing takes
    bool allow_plaintext;
};

// Matrix products by batch size: of the cores, or of an accelerator.
bool measure_device(struct survey *survey, struct device *device, struct error *error);
// Memory, the codecs and the cipher.
void measure_host(struct survey *survey);
// Streams between two peers: the rates of one I/O thread, and how many such threads the machine is worth.
bool measure_bytes(struct survey *survey, struct error *error);
// Afterwards: messages, connections, the DHT's handlers and jobs.
bool measure_calls(struct survey *survey, struct error *error);
bool measure_loopback(struct survey *survey, struct error *error);

// Does some work, and gives how many things that was.
typedef double trial_fn(void *context);
// The median of several timings, after one to warm up.
double seconds_per_thing(const struct survey *survey, trial_fn *trial, void *context);
struct real_peer *start_on_loopback(struct loop *loop, bool allow_plaintext, struct error *error);

// Opens the tensor transports (net/transfer/transport.h) that a real machine has.
#pragma once

#include "net/transfer/transport.h"

struct device;

// Where the two ends are, which decides what transports can work.
struct transport_site {
    struct device *device; // this end's device, or NULL
    bool on_one_machine;
    bool on_one_device;
};

// `kind` must not be tcp. Returns NULL and sets the error if the transport cannot run there.
struct tensor_transport *tensor_transport_open(enum tensor_transport_kind kind, const struct transport_site *site,
                                               struct error *error);

// tensor_transport_open calls these two. The GPU transports are in the CUDA module.
struct tensor_transport *shm_transport_open(bool hands_over, struct error *error);
struct tensor_transport *ucx_transport_open(bool on_one_machine, struct error *error);

// An HTTP endpoint, /metrics, in Prometheus's text format.
#pragma once

#include "base/buffer.h"

#include <event2/event.h>

// Set `write`, and zero the rest, before prometheus_open.
struct prometheus {
    void (*write)(struct prometheus *endpoint, struct buffer *text);
    struct evhttp *http;
    unsigned port; // set by prometheus_open
};

bool prometheus_open(struct prometheus *endpoint, struct event_base *events, const char *host, unsigned port,
                     struct error *error);
void prometheus_close(struct prometheus *endpoint);

// Appends one metric. A name that ends in _total is a counter, and any other is a gauge.
void prometheus_add(struct buffer *text, const char *name, const char *help, double value);

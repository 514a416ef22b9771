// The charts of `results report`. Each function takes the records oldest first, and appends the charts that they have
// data for.
#pragma once

#include "base/buffer.h"

#include <jansson.h>

void chart_sweeps(const json_t *records, struct buffer *html);
void chart_latencies(const json_t *records, struct buffer *html);
void chart_rates(const json_t *records, struct buffer *html);
void chart_losses(const json_t *records, struct buffer *html);
void chart_timelines(const json_t *records, struct buffer *html);
void chart_sim_against_real(const json_t *records, struct buffer *html);

// The charts of `results report`. Each function takes the records oldest first, and appends the charts that they have
// data for. A chart is a <figure> with its data as JSON, which results/page/figures.js draws.
#pragma once

#include "base/buffer.h"

#include <jansson.h>

// The page has this many colours.
#define CHART_RUNS_MAX 8

void chart_sweeps(const json_t *records, struct buffer *html);
void chart_latencies(const json_t *records, struct buffer *html);
void chart_rates(const json_t *records, struct buffer *html);
void chart_losses(const json_t *records, struct buffer *html);
void chart_timelines(const json_t *records, struct buffer *html);
void chart_sim_against_real(const json_t *records, struct buffer *html);

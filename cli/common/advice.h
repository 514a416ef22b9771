// The lines that end a run's summary: who suffered, where the time went, and what would help most.
#pragma once

#include <jansson.h>
#include <stdio.h>

void advice_print(const json_t *record, FILE *output);

// Writes a survey's findings as a commented scenario for `sim`. docs/survey.md says which figure becomes which key.
#pragma once

#include "cli/real/survey/findings.h"

// The host group of the averaging workload's last peer.
#define ROOT_HOST_NAME "root"

// The first machine and another must be present, and the sites grouped.
void survey_write_scenario(const struct findings *findings, struct buffer *text);

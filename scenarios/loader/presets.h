// The scenario files of this folder, built into the programs.
#pragma once

struct preset {
    const char *name; // without ".toml"
    const char *text;
};

// Ends with a NULL name.
extern const struct preset PRESETS[];
// Likewise, the hosts of profiles/.
extern const struct preset PROFILES[];

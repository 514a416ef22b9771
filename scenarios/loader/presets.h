// The preset scenarios (scenarios/*.toml) and host profiles, which the build embeds in the programs.
#pragma once

struct preset {
    const char *name; // without ".toml"
    const char *text;
};

// The array ends with an entry whose name is NULL.
extern const struct preset PRESETS[];
// The host profiles of scenarios/profiles/. This array ends in the same way.
extern const struct preset PROFILES[];

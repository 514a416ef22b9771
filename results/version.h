// Apiary's version and git commit. The build generates their definitions.
#pragma once

extern const char APIARY_VERSION[];
// It ends in "-dirty" if the tree had uncommitted changes, and is "unknown" outside a git checkout.
extern const char APIARY_COMMIT[];

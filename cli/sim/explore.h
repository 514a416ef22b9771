// `sim explore`: hunts for protocol bugs under random faults. docs/explore.md describes it.
#pragma once

// Takes the arguments after "explore", and returns the exit status.
int explore_main(char **arguments);

// Makes a failed write to standard output an error of the program, wherever it happens.
#pragma once

// Call this first in main. From then on, the first write to `stdout` that fails is reported at once, with its cause.
void standard_output_watch(void);
// Flushes `stdout`. Returns `status`, or EXIT_FAILED in place of EXIT_DONE if any write has failed.
int standard_output_finish(int status);

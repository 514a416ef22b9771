// Checks the contract of net/world.h: each timer, call, stream and job completes exactly once, and never inside the
// call that started it. The linker routes those calls through this file (see CMakeLists.txt), so programs that do not
// simulate pay nothing for the check.
#pragma once

// Call it before the first peer starts.
void seam_check_begin(void);
// Call it after all peers have stopped. It reports what never completed.
void seam_check_end(void);

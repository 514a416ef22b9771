// Fibers (coroutines): functions that can be suspended and resumed. Only one runs at a time.
#pragma once

struct fiber;

// Resumes the fiber, or with NULL starts `function` on a new one. Returns the fiber if it has yielded, and NULL once
// the function has returned.
struct fiber *fiber_run(struct fiber *fiber, void (*function)(void));
void fiber_yield(void);

// Starting named threads that block all signals.
#pragma once

#include "base/error.h"

#include <pthread.h>

// Starts a thread that takes no signals, so that they reach the event loop.
bool thread_try_start(pthread_t *thread, const char *name, void *(*run)(void *context), void *context,
                      struct error *error);
// Like thread_try_start, but a failure ends the process, as running out of memory does.
void thread_start(pthread_t *thread, const char *name, void *(*run)(void *context), void *context);

// A DNS server on loopback, on a thread of its own. The first label of a name says what it answers:
//
//   both, four, six   127.0.0.1 and ::1, or only the one
//   slow              nothing the first time, and then as `four`
//   long              as `four`, but only over TCP
//   silent            nothing
//   failing           SERVFAIL
//
// Any other name does not exist, and nor does one outside the domain "test".
#pragma once

#include <stdint.h>

// Gives its port, for UDP and TCP.
uint16_t name_server_start(void);
// The names that it was asked for, each with a blank after it. They live until the test ends.
const char *name_server_stop(void);

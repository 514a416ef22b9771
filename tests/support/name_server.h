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

// Returns the server's port, for both UDP and TCP.
uint16_t name_server_start(void);
// Returns the names that were queried, each followed by a space. The text lives until the test ends.
const char *name_server_stop(void);

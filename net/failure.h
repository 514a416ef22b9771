// Error codes: why a call, stream, timer or job did not succeed. Every run counts them.
#pragma once

enum failure {
    FAILURE_NONE,
    FAILURE_TIMEOUT,
    FAILURE_CANCELLED,    // by this peer
    FAILURE_STOPPED,      // this peer is shutting down: start nothing new
    FAILURE_UNREACHABLE,  // no connection could be made
    FAILURE_DISCONNECTED, // the connection broke, or the other side gave the operation up
    FAILURE_UNSUPPORTED,  // the other side has no such handler
    FAILURE_REFUSED,      // its handler answered with an error
    FAILURE_MALFORMED,
    FAILURE_TOO_LARGE,
    FAILURE_COUNT,
};

struct outcome {
    enum failure failure;
    const char *detail; // printable, never NULL, and valid during the callback only
};

// Returns one lower-case word.
const char *failure_name(enum failure failure);
// Returns the failure with a generic sentence as its detail.
struct outcome outcome_of(enum failure failure);

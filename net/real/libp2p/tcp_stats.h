// What the kernel has measured of a TCP connection.
#pragma once

#include "net/world.h"

// Returns zeros until TCP has connected. The round trip includes its mean deviation, so it errs on the long side.
struct link_stats tcp_stats_read(int descriptor);
// Whether two keepalives or retransmissions in a row are unanswered, and nothing has been acknowledged for 2 s.
bool tcp_is_stalled(int descriptor);

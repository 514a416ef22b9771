// Opens and closes the peers' sockets, so that a forked child does not keep them.
//
// A child that never calls exec, such as a DataLoader's worker, would hold its parent's ports and connections open
// after the parent's death. Others would wait for a timeout, and a restart could not listen. So fork closes them in the
// child.
//
// Each socket is non-blocking, and is closed by exec too. A failure sets errno.
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

// These two return a TCP socket, or -1.
int socket_open(int family);
int socket_accept(int listener, struct sockaddr *from, socklen_t *size);
bool socket_open_pair(int ends[2]);
// It takes any descriptor, and leaves errno alone.
void socket_close(int descriptor);

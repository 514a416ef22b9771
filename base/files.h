// Blocking I/O on descriptors, reading and atomically replacing whole files, and creating folders.
#pragma once

#include "base/buffer.h"

#include <sys/types.h>

// Returns false, with errno set, unless all of the bytes were written.
bool write_fully(int descriptor, struct span bytes);
// Appends the bytes of one read() call, and returns that call's result.
ssize_t read_some(int descriptor, struct buffer *buffer);

struct payload;

// Returns NULL on failure.
struct payload *file_read_whole(const char *path, struct error *error);
// Reads no more than `most_bytes`.
struct payload *file_read_start(const char *path, size_t most_bytes, struct error *error);
// Writes the pieces to PATH.partial-PID, flushes that to the disk, and renames it. A device or a pipe is written
// directly.
bool file_replace(const char *path, const struct span *pieces, size_t count, struct error *error);
// Creates the folder and its parents. It is no error if it exists already.
bool folder_create(const char *path, struct error *error);

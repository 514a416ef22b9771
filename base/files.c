#include "base/files.h"

#include "base/memory.h"
#include "base/payload.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

bool write_fully(int descriptor, struct span bytes)
{
    while (bytes.size > 0) {
        ssize_t written = write(descriptor, bytes.data, bytes.size);
        if (written < 0 && errno != EINTR)
            return false;
        bytes = span_from(bytes, written < 0 ? 0 : (size_t)written);
    }
    return true;
}

ssize_t read_some(int descriptor, struct buffer *buffer)
{
    uint8_t bytes[16384];
    ssize_t size = read(descriptor, bytes, sizeof bytes);
    if (size > 0)
        buffer_append(buffer, span_of(bytes, (size_t)size));
    return size;
}

static struct payload *read_contents(int descriptor, size_t most_bytes, const char **fault)
{
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        *fault = "it is not a regular file";
        return NULL;
    }
    size_t size = MIN((size_t)status.st_size, most_bytes), done = 0;
    struct block *block = block_try_allocate(size);
    *fault = "there is no memory for it";
    while (block && done < size) {
        ssize_t got = read(descriptor, block->data + done, size - done);
        if (got == 0 || (got < 0 && errno != EINTR)) {
            *fault = got ? strerror(errno) : "it shrank while it was read";
            block_release(block);
            return NULL;
        }
        done += got < 0 ? 0 : (size_t)got;
    }
    return block ? payload_of_block(block, size) : NULL;
}

struct payload *file_read_whole(const char *path, struct error *error)
{
    return file_read_start(path, SIZE_MAX, error);
}

struct payload *file_read_start(const char *path, size_t most_bytes, struct error *error)
{
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    const char *fault = strerror(errno);
    struct payload *contents = descriptor >= 0 ? read_contents(descriptor, most_bytes, &fault) : NULL;
    if (descriptor >= 0)
        close(descriptor);
    if (!contents)
        error_set(error, "cannot read %s: %s", path, fault);
    return contents;
}

// A rename is durable only once the folder has been flushed too.
static void flush_folder_of(const char *path)
{
    char *copy = duplicate_text(path);
    int descriptor = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) {
        fsync(descriptor);
        close(descriptor);
    }
    free(copy);
}

// A rename would put a file in the place of a device or a pipe, such as /dev/stdout.
static bool write_in_place(const char *path, const struct span *pieces, size_t count, struct error *error)
{
    int descriptor = open(path, O_WRONLY | O_CLOEXEC);
    bool written = descriptor >= 0;
    for (size_t i = 0; written && i < count; i++)
        written = write_fully(descriptor, pieces[i]);
    if (!written)
        error_set(error, "cannot write %s: %s", path, strerror(errno));
    if (descriptor >= 0)
        close(descriptor);
    return written;
}

bool file_replace(const char *path, const struct span *pieces, size_t count, struct error *error)
{
    struct stat status;
    if (stat(path, &status) == 0 && (!S_ISREG(status.st_mode) || strcmp(path, "/dev/stdout") == 0))
        return write_in_place(path, pieces, count, error);
    struct buffer partial = {0};
    buffer_print(&partial, "%s.partial-%d", path, (int)getpid());
    int descriptor = open(buffer_text(&partial), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool written = descriptor >= 0;
    for (size_t i = 0; written && i < count; i++)
        written = write_fully(descriptor, pieces[i]);
    written = written && fsync(descriptor) == 0 && rename(buffer_text(&partial), path) == 0;
    if (written) {
        flush_folder_of(path);
    } else {
        error_set(error, "cannot write %s: %s", path, strerror(errno));
        unlink(buffer_text(&partial));
    }
    if (descriptor >= 0)
        close(descriptor);
    buffer_free(&partial);
    return written;
}

bool folder_create(const char *path, struct error *error)
{
    char *copy = duplicate_text(path);
    for (char *slash = copy; *slash && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(copy, 0777); // if this fails, so does the final mkdir below
    }
    free(copy);
    struct stat status;
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
        return FAIL(error, "cannot create the folder %s: %s", path, strerror(errno));
    return (stat(path, &status) == 0 && S_ISDIR(status.st_mode)) || FAIL(error, "%s is not a folder", path);
}

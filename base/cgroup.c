#include "base/cgroup.h"

#include "base/buffer.h"
#include "base/memory.h"

#include <stdlib.h>

// A node that runs many containers has thousands of mounts.
#define FILE_LIMIT_BYTES (16 * MIB)
#define USUAL_MOUNT_POINT "/sys/fs/cgroup"

struct group {
    const char *folder;
    bool is_version_1, is_ancestor;
};

struct walk {
    const char *root, *controller;
    void (*visit)(const struct group *group, void *context);
    void *context;
};

// Replaces the contents of `text`. A file that cannot be read is empty, and so sets no limit.
static char *read_text(struct buffer *text, const char *folder, const char *name)
{
    struct buffer path = {0};
    struct error ignored;
    buffer_print(&path, "%s/%s", folder, name);
    text->size = 0;
    buffer_read_file(text, buffer_text(&path), FILE_LIMIT_BYTES, &ignored);
    buffer_free(&path);
    return buffer_text(text);
}

static bool list_contains(const char *names, const char *name)
{
    for (size_t length; *names; names += length + (names[length] == ',')) {
        length = strcspn(names, ",");
        if (span_equal(span_of(names, length), span_of_text(name)))
            return true;
    }
    return false;
}

// The lines are "ID:CONTROLLERS:PATH". A controller that no hierarchy of version 1 has belongs to that of version 2,
// whose line names none. Returns NULL if there is neither.
static const char *find_own_path(char *lines, const char *controller, bool *is_version_1)
{
    const char *unified_path = NULL;
    for (char *line; (line = strsep(&lines, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if ((*is_version_1 = line && list_contains(controllers, controller)))
            return line;
        if (line && !*controllers)
            unified_path = line;
    }
    return unified_path;
}

// In mountinfo, blanks and backslashes within a path are three octal digits after a backslash.
static char *unescape(char *path)
{
    char *to = path;
    for (const char *from = path; *from; from++) {
        if (*from == '\\' && strspn(from + 1, "01234567") >= 3) {
            *to++ = (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0'));
            from += 3;
        } else {
            *to++ = *from;
        }
    }
    *to = '\0';
    return path;
}

struct mount {
    const char *top_group, *point, *type, *options;
};

// The line is "ID PARENT DEVICE ROOT POINT OPTIONS [TAG...] - TYPE SOURCE OPTIONS", as proc(5) describes it.
static bool parse_mount(char *line, struct mount *mount)
{
    char *rest = strstr(line, " - "), *words[5];
    if (!rest)
        return false;
    *rest = '\0';
    rest += strlen(" - ");
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (!(words[i] = strsep(&line, " ")))
            return false;
    *mount = (struct mount){unescape(words[3]), unescape(words[4]), strsep(&rest, " ")};
    strsep(&rest, " ");
    mount->options = rest;
    return rest != NULL;
}

// Returns the part of `path` below `top`, such as "" or "/a/b", or NULL if it does not lie there. A path that leads out
// of the process's cgroup namespace starts with "/..".
static const char *path_below(const char *path, const char *top)
{
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    if (strncmp(path, top, length) != 0)
        return NULL;
    path += length;
    if ((*path && *path != '/') || strcmp(path, "/..") == 0 || strncmp(path, "/../", strlen("/../")) == 0)
        return NULL;
    return strcmp(path, "/") == 0 ? "" : path;
}

static void visit_upward(const struct walk *walk, const char *mount_point, const char *below, bool is_version_1)
{
    struct buffer text = {0};
    buffer_print(&text, "%s%s%s", walk->root, mount_point, below);
    char *folder = buffer_text(&text), *below_mount = folder + text.size - strlen(below);
    struct group group = {folder, is_version_1};
    walk->visit(&group, walk->context);
    group.is_ancestor = true;
    for (char *slash; (slash = strrchr(below_mount, '/'));) {
        *slash = '\0';
        walk->visit(&group, walk->context);
    }
    buffer_free(&text);
}

// A container without a cgroup namespace sees its full path, but has only its own part of the hierarchy mounted.
static void walk_groups(const struct walk *walk)
{
    struct buffer groups = {0}, mounts = {0};
    bool is_version_1, is_mounted = false;
    const char *path =
        find_own_path(read_text(&groups, walk->root, "proc/self/cgroup"), walk->controller, &is_version_1);
    char *lines = read_text(&mounts, walk->root, "proc/self/mountinfo");
    for (char *line; path && (line = strsep(&lines, "\n"));) {
        struct mount mount;
        if (!parse_mount(line, &mount) || strcmp(mount.type, is_version_1 ? "cgroup" : "cgroup2") != 0 ||
            (is_version_1 && !list_contains(mount.options, walk->controller)))
            continue;
        is_mounted = true;
        const char *below = path_below(path, mount.top_group);
        if (below)
            visit_upward(walk, mount.point, below, is_version_1);
    }
    // A sandbox may hide /proc and still show its limits.
    if (!is_mounted)
        visit_upward(walk, USUAL_MOUNT_POINT, "", false);
    buffer_free(&groups);
    buffer_free(&mounts);
}

// "max", -1 and an empty text all mean that there is no limit.
static uint64_t parse_limit(const char *text)
{
    return *text >= '0' && *text <= '9' ? strtoull(text, NULL, 10) : UINT64_MAX;
}

// Returns the number on the line that starts with `name`.
static uint64_t find_statistic(const char *lines, const char *name, uint64_t fallback)
{
    for (const char *at = lines; (at = strstr(at, name)); at++)
        if ((at == lines || at[-1] == '\n') && at[strlen(name)] == ' ')
            return strtoull(at + strlen(name), NULL, 10);
    return fallback;
}

static void limit_cores(const struct group *group, void *context)
{
    uint64_t *cores = context;
    struct buffer text = {0};
    const char *line = read_text(&text, group->folder, group->is_version_1 ? "cpu.cfs_quota_us" : "cpu.max");
    uint64_t quota_us = parse_limit(line);
    line = group->is_version_1 ? read_text(&text, group->folder, "cpu.cfs_period_us") : line + strcspn(line, " ");
    uint64_t period_us = strtoull(line, NULL, 10);
    if (quota_us != UINT64_MAX && period_us > 0)
        *cores = MIN(*cores, divide_up(quota_us, period_us));
    buffer_free(&text);
}

uint64_t cgroup_cores(const char *root)
{
    uint64_t cores = UINT64_MAX;
    walk_groups(&(struct walk){root, "cpu", limit_cores, &cores});
    return cores;
}

static void limit_memory(const struct group *group, void *context)
{
    struct cgroup_memory *memory = context;
    struct buffer text = {0};
    bool is_old = group->is_version_1;
    // Before Linux 5.11, a group of version 1 could leave its children out of its limit.
    bool applies = !is_old || !group->is_ancestor || *read_text(&text, group->folder, "memory.use_hierarchy") != '0';
    uint64_t limit_bytes =
        parse_limit(read_text(&text, group->folder, is_old ? "memory.limit_in_bytes" : "memory.max"));
    const char *statistics = read_text(&text, group->folder, "memory.stat");
    // Version 1 also reports the limit of the ancestors that are not mounted.
    uint64_t inherited_bytes = find_statistic(statistics, "hierarchical_memory_limit", UINT64_MAX);
    limit_bytes = MIN(limit_bytes, inherited_bytes);
    uint64_t held_bytes = find_statistic(statistics, is_old ? "total_rss" : "anon", 0) +
                          find_statistic(statistics, is_old ? "total_shmem" : "shmem", 0);
    if (applies && limit_bytes != UINT64_MAX) {
        memory->limit_bytes = MIN(memory->limit_bytes, limit_bytes);
        memory->free_bytes = MIN(memory->free_bytes, limit_bytes - MIN(held_bytes, limit_bytes));
    }
    buffer_free(&text);
}

struct cgroup_memory cgroup_memory(const char *root)
{
    struct cgroup_memory memory = {UINT64_MAX, UINT64_MAX};
    walk_groups(&(struct walk){root, "memory", limit_memory, &memory});
    return memory;
}

#include "base/command_name.h"

#include "base/memory.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static char prefix[64];

static bool begins_with_program(const char *text)
{
    static const char *const PROGRAMS[] = {"sim", "real", "results"};
    size_t length = strcspn(text, " `");
    for (size_t i = 0; i < COUNT_OF(PROGRAMS); i++)
        if (strlen(PROGRAMS[i]) == length && strncmp(text, PROGRAMS[i], length) == 0)
            return true;
    return false;
}

static void read_prefix(void)
{
    const char *name = program_invocation_name, *space = strrchr(name, ' ');
    if (space && begins_with_program(space + 1) && (size_t)(space + 1 - name) < sizeof prefix)
        memcpy(prefix, name, (size_t)(space + 1 - name));
}

const char *command_name_prefix(const char *otherwise)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_prefix);
    return prefix[0] ? prefix : otherwise;
}

static bool follows(const char *text, size_t offset, const char *before)
{
    size_t length = strlen(before);
    return offset >= length && memcmp(text + offset - length, before, length) == 0;
}

static bool begins_command(const char *text, size_t offset)
{
    bool is_indented = follows(text, offset, offset == 2 ? "  " : "\n  ");
    return (is_indented || follows(text, offset, "`") || follows(text, offset, "| ")) &&
           begins_with_program(text + offset);
}

static void put(char *output, size_t size, size_t *length, char character)
{
    if (++*length < size)
        output[*length - 1] = character;
}

size_t command_name_expand(char *output, size_t size, const char *text)
{
    size_t length = 0;
    for (size_t i = 0; text[i]; i++) {
        for (const char *next = begins_command(text, i) ? command_name_prefix("") : ""; *next; next++)
            put(output, size, &length, *next);
        put(output, size, &length, text[i]);
    }
    if (size)
        output[MIN(length, size - 1)] = 0;
    return length;
}

void command_name_printf(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = NEW_ARRAY(char, size);
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);

    size = command_name_expand(NULL, 0, text) + 1;
    char *expanded = NEW_ARRAY(char, size);
    command_name_expand(expanded, size, text);
    fputs(expanded, stdout);
    free(expanded);
    free(text);
}

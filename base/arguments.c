#include "base/arguments.h"

#include "base/text.h"

#include <stdio.h>

static bool is_flag(const char *argument)
{
    return (strncmp(argument, "--", 2) == 0 && argument[2]) || strcmp(argument, "-h") == 0;
}

bool arguments_next(struct arguments *arguments)
{
    if (!*arguments->rest)
        return false;
    const char *typed = arguments->typed = *arguments->rest++;
    arguments->name[0] = '\0';
    arguments->inline_value = NULL;
    if (!is_flag(typed))
        return true;
    typed += strspn(typed, "-");
    size_t length = strcspn(typed, "=");
    snprintf(arguments->name, sizeof arguments->name, "%.*s", (int)length, typed);
    // In a dotted key, a dash may be part of a group's name.
    for (char *letter = arguments->name; *letter && *letter != '.'; letter++)
        *letter = *letter == '-' ? '_' : *letter;
    arguments->inline_value = typed[length] ? typed + length + 1 : NULL;
    return true;
}

bool arguments_is(const struct arguments *arguments, const char *name)
{
    return strcmp(arguments->name, name) == 0;
}

bool arguments_is_help(const struct arguments *arguments)
{
    return arguments_is(arguments, "help") || arguments_is(arguments, "h");
}

bool arguments_has_value(const struct arguments *arguments)
{
    return arguments->inline_value || (*arguments->rest && !is_flag(*arguments->rest));
}

bool arguments_text(struct arguments *arguments, const char **text, struct error *error)
{
    if (!arguments_has_value(arguments))
        return FAIL(error, "--%s needs a value", arguments->name);
    *text = arguments->inline_value ? arguments->inline_value : *arguments->rest++;
    arguments->inline_value = NULL;
    return true;
}

bool arguments_path(struct arguments *arguments, const char **path, struct error *error)
{
    return arguments_text(arguments, path, error) &&
           (**path || FAIL(error, "--%s: the value is empty", arguments->name));
}

bool arguments_quantity(struct arguments *arguments, enum unit unit, double least, double most, double *value,
                        struct error *error)
{
    const char *text;
    if (!arguments_text(arguments, &text, error))
        return false;
    if (!unit_parse(unit, text, value, error))
        return FAIL_WITHIN(error, "--%s", arguments->name);
    return (*value >= least && *value <= most) ||
           FAIL(error, "--%s: %s is not between %s and %s", arguments->name, text, unit_format(unit, least).text,
                unit_format(unit, most).text);
}

bool arguments_switch(const struct arguments *arguments, bool *value, struct error *error)
{
    *value = true;
    return !arguments->inline_value || FAIL(error, "--%s takes no value", arguments->name);
}

bool arguments_reject(const struct arguments *arguments, const char *flags, struct error *error)
{
    if (!arguments->name[0])
        return FAIL(error, "unexpected argument \"%s\"; see --help", arguments->typed);
    struct suggestion suggestion = {.typed = arguments->name};
    for (int i = 0; text_choice_at(flags, i).data; i++)
        suggestion_offer(&suggestion, text_choice_at(flags, i));
    error_set(error, "there is no flag --%s", arguments->name);
    suggestion_append(&suggestion, "--", error);
    return false;
}

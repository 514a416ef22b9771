#include "cli/real/field_flags.h"

#include "base/text_table.h"

bool field_flag_read(const struct field *fields, void *target, struct arguments *arguments, const char *other_flags,
                     struct error *error)
{
    const struct field *field = fields_find(fields, arguments->name);
    const struct field *negated =
        strncmp(arguments->name, "no_", 3) == 0 ? fields_find(fields, arguments->name + 3) : NULL;
    const char *text = "true";
    if (!field && negated && negated->type == FIELD_BOOL)
        return field_parse(negated, "false", target, error);
    if (field && (field->type != FIELD_BOOL || arguments_has_value(arguments)) &&
        !arguments_text(arguments, &text, error))
        return false;
    if (field)
        return field_parse(field, text, target, error) || FAIL_WITHIN(error, "--%s", field->name);
    struct buffer names = {0};
    buffer_print(&names, "%s", other_flags);
    for (field = fields; field->name; field++)
        buffer_print(&names, "|%s", field->name);
    arguments_reject(arguments, buffer_text(&names), error);
    buffer_free(&names);
    return false;
}

void field_flags_print(const struct field *fields)
{
    struct text_table text_table = {.columns = 2};
    for (const struct field *field = fields; field->name; field++) {
        text_table_add(&text_table, "--%s %s", field->name, field->fallback ? field->fallback : "");
        text_table_add(&text_table, "%s", field->help ? field->help : field->choices ? field->choices : "");
    }
    text_table_print(&text_table, stdout, "  ");
}

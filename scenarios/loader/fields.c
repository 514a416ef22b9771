#include "scenarios/loader/fields.h"

#include "base/io_threads.h"
#include "base/text.h"

// Sums of times up to this limit still fit in 64 bits of nanoseconds.
#define MOST_SECONDS 1e8
// A double holds every whole number up to here.
#define MOST_COUNT 9e15

const struct field *fields_find(const struct field *fields, const char *key)
{
    for (; fields->name; fields++)
        if (setting_keys_equal(fields->name, key))
            return fields;
    return NULL;
}

static double most_of(const struct field *field)
{
    if (field->most != 0)
        return field->most;
    if (field->unit == UNIT_FRACTION)
        return 1;
    return field->unit == UNIT_SECONDS ? MOST_SECONDS : field->unit == UNIT_COUNT ? MOST_COUNT : 1e20;
}

static bool parse_number(const struct field *field, const char *text, double *value, struct error *error)
{
    if (field->endless && text_choice_index("never|unlimited|inf", text) >= 0) {
        *value = INFINITY;
        return true;
    }
    if (!unit_parse(field->unit, text, value, error))
        return false;
    if (*value < field->least)
        return FAIL(error, "%s is out of range: the least is %s", text, unit_format(field->unit, field->least).text);
    if (*value > most_of(field))
        return FAIL(error, "%s is out of range: the most is %s%s", text, unit_format(field->unit, most_of(field)).text,
                    field->unit == UNIT_FRACTION ? ", and a fraction is written 0.2 or \"20%\"" : "");
    return true;
}

bool field_parse(const struct field *field, const char *text, void *target, struct error *error)
{
    void *place = (char *)target + field->offset;
    double number;
    int index;
    switch (field->type) {
    case FIELD_QUANTITY:
        return parse_number(field, text, place, error);
    case FIELD_COUNT:
        if (field->is_io_threads)
            return io_threads_parse(text, place, error);
        if (!parse_number(field, text, &number, error))
            return false;
        *(uint64_t *)place = (uint64_t)number;
        return true;
    case FIELD_BOOL:
        index = text_choice_index("false|true|no|yes|off|on|0|1", text);
        *(bool *)place = index % 2 == 1;
        return index >= 0 || FAIL(error, "\"%s\" is neither true nor false", text);
    case FIELD_CHOICE:
        return text_choose(field->choices, text, place, error);
    case FIELD_TEXT:
        *(const char **)place = text;
        return *text || FAIL(error, "the value is empty");
    default:
        return true;
    }
}

void fields_unset(const struct field *fields, void *target)
{
    for (; fields->name; fields++) {
        void *place = (char *)target + fields->offset;
        if (fields->type == FIELD_QUANTITY)
            *(double *)place = NAN;
        else if (fields->type == FIELD_COUNT)
            *(uint64_t *)place = UNSET_COUNT;
    }
}

static bool refuse_key(const struct field *fields, const struct setting *unknown, struct error *error)
{
    struct suggestion suggestion = {.typed = unknown->key};
    for (; fields->name; fields++)
        suggestion_offer(&suggestion, span_of_text(fields->name));
    error_set(error, "%s: unknown key \"%s\"", unknown->origin, unknown->key);
    suggestion_append(&suggestion, "", error);
    return false;
}

bool fields_read(const struct field *fields, const struct setting *table, void *target, struct error *error)
{
    if (!setting_expect(table, SETTING_TABLE, error))
        return false;
    for (const struct field *field = fields; field->name; field++)
        if (field->fallback && !field_parse(field, field->fallback, target, error))
            return false;
    SETTING_EACH (setting, table) {
        const struct field *field = fields_find(fields, setting->key);
        if (!field)
            return refuse_key(fields, setting, error);
        if (setting_find(table, setting->key) != setting)
            return FAIL_AT(setting, error, "this key is given twice, in two spellings");
        if (field->type == FIELD_OTHER)
            continue;
        if (!setting_expect(setting, SETTING_SCALAR, error))
            return false;
        if (!field_parse(field, setting->text, target, error))
            return setting_blame(setting, error);
    }
    return true;
}

double field_number(const struct field *field, const void *target)
{
    const void *place = (const char *)target + field->offset;
    if (field->type == FIELD_QUANTITY)
        return *(const double *)place;
    if (field->type == FIELD_BOOL)
        return *(const bool *)place;
    return field->type == FIELD_COUNT && *(const uint64_t *)place != UNSET_COUNT ? (double)*(const uint64_t *)place
                                                                                 : NAN;
}

struct span field_text(const struct field *field, const void *target)
{
    const void *place = (const char *)target + field->offset;
    if (field->is_io_threads && *(const uint64_t *)place == IO_THREADS_AUTO)
        return span_of_text("auto");
    if (field->type == FIELD_CHOICE)
        return text_choice_at(field->choices, *(const int *)place);
    return field->type == FIELD_TEXT && *(const char *const *)place ? span_of_text(*(const char *const *)place)
                                                                    : (struct span){0};
}

void toml_write_text(struct buffer *text, struct span value)
{
    buffer_append_byte(text, '"');
    for (size_t i = 0; i < value.size; i++) {
        if (value.data[i] < ' ' || value.data[i] == '"' || value.data[i] == '\\' || value.data[i] == 0x7f)
            buffer_print(text, "\\u%04x", value.data[i]);
        else
            buffer_append_byte(text, value.data[i]);
    }
    buffer_append_byte(text, '"');
}

void fields_write(const struct field *fields, const void *target, const char *separator, struct buffer *text)
{
    for (const struct field *field = fields; field->name; field++) {
        double number = field_number(field, target);
        struct span words = field_text(field, target);
        if (isnan(number) && !words.data)
            continue;
        buffer_print(text, "%s = ", field->name);
        if (words.data)
            toml_write_text(text, words);
        else if (field->type == FIELD_BOOL)
            buffer_print(text, "%s", number != 0 ? "true" : "false");
        else if (isinf(number))
            buffer_print(text, "\"%s\"", field->unit == UNIT_SECONDS ? "never" : "unlimited");
        else
            buffer_print(text, "%s", format_exactly(number).text);
        buffer_print(text, "%s", separator);
    }
}

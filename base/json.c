#include "base/json.h"

#include "base/memory.h"
#include "base/units.h"

#include <math.h>
#include <stdlib.h>

json_t *json_text(const char *text)
{
    if (!text)
        return json_null();
    json_t *string = json_string(text);
    if (string)
        return string;
    char *ascii = duplicate_text(text);
    for (char *next = ascii; *next; next++)
        if ((unsigned char)*next >= 0x80)
            *next = '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

json_t *json_plain_number(double value)
{
    if (!isfinite(value))
        return json_null();
    return value == floor(value) && fabs(value) <= 0x1p53 ? json_integer((json_int_t)value) : json_real(value);
}

const char *json_text_at(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static int append_dumped(const char *bytes, size_t size, void *text)
{
    buffer_append(text, span_of(bytes, size));
    return 0;
}

void json_append(struct buffer *text, const json_t *value)
{
    const char *key, *separator = "";
    size_t index;
    json_t *element;
    if (json_is_real(value)) {
        const struct short_text digits = format_exactly(json_real_value(value));
        buffer_print(text, "%s%s", digits.text, strpbrk(digits.text, ".e") ? "" : ".0");
    } else if (json_is_object(value)) {
        buffer_append_byte(text, '{');
        json_object_foreach ((json_t *)value, key, element) {
            json_t *name = json_string(key);
            buffer_print(text, "%s", separator);
            json_append(text, name);
            buffer_print(text, ": ");
            json_append(text, element);
            json_decref(name);
            separator = ", ";
        }
        buffer_append_byte(text, '}');
    } else if (json_is_array(value)) {
        buffer_append_byte(text, '[');
        json_array_foreach (value, index, element) {
            buffer_print(text, "%s", index ? ", " : "");
            json_append(text, element);
        }
        buffer_append_byte(text, ']');
    } else {
        json_dump_callback(value, append_dumped, text, JSON_ENCODE_ANY);
    }
}

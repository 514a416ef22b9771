#include "results/swept.h"

#include "base/json.h"
#include "base/units.h"
#include "results/cells.h"
#include "results/key_names.h"

#include <string.h>

static json_t *value_of(const json_t *record, const char *name)
{
    json_t *parameter = json_object_get(json_object_get(record, "params"), name);
    return parameter ? parameter : json_object_get(record, name);
}

json_t *swept_settings(const json_t *record)
{
    json_t *settings = json_object();
    struct arena arena = {0};
    char *rest = json_text_at(record, "swept") ? arena_print(&arena, "%s", json_text_at(record, "swept")) : NULL;
    for (const char *key; (key = strsep(&rest, ","));) {
        // Earlier versions recorded a key as the user had typed it.
        const char *name = value_of(record, key) ? key : key_recorded_name(&arena, key);
        json_object_set(settings, name, value_of(record, name) ? value_of(record, name) : json_null());
    }
    arena_free(&arena);
    return settings;
}

void swept_describe(struct buffer *text, const json_t *record, const char *key, const json_t *value)
{
    const char *unit = json_text_at(json_object_get(record, "units"), key);
    if (json_is_number(value) && unit && *unit)
        buffer_print(text, "%s", unit_format(unit_named(unit), json_number_value(value)).text);
    else
        cell_append(text, value);
}

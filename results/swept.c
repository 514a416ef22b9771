#include "results/swept.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/units.h"
#include "results/cells.h"

#include <stdlib.h>

// Earlier versions recorded a key as the user had typed it.
static const char *recorded_name(const json_t *record, char *key)
{
    if (json_object_get(json_object_get(record, "params"), key))
        return key;
    for (char *dash = key; (dash = strchr(dash, '-'));)
        *dash = '_';
    return strcmp(key, "random_seed") == 0 ? "seed" : key;
}

json_t *swept_settings(const json_t *record)
{
    json_t *settings = json_object();
    char *keys = json_text_at(record, "swept") ? duplicate_text(json_text_at(record, "swept")) : NULL, *rest = keys;
    for (char *key; (key = strsep(&rest, ","));) {
        const char *name = recorded_name(record, key);
        json_t *value = json_object_get(json_object_get(record, "params"), name);
        value = value ? value : json_object_get(record, name);
        json_object_set(settings, name, value ? value : json_null());
    }
    free(keys);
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

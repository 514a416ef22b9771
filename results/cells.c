#include "results/cells.h"

#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>

void cell_append(struct buffer *text, const json_t *value)
{
    if (json_is_string(value))
        buffer_print(text, "%s", json_string_value(value));
    else if (value && !json_is_null(value))
        json_append(text, value);
}

void cell_add_to_table(struct text_table *text_table, const json_t *value)
{
    struct buffer text = {0};
    cell_append(&text, value);
    char *safe = allocate(text.size + 1);
    text_sanitize(safe, text.size + 1, buffer_span(&text));
    text_table_add(text_table, "%s", safe);
    free(safe);
    buffer_free(&text);
}

void cell_print_csv(const json_t *value, bool is_first)
{
    struct buffer buffer = {0};
    if (json_is_string(value) && strcspn(json_string_value(value), "=+-@\t\r") == 0 && json_string_length(value) > 0)
        buffer_append_byte(&buffer, '\'');
    cell_append(&buffer, value);
    const char *text = buffer_text(&buffer), *quote = strpbrk(text, ",;\"\r\n\t") ? "\"" : "";
    printf("%s%s", is_first ? "" : ",", quote);
    for (; *text; text++) {
        if (*text == '"')
            putchar('"');
        putchar(*text);
    }
    fputs(quote, stdout);
    buffer_free(&buffer);
}

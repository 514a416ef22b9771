#include "results/html.h"

#include "base/json.h"

#include <string.h>

static void append_escaped(struct buffer *html, const char *text, const char *specials, bool is_json)
{
    for (; *text; text++) {
        if (strchr(specials, *text))
            buffer_print(html, is_json ? "\\u%04x" : "&#%d;", *text);
        else
            buffer_append_byte(html, (uint8_t)*text);
    }
}

void html_append_text(struct buffer *html, const char *text)
{
    append_escaped(html, text, "<>&\"'", false);
}

void html_append_data(struct buffer *html, json_t *value)
{
    struct buffer text = {0};
    json_append(&text, value);
    buffer_print(html, "<script type=application/json>");
    // Only "</script" and "<!--" mean anything within a script, and JSON has a "<" only within its strings.
    append_escaped(html, buffer_text(&text), "<", true);
    buffer_print(html, "</script>");
    buffer_free(&text);
    json_decref(value);
}

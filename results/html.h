// Puts users' text and data into an HTML page, so that neither can become markup.
#pragma once

#include "base/buffer.h"

#include <jansson.h>

void html_append_text(struct buffer *html, const char *text);
// Appends a <script> element that holds the value as JSON and is never executed. Takes ownership of the value.
void html_append_data(struct buffer *html, json_t *value);

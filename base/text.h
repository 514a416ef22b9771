// Small helpers for text that people typed or will read.
#pragma once

#include "base/buffer.h"

// Returns the position of `word` among "one|two|three", in any letter case, or -1.
int text_choice_index(const char *choices, const char *word);
struct span text_choice_at(const char *choices, int index);

// Returns the length in bytes of the whitespace character that starts the text, no-break spaces included; else 0.
size_t text_blank_length(const char *text);
// Trims in place.
char *text_trim(char *text);
// Returns the width on a terminal, at one column per code point.
size_t text_width(const char *text);
// Copies untrusted text, with '?' for each byte that is not printable ASCII, so that it is safe to print.
void text_sanitize(char *destination, size_t capacity, struct span text);
// Converts a file's contents to UTF-8 without a byte-order mark. It also reads the UTF-16 that Windows tools write.
void text_decode_file(struct buffer *contents);
// Appends the word, in quotes if a shell would otherwise read it as something else.
void text_append_shell_word(struct buffer *command, const char *word);

// Finds the valid name nearest to a mistyped one. Initialize it with {.typed = ...}; the names must outlive it.
struct suggestion {
    const char *typed;
    struct span best;
    size_t distance;
};

void suggestion_offer(struct suggestion *suggestion, struct span name);
// Appends `; did you mean "<prefix><name>"?` if a name that was offered is near.
void suggestion_append(const struct suggestion *suggestion, const char *prefix, struct error *error);
// Like text_choice_index, with an error that lists the choices and names the nearest.
bool text_choose(const char *choices, const char *word, int *index, struct error *error);

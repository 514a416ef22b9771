#include "base/text.h"

#include "base/memory.h"

#include <ctype.h>
#include <strings.h>

#define LONGEST_COMPARED 64

struct span text_choice_at(const char *choices, int index)
{
    for (; index > 0 && choices; index--) {
        choices = strchr(choices, '|');
        choices = choices ? choices + 1 : NULL;
    }
    return span_of(choices, choices ? strcspn(choices, "|") : 0);
}

int text_choice_index(const char *choices, const char *word)
{
    struct span choice;
    for (int i = 0; (choice = text_choice_at(choices, i)).data; i++)
        if (choice.size == strlen(word) && strncasecmp((const char *)choice.data, word, choice.size) == 0)
            return i;
    return -1;
}

size_t text_blank_length(const char *text)
{
    static const char *const BLANKS[] = {" ", "\t", "\r", "\n", "\u00a0", "\u202f", "\u2009"};
    for (size_t i = 0; i < COUNT_OF(BLANKS); i++)
        if (strncmp(text, BLANKS[i], strlen(BLANKS[i])) == 0)
            return strlen(BLANKS[i]);
    return 0;
}

char *text_trim(char *text)
{
    while (text_blank_length(text))
        text += text_blank_length(text);
    char *end = text;
    for (char *next = text; *next;) {
        size_t blank = text_blank_length(next);
        next += blank ? blank : 1;
        end = blank ? end : next;
    }
    *end = '\0';
    return text;
}

size_t text_width(const char *text)
{
    size_t width = 0;
    for (; *text; text++)
        width += ((unsigned char)*text & 0xc0) != 0x80;
    return width;
}

void text_sanitize(char *destination, size_t capacity, struct span text)
{
    size_t length = MIN(text.size, capacity - 1);
    for (size_t i = 0; i < length; i++)
        destination[i] = (char)(text.data[i] >= ' ' && text.data[i] < 0x7f ? text.data[i] : '?');
    destination[length] = '\0';
}

static void append_utf8(struct buffer *text, uint32_t code_point)
{
    static const uint8_t LEADS[] = {0, 0xc0, 0xe0, 0xf0};
    int continuations = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    buffer_append_byte(text, (uint8_t)(LEADS[continuations] | code_point >> (6 * continuations)));
    while (continuations-- > 0)
        buffer_append_byte(text, (uint8_t)(0x80 | (code_point >> (6 * continuations) & 0x3f)));
}

void text_decode_file(struct buffer *contents)
{
    const uint8_t *bytes = contents->data;
    if (contents->size >= 3 && memcmp(bytes, "\xef\xbb\xbf", 3) == 0) {
        buffer_drop_front(contents, 3);
        return;
    }
    if (contents->size < 2 || (memcmp(bytes, "\xff\xfe", 2) != 0 && memcmp(bytes, "\xfe\xff", 2) != 0))
        return;
    size_t high = bytes[0] == 0xff;
    struct buffer text = {0};
    uint32_t surrogate = 0;
    for (size_t i = 2; i + 1 < contents->size; i += 2) {
        uint32_t unit = (uint32_t)bytes[i + high] << 8 | bytes[i + 1 - high];
        if ((unit & 0xfc00) == 0xd800)
            surrogate = unit & 0x3ff;
        else
            append_utf8(&text, (unit & 0xfc00) == 0xdc00 ? 0x10000 + (surrogate << 10 | (unit & 0x3ff)) : unit);
    }
    buffer_free(contents);
    *contents = text;
}

// Two neighbouring letters that are swapped count as one mistake.
static size_t edit_distance(struct span a, struct span b)
{
    size_t rows[3][LONGEST_COMPARED + 1];
    size_t row_count = MIN(a.size, LONGEST_COMPARED), columns = MIN(b.size, LONGEST_COMPARED);
    for (size_t j = 0; j <= columns; j++)
        rows[0][j] = j;
    for (size_t i = 1; i <= row_count; i++) {
        size_t *row = rows[i % 3], *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        row[0] = i;
        for (size_t j = 1; j <= columns; j++) {
            size_t replaced = above[j - 1] + (tolower(a.data[i - 1]) != tolower(b.data[j - 1]));
            row[j] = MIN(replaced, MIN(row[j - 1], above[j]) + 1);
            if (i > 1 && j > 1 && a.data[i - 1] == b.data[j - 2] && a.data[i - 2] == b.data[j - 1])
                row[j] = MIN(row[j], two_above[j - 2] + 1);
        }
    }
    return rows[row_count % 3][columns];
}

static bool contains(struct span whole, struct span part)
{
    return part.size >= 3 && memmem(whole.data, whole.size, part.data, part.size);
}

void suggestion_offer(struct suggestion *suggestion, struct span name)
{
    struct span typed = span_of_text(suggestion->typed);
    size_t edits = edit_distance(typed, name);
    // A name in which more than about a third would have to change is another word, and would mislead.
    bool begins_alike = typed.size && name.size && tolower(typed.data[0]) == tolower(name.data[0]);
    if (3 * edits > MAX(typed.size, name.size) + begins_alike && !contains(name, typed) && !contains(typed, name))
        return;
    // "peers" is nearer to "num_peers" than to any short name.
    size_t distance = contains(name, typed) ? edits : 4 * edits;
    if (!suggestion->best.data || distance < suggestion->distance) {
        suggestion->best = name;
        suggestion->distance = distance;
    }
}

void suggestion_append(const struct suggestion *suggestion, const char *prefix, struct error *error)
{
    if (suggestion->best.data)
        error_append(error, "; did you mean \"%s%.*s\"?", prefix, (int)suggestion->best.size, suggestion->best.data);
}

bool text_choose(const char *choices, const char *word, int *index, struct error *error)
{
    *index = text_choice_index(choices, word);
    if (*index >= 0)
        return true;
    struct suggestion suggestion = {.typed = word};
    struct span choice;
    error_set(error, "\"%s\" is not one of", word);
    for (int i = 0; (choice = text_choice_at(choices, i)).data; i++) {
        error_append(error, "%s %.*s", i ? "," : "", (int)choice.size, choice.data);
        suggestion_offer(&suggestion, choice);
    }
    suggestion_append(&suggestion, "", error);
    return false;
}

void text_append_shell_word(struct buffer *command, const char *word)
{
    static const char PLAIN[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
    if (*word && !word[strspn(word, PLAIN)]) {
        buffer_print(command, "%s", word);
        return;
    }
    buffer_append_byte(command, '\'');
    for (; *word; word++)
        buffer_append(command, *word == '\'' ? span_of_text("'\\''") : span_of(word, 1));
    buffer_append_byte(command, '\'');
}

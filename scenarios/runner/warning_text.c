#include "scenarios/runner/warning_text.h"

#define BASE58 "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
#define ID_LEAST_LETTERS 40
// The first letters of all ids are alike, so the last ones stand for a peer that is gone or in another process.
#define ID_KEPT_LETTERS 6
#define WARNING_MAX_BYTES 240

static void append_word(const struct run *run, struct span word, struct buffer *text)
{
    struct peer_id id;
    if (word.size < ID_LEAST_LETTERS || !peer_id_from_text(&id, word)) {
        buffer_append(text, word);
        return;
    }
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++) {
        if (run->peers[peer].world && peer_id_equal(&run->peers[peer].world->self, &id)) {
            bool follows_noun =
                text->size >= strlen("peer ") && strcmp(buffer_text(text) + text->size - strlen("peer "), "peer ") == 0;
            buffer_print(text, "%s%u", follows_noun ? "" : "peer ", peer);
            return;
        }
    }
    buffer_print(text, "...%.*s", ID_KEPT_LETTERS, word.data + word.size - ID_KEPT_LETTERS);
}

// A failure lists its causes with semicolons between them, and the first says the most.
static void drop_late_clauses(struct buffer *text)
{
    const char *start = buffer_text(text), *cut = NULL;
    size_t dropped = 0;
    for (const char *next = strstr(start, "; "); next; next = strstr(next + 1, "; ")) {
        bool fits = !cut || next - start <= WARNING_MAX_BYTES;
        cut = fits ? next : cut;
        dropped = fits ? 1 : dropped + 1;
    }
    if (!cut)
        return;
    text->size = (size_t)(cut - start);
    buffer_print(text, "; and %zu more", dropped);
}

void warning_shorten(const struct run *run, const char *line, struct buffer *text)
{
    while (*line) {
        size_t length = MAX(strspn(line, BASE58), 1);
        append_word(run, span_of(line, length), text);
        line += length;
    }
    if (text->size > WARNING_MAX_BYTES)
        drop_late_clauses(text);
}

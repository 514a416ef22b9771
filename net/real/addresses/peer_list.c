#include "net/real/addresses/peer_list.h"

#include "base/text.h"

#include <stdlib.h>

#define FILE_MAX_BYTES (64 * MIB)
// These accept a list that was pasted from a spreadsheet, from JSON or from Python.
#define SEPARATORS " \t,;\"'[]\xc2\xa0"

static int by_bytes(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct peer_id));
}

static bool add_line(struct peer_list *list, char *line, struct error *error)
{
    line[strcspn(line, "#")] = '\0';
    for (const char *word; (word = strsep(&line, SEPARATORS));) {
        if (!*word || strcmp(word, "ready") == 0) // a peer prints this word before its addresses
            continue;
        const char *id = *word == '/' ? strrchr(word, '/') + 1 : word;
        if (!peer_id_from_text(ARRAY_APPEND(list->ids), span_of_text(id))) {
            char printable[80];
            text_sanitize(printable, sizeof printable, span_of_text(word));
            return FAIL(error, "\"%s\" is neither a peer id nor an address that ends in /p2p/ID; a remark goes after #",
                        printable);
        }
    }
    return true;
}

bool peer_list_parse(struct peer_list *list, const char *name, const char *text, struct error *error)
{
    bool parsed = true;
    for (unsigned number = 1; parsed && *text; number++) {
        size_t length = strcspn(text, "\r\n");
        char *line = duplicate(text, length + 1);
        line[length] = '\0';
        parsed = add_line(list, line, error) || FAIL_WITHIN(error, "%s:%u", name, number);
        free(line);
        text += length;
        text += strncmp(text, "\r\n", 2) == 0 ? 2 : *text != '\0';
    }
    if (!parsed || list->ids.count == 0)
        return parsed && FAIL(error, "%s lists no peer, so nobody could connect", name);
    qsort(list->ids.items, list->ids.count, sizeof *list->ids.items, by_bytes);
    return true;
}

bool peer_list_read(struct peer_list *list, const char *path, struct error *error)
{
    struct buffer contents = {0};
    bool read = buffer_read_file(&contents, path, FILE_MAX_BYTES, error);
    if (read)
        text_decode_file(&contents);
    read = read && peer_list_parse(list, path, buffer_text(&contents), error);
    buffer_free(&contents);
    return read;
}

bool peer_list_has(const struct peer_list *list, const struct peer_id *id)
{
    return list->ids.count && bsearch(id, list->ids.items, list->ids.count, sizeof *id, by_bytes);
}

void peer_list_free(struct peer_list *list)
{
    free(list->ids.items);
    *list = (struct peer_list){0};
}

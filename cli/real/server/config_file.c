#include "cli/real/server/config_file.h"

#include "base/log.h"
#include "base/text.h"

#include <stdlib.h>
#include <yaml.h>

#define CONFIG_MAX_BYTES MIB

static bool is_bare_word(const yaml_node_t *node, const char *words)
{
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           text_choice_index(words, (const char *)node->data.scalar.value) >= 0;
}

static bool add_entry(struct config_file *config, yaml_document_t *document, const yaml_node_pair_t *pair,
                      const char *path)
{
    const yaml_node_t *key = yaml_document_get_node(document, pair->key),
                      *value = yaml_document_get_node(document, pair->value);
    if (key->type != YAML_SCALAR_NODE)
        return false;
    // For these flags "none" is a real choice, and does not mean "unset".
    if (is_bare_word(value, "false|no|off|null|none|~") &&
        !(is_bare_word(value, "none") && is_bare_word(key, "optimizer|scheduler|compression|security")))
        return true;
    // A template leaves a value empty where its variable is unset. These flags say themselves what follows from that.
    if (value->type == YAML_SCALAR_NODE && value->data.scalar.length == 0 &&
        text_choice_index("initial_peers|allow_peers", (const char *)key->data.scalar.value) < 0) {
        log_warning("%s:%zu: %s is empty, so it keeps its default", path, key->start_mark.line + 1,
                    key->data.scalar.value);
        return true;
    }
    bool is_list = value->type == YAML_SEQUENCE_NODE;
    const yaml_node_item_t *items = is_list ? value->data.sequence.items.start : &pair->value;
    size_t count = is_list ? (size_t)(value->data.sequence.items.top - items) : !is_bare_word(value, "true|yes|on");
    char **words = ARENA_ARRAY(&config->arena, char *, count + 2);
    words[0] = arena_print(&config->arena, "--%s", key->data.scalar.value);
    for (size_t i = 0; i < count; i++) {
        const yaml_node_t *item = yaml_document_get_node(document, items[i]);
        if (item->type != YAML_SCALAR_NODE)
            return false;
        words[i + 1] = arena_print(&config->arena, "%s", item->data.scalar.value);
    }
    if (!is_list || count > 0)
        *ARRAY_APPEND(config->entries) = (struct config_entry){words, (unsigned)key->start_mark.line + 1};
    return true;
}

static bool add_entries(struct config_file *config, yaml_document_t *document, const char *path, struct error *error)
{
    const yaml_node_t *root = yaml_document_get_root_node(document);
    if (!root)
        return true;
    if (root->type != YAML_MAPPING_NODE)
        return FAIL(error, "%s: expected lines such as \"num_experts: 4\"", path);
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start; pair < root->data.mapping.pairs.top; pair++)
        if (!add_entry(config, document, pair, path))
            return FAIL(error, "%s:%zu: a key takes a value or a list of values", path,
                        yaml_document_get_node(document, pair->key)->start_mark.line + 1);
    return true;
}

bool config_file_read(struct config_file *config, const char *path, struct error *error)
{
    struct buffer text = {0};
    yaml_parser_t parser;
    yaml_document_t document;
    *config = (struct config_file){0};
    bool read = buffer_read_file(&text, path, CONFIG_MAX_BYTES, error);
    text_decode_file(&text);
    if (!yaml_parser_initialize(&parser))
        out_of_memory(sizeof parser);
    yaml_parser_set_input_string(&parser, (const uint8_t *)buffer_text(&text), text.size);
    if (read && !yaml_parser_load(&parser, &document)) {
        read = FAIL(error, "%s:%zu: not valid YAML: %s", path, parser.problem_mark.line + 1, parser.problem);
    } else if (read) {
        read = add_entries(config, &document, path, error);
        yaml_document_delete(&document);
    }
    yaml_parser_delete(&parser);
    buffer_free(&text);
    return read;
}

void config_file_free(struct config_file *config)
{
    free(config->entries.items);
    arena_free(&config->arena);
}

// `results query`: runs the user's own SQL, read-only.
#include "base/json.h"
#include "base/log.h"
#include "results/cells.h"
#include "results/commands.h"
#include "results/record.h"

#include <strings.h>

static int authorize(void *context, int action, const char *first, const char *second, const char *schema,
                     const char *view)
{
    (void)context;
    (void)second;
    (void)schema;
    (void)view;
    if (action == SQLITE_PRAGMA)
        return strncasecmp(first, "table_", strlen("table_")) == 0 ||
                       strncasecmp(first, "index_", strlen("index_")) == 0 ||
                       (!second && strcasecmp(first, "user_version") == 0) || strcasecmp(first, "integrity_check") == 0
                   ? SQLITE_OK
                   : SQLITE_DENY;
    return action == SQLITE_ATTACH || action == SQLITE_TRANSACTION || action == SQLITE_SAVEPOINT ? SQLITE_DENY
                                                                                                 : SQLITE_OK;
}

// Outputs the header if `is_header`, and otherwise the statement's current row.
static void put_row(const struct invocation *invocation, sqlite3_stmt *statement, bool is_header,
                    struct text_table *text_table)
{
    json_t *row = json_object();
    for (int column = 0; column < (int)text_table->columns; column++) {
        const char *name = sqlite3_column_name(statement, column);
        json_t *value = is_header ? json_text(name) : statement_column(statement, column);
        if (invocation->csv)
            cell_print_csv(value, column == 0);
        else if (!invocation->json)
            cell_add_to_table(text_table, value);
        json_object_set_new(row, name, value);
    }
    if (invocation->csv)
        putchar('\n');
    else if (invocation->json && !is_header)
        record_print_json(row);
    json_decref(row);
}

static bool print_rows(const struct invocation *invocation, sqlite3_stmt *statement)
{
    struct text_table text_table = {.columns = (size_t)sqlite3_column_count(statement)};
    int code;
    put_row(invocation, statement, true, &text_table);
    while ((code = sqlite3_step(statement)) == SQLITE_ROW)
        put_row(invocation, statement, false, &text_table);
    text_table_print(&text_table, stdout, "");
    return code == SQLITE_DONE;
}

int results_query(const struct invocation *invocation)
{
    sqlite3 *database = invocation->database;
    struct error error;
    bool answered = true;
    sqlite3_set_authorizer(database, authorize, NULL);
    for (const char *rest = invocation->operands.items[0]; answered && *rest;) {
        sqlite3_stmt *statement;
        int code = sqlite3_prepare_v2(database, rest, -1, &statement, &rest);
        if (code == SQLITE_AUTH ||
            (statement && (!sqlite3_stmt_readonly(statement) || sqlite3_column_count(statement) == 0)))
            answered = FAIL(&error, "`results query` is read-only, and that statement does more than read");
        else if (code != SQLITE_OK || (statement && !print_rows(invocation, statement)))
            answered = database_fail(database, &error);
        sqlite3_finalize(statement);
    }
    return answered ? EXIT_DONE : log_exit(EXIT_BAD_INPUT, &error);
}

// The protocols' handling of requests and replies, in the midst of their work. The first byte chooses a play and the
// role that this peer has in it, and the rest is what its partner does.
#include "net/moe/messages.h"
#include "net/averaging/averager.h"
#include "net/dht/signature.h"
#include "net/moe/directory.h"
#include "net/moe/mixture.h"
#include "net/moe/server.h"
#include "net/transfer/transfer.h"
#include "net/wire/fields.h"
#include "net/wire/pack_json.h"
#include "tests/fuzz/puppet.h"

#define REFERENCE_HANDLER "Play.rpc_reference"
#define WIDTH 4
#define ROWS 2
#define SECOND_ACT_NS (100 * NS_PER_MS)
#define PLAY_S 1.0

struct player {
    struct puppet puppet;
    struct world *world;
    const struct play *play;
    enum codec codec;
    struct signature_validator signatures;
    const struct dht_validator *validators[1];
    struct dht *dht;
    struct expert_server *server;
    struct mixture *mixture;
    struct averager *averager;
    struct transfer_node *transfers;
    struct region_pool *pool;
    struct tensor_list tensors;
    struct moe_sender sender;
    size_t pending;  // operations that have yet to complete
    bool has_worked; // the play has come to its good end
};

struct play {
    void (*first_act)(struct player *player); // once it has joined
    void (*second_act)(struct player *player);
};

static const float VALUES[ROWS * WIDTH] = {1, -2, 3, 0.5F, 0, 7, -1, 2};

static struct player *begin(struct player *player)
{
    player->pending++;
    return player;
}

static struct player *end(void *context)
{
    struct player *player = context;
    REQUIRE(player->pending-- > 0);
    return player;
}

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    end(context);
    for (size_t i = 0; i < count; i++)
        REQUIRE(dht_verdict_text(verdicts[i]));
}

static void store_records(struct player *player)
{
    double expiration_s = world_unix_time_s(player->world) + 6 + player->puppet.role;
    const char *subkey = player->puppet.role ? "\xc4\x13[owner:ssh-rsa AAA]" : "\xa1x";
    struct dht_record records[] = {
        {dht_id_of_text("plain"), .value = span_of_text("\x82\xa1k\x92\x01\xc0\x02\xd4\x40\x90"), expiration_s},
        {dht_id_of_text("dictionary"), span_of_text("\x07"), span_of_text("\xc3"), expiration_s},
        {dht_id_of_text("dictionary"), span_of_text(subkey), span_of_text("\x01[signature:AAAA]"), expiration_s},
    };
    dht_store(player->dht, records, COUNT_OF(records), on_stored, begin(player));
}

static void on_found(void *context, const struct dht_value *values, size_t count)
{
    struct player *player = end(context);
    player->has_worked = values[0].entries.count == 1 && values[1].entries.count > 1;
    for (const struct dht_value *value = values; value < values + count; value++) {
        for (size_t i = 0; i < value->entries.count; i++) {
            REQUIRE(dht_value_at(value, i).expiration_s >= world_unix_time_s(player->world));
            json_decref(unpack_to_json(dht_value_at(value, i).value));
        }
    }
}

static void get_records(struct player *player)
{
    struct dht_id keys[] = {dht_id_of_text("plain"), dht_id_of_text("dictionary"), dht_id_of_text("absent")};
    dht_get(player->dht, keys, COUNT_OF(keys), true, on_found, begin(player));
}

static const char *const UIDS[] = {"e.0.0", "e.1.1"};

static void on_serving(void *context, const char *error)
{
    struct player *player = end(context);
    player->has_worked = !error;
    experts_declare(player->dht, UIDS, COUNT_OF(UIDS), &player->world->self, world_unix_time_s(player->world) + 60,
                    on_stored, begin(player));
}

static void serve_experts(struct player *player)
{
    struct expert_server_options options = {
        UIDS, COUNT_OF(UIDS), {EXPERT_FFN, WIDTH, .optimizer.kind = OPTIMIZER_ADAM, .input_codec = player->codec}, 8};
    if (player->puppet.role == 0)
        player->server = expert_server_start(player->world, &options, on_serving, begin(player));
}

static void on_backward(void *context, const float *rows, const char *error)
{
    REQUIRE(!rows != !error);
    end(context)->has_worked = !error;
}

static void on_forward(void *context, const float *rows, const char *error)
{
    struct player *player = end(context);
    REQUIRE(!rows != !error);
    if (rows)
        mixture_backward(player->mixture, VALUES, 0, on_backward, begin(player));
}

static void on_stream_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    end(context);
}

static void on_info(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    on_stream_closed(context, outcome);
}

static void on_experts_found(void *context, const struct peer_id *servers, size_t count)
{
    end(context);
    REQUIRE(count == COUNT_OF(UIDS) && servers[0].size <= PEER_ID_MAX_BYTES);
}

static void call_experts(struct player *player)
{
    static const struct stream_events EVENTS = {.closed = on_stream_closed};
    if (player->puppet.role == 0)
        return;
    struct mixture_options options = {"e", {{2, {2, 2}}, WIDTH}, 2, 1, 1, NS_PER_S, NS_PER_S, player->codec};
    player->mixture = mixture_create(player->dht, &options);
    mixture_forward(player->mixture, VALUES, ROWS, true, on_forward, begin(player));
    experts_find(player->dht, UIDS, COUNT_OF(UIDS), on_experts_found, begin(player));
    world_call(player->world,
               &(struct call){&player->puppet.partner, MOE_INFO, moe_write(UIDS[0], &(struct tensor_list){.count = 0}),
                              NS_PER_S, .done = on_info, .context = begin(player)});
    // A client streams only what is too large to fuzz, so this is done by hand.
    player->sender = (struct moe_sender){UIDS[0], &player->tensors};
    moe_sender_pump(&player->sender, player->world,
                    world_open(player->world, &player->puppet.partner, MOE_FORWARD_STREAM,
                               &(struct stream_reader){&EVENTS, begin(player), MIB, NS_PER_S}));
}

static void create_averager(struct player *player)
{
    struct averager_options options = averager_default_options("a");
    options.target_group_size = 2;
    options.part_bytes = 8;
    options.codec = options.state_codec = player->codec;
    options.bandwidth = 1 + player->puppet.role;
    player->averager = averager_create(player->dht, &options, player->tensors.items, 1);
    averager_share_state(player->averager);
}

static void on_downloaded(void *context, const char *error)
{
    end(context)->has_worked &= !error;
}

static void on_averaged(void *context, const struct step_report *report)
{
    struct player *player = end(context);
    REQUIRE((report->status == STEP_FULL) == !report->cause);
    player->has_worked = report->status == STEP_FULL;
    if (player->puppet.role == 1)
        averager_download(player->averager, on_downloaded, begin(player));
}

static void average(struct player *player)
{
    averager_step(player->averager,
                  &(struct step_request){1, .timeout_ns = 10 * NS_PER_S, .done = on_averaged, begin(player)});
}

static void on_fetched(void *context, struct outcome outcome, const struct tensor_layout *layout, struct region *region)
{
    REQUIRE(outcome.failure ? !region : region->size == tensor_layout_bytes(layout));
    end(context)->has_worked = !outcome.failure;
}

static void on_reference(void *context, const struct request *request)
{
    struct player *player = context;
    transfer_fetch(player->transfers,
                   &(struct fetch){request->message, player->pool, NULL, MIB, on_fetched, begin(player)});
    world_refuse(player->world, request->id, "no answer is needed");
}

static void start_transfers(struct player *player)
{
    player->transfers = transfer_start(player->world, NS_PER_S);
    player->pool = region_pool_open(player->world, &(struct region_pool_options){.limit_bytes = 64});
    world_serve(player->world, REFERENCE_HANDLER, HANDLER_CALL, on_reference, player);
}

static void send_reference(struct player *player, struct payload *reference)
{
    world_call(player->world, &(struct call){&player->puppet.partner, REFERENCE_HANDLER, reference, NS_PER_S,
                                             .done = on_info, .context = begin(player)});
}

// So small a tensor travels inside its reference, at the end. Without that part, it has to be fetched.
static void on_region(void *context, struct outcome outcome, struct region *region)
{
    struct player *player = end(context);
    if (outcome.failure)
        return;
    memcpy(region->block->data, VALUES, sizeof VALUES);
    struct tensor_layout layout = {DTYPE_FLOAT32, 2, {ROWS, WIDTH}};
    struct payload *reference =
        transfer_reference(player->transfers, transfer_offer(player->transfers, region, &layout, NULL));
    send_reference(player, payload_part(reference, 0, reference->size - field_size(1, sizeof VALUES)));
    send_reference(player, reference);
    region_release(region);
    player->has_worked = true;
}

static void offer_tensor(struct player *player)
{
    if (player->puppet.role == 0)
        region_take(player->pool, sizeof VALUES, on_region, begin(player));
}

static const struct play PLAYS[] = {
    {store_records, get_records},
    {serve_experts, call_experts},
    {create_averager, average},
    {start_transfers, offer_tensor},
};

static void on_second_act(void *context, enum failure failure)
{
    struct player *player = context;
    if (!failure)
        player->play->second_act(player);
}

static void on_joined(void *context, struct dht_joined joined)
{
    struct player *player = end(context);
    if (joined.error)
        return;
    player->play->first_act(player);
    world_after(player->world, SECOND_ACT_NS, on_second_act, player);
}

static void start(struct player *player, uint8_t mode)
{
    *player = (struct player){.play = &PLAYS[mode / 2 % COUNT_OF(PLAYS)],
                              .codec = (enum codec)(mode / 2 / COUNT_OF(PLAYS) % CODEC_COUNT),
                              .world = &player->puppet.peer.world,
                              .validators = {&player->signatures.validator}};
    puppet_start(&player->puppet, mode % 2);
    player->tensors =
        (struct tensor_list){{tensor_matrix(ROWS, WIDTH, payload_copy_of(span_of(VALUES, sizeof VALUES)))}, 1};
    struct error error;
    struct dht_options options = dht_default_options();
    options.refresh_period_ns = 10 * NS_PER_S;
    options.validators = player->validators;
    options.validator_count = player->puppet.role == 0;
    REQUIRE(signature_validator_init(&player->signatures, NULL, &error));
    player->dht = dht_create(player->world, &options);
    dht_join(player->dht, &player->puppet.partner, player->puppet.role, on_joined, begin(player));
}

static void stop(struct player *player)
{
    puppet_stop(&player->puppet);
    REQUIRE(player->pending == 0);
    if (player->mixture)
        mixture_free(player->mixture);
    expert_server_free(player->server);
    averager_free(player->averager);
    transfer_free(player->transfers);
    region_pool_close(player->pool);
    dht_free(player->dht);
    signature_validator_free(&player->signatures);
    tensor_list_clear(&player->tensors);
    puppet_free(&player->puppet);
}

static void run(struct span input)
{
    struct player player;
    start(&player, fuzz_take_byte(&input));
    puppet_play(&player.puppet, input);
    stop(&player);
}

static void write_seeds(void)
{
    for (size_t mode = 0; mode < 2 * COUNT_OF(PLAYS) * CODEC_COUNT; mode += 2) {
        struct player players[2];
        struct buffer scripts[2] = {0};
        for (size_t role = 0; role < 2; role++)
            start(&players[role], (uint8_t)(mode + role));
        puppets_converse((struct puppet *[]){&players[0].puppet, &players[1].puppet}, PLAY_S, scripts);
        for (size_t role = 0; role < 2; role++) {
            REQUIRE(players[role].has_worked);
            stop(&players[role]);
            fuzz_add_seed((uint8_t)(mode + role), buffer_span(&scripts[role]));
            buffer_free(&scripts[role]);
        }
    }
}

const struct fuzz_target FUZZ_MESSAGES = {"messages", run, write_seeds};

// Fuzzes the protocols' handling of requests and replies in the midst of their work. The first byte chooses a protocol
// case, a codec and this peer's role. The rest is a script of what the remote peer does (scripted_peer.h).
#include "net/moe/messages.h"
#include "net/averaging/averager.h"
#include "net/dht/signature.h"
#include "net/moe/directory.h"
#include "net/moe/mixture.h"
#include "net/moe/server.h"
#include "net/transfer/transfer.h"
#include "net/wire/fields.h"
#include "net/wire/pack_json.h"
#include "tests/fuzz/scripted_peer.h"

#define REFERENCE_HANDLER "Play.rpc_reference"
#define WIDTH 4
#define ROWS 2
#define SECOND_PHASE_NS (100 * NS_PER_MS)
#define RECORDING_S 1.0

struct fuzzed_peer {
    struct scripted_peer scripted;
    struct world *world;
    const struct protocol_case *protocol_case;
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
    size_t pending; // operations that have yet to complete
    bool succeeded; // the case has run to a successful end
};

struct protocol_case {
    void (*first_phase)(struct fuzzed_peer *peer); // runs once the peer has joined the DHT
    void (*second_phase)(struct fuzzed_peer *peer);
};

static const float VALUES[ROWS * WIDTH] = {1, -2, 3, 0.5F, 0, 7, -1, 2};

static struct fuzzed_peer *begin(struct fuzzed_peer *peer)
{
    peer->pending++;
    return peer;
}

static struct fuzzed_peer *end(void *context)
{
    struct fuzzed_peer *peer = context;
    REQUIRE(peer->pending-- > 0);
    return peer;
}

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    end(context);
    for (size_t i = 0; i < count; i++)
        REQUIRE(dht_verdict_text(verdicts[i]));
}

static void store_records(struct fuzzed_peer *peer)
{
    double expiration_s = world_unix_time_s(peer->world) + 6 + peer->scripted.role;
    const char *subkey = peer->scripted.role ? "\xc4\x13[owner:ssh-rsa AAA]" : "\xa1x";
    struct dht_record records[] = {
        {dht_id_of_text("plain"), .value = span_of_text("\x82\xa1k\x92\x01\xc0\x02\xd4\x40\x90"), expiration_s},
        {dht_id_of_text("dictionary"), span_of_text("\x07"), span_of_text("\xc3"), expiration_s},
        {dht_id_of_text("dictionary"), span_of_text(subkey), span_of_text("\x01[signature:AAAA]"), expiration_s},
    };
    dht_store(peer->dht, records, COUNT_OF(records), on_stored, begin(peer));
}

static void on_found(void *context, const struct dht_value *values, size_t count)
{
    struct fuzzed_peer *peer = end(context);
    peer->succeeded = values[0].entries.count == 1 && values[1].entries.count > 1;
    for (const struct dht_value *value = values; value < values + count; value++) {
        for (size_t i = 0; i < value->entries.count; i++) {
            REQUIRE(dht_value_at(value, i).expiration_s >= world_unix_time_s(peer->world));
            json_decref(unpack_to_json(dht_value_at(value, i).value));
        }
    }
}

static void get_records(struct fuzzed_peer *peer)
{
    struct dht_id keys[] = {dht_id_of_text("plain"), dht_id_of_text("dictionary"), dht_id_of_text("absent")};
    dht_get(peer->dht, keys, COUNT_OF(keys), true, on_found, begin(peer));
}

static const char *const UIDS[] = {"e.0.0", "e.1.1"};

static void on_serving(void *context, const char *error)
{
    struct fuzzed_peer *peer = end(context);
    peer->succeeded = !error;
    experts_declare(peer->dht, UIDS, COUNT_OF(UIDS), &peer->world->self, world_unix_time_s(peer->world) + 60, on_stored,
                    begin(peer));
}

static void serve_experts(struct fuzzed_peer *peer)
{
    struct expert_server_options options = {
        UIDS, COUNT_OF(UIDS), {EXPERT_FFN, WIDTH, .optimizer.kind = OPTIMIZER_ADAM, .input_codec = peer->codec}, 8};
    if (peer->scripted.role == 0)
        peer->server = expert_server_start(peer->world, &options, on_serving, begin(peer));
}

static void on_backward(void *context, const float *rows, const char *error)
{
    REQUIRE(!rows != !error);
    end(context)->succeeded = !error;
}

static void on_forward(void *context, const float *rows, const char *error)
{
    struct fuzzed_peer *peer = end(context);
    REQUIRE(!rows != !error);
    if (rows)
        mixture_backward(peer->mixture, VALUES, 0, on_backward, begin(peer));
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

static void call_experts(struct fuzzed_peer *peer)
{
    static const struct stream_events EVENTS = {.closed = on_stream_closed};
    if (peer->scripted.role == 0)
        return;
    struct mixture_options options = {"e", {{2, {2, 2}}, WIDTH}, 2, 1, 1, NS_PER_S, NS_PER_S, peer->codec};
    peer->mixture = mixture_create(peer->dht, &options);
    mixture_forward(peer->mixture, VALUES, ROWS, true, on_forward, begin(peer));
    experts_find(peer->dht, UIDS, COUNT_OF(UIDS), on_experts_found, begin(peer));
    world_call(peer->world, &(struct call){&peer->scripted.remote_id, MOE_INFO,
                                           moe_write(UIDS[0], &(struct tensor_list){.count = 0}), NS_PER_S,
                                           .done = on_info, .context = begin(peer)});
    // A client streams only what is too large to fuzz, so this is done by hand.
    peer->sender = (struct moe_sender){UIDS[0], &peer->tensors};
    moe_sender_pump(&peer->sender, peer->world,
                    world_open(peer->world, &peer->scripted.remote_id, MOE_FORWARD_STREAM,
                               &(struct stream_reader){&EVENTS, begin(peer), MIB, NS_PER_S}));
}

static void create_averager(struct fuzzed_peer *peer)
{
    struct averager_options options = averager_default_options("a");
    options.target_group_size = 2;
    options.part_bytes = 8;
    options.codec = options.state_codec = peer->codec;
    options.bandwidth = 1 + peer->scripted.role;
    peer->averager = averager_create(peer->dht, &options, peer->tensors.items, 1);
    averager_share_state(peer->averager);
    if (peer->codec % 2) // as a stock donor
        world_serve(peer->world, "a::DecentralizedAverager.apiary_offer", HANDLER_CALL, NULL, NULL);
}

static void on_downloaded(void *context, const struct download_report *report)
{
    end(context)->succeeded &= !report->error;
}

static void on_averaged(void *context, const struct step_report *report)
{
    struct fuzzed_peer *peer = end(context);
    REQUIRE((report->status == STEP_FULL) == !report->cause);
    peer->succeeded = report->status == STEP_FULL;
    if (peer->scripted.role == 0)
        return;
    size_t count;
    part_values(averager_parts(peer->averager, &count))[0] = 9; // so that it lacks a piece
    averager_download(peer->averager, &(struct download_request){on_downloaded, begin(peer)});
}

static void average(struct fuzzed_peer *peer)
{
    averager_step(peer->averager,
                  &(struct step_request){1, .timeout_ns = 10 * NS_PER_S, .done = on_averaged, begin(peer)});
}

static void on_fetched(void *context, struct outcome outcome, const struct tensor_layout *layout, struct region *region)
{
    REQUIRE(outcome.failure ? !region : region->size == tensor_layout_bytes(layout));
    end(context)->succeeded = !outcome.failure;
}

static void on_reference(void *context, const struct request *request)
{
    struct fuzzed_peer *peer = context;
    transfer_fetch(peer->transfers, &(struct fetch){request->message, peer->pool, NULL, MIB, on_fetched, begin(peer)});
    world_refuse(peer->world, request->id, "no answer is needed");
}

static void start_transfers(struct fuzzed_peer *peer)
{
    peer->transfers = transfer_start(peer->world, NS_PER_S);
    peer->pool = region_pool_open(peer->world, &(struct region_pool_options){.limit_bytes = 64});
    world_serve(peer->world, REFERENCE_HANDLER, HANDLER_CALL, on_reference, peer);
}

static void send_reference(struct fuzzed_peer *peer, struct payload *reference)
{
    world_call(peer->world, &(struct call){&peer->scripted.remote_id, REFERENCE_HANDLER, reference, NS_PER_S,
                                           .done = on_info, .context = begin(peer)});
}

// A tensor this small is inlined at the end of its reference. Cutting that part off forces a fetch.
static void on_region(void *context, struct outcome outcome, struct region *region)
{
    struct fuzzed_peer *peer = end(context);
    if (outcome.failure)
        return;
    memcpy(region->block->data, VALUES, sizeof VALUES);
    struct tensor_layout layout = {DTYPE_FLOAT32, 2, {ROWS, WIDTH}};
    struct payload *reference =
        transfer_reference(peer->transfers, transfer_offer(peer->transfers, region, &layout, NULL));
    send_reference(peer, payload_part(reference, 0, reference->size - field_size(1, sizeof VALUES)));
    send_reference(peer, reference);
    region_release(region);
    peer->succeeded = true;
}

static void offer_tensor(struct fuzzed_peer *peer)
{
    if (peer->scripted.role == 0)
        region_take(peer->pool, sizeof VALUES, on_region, begin(peer));
}

static const struct protocol_case PROTOCOL_CASES[] = {
    {store_records, get_records},
    {serve_experts, call_experts},
    {create_averager, average},
    {start_transfers, offer_tensor},
};

static void on_second_phase(void *context, enum failure failure)
{
    struct fuzzed_peer *peer = context;
    if (!failure)
        peer->protocol_case->second_phase(peer);
}

static void on_joined(void *context, struct dht_joined joined)
{
    struct fuzzed_peer *peer = end(context);
    if (joined.error)
        return;
    peer->protocol_case->first_phase(peer);
    world_after(peer->world, SECOND_PHASE_NS, on_second_phase, peer);
}

static void start(struct fuzzed_peer *peer, uint8_t mode)
{
    *peer = (struct fuzzed_peer){.protocol_case = &PROTOCOL_CASES[mode / 2 % COUNT_OF(PROTOCOL_CASES)],
                                 .codec = (enum codec)(mode / 2 / COUNT_OF(PROTOCOL_CASES) % CODEC_COUNT),
                                 .world = &peer->scripted.peer.world,
                                 .validators = {&peer->signatures.validator}};
    scripted_peer_start(&peer->scripted, mode % 2);
    peer->tensors =
        (struct tensor_list){{tensor_matrix(ROWS, WIDTH, payload_copy_of(span_of(VALUES, sizeof VALUES)))}, 1};
    struct error error;
    struct dht_options options = dht_default_options();
    options.refresh_period_ns = 10 * NS_PER_S;
    options.validators = peer->validators;
    options.validator_count = peer->scripted.role == 0;
    REQUIRE(signature_validator_init(&peer->signatures, NULL, &error));
    peer->dht = dht_create(peer->world, &options);
    dht_join(peer->dht, &peer->scripted.remote_id, peer->scripted.role, on_joined, begin(peer));
}

static void stop(struct fuzzed_peer *peer)
{
    scripted_peer_stop(&peer->scripted);
    REQUIRE(peer->pending == 0);
    if (peer->mixture)
        mixture_free(peer->mixture);
    expert_server_free(peer->server);
    averager_free(peer->averager);
    transfer_free(peer->transfers);
    region_pool_close(peer->pool);
    dht_free(peer->dht);
    signature_validator_free(&peer->signatures);
    tensor_list_clear(&peer->tensors);
    scripted_peer_free(&peer->scripted);
}

static void run(struct span input)
{
    struct fuzzed_peer peer;
    start(&peer, fuzz_take_byte(&input));
    scripted_peer_run(&peer.scripted, input);
    stop(&peer);
}

static void write_seeds(void)
{
    for (size_t mode = 0; mode < 2 * COUNT_OF(PROTOCOL_CASES) * CODEC_COUNT; mode += 2) {
        struct fuzzed_peer peers[2];
        struct buffer scripts[2] = {0};
        for (size_t role = 0; role < 2; role++)
            start(&peers[role], (uint8_t)(mode + role));
        scripted_peers_record((struct scripted_peer *[]){&peers[0].scripted, &peers[1].scripted}, RECORDING_S, scripts);
        for (size_t role = 0; role < 2; role++) {
            REQUIRE(peers[role].succeeded);
            stop(&peers[role]);
            fuzz_add_seed((uint8_t)(mode + role), buffer_span(&scripts[role]));
            buffer_free(&scripts[role]);
        }
    }
}

const struct fuzz_target FUZZ_MESSAGES = {"messages", run, write_seeds};

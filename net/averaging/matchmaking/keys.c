#include "net/averaging/matchmaking/keys.h"

#include "base/memory.h"
#include "net/wire/pack.h"

#include <stdlib.h>

// MT19937 (Matsumoto and Nishimura, 1998), which is here only to draw what CPython's random.sample draws.
#define WORDS 624
#define MIDDLE 397

struct mt19937 {
    uint32_t state[WORDS];
    size_t next;
};

static uint32_t spread(uint32_t word)
{
    return word ^ word >> 30;
}

// Python seeds with the bytes and their SHA-512 as one big-endian number, in 32-bit words from the low end.
static void seed(struct mt19937 *mt19937, struct span group_id)
{
    struct buffer number = {0};
    buffer_append(&number, span_of("\0\0\0", (4 - group_id.size % 4) % 4));
    buffer_append(&number, group_id);
    digest_sha512(buffer_extend(&number, SHA512_BYTES), group_id);
    size_t key_words = number.size / 4, place = 1;
    while (key_words > 1 && read_big_endian(number.data + number.size - 4 * key_words, 4) == 0)
        key_words--;
    uint32_t *state = mt19937->state;
    state[0] = 19650218;
    for (uint32_t i = 1; i < WORDS; i++)
        state[i] = 1812433253U * spread(state[i - 1]) + i;
    for (size_t step = 0, first_pass = MAX(WORDS, key_words); step < first_pass + WORDS - 1; step++) {
        uint32_t index = (uint32_t)(step % key_words),
                 key = (uint32_t)read_big_endian(number.data + number.size - 4 * (index + 1), 4);
        if (step < first_pass)
            state[place] = (state[place] ^ spread(state[place - 1]) * 1664525U) + key + index;
        else
            state[place] = (state[place] ^ spread(state[place - 1]) * 1566083941U) - (uint32_t)place;
        if (++place == WORDS) {
            state[0] = state[WORDS - 1];
            place = 1;
        }
    }
    state[0] = 0x80000000U;
    mt19937->next = 0;
    buffer_free(&number);
}

static uint32_t draw(struct mt19937 *mt19937)
{
    uint32_t *state = mt19937->state;
    size_t i = mt19937->next++ % WORDS;
    uint32_t joined = (state[i] & 0x80000000U) | (state[(i + 1) % WORDS] & 0x7fffffffU);
    uint32_t word = state[i] = state[(i + MIDDLE) % WORDS] ^ joined >> 1 ^ (joined & 1 ? 0x9908b0dfU : 0);
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680U;
    word ^= word << 15 & 0xefc60000U;
    return word ^ word >> 18;
}

static uint32_t draw_below(struct mt19937 *mt19937, uint32_t bound)
{
    uint32_t value;
    while ((value = draw(mt19937) >> __builtin_clz(bound)) >= bound)
        continue;
    return value;
}

// Item `index` of random.sample(range(size), count).
static uint32_t sample(struct mt19937 *mt19937, uint32_t size, size_t count, size_t index)
{
    size_t set_size = 1;
    while (count > 5 && set_size < 3 * count)
        set_size *= 4;
    bool uses_pool = size <= 21 + (count > 5 ? set_size : 0);
    uint32_t *pool = NEW_ARRAY(uint32_t, size), value = 0; // unless it uses_pool, this marks the values that are taken
    for (uint32_t i = 0; uses_pool && i < size; i++)
        pool[i] = i;
    for (uint32_t i = 0; i <= index; i++) {
        if (uses_pool) {
            uint32_t place = draw_below(mt19937, size - i);
            value = pool[place];
            pool[place] = pool[size - i - 1];
        } else {
            while (pool[value = draw_below(mt19937, size)])
                continue;
            pool[value] = 1;
        }
    }
    free(pool);
    return value;
}

bool group_bits_check(const char *bits, struct error *error)
{
    return (strspn(bits, "01") == strlen(bits) && strlen(bits) <= GROUP_BITS_MAX) ||
           FAIL(error, "group bits are up to %d of the digits 0 and 1, and not \"%s\"", GROUP_BITS_MAX, bits);
}

void group_bits_advance(char *bits, struct span group_id, size_t member, size_t member_count, size_t target_size)
{
    size_t length = strlen(bits), digits = 0;
    while ((size_t)1 << digits < MAX(target_size, member_count))
        digits++;
    if (length == 0)
        return;
    struct mt19937 mt19937;
    seed(&mt19937, group_id);
    uint32_t value = sample(&mt19937, (uint32_t)(target_size >= member_count ? target_size : (size_t)1 << digits),
                            member_count, member);
    while (digits-- > 0) {
        memmove(bits, bits + 1, length - 1);
        bits[length - 1] = (char)('0' + (value >> digits & 1));
    }
}

void schema_hash(uint8_t hash[SHA1_BYTES], const struct tensor *tensors, size_t count, bool requires_grad)
{
    struct buffer schema = {0}, size = {0};
    msgpack_packer packer = pack_into(&schema);
    msgpack_pack_array(&packer, count);
    for (size_t i = 0; i < count; i++, size.size = 0) {
        buffer_print(&size, "torch.Size([");
        for (unsigned axis = 0; axis < tensors[i].rank; axis++)
            buffer_print(&size, axis ? ", %u" : "%u", tensors[i].shape[axis]);
        buffer_print(&size, "])");
        const char *words[] = {"size",          buffer_text(&size),
                               "dtype",         "torch.float32",
                               "layout",        "torch.strided",
                               "device",        "cpu",
                               "requires_grad", requires_grad ? "True" : "False",
                               "pin_memory",    "False",
                               "compression",   "0"};
        msgpack_pack_map(&packer, COUNT_OF(words) / 2);
        for (size_t word = 0; word < COUNT_OF(words); word++)
            pack_text(&schema, span_of_text(words[word]));
    }
    digest_sha1(hash, buffer_span(&schema));
    buffer_free(&schema);
    buffer_free(&size);
}

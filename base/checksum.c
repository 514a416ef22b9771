#include "base/checksum.h"

#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

struct checksum checksum_of(const struct payload *payload)
{
    XXH3_state_t state;
    XXH3_128bits_reset(&state);
    const float *probes = payload_probes(payload);
    if (probes) {
        XXH3_128bits_update(&state, &payload->size, sizeof payload->size);
        XXH3_128bits_update(&state, probes, SHADOW_PROBES * sizeof *probes);
    }
    for (const struct slice *slice = payload->slices; slice < payload->slices + payload->slice_count; slice++)
        if (slice->block->data)
            XXH3_128bits_update(&state, slice_span(slice).data, slice->size);
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits_digest(&state));
    struct checksum checksum;
    memcpy(checksum.bytes, canonical.digest, CHECKSUM_BYTES);
    return checksum;
}

uint64_t checksum_quick(uint64_t seed, struct span bytes)
{
    // A seed of XXH3's own would cost the derivation of a secret for each long input.
    return hash_combine(seed, XXH3_64bits(bytes.data, bytes.size));
}

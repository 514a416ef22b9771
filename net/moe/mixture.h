// A mixture-of-experts layer: remote experts behind a trainable gate. It matches hivemind's RemoteMixtureOfExperts,
// RemoteSwitchMixtureOfExperts and _RemoteCallMany. It takes one batch at a time: a forward pass, and then a backward
// pass if wanted. Callbacks follow world.h.
//
//   state      pass     work or message                                    deadline
//   -----      ----     ---------------                                    --------
//   scoring    forward  a job runs the gate                                none
//   searching  forward  beam_search.h, twice if a row lacks k_min experts  half of timeout_ns
//   packing    both     a job builds each expert's request                 none
//   calling    both     rpc_forward or rpc_backward (fan_out.h)            timeout_ns from the start of the pass, or
//                                                                          timeout_after_k_min_ns after every row has
//                                                                          enough answers
//   combining  both     a job checks and sums the replies                  none
//
// Unlike in hivemind, all rows for one expert travel in one call, one deadline covers the search and the calls, and
// k_min holds for each row. An expert that fails is skipped until its prefix is looked up again.
#pragma once

#include "net/moe/beam_search.h"

struct mixture_options {
    const char *prefix; // of the experts' uids, without its dot
    struct gate_spec gate;
    size_t k_best;
    size_t k_min, backward_k_min;   // a pass fails if any row has fewer answers
    int64_t timeout_ns;             // for a whole pass; the search may take half of it
    int64_t timeout_after_k_min_ns; // how much longer to wait once every row has enough; may be INT64_MAX
    enum codec codec;               // compresses the requests
    // Unless 0, the rows travel as shadows (base/block.h) of this width, and the gate's width is SHADOW_PROBES.
    size_t shadow_width;
};

struct mixture_counts {
    uint64_t calls, failed_calls;
    int64_t last_search_ns;
};

// `rows` is a borrowed [rows, width] matrix: the outputs, or the gradient with respect to the inputs. It is NULL after
// an error.
typedef void mixture_done_fn(void *context, const float *rows, const char *error);

struct mixture *mixture_create(struct dht *dht, const struct mixture_options *options);
// Call it only after the peer has stopped.
void mixture_free(struct mixture *mixture);
// Copies the inputs. An answer that holds a NaN or an infinity counts as missing.
void mixture_forward(struct mixture *mixture, const float *inputs, size_t rows, bool trains, mixture_done_fn *done,
                     void *context);
// Call it only after a forward pass that succeeded. It copies the gradient. The experts take their optimizer steps, and
// the gate accumulates its gradients.
void mixture_backward(struct mixture *mixture, const float *output_gradient, double balancing_weight,
                      mixture_done_fn *done, void *context);

// Use these two only between passes.
struct gate *mixture_gate(struct mixture *mixture);
const struct gate_pass *mixture_last_pass(const struct mixture *mixture);
struct mixture_counts mixture_counts(const struct mixture *mixture);

// Checks an expert server's replies: keeps one row from some of them, and later compares those with the reference
// device.
#pragma once

#include "base/random.h"
#include "compute/expert.h"

struct kept_row {
    uint32_t expert;
    struct tensor_list inputs, output; // copies of one sample
};

struct reply_check {
    struct expert_spec spec;
    double tolerance;
    struct random random;
    uint64_t seen, stride;
    size_t most;
    ARRAY(struct kept_row) rows;
};

// "expert.0", "expert.1" and so on.
struct short_text numbered_expert_uid(uint32_t expert);

void reply_check_init(struct reply_check *check, const struct expert_spec *spec, enum precision precision,
                      uint64_t expected_replies);
bool reply_has_form(uint32_t expert, const struct tensor_list *inputs, const struct tensor_list *outputs,
                    enum direction direction, struct error *error);
// Pass only forward replies that passed reply_has_form, from an expert that still has its initial weights. A
// transformer's replies are never kept, because its dropout is random.
void reply_check_offer(struct reply_check *check, uint32_t expert, const struct tensor_list *inputs,
                       const struct tensor *output);
bool reply_check_verify(const struct reply_check *check, struct error *error);
void reply_check_free(struct reply_check *check);

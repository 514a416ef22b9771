// The threads on which jobs run: one for each queue of the device, and a pool for the host. They start at first use.
#pragma once

#include "compute/device.h"
#include "net/core/peer.h"

struct mailbox;
struct workers;

// `device` may be NULL if no job will ask for one. Completions are handed over through the mailbox, on its thread.
struct workers *workers_create(struct mailbox *mailbox, struct device *device);
// For workers that were created without one, before their first job for it. It does nothing the second time.
void workers_take_device(struct workers *workers, struct device *device);
// No job may be pending.
void workers_destroy(struct workers *workers);

void workers_submit(struct workers *workers, struct job_operation *job);
// True if the job was still waiting.
bool workers_withdraw(struct workers *workers, struct job_operation *job);

// The worker threads on which compute jobs run: one for each queue of the device, and a pool for the host. They start
// at first use.
#pragma once

#include "compute/device.h"
#include "net/core/peer.h"

struct mailbox;
struct workers;

// `device` may be NULL if no job will ask for one. Jobs complete on the thread that runs `mailbox`.
struct workers *workers_create(struct mailbox *mailbox, struct device *device);
// Gives a device to workers that were created without one, before their first device job. Later calls do nothing.
void workers_take_device(struct workers *workers, struct device *device);
// No job may be pending.
void workers_destroy(struct workers *workers);

void workers_submit(struct workers *workers, struct job_operation *job);
// Returns true if the job was still waiting, and so will never run.
bool workers_withdraw(struct workers *workers, struct job_operation *job);

#include "sim/compute_jobs.h"

#include "scenarios/runner/run.h"
#include "sim/cpu_contention.h"

#include <stdlib.h>

struct pool {
    struct list waiting, running;
    uint64_t size, busy;
    int64_t full_ns, settled_ns;
};

struct job_pools {
    struct pool cores, devices;
};

struct running_job {
    struct task task;
    struct list link;
    struct job_operation *job;
    struct core_work *work; // NULL unless it competes for the cores of a shared machine
};

static struct host *host_of_job(const struct job_operation *job)
{
    return host_of(job->operation.peer);
}

static struct pool *pool_for(const struct job_operation *job)
{
    struct host *host = host_of_job(job)->process;
    if (!host->pools) {
        host->pools = NEW(struct job_pools);
        host->pools->cores.size = host->group->profile.cores;
        host->pools->devices.size = MAX(host->group->profile.devices, 1);
        struct pool *pools[] = {&host->pools->cores, &host->pools->devices};
        for (size_t i = 0; i < COUNT_OF(pools); i++) {
            list_init(&pools[i]->waiting);
            list_init(&pools[i]->running);
        }
    }
    return job->job->on_device ? &host->pools->devices : &host->pools->cores;
}

// A roofline model: arithmetic and memory traffic overlap. The exception is a matrix product on the cores, where they
// add up, because it repacks its operands before it multiplies.
static double duration_s(const struct host_profile *profile, const struct job *job)
{
    double bits = 8 * job->bytes, work_s;
    double staging_s =
        job->staged_bytes > 0 ? profile->staging_s + 8 * job->staged_bytes / profile->staging_bits_per_s : 0;
    double coding_s = job->codec == CODEC_NONE ? 0 : 8 * job->coded_bytes / profile->codec_bits_per_s[job->codec];
    if (!job->on_device)
        work_s = MAX(MAX(job->flops / profile->core_flops, bits / profile->memory_bits_per_s), coding_s) + staging_s;
    else if (profile->devices > 0)
        work_s = MAX(job->flops / profile->device_flops, bits / profile->device_bits_per_s);
    else
        work_s = job->flops / (profile->core_flops * (double)profile->cores) + bits / profile->matrix_bits_per_s;
    return (job->is_brief ? 0 : profile->job_s * (job->bundled + 1)) + work_s;
}

static void settle(struct pool *pool, int64_t now_ns)
{
    if (pool->busy == pool->size)
        pool->full_ns += now_ns - pool->settled_ns;
    pool->settled_ns = now_ns;
}

static task_fn complete;

static void start_waiting(struct host *host, struct pool *pool)
{
    settle(pool, host_scheduler(host)->now_ns);
    for (struct job_operation *job;
         pool->busy < pool->size && (job = LIST_POP(&pool->waiting, struct job_operation, queued));) {
        struct running_job *running = NEW(struct running_job);
        *running = (struct running_job){.task.run = complete, .job = job};
        list_append(&pool->running, &running->link);
        pool->busy++;
        simulation_of(host)->running_jobs++;
        const struct host_profile *profile = &host->group->profile;
        double alone_s = duration_s(profile, job->job) * host->slowdown;
        if (simulation_of(host)->cores && !(job->job->on_device && profile->devices > 0))
            cores_begin_work(simulation_of(host), running->work = NEW(struct core_work),
                             job->job->on_device ? profile->cores : 1, alone_s, &running->task);
        else
            scheduler_after(host_scheduler(host), &running->task, to_ns(alone_s));
    }
}

static void release_slot(struct running_job *running)
{
    struct host *host = host_of_job(running->job);
    struct pool *pool = pool_for(running->job);
    settle(pool, host_scheduler(host)->now_ns);
    pool->busy--;
    simulation_of(host)->running_jobs--;
    scheduler_cancel(host_scheduler(host), &running->task);
    list_remove(&running->link);
    if (running->work)
        cores_end_work(running->work);
    free(running->work);
    free(running);
    start_waiting(host, pool);
}

static void complete(struct task *task)
{
    struct running_job *running = CONTAINER_OF(task, struct running_job, task);
    struct job_operation *job = running->job;
    struct host *host = host_of_job(job);
    job->job->run(job->job, job->job->on_device ? simulation_of(host)->queue : NULL);
    fingerprint_add(host, hash_bytes(0, span_of_text(job->job->name)));
    release_slot(running);
    job_finished(job);
}

void jobs_submit(struct job_operation *job)
{
    struct pool *pool = pool_for(job);
    struct host *host = host_of_job(job);
    if (!job->job->is_brief)
        io_thread_work(host, host->group->profile.dispatch_s * (job->job->bundled + 1), host_scheduler(host)->now_ns);
    list_append(&pool->waiting, &job->queued);
    start_waiting(host, pool);
}

bool jobs_withdraw(struct job_operation *job)
{
    if (list_is_linked(&job->queued)) {
        list_remove(&job->queued);
        return true;
    }
    LIST_EACH (running, &pool_for(job)->running, struct running_job, link) {
        if (running->job == job) {
            release_slot(running);
            return true;
        }
    }
    return false;
}

void jobs_start_measuring(struct host *host)
{
    if (!host->pools)
        return;
    host->pools->cores.settled_ns = host->pools->devices.settled_ns = host_scheduler(host)->now_ns;
    host->pools->cores.full_ns = host->pools->devices.full_ns = 0;
}

void jobs_offer_bottlenecks(struct host *host, struct run *run, int64_t measured_ns)
{
    if (!host->pools)
        return;
    struct pool *pools[] = {&host->pools->cores, &host->pools->devices};
    for (size_t i = 0; i < COUNT_OF(pools); i++) {
        settle(pools[i], host_scheduler(host)->now_ns);
        run_offer_bottleneck(run, ratio_of((double)pools[i]->full_ns, (double)measured_ns), "the %s of peer %u",
                             i == 1 && host->group->profile.devices > 0 ? "device" : "cores", host_number(host));
    }
}

// The limits of control groups, read from trees that stand in for /proc and /sys.
#include "base/cgroup.h"
#include "tests/support/shell.h"

TestSuite(cgroup, .init = shell_enter, .fini = shell_leave);

#define NONE UINT64_MAX
#define OTHER_MOUNTS "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
#define UNIFIED_AT(top, point)                                                                                         \
    "30 22 0:26 " top " " point " rw,nosuid shared:4 master:1 - cgroup2 cgroup2 rw,nsdelegate\n"
#define VERSION_1_AT(top, controllers)                                                                                 \
    "31 22 0:27 " top " /sys/fs/cgroup/" controllers " rw - cgroup cgroup rw," controllers "\n"

static void put(const char *path, const char *text)
{
    shell_output("mkdir -p \"$(dirname '%s')\"", path);
    write_file(path, text);
}

static void place_process(const char *groups, const char *mounts)
{
    put("proc/self/cgroup", groups);
    put("proc/self/mountinfo", mounts);
}

#define expect_limits(cores, memory_bytes, left_bytes)                                                                 \
    do {                                                                                                               \
        cr_expect_eq(cgroup_cores("."), cores);                                                                        \
        cr_expect_eq(cgroup_memory(".").limit_bytes, memory_bytes);                                                    \
        cr_expect_eq(cgroup_memory(".").free_bytes, left_bytes);                                                       \
    } while (0)

Test(cgroup, the_tightest_of_the_own_group_and_its_ancestors_counts)
{
    place_process("0::/slurm/job_7/step_0\n", OTHER_MOUNTS UNIFIED_AT("/", "/sys/fs/cgroup"));
    put("sys/fs/cgroup/slurm/job_7/step_0/cpu.max", "max 100000\n");
    put("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n");
    put("sys/fs/cgroup/slurm/job_8/cpu.max", "100000 100000\n");
    put("sys/fs/cgroup/slurm/job_8/memory.max", "1\n");
    expect_limits(NONE, NONE, NONE);

    put("sys/fs/cgroup/slurm/job_7/step_0/cpu.max", "250000 50000\n");
    put("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "8000\n");
    put("sys/fs/cgroup/slurm/job_7/step_0/memory.stat",
        "inactive_anon 7\nanon_thp 9\nanon 1000\nfile 5000\nshmem 200\n");
    expect_limits(5, 8000, 6800);

    // Other jobs have taken most of what the parent allows.
    put("sys/fs/cgroup/slurm/cpu.max", "250000 100000\n");
    put("sys/fs/cgroup/slurm/memory.max", "20000\n");
    put("sys/fs/cgroup/slurm/memory.stat", "anon 19000\n");
    expect_limits(3, 8000, 1000);
    put("sys/fs/cgroup/slurm/job_7/memory.max", "500\n");
    put("sys/fs/cgroup/slurm/job_7/memory.stat", "anon 1200\n");
    expect_limits(3, 500, 0);
}

Test(cgroup, each_controller_of_version_1_has_its_own_hierarchy)
{
    place_process("0::/unified\n5:cpuset:/other\n4:memory:/a/b\n3:cpuacct,cpu:/c\n1:name=systemd:/d\n",
                  OTHER_MOUNTS VERSION_1_AT("/", "cpuset") VERSION_1_AT("/", "cpu,cpuacct") VERSION_1_AT("/", "memory")
                      UNIFIED_AT("/", "/sys/fs/cgroup/unified"));
    put("sys/fs/cgroup/unified/unified/cpu.max", "1 1\n");
    put("sys/fs/cgroup/cpuset/c/cpu.cfs_quota_us", "1\n");
    put("sys/fs/cgroup/cpuset/c/cpu.cfs_period_us", "1\n");
    put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_quota_us", "150000\n");
    put("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/memory/a/b/memory.limit_in_bytes", "9000\n");
    put("sys/fs/cgroup/memory/a/memory.limit_in_bytes", "4000\n");
    put("sys/fs/cgroup/memory/a/memory.stat", "rss 1\nshmem 2\ntotal_rss_huge 3\ntotal_rss 1000\ntotal_shmem 500\n");
    expect_limits(2, 4000, 2500);
    put("sys/fs/cgroup/memory/a/memory.use_hierarchy", "0\n");
    put("sys/fs/cgroup/memory/a/b/memory.use_hierarchy", "0\n");
    expect_limits(2, 9000, 9000);
}

Test(cgroup, a_container_without_a_namespace_has_only_its_part_mounted)
{
    place_process("4:memory:/docker/abc/inner\n3:cpu:/docker/abc\n",
                  VERSION_1_AT("/docker/abc", "cpu") VERSION_1_AT("/docker/abc", "memory"));
    put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
    put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "6000\n");
    put("sys/fs/cgroup/memory.limit_in_bytes", "1\n");
    expect_limits(4, 6000, 6000);
    put("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 5000\ntotal_rss 100\n");
    expect_limits(4, 5000, 4900);
    put("proc/self/cgroup", "4:memory:/docker/abcd\n3:cpu:/elsewhere\n");
    expect_limits(NONE, NONE, NONE);
}

Test(cgroup, a_container_with_a_namespace_is_at_the_top)
{
    place_process("0::/\n", OTHER_MOUNTS UNIFIED_AT("/", "/sys/fs/cgroup"));
    put("sys/fs/cgroup/cpu.max", "50000 100000\n");
    put("sys/fs/cgroup/memory.max", "7000\n");
    expect_limits(1, 7000, 7000);
    put("proc/self/cgroup", "0::/../outside\n");
    expect_limits(NONE, NONE, NONE);
}

Test(cgroup, names_may_have_blanks_colons_and_backslashes)
{
    place_process("0::/a b/run\\x2d1.scope/c:d\n", UNIFIED_AT("/a\\040b/run\\134x2d1.scope", "/my\\040groups"));
    put("my groups/c:d/cpu.max", "600000 100000\n");
    expect_limits(6, NONE, NONE);
}

Test(cgroup, without_a_readable_proc_only_the_usual_place_is_read)
{
    expect_limits(NONE, NONE, NONE);
    put("sys/fs/cgroup/cpu.max", "200000 100000\n");
    put("sys/fs/cgroup/memory.max", "3000\n");
    expect_limits(2, 3000, 3000);
    place_process("nonsense\n:\n0::/\n", "1 2 - cgroup2\n1 2 3 4 5 - cgroup2\n - \n");
    put("sys/fs/cgroup/cpu.max", "200000 0\n");
    expect_limits(NONE, 3000, 3000);
}

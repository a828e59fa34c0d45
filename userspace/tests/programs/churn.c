/* Workloads for the agent that keep replacing processes, cgroups, executables and JIT code. */
#include "work.h"
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/wait.h>

static const LOOP_CODE(loop);

static char *map_code(size_t bytes)
{
    char *code = mmap(NULL, bytes, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(code != MAP_FAILED);
    return code;
}

static void emit_jit_code(char *code, const char *name, long number)
{
    char path[64];
    memcpy(code, loop, sizeof loop);
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "a");
    CHECK(map);
    fprintf(map, "%lx %zx %s_%ld\n", (long)code, sizeof loop, name, number);
    fclose(map);
}

/* Runs JIT code at a fixed address, and gives it a new symbol once the file `again` exists. */
NOINLINE void reuse(void)
{
    char *code = map_code(4096);
    emit_jit_code(code, "jit_fn", 1);
    print_ready();
    while (access("again", F_OK) != 0)
        ((void (*)(int))code)(1000000);
    emit_jit_code(code, "jit_fn", 2);
    for (;;)
        ((void (*)(int))code)(1000000);
}

/* Moves into a new Docker-style cgroup and removes the previous one. */
static void enter_container(long number)
{
    static char last[128];
    char dir[128], file[160];
    snprintf(dir, sizeof dir, "/sys/fs/cgroup/docker-%064lx.scope", number);
    snprintf(file, sizeof file, "%s/cgroup.procs", dir);
    CHECK(mkdir(dir, 0755) == 0);
    int procs = open(file, O_WRONLY);
    CHECK(write(procs, "0", 1) == 1);
    close(procs);
    rmdir(last);
    strcpy(last, dir);
}

/* Recreates `copy`, a copy of this executable, as a new inode. */
static void replace_program(void)
{
    unlink("copy");
    int from = open("/proc/self/exe", O_RDONLY), to = open("copy", O_WRONLY | O_CREAT, 0755);
    while (sendfile(to, from, NULL, 1 << 20) > 0)
        ;
    close(from);
    close(to);
}

/* Spawns short processes forever, and writes their count to the file `processes`. Emits JIT code at a new
 * address for each, and replaces the cgroup and the executable after every 20. */
NOINLINE void churn(void)
{
    char *code = map_code(16 << 20);
    int count = open("processes", O_WRONLY | O_CREAT, 0644);
    for (long number = 0;; number++) {
        if (number % 20 == 0) {
            enter_container(number);
            replace_program();
        }
        if (vfork() == 0) {
            execl("./copy", "copy", "brief", NULL);
            _exit(127);
        }
        int status;
        CHECK(wait(&status) > 0 && status == 0);
        char *address = code + number % (1 << 20) * 16;
        emit_jit_code(address, "jit_fn", number);
        ((void (*)(int))address)(300000);
        lseek(count, 0, SEEK_SET);
        dprintf(count, "%ld\n", number + 1);
    }
}

int main(int argc, char **argv)
{
    MODE("reuse") reuse();
    MODE("churn") churn();
    MODE("brief") REPEAT(100000);
}

/* JIT-compiles successive functions at one address and logs them to a perf map ("map") or a jitdump ("dump").
 * In "buffered" mode the jitdump is flushed only at exit, as V8's is. */
#include "work.h"
#include <stdint.h>

static FILE *log_file;
static int is_map, is_buffered;
static char *page;

static void load(const char *name)
{
    static const STORE_CODE(code);
    static uint64_t code_index;
    memcpy(page, code, sizeof code);
    __builtin___clear_cache(page, page + sizeof code);
    if (is_map) {
        fprintf(log_file, "%zx %zx %s\n", (size_t)page, sizeof code, name);
    } else {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        uint64_t size = 7 * 8 + strlen(name) + 1 + sizeof code, time = now.tv_sec * 1000000000ull + now.tv_nsec;
        uint64_t record[7] = { size << 32, time, 0, (size_t)page, (size_t)page, sizeof code, code_index++ };
        fwrite(record, sizeof record, 1, log_file);
        fwrite(name, strlen(name) + 1, 1, log_file);
        fwrite(code, sizeof code, 1, log_file);
    }
    if (!is_buffered)
        fflush(log_file);
    /* Profile timestamps have microsecond resolution. */
    usleep(10);
}

NOINLINE void run_old(void) { load("old"); WHILE_WORKING ((void (*)(char *))page)(fresh_page()); }
NOINLINE void run_new(void) { load("new"); WHILE_WORKING ((void (*)(char *))page)(fresh_page()); }

int main(int argc, char **argv)
{
    MODE("map") is_map = 1;
    MODE("buffered") is_buffered = 1;
    char path[64];
    snprintf(path, sizeof path, is_map ? "/tmp/perf-%d.map" : "jit-%d.dump", getpid());
    CHECK((log_file = fopen(path, "w+")) != NULL);
    if (is_map) {
        CHECK(symlink(path, "map") == 0);
    } else {
        uint32_t header[10] = { 0x4a695444, 1, sizeof header, 0, 0, getpid() };
        fwrite(header, sizeof header, 1, log_file);
        CHECK(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(log_file), 0) != MAP_FAILED);
    }
    page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    run_old();
    run_new();
    run_old();
    run_new();
}

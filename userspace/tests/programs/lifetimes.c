/* Processes whose threads, comms and mappings change during a recording. */
#include "work.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

NOINLINE void before(void) { WORK(); }
NOINLINE void after(void) { WORK(); }
NOINLINE void *in_thread(void *unused) { WORK(); return unused; }
NOINLINE void *renamed(void *unused) { prctl(PR_SET_NAME, "helper"); WORK(); return unused; }

/* The threads share one scratch page, so they fault one at a time. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
NOINLINE void *under_lock(void *unused)
{
    pthread_mutex_lock(&lock);
    WORK();
    pthread_mutex_unlock(&lock);
    return unused;
}

/* Loads, calls and unloads a library. Returns the address of its entry point. */
NOINLINE void *call_plugin(const char *path)
{
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library);
    void (*entry)(void) = (void (*)(void))dlsym(library, "entry");
    entry();
    dlclose(library);
    return (void *)entry;
}

NOINLINE void run_from_memory(const char *path, char **arguments)
{
    int from = open(path, O_RDONLY), copy = memfd_create("copy", MFD_CLOEXEC);
    while (sendfile(copy, from, NULL, 1 << 20) > 0)
        ;
    CHECK(fexecve(copy, arguments, environ) == 0);
}

/* Runs JIT code, then writes the perf map at exit, as the JVM does. The map's first entry is stale. */
NOINLINE void run_jit_code(void)
{
    static const STORE_CODE(store);
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(code != MAP_FAILED);
    memcpy(code, store, sizeof store);
    __builtin___clear_cache(code, (char *)code + sizeof store);
    WHILE_WORKING ((void (*)(char *))code)(fresh_page());
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    CHECK(map);
    fprintf(map, "%lx 100 outdated\n%lx %zx JS:made;here a.js:1\n", (long)code, (long)code, sizeof store);
    fclose(map);
    puts(path);
}

int main(int argc, char **argv)
{
    MODE("fork") {
        if (fork() == 0)
            prefault(), after();
        else if (wait(NULL) > 0)
            prefault(), before();
    }
    MODE("exec") {
        before();
        CHECK(execv(argv[2], argv + 2) == 0);
    }
    MODE("plugins") CHECK(call_plugin(argv[2]) == call_plugin(argv[3]));
    MODE("memfd") run_from_memory(argv[2], argv + 2);
    MODE("jit") run_jit_code();
    MODE("orphan") { /* a thread outlives the main thread */
        new_thread(in_thread);
        pthread_exit(NULL);
    }
    MODE("threads") {
        pthread_mutex_lock(&lock);
        for (int i = 0; i < atoi(argv[2]); i++)
            new_thread(under_lock);
        sync_with_test(1);
        pthread_mutex_unlock(&lock);
        pthread_exit(NULL);
    }
    MODE("names") { /* threads change their comms */
        pthread_join(new_thread(renamed), NULL);
        prctl(PR_SET_NAME, "a;b\n\033[m) \xc3");
        after();
    }
    return 0;
}

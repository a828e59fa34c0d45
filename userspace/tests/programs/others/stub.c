/* Spends its time in a PLT stub. A timer's interrupt seldom falls on a stub that is only passed
 * through, on some processors once in 10,000 times, so this one jumps to itself for a while. */
#include "../work.h"
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>

/* An instruction that never runs. The linker puts the distance to the stub in it. */
extern const unsigned char to_stub[] __attribute__((visibility("hidden")));
#ifdef __aarch64__
__asm__(".pushsection .text; .balign 4; to_stub: b getpgrp; .popsection");
static const void *stub(void) { return to_stub + ((int)(*(const unsigned *)to_stub << 6) >> 4); }
#else
__asm__(".pushsection .text; to_stub: jmp getpgrp@PLT; .popsection");
static const void *stub(void) { return to_stub + 5 + *(const int *)(to_stub + 1); }
#endif

static const void *target;
static const void *volatile *slot;

/* The entry of the global offset table through which the stub jumps, once it is bound. */
static const void **find_slot(void)
{
    const ElfW(Rela) *relocations = NULL;
    size_t count = 0;
    for (const ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_JMPREL)
            relocations = (const void *)entry->d_un.d_ptr;
        if (entry->d_tag == DT_PLTRELSZ)
            count = entry->d_un.d_val / sizeof *relocations;
    }
    struct link_map *program;
    NEED(dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &program) == 0);
    for (size_t i = 0; i < count; i++) {
        const void **entry = (void *)(program->l_addr + relocations[i].r_offset);
        if (*entry == target)
            return entry;
    }
    return NULL;
}

static void let_go(int signal) { (void)signal; *slot = target; }

FUNCTION void call_stub(void) { getpgrp(); RETURN_HERE(); }

int main(void)
{
    call_stub();
    target = dlsym(RTLD_DEFAULT, "getpgrp");
    NEED(slot = find_slot());
    long page = sysconf(_SC_PAGESIZE), microseconds = work() * 1e6;
    NEED(mprotect((void *)((long)slot & -page), page, PROT_READ | PROT_WRITE) == 0);
    *slot = stub();
    signal(SIGPROF, let_go);
    struct itimerval timer = {.it_value = {microseconds / 1000000, microseconds % 1000000}};
    NEED(setitimer(ITIMER_PROF, &timer, NULL) == 0);
    call_stub();
    return 0;
}
